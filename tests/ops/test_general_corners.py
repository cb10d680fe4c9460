"""Corners in which ONNX's general operators and torch's functions of like name disagree."""

import numpy as np
import pytest
import torch
from onnx import TensorProto

import onnx_fx
from tests.support.cases import assert_same
from tests.support.models import check_node, node_model, run_module, run_reference

MIN, MAX = -(2**63), 2**63 - 1
NAN, INF = np.nan, np.inf
f32, i32, i64, u64 = np.float32, np.int32, np.int64, np.uint64
ROW = np.arange(7, dtype=f32)
TABLE = np.arange(12, dtype=f32).reshape(3, 4)
HUGE = u64([2**64 - 1, 2**63, 2**63 - 1, 3])
EMPTY = np.zeros((2, 0), f32)

AS_ONNXRUNTIME = {
    "Compress past the end": ("Compress", [ROW[:1], np.array([True, True])], {}),
    "ReduceMean of nothing": ("ReduceMean", [EMPTY, i64([1])], {}),
    "Slice backwards to the largest end": ("Slice", [ROW, *i64([[-1], [MAX], [0], [-1]])], {}),
    "integer Div truncates": ("Div", [i32([7, -7, 7, -7]), i32([2, 2, -2, -2])], {}),
    "Div of uint64": ("Div", [HUGE, u64([3, 2**63 + 1, 2, 2])], {}),
    "Mod follows the divisor": ("Mod", [i64([7, -7, 7]), i64([-3, 3, 3])], {}),
    "fmod follows the dividend": ("Mod", [i64([7, -7]), i64([-3, 3])], {"fmod": 1}),
    "Mod of uint64": ("Mod", [HUGE, u64([10, 7, 2**64 - 1, 2])], {}),
    "Max of uint64": ("Max", [HUGE, HUGE[::-1]], {}),
    "Less of uint64": ("Less", [HUGE, HUGE[::-1]], {}),
    "BitShift of uint64": ("BitShift", [HUGE, u64([1, 63, 0, 1])], {"direction": "RIGHT"}),
    "Pow keeps an integer base": ("Pow", [i32([2, 9]), f32([3, 0.5])], {}),
    "Pow keeps a float base": ("Pow", [f32([2, -3]), i64(3)], {}),
    "Pow of a 0-d base": ("Pow", [f32(2), np.float64([3, 0.5])], {}),
    "ReduceSum keeps int32": ("ReduceSum", [i32([1, 2])], {}),
    "CumSum keeps int32": ("CumSum", [i32([1, 2, 4]), i32(-1)], {"exclusive": 1, "reverse": 1}),
    "integer ReduceMean truncates": ("ReduceMean", [i32([-1, -2, -2])], {}),
    "an axis listed twice": ("ReduceSum", [TABLE, i64([1, -1])], {}),
    "ReduceMax of nothing": ("ReduceMax", [EMPTY, i64([1])], {}),
    "Pad with a large integer": ("Pad", [i64([1]), i64([1, 1]), i64(2**53 + 1)], {}),
    "Pad wraps more than once": ("Pad", [ROW[:2], i64([5, 5])], {"mode": "wrap"}),
    "Gather with a 0-d index": ("Gather", [TABLE, i64(-1)], {"axis": 1}),
    "Gather with negative indices": ("Gather", [TABLE, i32([[-4], [3]])], {"axis": -1}),
    "Gather with no indices": ("Gather", [TABLE, i64([])], {}),
    "GatherElements from the end": ("GatherElements", [TABLE, i64([[-1, -3]])], {}),
    "ScatterElements from the end": ("ScatterElements", [ROW, i64([-1]), f32([9])], {}),
    "ScatterND adds duplicates": (
        "ScatterND",
        [ROW, i64([[1], [1], [-6]]), f32([1, 2, 4])],
        {"reduction": "add"},
    ),
    "OneHot out of range": ("OneHot", [i64([3, -4, -1]), i64(3), f32([0, 1])], {}),
    "Slice backwards from before": ("Slice", [ROW, *i64([[-20], [MIN], [0], [-1]])], {}),
    "Slice with the largest step": ("Slice", [ROW, *i64([[1], [MAX], [0], [MAX]])], {}),
    "Reshape copies a zero": ("Reshape", [TABLE, i64([0, 2, -1])], {}),
    "Reshape allows a zero": ("Reshape", [EMPTY, i64([0, 5])], {"allowzero": 1}),
    "Expand both ways": ("Expand", [TABLE[:, :1], i64([2, 1, 5])], {}),
    "Expand to fewer axes": ("Expand", [TABLE, i64([1])], {}),
    "Flatten at the front": ("Flatten", [TABLE], {"axis": 0}),
    "Flatten at the back": ("Flatten", [EMPTY], {"axis": 2}),
    "Unsqueeze unsorted": ("Unsqueeze", [TABLE, i64([-1, 0, 2])], {}),
    "Squeeze with empty axes": ("Squeeze", [TABLE[:1], i64([])], {}),
    "Split unevenly": ("Split", [ROW], {"outputs": 3, "num_outputs": 3}),
    "Split into an empty part": ("Split", [ROW, i64([0, 7])], {"outputs": 2}),
    "empty Range": ("Range", [i64(5), i64(2), i64(1)], {}),
    "Range downwards": ("Range", [np.int16(5), np.int16(-2), np.int16(-3)], {}),
    "Range of floats": ("Range", [f32(0.5), f32(2), f32(0.4)], {}),
    "Range of whole floats": ("Range", [np.float64(1), np.float64(8), np.float64(3)], {}),
    "TopK ties": ("TopK", [f32([0, 1, 1, 0, 1, 1, 1, 0, 1]), i64([3])], {"outputs": 2}),
    "TopK of the smallest": ("TopK", [f32([1, 0, 0]), i64([1])], {"outputs": 2, "largest": 0}),
    "ArgMax ties": ("ArgMax", [f32([1, 2, 2, 0])], {"select_last_index": 1}),
    "Unique in order of appearance": ("Unique", [f32([2, 1, 2, 0])], {"outputs": 4, "sorted": 0}),
    "PRelu broadcasts from the right": ("PRelu", [-TABLE[None, :, :3], f32([1, 2, 3])], {}),
    "Clip without bounds": ("Clip", [ROW], {}),
    "Clip with crossed bounds": ("Clip", [ROW, f32(4), f32(2)], {}),
    "Clip from above": ("Clip", [i64([1, 5]), None, i64(2)], {}),
    "Cast wraps integers": ("Cast", [i64([200, 2**40 + 1])], {"to": TensorProto.INT8}),
    "Cast to bool": ("Cast", [f32([NAN, -0.0, 0.5])], {"to": TensorProto.BOOL}),
    "LogSoftmax with a mask": ("LogSoftmax", [f32([[0, -INF, -3], [5, 5, -INF]])], {}),
}

