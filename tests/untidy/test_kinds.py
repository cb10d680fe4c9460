"""Each way of bending the specification, in its other forms, against onnxruntime."""

import itertools

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

import onnx_fx
from tests.support.arrays import Draw
from tests.support.cases import assert_same
from tests.support.models import check_model, node_model, parse, run_module, run_onnxruntime
from tests.support.modes import MODES, check_in_modes

draw = Draw()
floats, i64 = draw.floats, lambda *values: np.array(values, np.int64)
MICROSOFT = {"domain": "com.microsoft"}


def undeclared(op_type, inputs, opset, **options):
    """Without shapes, which onnxruntime's inference would refuse before its kernel ran."""
    model, feeds = node_model(op_type, inputs, opset, **options)
    for value in model.graph.input:
        value.type.tensor_type.ClearField("shape")
    return model, feeds


POOLS = [
    ("MaxPool", 12, {}),
    ("MaxPool", 12, {"outputs": 2}),
    ("LpPool", 18, {}),
    *[("AveragePool", opset, {"count_include_pad": n}) for opset in (11, 19) for n in (0, 1)],
]


@pytest.mark.parametrize(("name", "opset", "options"), POOLS)
def test_pooling_windows_larger_than_the_input(name, opset, options):
    compared = 0
    for rank, stride, ceil_mode, pad in itertools.product((1, 2, 3), (1, 3), (0, 1), (0, 1)):
        window = {"kernel_shape": [5, 2, 2][:rank], "strides": [stride, 2, 1][:rank]}
        window |= {"ceil_mode": ceil_mode, "pads": ([pad] + [0] * (rank - 1)) * 2}
        model, _ = undeclared(name, [floats(1)], opset, **window, **options)
        module = onnx_fx.load(model)
        for size in range(1, 5):
            x = floats(2, 2, *[size, 4, 3][:rank])
            if 5 - size - 2 * pad >= 2 * stride:
                with pytest.raises(ValueError, match="too large"):
                    run_module(module, [x])
            else:
                assert_same(run_module(module, [x]), run_onnxruntime(model, [x]))
                compared += 1
    assert compared > 50


@pytest.mark.parametrize(("name", "opset", "options"), POOLS[1:5])
def test_a_short_axis_in_every_mode(name, opset, options):
    window = {"kernel_shape": [3, 2], "strides": [3, 2]}
    check_in_modes(*node_model(name, [floats(2, 3, 2, 8)], opset, **window, **options))


@pytest.mark.parametrize(
    ("shapes", "axis"),
    [
        ([(0, 1), (3, 4), (0, 7), (1, 4)], 0),
        ([(2, 3), (0, 0)], -1),
        ([(2, 3), (0, 5, 1)], 0),
        ([(0, 1), (0, 3)], 0),
        ([(2, 0, 1), (3, 0, 2)], 0),
    ],
)
def test_concat_skips_empty_inputs(shapes, axis):
    check_in_modes(*undeclared("Concat", [floats(*shape) for shape in shapes], 13, axis=axis))


def test_an_empty_input_cannot_claim_room_in_a_concat():
    """onnxruntime leaves that room unwritten."""
    model, feeds = undeclared("Concat", [floats(2, 0), floats(2, 3)], 13, axis=0)
    with pytest.raises(RuntimeError, match="Concat"):
        run_module(onnx_fx.load(model), feeds)


# What is inferred for a value becomes a literal in the code, so it has to hold.
MEASURED = {
    "a stored empty input of Concat": ("<float[0, 1] e = {}>", "t = Concat<axis = 0>(e, x)"),
    "a backward Slice": (
        "<int64[2] s = {2, 4}, int64[1] m = {-1}, int64[1] end = {2147483647}>",
        "r = Reshape(x, s)  t = Slice(r, m, end, m, m)",
    ),
    "a large window": (
        "<int64[3] s = {1, 4, 2}>",
        "r = Reshape(x, s)  t = MaxPool<kernel_shape = [3], strides = [2]>(r)",
    ),
}


@pytest.mark.parametrize(
    ("name", "shape"), list(zip(MEASURED, [[2, 4], [2, 4], [1, 4, 1]], strict=True))
)
def test_the_shape_of_the_result(name, shape):
    stored, nodes = MEASURED[name]
    text = f"g (float[A, B] x) => (int64[R] y) {stored} {{ {nodes}  y = Shape(t) }}"
    assert onnx_fx.load(parse(text))(torch.ones(2, 4)).tolist() == shape


def test_a_loop_grows_an_empty_tensor_of_another_width():
    model = parse("""g (float[A, B] x, float[C, D] start, int64 n) => (float[E, F] y) {
        y = Loop(n, "", start) <body = b (int64 i, bool c, float[P, Q] s)
            => (bool go, float[R, S] t) { go = Identity(c)  t = Concat<axis = 0>(s, x) }>
    }""")
    check_in_modes(model, {"x": floats(2, 4), "start": floats(0, 1), "n": np.array(3)})


@pytest.mark.parametrize("constant", [(3,), (1, 2, 3, 4)])
@pytest.mark.parametrize(
    ("dtype", "end"), [(np.int32, 2**31 - 1), (np.int64, 2**31 - 1), (np.int64, 2**63 - 1)]
)
def test_a_backward_slice_to_the_largest_end(dtype, end, constant):
    bounds = np.array([[-2], [end], [1], [-2]], dtype)
    check_in_modes(*node_model("Slice", [floats(2, 7), *bounds], 13, constant=constant))


@pytest.mark.parametrize("constant", [(), (1, 2)])
@pytest.mark.parametrize(("weight", "transposed"), [((3, 2), 0), ((1, 2), 1)])
def test_gemm_of_a_vector(weight, transposed, constant):
    inputs = [floats(3), floats(*weight), floats(2)]
    check_in_modes(*undeclared("Gemm", inputs, 13, transA=transposed, constant=constant))


