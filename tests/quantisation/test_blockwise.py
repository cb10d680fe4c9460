"""The kernels for packed weights, against the weight dequantised in plain torch."""

import functools

import pytest
import torch

from onnx_fx.ops.quantisation import blockwise
from onnx_fx.ops.quantisation.blockwise import block_linear, dequantise_blocks

_SLOW = functools.partial(pytest.param, marks=pytest.mark.slow)
FORMATS = [(4, 32), (8, 32), (2, 16), (4, 128)]
FORMATS += [_SLOW(*pair) for pair in [(4, 16), (4, 64), (4, 256), (8, 16), (8, 128), (2, 64)]]


def packed(columns, depth, block, bits, zeros=None):
    blocks = -(-depth // block)
    levels = torch.randint(256, (columns, blocks, block * bits // 8), dtype=torch.uint8)
    zero_points = {
        None: None,
        "packed": torch.randint(256, (columns, -(-blocks * bits // 8)), dtype=torch.uint8),
        "float": torch.rand(columns, blocks) * 2**bits,
    }[zeros]
    scales = torch.randn(columns, blocks) / 2**bits
    return levels, scales, zero_points, None, columns, depth, block, bits


def dense(weight):
    return dequantise_blocks(*weight[:4], *weight[5:])


def rounded(x, block):
    blocks = torch.nn.functional.pad(x, [0, -x.size(1) % block]).unflatten(1, [-1, block])
    scales = blocks.abs().amax(2, keepdim=True) / 127
    return ((blocks * (1 / scales)).round() * scales).flatten(1)[:, : x.size(1)]


def check_products(bits, block):
    close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)
    for zeros in None, "packed", "float":
        for rows, depth, columns in (1, 3 * block, 5), (3, 9 * block + 7, 40), (13, 70, 33):
            weight, x = packed(columns, depth, block, bits, zeros), torch.randn(rows, depth)
            close(blockwise._product(x, False, *weight), x @ dense(weight).T)
            close(blockwise._product(x, True, *weight), rounded(x, block) @ dense(weight).T)
            y = torch.randn(rows, columns)
            close(blockwise._transposed_product(y, *weight), y @ dense(weight))


@pytest.mark.parametrize(("bits", "block"), FORMATS)
def test_products(monkeypatch, bits, block):
    monkeypatch.setattr(blockwise, "dequantise_blocks", None)  # only the kernels may run
    check_products(bits, block)


@pytest.mark.parametrize("rows", [1, 9])
def test_extreme_levels_do_not_saturate(rows):
    levels, *rest = packed(20, 64, 32, 4)
    weight, x = (levels.fill_(255), *rest), torch.ones(rows, 64)
    torch.testing.assert_close(blockwise._product(x, True, *weight), x @ dense(weight).T)


@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize("rows", [3, 9])
def test_a_value_that_is_not_finite_shows_in_its_own_row(rounds, rows):
    x = torch.zeros(rows, 96)
    x[0, 70], x[1, 3] = torch.nan, torch.inf
    y = blockwise._product(x, rounds, *packed(20, 96, 32, 4))
    assert not y[:2].isfinite().any() and not y[2:].any()


@pytest.mark.parametrize("rows", [1, 9])
def test_threads_give_the_same_result(request, rows):
    weight, x = packed(600, 512, 32, 4), torch.randn(rows, 512)
    alone = [blockwise._product(x, rounds, *weight) for rounds in (False, True)]
    request.getfixturevalue("two_threads")
    assert all(blockwise._product(x, bool(i), *weight).equal(y) for i, y in enumerate(alone))


def test_the_backward_pass_keeps_only_the_packed_weight():
    weight, x, saved = packed(300, 64, 32, 4), torch.randn(2, 4, 64, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = block_linear(x, *weight, 4)
    assert {t.data_ptr() for t in saved} == {weight[0].data_ptr(), weight[1].data_ptr()}
    y.relu_().sum().backward()
    torch.testing.assert_close(x.grad, (y > 0).float() @ dense(weight))


def test_derivatives_of_every_kind():
    weight, x = packed(5, 32, 16, 4, "packed"), torch.randn(2, 32).double().requires_grad_()
    product = functools.partial(lambda weight, x: block_linear(x, *weight, 0), weight)
    assert torch.autograd.gradcheck(product, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(product, x, fast_mode=True)
    torch.testing.assert_close(torch.func.jacrev(product)(x[0]), dense(weight).double())


@pytest.mark.parametrize("may_round", [False, True])
def test_only_compiled_inference_rounds_and_only_where_allowed(may_round):
    weight, x = packed(8, 64, 32, 4), torch.randn(2, 64)
    torch.compiler.reset()
    compiled = torch.compile(block_linear, backend="aot_eager", fullgraph=True)
    exact = x @ dense(weight).T
    with torch.no_grad():
        torch.testing.assert_close(block_linear(x, *weight, 4 * may_round), exact)
        expected = rounded(x, 32) @ dense(weight).T if may_round else exact
        torch.testing.assert_close(compiled(x, *weight, 4 * may_round), expected)
    torch.testing.assert_close(y := compiled(x.requires_grad_(), *weight, 4 * may_round), exact)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0][0], dense(weight).sum(0))


def test_tensors_that_do_not_fit_are_refused_before_the_kernel_reads_them():
    levels, *rest = packed(8, 64, 32, 4)
    with pytest.raises(ValueError, match="bytes, scales and zero points"):
        block_linear(torch.randn(1, 64), levels[:7], *rest, 0)
    with pytest.raises(ValueError, match="takes 64 features"):
        block_linear(torch.randn(2, 32), levels, *rest, 0)
