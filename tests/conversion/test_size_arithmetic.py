"""Arithmetic on sizes gives what the same operators give on tensors, and stays in integers.

Each program computes `y` from `s`, the shape of its input. The oracle is onnxruntime.
"""

import ast

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import onnx_fx
from onnx_fx.ops import sizes
from tests.support.cases import assert_same
from tests.support.models import IR_VERSION, run_module, run_onnxruntime

SHAPES = [(3, 7, 5), (6, 2, 9), (1, 4, 0), (70001, 50000, 0)]
NAMES = {
    # Sizes as 0-d values, and the shape as a list whose length the conversion does not know.
    "a": "Gather(s, 0)",
    "b": "Gather(s, 1)",
    "c": "Gather(s, -1)",
    "v": "Concat(Unsqueeze(a, [0]), Gather(s, [1]), [-4], axis=0)",
    "fa": "Cast(a, to=FLOAT)",
    "fb": "Cast(b, to=FLOAT)",
    "ia": "Cast(a, to=INT32)",
    "ib": "Cast(b, to=INT32)",
}

IN_INTEGERS = [
    *(
        f"{name}({left}, {right})"
        for name in ("Div", "Mod")
        for left, right in [
            ("Sub(c, b)", "a"),
            ("b", "Neg(a)"),
            ("Neg(b)", "-2"),
            ("v", "[3]"),
            ("Sub(s, 6)", "[2, -2, 4]"),
        ]
    ),
    "Abs(Sub(a, b))",
    "Max(a, [4, 5], b)",
    "Min(v, 2)",
    "Max(s, [4])",
    "Clip(b, 3, a)",
    "Add(a, [[1], [2]])",
    "Where(Less(a, b), v, 0)",
    "Where(Greater(s, 4), s, -1)",
    "Where(Equal(s, Mul(ConstantOfShape(Shape(s), value=[1]), 3)), 1, s)",
    "Cast(Xor(Not(Equal(a, 3)), Or(GreaterOrEqual(b, 7), LessOrEqual(c, 0))), to=INT64)",
    "Cast(And(Cast(c, to=BOOL), Less(a, b)), to=INT32)",
    # Overflow
    "Mul(ia, ib)",
    "Div(Mul(Mul(Mul(ia, i32(30011)), i32(30011)), ib), i32(7))",
    "Add(ia, i32(2147483644))",
    "Cast(Mul(Mul(a, b), 1000), to=INT32)",
    "Cast(Concat(Unsqueeze(a, [0]), [9223372036854775807], axis=0), to=INT32)",
    "Add(a, 9223372036854775805)",
    "Mod(Mul(Mul(Mul(Mul(a, b), a), b), 1000003), 97)",
    # Floats
    "Cast(Floor(Div(fb, fa)), to=INT64)",
    "Cast(Ceil(Div(Neg(fb), fa)), to=INT64)",
    "Cast(Ceil(Div(fb, Neg(fa))), to=INT64)",
    "Cast(Div(Sub(fa, fb), 2.0), to=INT64)",
    "Cast(Floor(Add(Div(Sub(fb, 3.0), 2.0), 1.0)), to=INT64)",
    "Cast(Sub(1.0, Div(fb, fa)), to=INT32)",
    "Cast(Mul(fb, 0.75), to=INT64)",
    "Cast(Floor(Mul(Cast(Slice(s, [1], [99]), to=FLOAT), 1.5)), to=INT64)",
    "CastLike(Mul(fb, [2.0]), s)",
    # Moving
    "Slice(s, [1], [9223372036854775807])",
    "Slice(s, [-2], [-1])",
    "Slice(s, [-9], [2])",
    "Slice(s, [2], [1])",
    "Slice(s, [1], [7])",
    "Slice(v, [-1], [-9], [0], [-1])",
    "Shape(x, start=-2)",
    "Shape(x, start=-9, end=-1)",
    "Squeeze(Slice(s, [1], [2]), [0])",
    "Reshape(Slice(s, [1], [2]), empty)",
    "Transpose(Reshape(Concat(s, [1], axis=0), [2, 2]))",
    "Gather(s, [[2, 0], [-2, 1]])",
    "Gather(s, Mod(a, 3))",
    "Gather(s, empty)",
    "Split(s, [1, 2], take=1, outputs=2)",
    "Split(s, num_outputs=3, take=1, outputs=3)",
    "Split(s, num_outputs=2, take=1, outputs=2)",
    "Tile(v, [2])",
    "ReduceProd(s)",
    "ReduceProd(v, [0], keepdims=0)",
    "ReduceSum(v)",
    "ReduceMin(v, keepdims=0)",
    "Size(x)",
    "Size(s)",
    "Shape(a)",
]