@pytest.mark.parametrize("constant", [(), (1,)])
def test_gemm_keeps_a_vector_from_opset_29(constant):
    a, b = floats(3), floats(3, 2)
    check_model(*node_model("Gemm", [a, b], 29, constant=constant), oracle=lambda *_: [a @ b])


@pytest.mark.parametrize("allowzero", [0, 1])
def test_an_empty_batch_is_flattened(allowzero):
    """onnxruntime takes this only under `allowzero`."""
    model, feeds = node_model(
        "Reshape", [floats(0, 3, 4), i64(0, -1, 2)], 14, constant=[1], allowzero=allowzero
    )
    check_in_modes(model, feeds, oracle=lambda *_: [floats(0, 6, 2)])


def test_a_scalar_input_takes_one_element_and_no_more():
    module = onnx_fx.load(parse("g (float[N] x, float s) => (float[N] y) { y = Mul(x, s) }"))
    for mode in MODES.values():
        assert mode(module)(torch.ones(2), torch.tensor([3.0])).tolist() == [3, 3]
    with pytest.raises(onnx_fx.InputError, match="'s' must have rank 0"):
        module(torch.ones(2), torch.ones(2))


_ONE_TWO = "w = Constant<value = float[2] {1, 2}>()"


@pytest.mark.parametrize(
    ("stored", "nodes"),
    [("<float[2] w = {1, 2}, float[2] w = {1, 2}>", ""), ("<float[2] w = {1, 2}>", _ONE_TWO)]
    + [("", f"{_ONE_TWO} {_ONE_TWO}"), ("<float[2] w = {5, 5}, float[2] w = {1, 2}>", "")],
)
def test_a_stored_value_defined_twice(stored, nodes):
    model = parse(f"g (float[2] x) => (float[2] y) {stored} {{ {nodes} y = Add(x, w) }}")
    if model.graph.initializer:  # the same numbers in another field
        first = model.graph.initializer[0]
        first.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(first), "w"))
    check_model(model, {"x": floats(2)})


def test_constants_of_one_name_that_differ_are_refused():
    nodes = f"{_ONE_TWO} {_ONE_TWO.replace('1,', '3,')}"
    with pytest.raises(onnx_fx.ModelError, match="'w' is defined 2 times"):
        onnx_fx.load(parse(f"g (float[2] x) => (float[2] y) {{ {nodes} y = Add(x, w) }}"))


def test_a_default_opset_that_is_not_imported_is_the_newest():
    model, feeds = node_model("Softmax", [floats(2, 3, 4)], 13)
    model.opset_import[0].CopyFrom(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    check_model(model, feeds)


@pytest.mark.parametrize("constant", [(), (1, 2)])
@pytest.mark.parametrize(("x", "scale"), [(np.float16, np.float32), (np.float32, np.float16)])
def test_an_early_layer_norm_has_the_type_of_its_scale(x, scale, constant):
    inputs = [floats(2, 8).astype(x), floats(8).astype(scale), floats(8).astype(scale)]
    check_model(*node_model("LayerNormalization", inputs, 14, constant=constant), atol=4e-3)


STEPS = np.array([0, 255, 3, 200, 7]).reshape(1, 1, 1, 5)


def _resize(x, **options):
    return node_model("Resize", [x, None, None, i64(1, 1, 1, 12)], 19, constant=[3], **options)


@pytest.mark.parametrize("dtype", [np.uint8, np.int32])
@pytest.mark.parametrize(("mode", "antialias"), [("linear", 0), ("linear", 1), ("cubic", 1)])
def test_integer_resize(dtype, mode, antialias):
    check_in_modes(*_resize(STEPS.astype(dtype), mode=mode, antialias=antialias))


@pytest.mark.parametrize("antialias", [0, 1])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint32, np.int64, np.uint64])
def test_integer_resize_saturates(dtype, antialias):
    """onnxruntime lacks these, or takes int8 for uint8. Its float32 result is the guide."""
    limits = np.iinfo(dtype)
    x = np.where(STEPS > 99, dtype(limits.max), dtype(limits.min))
    options = {"mode": "cubic", "antialias": antialias}
    (expected,) = run_onnxruntime(*_resize(x.astype(np.float32), **options))
    model, feeds = _resize(x, **options)
    (y,) = run_module(onnx_fx.load(model), feeds)
    assert expected.min() < limits.min and y.numpy().dtype == dtype
    clipped = expected.astype(float).clip(float(limits.min), float(limits.max))
    np.testing.assert_allclose(y.numpy().astype(float), clipped, atol=1 + 1e-5 * limits.max)


@pytest.mark.parametrize(
    ("name", "opset", "rest", "options"),
    [
        ("Attention", 23, [], {"q_num_heads": 2, "kv_num_heads": 2}),
        (
            "MultiHeadAttention",
            1,
            [None, np.array([[1, 0, 1], [0, 0, 0]], np.int32)],
            {"num_heads": 2, "mask_filter_value": -1e6, **MICROSOFT},
        ),
    ],
)
def test_a_float16_attention_whose_scores_and_penalty_overflow(name, opset, rest, options):
    halves = [floats(2, 3, 8, size=300).astype(np.float16) for _ in range(3)]
    model, feeds = node_model(name, halves + rest, opset, **options)
    wide = [x.astype(np.float32) for x in halves]
    (expected,) = run_onnxruntime(*node_model(name, wide + rest, opset, **options))
    assert_same(run_module(onnx_fx.load(model), feeds), [expected.astype(np.float16)], 1e-2, 1)
