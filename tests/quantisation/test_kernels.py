"""Quantised models under `torch.compile` multiply integers, in each form that a processor has."""

import re

import numpy as np
import pytest
import torch

import onnx_fx
from onnx_fx.library import toolchain
from onnx_fx.library.toolchain import Dot
from tests.library.test_kernels import check
from tests.microsoft.test_written_by_onnxruntime import assert_alike, expected
from tests.support.arrays import Draw
from tests.support.cases import assert_same
from tests.support.loops import in_one_kernel, sources
from tests.support.models import node_model, run_module, with_weights
from tests.support.quantised import quantised
from tests.support.small_networks import Classifier

slow = pytest.mark.slow
OTHER_DOTS = [x for x in Dot if x != toolchain.this_processor().dot]


def kernels_in(built):
    """Their names, without the number of the form."""
    return {*re.findall(r"\bkernel_([a-z]+(?:_dot)?)", "".join(built))}


@pytest.mark.parametrize(
    ("dot", "seed"),
    [
        pytest.param(dot, seed, marks=[slow] * (seed > 1 or dot != OTHER_DOTS[0]))
        for dot in OTHER_DOTS
        for seed in range(1, 5)
    ],
)
def test_the_forms_of_other_processors(dot, seed, monkeypatch):
    processor = toolchain.this_processor()._replace(dot=dot)
    monkeypatch.setattr(toolchain, "this_processor", lambda: processor)
    check("levels", seed, threads=1)


@torch.no_grad()
@pytest.mark.parametrize("steps", ["qdq_by_channel", pytest.param("operators", marks=slow)])
def test_a_static_model_reads_its_weights_at_each_call(steps):
    path, feeds = quantised(Classifier, steps), Classifier.feeds(0)
    module = onnx_fx.load(path)
    compiled = in_one_kernel(module)
    with sources() as built:
        assert_alike(before := run_module(compiled, feeds), expected(path, feeds))
    assert "patches_dot" in kernels_in(built)
    module.wide.weight.neg_()
    assert_alike(
        after := run_module(compiled, feeds), [y.numpy() for y in run_module(module, feeds)]
    )
    assert not torch.equal(before[0], after[0])


def _product(a_type=np.uint8, depth=64, a_scale=(), b_scale=()):
    """All levels are the highest, and all scales but the first are 1."""
    scales = [np.ones(shape, np.float32) for shape in (a_scale, b_scale)]
    for scale in scales:
        scale.flat[0] = 0.5
    kind = np.dtype(a_type).name
    model = with_weights(
        f"""product ({kind}[8, {depth}] a, uint8[{depth}, 32] b) => (float[8, 32] y) {{
            left = DequantizeLinear<axis = 1>(a, a_scale)
            right = DequantizeLinear<axis = 0>(b, b_scale)
            y = MatMul(left, right)
        }}""",
        a_scale=scales[0],
        b_scale=scales[1],
    )
    a, b = np.full([8, depth], np.iinfo(a_type).max, a_type), np.full([depth, 32], 255, np.uint8)
    y = (a * scales[0].astype(float)) @ (b * scales[1].astype(float).reshape(-1, 1))
    return model, {"a": a, "b": b}, y.astype(np.float32)


@pytest.mark.parametrize(
    ("options", "is_integer"),
    [
        pytest.param({"depth": 33025}, True, id="the longest sum"),
        pytest.param({"depth": 34000}, False, id="beyond 32 bits"),
        pytest.param({"a_type": np.int16}, False, id="16-bit levels"),
        pytest.param({"a_scale": [64]}, False, id="a scale for each term on the left"),
        pytest.param({"b_scale": [64]}, False, id="a scale for each term on the right"),
    ],
)
def test_what_integers_cannot_sum_stays_in_floats(options, is_integer):
    model, feeds, y = _product(**options)
    with sources() as built:
        assert_same(run_module(in_one_kernel(onnx_fx.load(model)), feeds), [y], rtol=1e-4)
    assert ("products_dot" in kernels_in(built)) == is_integer


def test_a_nan_counts_as_zero():
    model = with_weights(
        """product (float[8, 64] x, int8[64, 32] b) => (float[8, 32] y) {
            a = QuantizeLinear(x, scale, zero)
            left = DequantizeLinear(a, scale, zero)
            right = DequantizeLinear(b, scale)
            y = MatMul(left, right)
        }""",
        scale=np.float32(0.125),
        zero=np.uint8(100),
    )
    module, x, b = onnx_fx.load(model), Draw().floats(8, 64), Draw().levels(np.int8, 64, 32)
    x[1, 3], x[2, 63], x[3, 5] = np.nan, np.nan, np.inf
    wanted = run_module(module, {"x": np.where(np.isnan(x), 0, x), "b": b})
    assert_same(run_module(in_one_kernel(module), {"x": x, "b": b}), wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dtype", "direction", "lengths"),
    [(np.int8, "forward", [5]), pytest.param(np.uint8, "bidirectional", [5, 2, 0], marks=slow)],
)
def test_an_lstm_is_one_loop_whose_weight_is_packed_before_it(dtype, direction, lengths):
    draw, count, hidden = Draw(), 1 + (direction == "bidirectional"), 48
    weights = [draw.levels(dtype, count, depth, 4 * hidden) for depth in (20, hidden)]
    grid = [np.full([count, 4 * hidden], 0.002, np.float32), draw.levels(dtype, count, 4 * hidden)]
    inputs = [draw.floats(6, len(lengths), 20), *weights, draw.floats(count, 8 * hidden)]
    inputs += [np.int32(lengths), None, None, None, *grid, *grid]
    options = {"domain": "com.microsoft", "direction": direction, "hidden_size": hidden}
    model, feeds = node_model("DynamicQuantizeLSTM", inputs, 1, outputs=3, **options)
    module = onnx_fx.load(model)
    with sources() as built:
        actual = run_module(in_one_kernel(module), feeds)
    assert kernels_in(built) == {"bytes", "products_dot"}
    assert_alike(actual, [y.numpy() for y in run_module(module, feeds)])
