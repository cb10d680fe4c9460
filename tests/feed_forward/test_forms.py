"""Each faster form, as compiled code gets it, against onnxruntime."""

import numpy as np
import pytest
import torch
from torch import nn

import onnx_fx
from onnx_fx.library import library
from onnx_fx.library.attention import attention
from tests.support.cases import assert_same
from tests.support.loop_models import floats
from tests.support.models import node_model, run_module, run_onnxruntime, with_weights
from tests.support.products import kernels_run


def _traced(recorder):
    """The names of what the last graph calls."""
    nodes = [node for node in recorder.graphs[-1].graph.nodes if node.op.startswith("call")]
    return [getattr(node.target, "__name__", node.target).split(".")[0] for node in nodes]


def _check(recorder, model, feeds, **options):
    compiled = torch.compile(onnx_fx.load(model), backend=recorder, fullgraph=True, **options)
    assert_same(run_module(compiled, feeds), run_onnxruntime(model, feeds))
    return _traced(recorder)


RESIDUAL = with_weights(
    """g (float[n, 4, h, w] x) => (y) {
        a = Conv<pads=[1, 1, 1, 1]>(x, filters, shift)
        b = BatchNormalization(a, scale, offset, mean, variance)
        c = LeakyRelu(b)  d = Add(x, c)  e = Div(d, three)  f = HardSwish(e)  g = Mul(gain, f)
        h = Clip(g, zero, three)  i = HardSigmoid(h)  y = Sub(i, three)
    }""",
    filters=floats(4, 4, 3, 3),
    **{name: floats(4) + i for i, name in enumerate(("shift", "scale", "offset", "mean"))},
    variance=floats(4) ** 2 + 1,
    gain=floats(4, 1, 1),
    three=np.float32(3),
    zero=np.float32(0),
)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_convolution_takes_on_all_that_follows(recorder, dynamic):
    called = _check(recorder, RESIDUAL, [floats(2, 4, 7, 9)], dynamic=dynamic)
    assert called.count("convolution") == 1 and not {"batch_norm", "clamp", "add"} & set(called)


def _layer(module, kind):
    return next(layer for layer in module.modules() if isinstance(layer, kind))


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module.train(),
        lambda module: setattr(_layer(module, nn.BatchNorm2d), "eps", 2.0),
        lambda module: setattr(_layer(module, nn.Conv2d), "padding_mode", "reflect"),
        lambda module: setattr(_layer(module, nn.Conv2d), "bias", None),
        lambda module: _layer(module, nn.BatchNorm2d).register_forward_hook(lambda _, x, y: -y),
        lambda module: _layer(module, nn.BatchNorm2d).running_mean.add_(1),
    ],
)
def test_changes_after_compiling_take_effect(recorder, change):
    module, feeds = onnx_fx.load(RESIDUAL), [floats(2, 4, 7, 9)]
    compiled = torch.compile(module, backend=recorder)
    before = run_module(compiled, feeds)
    change(module)
    torch.compiler.reset()  # dynamo does not look for new hooks
    after = run_module(compiled, feeds)
    assert_same(after, run_module(module, feeds))
    assert not torch.equal(*before, *after)


def test_a_sum_that_two_read_ends_the_epilogue(recorder):
    model = with_weights(
        """g (float[n, 300] x) => (y, z) {
            a = MatMul(x, w)  b = MatMul(x, v)  c = Add(a, b)  y = Relu(c)  z = Sub(x, c)
        }""",
        w=floats(300, 300) / 17,
        v=floats(300, 300).T / 9,
    )
    assert _check(recorder, model, [floats(9, 300)]) == ["linear", "linear", "relu", "sub"]


def test_one_short_row_is_left_to_inductor(recorder):
    model = with_weights(
        "g (float[1, 8] x) => (y) { a = MatMul(x, w)  y = Relu(a) }", w=floats(8, 5)
    )
    assert "sum" in _check(recorder, model, [floats(1, 8)])


@pytest.mark.parametrize(
    ("op_type", "shapes", "attributes", "kernel"),
    [
        ("MatMul", [(2, 9, 7), (7, 5)], {}, "linear"),
        ("MatMul", [(2, 9, 7), (2, 7, 5)], {}, "matmul"),
        (
            "Conv",
            [(2, 4, 9), (6, 2, 3), (6,)],
            {"kernel_shape": [3], "group": 2, "pads": [0, 2]},
            "convolution",
        ),
        ("MaxPool", [(2, 4, 9, 8)], {"kernel_shape": [3, 2], "pads": [1, 0, 2, 1]}, "max_pool"),
        (
            "MaxPool",
            [(2, 4, 9, 8)],
            {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1},
            "max_pool",
        ),
    ],
)
def test_operators_on_inputs(recorder, op_type, shapes, attributes, kernel):
    model, feeds = node_model(op_type, [floats(*shape) for shape in shapes], 18, **attributes)
    assert kernel in _check(recorder, model, feeds)


