"""Each faster form of an operator against torch's own."""

import pytest
import torch
from torch import nn

from onnx_fx.compiler import products
from onnx_fx.compiler.feed_forward import convolutions, dense

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")


@pytest.fixture(autouse=True)
def _inference_on_any_cpu(monkeypatch):
    monkeypatch.setattr(products, "_MKL_IS_SLOW", torch.backends.mkldnn.is_available())
    monkeypatch.setattr(products, "_MIN_MULTIPLICATIONS", 1)
    with torch.no_grad():
        yield


def _assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def _with_wild_values(x):
    x.view(-1)[torch.randperm(x.numel())[:3]] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    return x


@needs_onednn
@pytest.mark.parametrize("rows", [(1,), (), (40,), (2, 3, 9)])
@pytest.mark.parametrize("layout", ["rows", "columns", "strided", "expanded"])
def test_linear(rows, layout):
    weight = {
        "rows": torch.randn(32, 20),
        "columns": torch.randn(20, 32).t(),
        "strided": torch.randn(64, 40)[::2, ::2],
        "expanded": torch.randn(20).expand(32, 20),
    }[layout]
    x = _with_wild_values(torch.randn(*rows, 40))[..., ::2]
    for bias in (None, torch.randn(64)[::2]):
        _assert_close(dense.linear(x, weight, bias), nn.functional.linear(x, weight, bias))


def test_shapes_that_do_not_fit_are_left_to_torch():
    assert dense.linear(torch.randn(1, 1), torch.randn(32, 20), None) is None
    assert dense.linear(torch.randn(40, 20), torch.randn(32, 20), torch.randn(1)) is None


@needs_onednn
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_products_under_vmap(axis):
    layer, x = nn.Linear(20, 32), torch.randn(17, 18, 20).movedim(0, axis)
    with torch.profiler.profile() as profiler:
        of_layer = torch.vmap(lambda row: products._batched_layer(layer, row), axis)(x)
        of_matmul = torch.vmap(lambda row: products._batched_matmul(row, layer.weight.t()), axis)(x)
    assert [event.name for event in profiler.events()].count("mkldnn::_linear_pointwise") == 2
    _assert_close(of_layer, layer(x.movedim(axis, 0)))
    _assert_close(of_matmul + layer.bias, of_layer)


def test_products_under_vmap_keep_gradients_and_batched_weights():
    a, b = torch.randn(3, 18, 20, requires_grad=True), torch.randn(3, 20, 32)
    _assert_close(torch.vmap(products._batched_matmul)(a, b), a @ b)
    with torch.enable_grad():
        torch.vmap(products._batched_matmul, (0, None))(a, b[0]).sum().backward()
    _assert_close(a.grad, b[0].sum(1).expand_as(a))


@pytest.mark.parametrize("wild", [False, True])
def test_linear_of_one_hot(wild):
    layer, positions = nn.Linear(7, 5), torch.arange(-2, 10).reshape(3, 4)
    if wild:
        _with_wild_values(layer.weight)
    expected = layer((positions[..., None] == torch.arange(7)).float())
    _assert_close(dense.linear_of_one_hot(positions, layer.weight, layer.bias), expected)


def test_tanh():
    x = torch.cat([torch.logspace(-37, 37, 5000), torch.linspace(0, 10, 50000)])
    x = torch.cat([x, -x, torch.tensor([torch.inf, -torch.inf, torch.nan])])
    expected = x.double().tanh().float()
    torch.testing.assert_close(dense.tanh(x), expected, rtol=1e-6, atol=0, equal_nan=True)
    assert torch.equal(dense.tanh(x[:-1]).signbit(), x[:-1].signbit())


@pytest.mark.parametrize(
    ("channels", "kernel", "options"),
    [
        (8, (3, 39), {"padding": (1, 19)}),
        (1, (1, 32), {"stride": (1, 2)}),
        (1, (7, 3), {"padding": (3, 1), "bias": False}),
        (1, (5, 5), {"padding": 2, "stride": 2}),
        (2, (3, 7), {"dilation": (2, 3), "padding": (0, 4)}),
        (3, (4, 5), {"dilation": 2, "stride": (2, 4)}),
    ],
)
def test_convolution_with_few_channels(channels, kernel, options):
    layer = nn.Conv2d(3, channels, kernel, **options)
    for x in (torch.randn(2, 3, 13, 47), _with_wild_values(torch.randn(1, 3, 14, 48))):
        _assert_close(convolutions.with_parts_as_channels(layer, x), layer(x))


def test_an_image_smaller_than_the_kernel_is_left_to_torch():
    assert convolutions.with_parts_as_channels(nn.Conv2d(3, 1, 5), torch.randn(1, 3, 9, 4)) is None


@needs_onednn
def test_pointwise_convolution():
    layer, x = nn.Conv2d(5, 16, 1), torch.randn(2, 5, 4, 6)
    _assert_close(convolutions.conv(layer, x), layer(x))


@pytest.mark.parametrize(
    "options",
    [{"groups": 2}, {"padding": "same"}, {"padding": 1, "padding_mode": "reflect"}, {"stride": 3}],
)
def test_convolutions_without_a_faster_form(options):
    assert convolutions.conv(nn.Conv2d(8, 2, 3, **options), torch.randn(1, 8, 64, 64)) is None


@pytest.mark.parametrize("channels", [1, 8])
def test_transposed_convolution_whose_windows_tile(channels):
    layer, x = nn.ConvTranspose2d(5, channels, (2, 3), (2, 3)), torch.randn(2, 5, 4, 6)
    _assert_close(convolutions.conv_transpose(layer, x), layer(x))
    layer.stride = (2, 2)
    assert convolutions.conv_transpose(layer, x) is None
