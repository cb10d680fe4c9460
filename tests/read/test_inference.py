"""Types are inferred wherever they can be, and shapes hold for every call."""

import numpy as np
import pytest
import torch
from onnx_ir import DataType

import onnx_fx
from onnx_fx.common import graphs
from onnx_fx.frontend.read import read
from tests.support.cases import CASES, data_sets, model_path
from tests.support.models import check_model, parse


def values(text, opset=18):
    graph = read(parse(text, opset), None)[1].graph
    return {value.name: value for node in graphs.all_nodes(graph) for value in node.outputs}


def sizes(value):
    return value.shape and [n if isinstance(n, int) else None for n in value.shape]


@pytest.mark.parametrize("case", CASES)
def test_what_is_inferred_is_true(case):
    graph = read(model_path(case), None)[1].graph
    nodes = graphs.all_nodes(graph)
    assert [v.name for node in nodes for v in node.outputs if v.uses() and v.type is None] == []
    for _, outputs in data_sets(case):
        for value, array in zip(graph.outputs, outputs):
            if isinstance(array, np.ndarray) and value.shape is not None:
                assert value.dtype == DataType.from_numpy(array.dtype)
                assert all(n in (None, m) for n, m in zip(sizes(value), array.shape, strict=True))


def test_sizes_come_from_weights_and_not_from_declarations():
    found = values("""g(float[4, 2] x) => (float[4, 9] y)
        <float[2, 3] w = {1, 2, 3, 4, 5, 6}, double[7] t> { t = MatMul(x, w)  y = Relu(t) }""")
    assert sizes(found["t"]) == sizes(found["y"]) == [None, 3]
    assert found["t"].dtype == DataType.FLOAT


def test_a_wrong_declared_shape_changes_no_result():
    model = parse("""g(float[2, 3, 4] x) => (int64[1] y) <float[2] t, int64[1] s> {
        t = Relu(x)  s = Shape <start = 0, end = 2> (t)  y = Identity(s) }""")
    assert onnx_fx.load(model)(torch.zeros(5, 6, 7)).tolist() == [5, 6]


def test_declared_types_carry_on_after_an_unknown_operator():
    found = values("g(float[2] x) => (y) <int32[2] t> { t = local.F(x)  y = Abs(t) }")
    assert (found["y"].dtype, found["y"].shape) == (DataType.INT32, None)


def test_types_resume_after_an_undeclared_value():
    found = values("""g(float[2] x) => (a, b, c) {
        t = local.F(x)  a = Add(t, x)  b = Shape(t)  c = Cast <to = 6> (t) }""")
    assert [found[name].dtype.name for name in "abc"] == ["FLOAT", "INT64", "INT32"]


def test_a_computed_shape_gives_the_rank():
    found = values("g(float[2] x, float[1, 2] z) => (y) { s = Shape(z)  y = Reshape(x, s) }", 11)
    assert sizes(found["y"]) == [None, None]


def test_an_impossible_branch_does_not_stop_a_model():
    model = parse("""g(float[2] x, bool c) => (y) <int64[1] axis = {5}> { y = If(c) <
        then_branch = t() => (r) { r = Squeeze(x, axis) },
        else_branch = e() => (o) { o = Neg(x) }> }""")
    assert onnx_fx.load(model)(torch.ones(2), torch.tensor(False)).tolist() == [-1, -1]


def test_carried_values_lose_what_a_trip_changes():
    found = values("""g(int64 n) => (a, b, c) <float[1, 2] w = {1, 2}, int64[1] axis = {0}> {
        a, b, c = Loop(n, "", w, w, w) <body = body(i, go, float[1, 2] p, float[1, 2] q, r)
            => (go, same, longer, deeper) {
            same = Neg(p)  longer = Concat <axis = 0> (q, q)  deeper = Unsqueeze(r, axis) }> }""")
    assert [sizes(found[name]) for name in "abc"] == [[1, 2], [None, 2], None]


def test_rows_of_a_loop_without_trips_have_the_expected_shape():
    model = parse("""g(int64 n, float[2, 3] x) => (y) { y = Loop(n, "")
        <body = body(int64 i, bool c) => (bool d, row) { d = Identity(c)  row = Neg(x) }> }""")
    check_model(model, {"n": np.array(0), "x": np.ones((2, 3), np.float32)})