WITH_TENSORS = [
    "Mod(Neg(b), a, fmod=1)",
    "Mul(ia, i32(1103515245))",
    "Mul(Cast(s, to=INT32), i32(1103515245))",
    "Cast(Mul(s, 1103515245), to=INT32)",
    "Cast(Mul(fb, 0.1), to=INT64)",
    "Cast(Mul(Mul(fa, 1001.0), 1001.0), to=INT64)",
    "Cast(Add(fa, 16777216.0), to=INT64)",
    "Div(fb, fa)",
    "Div(1.0, Concat(Unsqueeze(fa, [0]), [-0.0], axis=0))",
    "Cast(a, to=INT8)",
    "Pow(c, 2)",
    "ReduceProd(v, empty, noop_with_empty_axes=1)",
    "Range(c, Min(b, 9), 2)",
    "Range(Min(fb, 9.0), 1.0, -2.0)",
    "Range(ia, i32(0), i32(1))",
    "Mul(Range(0, 3, 1), a)",
    "Sub(a, Range(0, c, 1))",
    "Less(b, Range(0, c, 1))",
    "Slice(Range(0, 9, 1), Unsqueeze(Neg(a), [0]), Unsqueeze(b, [0]))",
]


class _Builder:
    """Nodes from nested calls. A literal is int64 or float32, and `i32(n)` is int32."""

    def __init__(self):
        self.nodes = [helper.make_node("Shape", ["x"], ["s"])]

    def _emit(self, op_type, inputs, outputs=1, take=0, **attributes):
        names = [f"t{len(self.nodes)}_{i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, names, **attributes))
        return names[take]

    def _tensor(self, tree):
        array = np.array(ast.literal_eval(tree))
        return numpy_helper.from_array(array.astype("f") if array.dtype.kind == "f" else array)

    def _attribute(self, keyword):
        if keyword.arg == "to":
            return getattr(TensorProto, keyword.value.id)
        return (self._tensor if keyword.arg == "value" else ast.literal_eval)(keyword.value)

    def build(self, tree):
        match tree:
            case ast.Name("x" | "s" as name):
                return name
            case ast.Name("empty"):
                return self._emit("Constant", [], value=numpy_helper.from_array(np.int64([])))
            case ast.Name(name):
                return self.build(ast.parse(NAMES[name], mode="eval").body)
            case ast.Call(ast.Name("i32"), [number]):
                return self._emit("Cast", [self.build(number)], to=TensorProto.INT32)
            case ast.Call(ast.Name(op_type), operands, keywords):
                attributes = {keyword.arg: self._attribute(keyword) for keyword in keywords}
                return self._emit(op_type, list(map(self.build, operands)), **attributes)
        return self._emit("Constant", [], value=self._tensor(tree))


def _model(programs, rank=3):
    builder = _Builder()
    results = [builder.build(ast.parse(program, mode="eval").body) for program in programs]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, rank and [None] * rank)
    graph = helper.make_graph(
        builder.nodes, "g", [x], map(helper.make_empty_tensor_value_info, results)
    )
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=IR_VERSION
    )


def _check(run, model: onnx.ModelProto, shapes=SHAPES):
    for shape in shapes:
        feeds = {"x": np.zeros(shape, np.float32)}
        assert_same(run_module(run, feeds), run_onnxruntime(model, feeds), rtol=1e-6, atol=0)


@pytest.mark.parametrize("rank", [3, None], ids=["rank declared", "rank unknown"])
@pytest.mark.parametrize("program", IN_INTEGERS + WITH_TENSORS)
def test_result(program, rank):
    model = _model([program], rank)
    _check(onnx_fx.load(model), model)


@pytest.mark.parametrize("program", IN_INTEGERS)
def test_no_tensor_is_read_to_use_the_result_as_a_shape(program):
    module = onnx_fx.load(_model([f"Reshape(x, Reshape(Cast({program}, to=INT64), [-1]))"]))
    assert sizes.read_ints not in [node.target for node in module.graph.nodes]


def test_scripted():
    model = _model(IN_INTEGERS + WITH_TENSORS)
    _check(torch.jit.script(onnx_fx.load(model)), model)


def test_compiled_with_symbolic_sizes():
    model = _model(IN_INTEGERS + WITH_TENSORS)
    compiled = torch.compile(onnx_fx.load(model), backend="eager", fullgraph=True, dynamic=True)
    _check(compiled, model, [SHAPES[0], SHAPES[-1]])


@pytest.mark.parametrize(
    "program",
    ["Gather(s, 3)", "Gather(s, [-4])", "Gather(v, 3)", "Squeeze(s, [0])", "Div(a, Sub(b, b))"]
    + ["Reshape(s, [2])", "Add(s, [1, 2])", "Split(s, [1, 1], outputs=2)"],
)
def test_invalid_program_raises(program):
    with pytest.raises((onnx_fx.Error, IndexError, ValueError, RuntimeError, ZeroDivisionError)):
        onnx_fx.load(_model([program], None))(torch.zeros(SHAPES[0]))
