import numpy as np
import onnx
import pytest

import onnx_fx
from tests.neural.support import at_opset, draw, floats, ints, normal, pick, versions
from tests.support.cases import assert_same
from tests.support.models import (
    check_node,
    node_model,
    run_module,
    run_onnxruntime,
    run_reference,
)


def _attributes(rng, op_type, opset):
    known = onnx.defs.get_schema(op_type, opset).attributes
    rank = pick(rng, 1, 2, 2, 3)
    auto_pad = pick(rng, "NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    kernel, strides = draw(rng, 1, 4, rank), draw(rng, 1, 3, rank)
    attributes = {
        "auto_pad": auto_pad,
        "ceil_mode": pick(rng, 0, 1),
        "count_include_pad": pick(rng, 0, 1),
        "dilations": pick(rng, [1] * rank, draw(rng, 1, 2, rank)),
        "kernel_shape": kernel,
        "p": pick(rng, 1, 2, 3),
        "storage_order": pick(rng, 0, 1),
        "strides": strides,
    }
    if auto_pad == "NOTSET":
        pads = [int(rng.integers(size)) for size in kernel * 2]
        attributes["pads"] = pick(rng, pads, pads[:rank] * 2)
    elif auto_pad != "VALID":
        # onnxruntime ignores dilations here, and pads by a negative amount for long strides.
        del attributes["dilations"], attributes["ceil_mode"]
        attributes["strides"] = list(map(min, strides, kernel))
    if op_type == "AveragePool" and max(attributes.get("dilations", [1])) > 1:
        attributes["ceil_mode"] &= 1 - attributes["count_include_pad"]  # see the overhang's test
    return {name: value for name, value in attributes.items() if name in known}


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize(("op_type", "opset"), versions("AveragePool", "LpPool", "MaxPool"))
def test_pools(op_type, opset, seed):
    rng = np.random.default_rng([seed, opset, len(op_type)])
    attributes = _attributes(rng, op_type, opset)
    x = normal(2, 2, *draw(rng, 7, 9, len(attributes["kernel_shape"])))
    if opset == 1 and op_type == "LpPool":
        expected = run_onnxruntime(*node_model(op_type, [x], 2, **attributes))
        attributes |= {"p": float(attributes["p"]), "oracle": lambda *_: expected}
    elif opset == 1:
        attributes["oracle"] = at_opset(run_onnxruntime, 8)
    outputs = pick(rng, 1, 2) if op_type == "MaxPool" and opset >= 8 else 1
    check_node(op_type, [x], opset, outputs=outputs, **attributes)


def _run(op_type, inputs, opset=22, **options):
    model, feeds = node_model(op_type, inputs, opset, **options)
    return run_module(onnx_fx.load(model), feeds)


@pytest.mark.parametrize(("dilation", "oracle"), [(1, run_onnxruntime), (2, run_reference)])
def test_overhang_of_ceil_mode_counts_as_padding_only_when_dilated(dilation, oracle):
    window = {"kernel_shape": [3], "strides": [2], "dilations": [dilation]}
    options = {"ceil_mode": 1, "count_include_pad": 1, "oracle": oracle}
    check_node("AveragePool", [normal(1, 1, 6)], 22, **window, **options)


@pytest.mark.parametrize(
    ("auto_pad", "expected"), [("SAME_UPPER", [3, 4, 5, 3, 4]), ("SAME_LOWER", [2, 3, 4, 5, 3])]
)
def test_dilated_same_pool_keeps_the_length(auto_pad, expected):
    x = floats([[1, 2, 3, 4, 5]])
    actual = _run("MaxPool", [x], kernel_shape=[2], dilations=[3], auto_pad=auto_pad)
    assert_same(actual, [floats([expected])])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.float64])
@pytest.mark.parametrize("outputs", [1, 2])
def test_max_pool_types(dtype, outputs):
    x = (np.random.default_rng(0).permutation(50) - 60).reshape(1, 2, 5, 5).astype(dtype)
    check_node("MaxPool", [x], 12, outputs=outputs, kernel_shape=[3, 3], pads=[2, 0, 1, 2])


def test_padding_does_not_win_against_minus_infinity():
    actual = _run(
        "MaxPool", [floats([[-np.inf, -np.inf]])], outputs=2, kernel_shape=[2], pads=[1, 0]
    )
    assert_same(actual, [floats([[-np.inf, -np.inf]]), ints([[0, 0]])])


@pytest.mark.parametrize(("op_type", "reduce"), [("MaxPool", np.max), ("AveragePool", np.mean)])
def test_pools_over_four_axes(op_type, reduce):
    x = normal(1, 2, 4, 4, 2, 2)
    expected = reduce(x.reshape(1, 2, 2, 2, 2, 2, 1, 2, 1, 2), (3, 5, 7, 9))
    assert_same(_run(op_type, [x], kernel_shape=[2] * 4, strides=[2] * 4), [expected])


@pytest.mark.parametrize("sizes", [(5,), (3, 4), (2, 3, 2)])
@pytest.mark.parametrize(
    ("op_type", "opset"), versions("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
)
def test_global_pools(op_type, opset, sizes):
    oracle = at_opset(run_onnxruntime, 2)
    check_node(op_type, [normal(2, 3, *sizes)], opset, oracle=oracle)


@pytest.mark.parametrize("output_shape", [None, ints(2, 2, 7, 6)])
@pytest.mark.parametrize(("op_type", "opset"), versions("MaxUnpool"))
def test_max_unpool(op_type, opset, output_shape):
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    x = normal(2, 2, 6 if output_shape is None else 7, 6)
    pooled = run_onnxruntime(*node_model("MaxPool", [x], 12, outputs=2, **window))
    inputs = pooled if output_shape is None else [*pooled, output_shape]
    check_node(op_type, inputs, opset, oracle=run_reference, **window)