@pytest.mark.parametrize(
    ("kernel", "attributes", "is_taken"),
    [
        ((2, 3), {"strides": [2, 3]}, True),
        ((4, 3), {"strides": [2, 1], "pads": [1, 2, 1, 2], "output_padding": [1, 0]}, True),
        ((16,), {"strides": [8], "pads": [4, 4]}, True),
        ((3, 3), {"strides": [2, 2]}, False),
    ],
)
def test_transposed_convolutions(recorder, kernel, attributes, is_taken):
    inputs = [floats(2, 5, *(6, 7)[: len(kernel)]), floats(5, 3, *kernel), floats(3)]
    model, feeds = node_model("ConvTranspose", inputs, 18, constant=(1, 2), **attributes)
    assert ("convolution" in _check(recorder, model, feeds)) == is_taken


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("targets", "attributes", "is_taken"),
    [
        ([np.float32([1, 1, 2, 3])], {}, True),
        ([np.float32([1, 1, 4, 2])], {"coordinate_transformation_mode": "align_corners"}, True),
        ([None, np.array([13, 5])], {"axes": [3, 2]}, True),
        ([np.float32([1, 1, 1.5, 1.5])], {}, False),
        ([np.float32([1, 1, 2, 2])], {"coordinate_transformation_mode": "asymmetric"}, False),
        ([None, np.array([2, 3, 2, 3])], {"antialias": 1}, False),
    ],
)
def test_linear_resizing(recorder, targets, attributes, is_taken, dynamic):
    inputs = [floats(2, 3, 5, 7), None, *targets]
    model, feeds = node_model("Resize", inputs, 18, constant=(2, 3), mode="linear", **attributes)
    assert ("bilinear" in _check(recorder, model, feeds, dynamic=dynamic)) == is_taken


@pytest.mark.every_torch
def test_inductor_resizes_to_sizes_that_vary():
    model = with_weights(
        """g (float[1, 3, h, w] x, float[1, 3, a, b] skip) => (y) {
            sizes = Shape(skip)  positive = Relu(x)
            larger = Resize<mode="linear">(positive, , , sizes)  y = Add(larger, skip)
        }"""
    )
    compiled = torch.compile(onnx_fx.load(model), fullgraph=True)
    with kernels_run() as names:
        for height, width in (9, 12), (10, 17), (23, 8):
            feeds = [floats(1, 3, 5, 7), floats(1, 3, height, width)]
            assert_same(run_module(compiled, feeds), run_onnxruntime(model, feeds))
    assert names == ["bilinear"] * 3 * bool(library.lanes())


@pytest.mark.parametrize("wild", [False, True])
def test_a_linear_layer_on_one_hot_rows(recorder, wild):
    table = floats(7, 5)
    model = with_weights(
        "g (int64[n, 1] x) => (y) { a = Equal(x, range)  b = Cast<to=1>(a)  y = MatMul(b, table) }",
        range=np.arange(7),
        table=table,
    )
    module, feeds = onnx_fx.load(model), [np.arange(-2, 10)[:, None]]
    if wild:
        _layer(module, nn.Linear).weight.data[[0, 1, 2], [1, 3, 3]] = torch.tensor(
            [np.inf, -np.inf, np.nan]
        )
    assert_same(
        run_module(torch.compile(module, backend=recorder), feeds), run_module(module, feeds)
    )
    assert "embedding" in _traced(recorder)


@pytest.mark.parametrize(
    ("op_type", "attributes", "atol"), [("Tanh", {}, 0), ("Gelu", {"approximate": "tanh"}, 2e-7)]
)
def test_functions_of_the_tanh(recorder, op_type, attributes, atol):
    x = torch.cat([torch.logspace(-37, 37, 5000), torch.linspace(0, 10, 50000)])
    x = torch.cat([x, -x, torch.tensor([torch.inf, torch.nan])])
    module = onnx_fx.load(node_model(op_type, [x.numpy()], 20, **attributes)[0])
    actual = torch.compile(module, backend=recorder)(x)
    expected = module.double()(x.double()).float()
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=atol, equal_nan=True)
    assert "exp" in _traced(recorder)


@pytest.mark.parametrize(("repeats", "key_heads"), [([1, 2, 3, 1, 1], 2), ([3, 2, 1, 1, 1], 6)])
def test_attention_reads_shared_heads_where_they_are(recorder, repeats, key_heads):
    model = with_weights(
        """g (float[1, 6, n, 8] q, float[1, 2, l, 8] k, float[1, 2, l, 8] v, float[n, l] m) => (y) {
            k1 = Unsqueeze(k, axes)  k2 = Expand(k1, repeats)  k3 = Reshape(k2, joined)
            v1 = Unsqueeze(v, axes)  v2 = Expand(v1, repeats)  v3 = Reshape(v2, joined)
            kt = Transpose<perm=[0, 1, 3, 2]>(k3)
            s = MatMul(q, kt)  t = Add(s, m)  p = Softmax(t)  y = MatMul(p, v3)
        }""",
        axes=np.array([2]),
        repeats=np.array(repeats),
        joined=np.array([1, 6, -1, 8]),
    )
    keys, mask = floats(1, 2, 7, 8), floats(5, 7)
    mask[2] = -np.inf
    _check(recorder, model, [floats(1, 6, 5, 8), keys, keys[..., ::-1].copy(), mask])
    (call,) = recorder.graphs[-1].graph.find_nodes(op="call_function", target=attention)
    assert call.args[1][1].meta["example_value"].size(1) == key_heads