AS_REFERENCE = {
    "Sign of NaN": ("Sign", [f32([NAN, -2, 0])], {}),
    "ReduceMax of NaN": ("ReduceMax", [f32([1, NAN, 2])], {}),
    "ReduceMin of no integers": ("ReduceMin", [EMPTY.astype(i32), i64([1])], {}),
    "no axes, but squares": ("ReduceSumSquare", [-ROW, i64([])], {"noop_with_empty_axes": 1}),
    "no axes, but magnitudes": ("ReduceL1", [-ROW], {"noop_with_empty_axes": 1}),
    "Cast saturates": ("Cast", [f32([1e6, -INF])], {"to": TensorProto.FLOAT8E5M2}),
    "Pad crops into the other border": ("Pad", [ROW[:3], i64([-4, 3]), f32(9)], {}),
}

REFUSED = {
    "Div by zero": ("Div", [i64([1]), i64([0])], {}),
    "Mod by zero": ("Mod", [i64([1]), i64([0])], {}),
    "Squeeze of a longer axis": ("Squeeze", [TABLE, i64([0])], {}),
    "Slice with step 0": ("Slice", [ROW, *i64([[0], [3], [0], [0]])], {}),
    "Slice of a missing axis": ("Slice", [ROW, *i64([[0], [3], [-2]])], {}),
    "Slice with spare ends": ("Slice", [TABLE, i64([0]), i64([1, 1])], {}),
    "Gather from a missing axis": ("Gather", [TABLE, i64([0])], {"axis": -3}),
    "Unsqueeze beyond the rank": ("Unsqueeze", [ROW, i64([0, -4])], {}),
    "Flatten beyond the rank": ("Flatten", [TABLE], {"axis": 3}),
    "Reduce of a missing axis": ("ReduceSum", [TABLE, i64([2])], {}),
    "Range with step 0": ("Range", [i64(0), i64(3), i64(0)], {}),
    "TopK of too many": ("TopK", [ROW, i64([8])], {"outputs": 2}),
    "Split into wrong sizes": ("Split", [ROW, i64([3, 3])], {"outputs": 2}),
    "ReverseSequence past the end": ("ReverseSequence", [TABLE, i64([1, 1, 1, 4])], {}),
    **{
        f"{name} at {index}{'' if shape else ', 0-d'}": (
            name,
            [data, np.full(shape, index), *rest],
            {},
        )
        for index in (3, -4)
        for name, data, shape, rest in [
            ("Gather", TABLE, (), []),
            ("Gather", TABLE, (2,), []),
            ("GatherElements", TABLE, (1, 4), []),
            ("GatherND", TABLE, (1, 1), []),
            ("ScatterElements", TABLE, (1, 4), [TABLE[:1]]),
            ("ScatterND", TABLE, (1, 1), [TABLE[:1]]),
        ]
    },
    "ScatterND into the next row": (
        "ScatterND",
        [TABLE, i64([[0, 4]]), f32([1])],
        {"reduction": "mul"},
    ),
}

# Which inputs are initializers: each choice takes another way through the conversion.
forms = pytest.mark.parametrize(
    "constant", [(), range(1, 5), range(5)], ids=["computed", "operands", "folded"]
)


@forms
@pytest.mark.parametrize("corner", AS_ONNXRUNTIME)
def test_as_onnxruntime(corner, constant):
    name, inputs, options = AS_ONNXRUNTIME[corner]
    check_node(name, inputs, 21, constant=constant, **options)


@forms
@pytest.mark.parametrize("corner", AS_REFERENCE)
def test_as_reference(corner, constant):
    name, inputs, options = AS_REFERENCE[corner]
    check_node(name, inputs, 21, oracle=run_reference, constant=constant, **options)


@forms
@pytest.mark.parametrize("corner", REFUSED)
def test_raises(corner, constant):
    name, inputs, options = REFUSED[corner]
    model, feeds = node_model(name, inputs, 21, constant=constant, **options)
    with pytest.raises((onnx_fx.Error, IndexError, ValueError, RuntimeError)):
        run_module(onnx_fx.load(model), feeds)


@forms
@pytest.mark.parametrize("dtype", [i32, i64])
def test_smallest_integer_over_minus_one_wraps(dtype, constant):
    smallest = dtype([np.iinfo(dtype).min])
    model, feeds = node_model("Div", [smallest, dtype([-1])], 21, constant=constant)
    assert_same(run_module(onnx_fx.load(model), feeds), [smallest])


@pytest.mark.parametrize("name", ["LogSoftmax", "Gelu", "Softmax", "ReduceL2", "Softsign"])
def test_gradient(name):
    x = torch.tensor([[0.0, -4.0, -6.0], [1.0, 1.0, 0.5]], dtype=torch.float64, requires_grad=True)
    module = onnx_fx.load(node_model(name, [x.detach().numpy()], 21)[0])
    assert torch.autograd.gradcheck(module, x, atol=1e-5)
