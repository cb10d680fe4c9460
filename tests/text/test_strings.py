"""Tensors of strings in the operators that were not made for them, eagerly and compiled."""

import copy
import pickle

import numpy as np
import pytest
import torch
from onnx import TensorProto

import onnx_fx
from tests.support.cases import as_outputs, assert_same, to_torch
from tests.support.ml import strings
from tests.support.models import (
    check_model,
    check_node,
    node_model,
    parse,
    run_onnxruntime,
)


def ints(*items):
    return np.array(items, np.int64)


GRID = strings([["pear", "", "äpfel"], ["fig", "pear", "a b"]])
MOVES = {
    "Identity": ([GRID], {}),
    "Reshape": ([GRID, ints(3, -1)], {}),
    "Flatten": ([GRID], {"axis": 0}),
    "Concat": ([GRID, GRID[:1]], {"axis": 0}),
    "Gather": ([GRID[0], np.array(-1)], {}),
    "GatherElements": ([GRID, ints([1, 0, 1])], {}),
    "GatherND": ([GRID, ints([1, 2], [0, 0])], {}),
    "Slice": ([GRID, ints(-1), ints(-9), ints(1), ints(-1)], {}),
    "Squeeze": ([GRID[:1], ints(0)], {}),
    "Unsqueeze": ([GRID, ints(1)], {}),
    "Where": ([np.array([True, False, True]), GRID, strings("none")], {}),
    "Equal": ([GRID, strings("pear")], {}),
    "Shape": ([GRID], {"start": 1}),
    "Size": ([GRID], {}),
    "Expand": ([GRID[:, :1], ints(2, 1, 2)], {}),
    "Tile": ([GRID, ints(2, 1)], {}),
    "Split": ([GRID, ints(1, 2)], {"axis": 1, "outputs": 2}),
    "Transpose": ([GRID], {}),
    "Unique": ([GRID], {"outputs": 4}),
    "Compress": ([GRID, np.array([False, True, True])], {"axis": 1}),
    "ScatterElements": ([GRID, ints([1, 0, 1]), strings([["x", "y", "z"]])], {}),
    "ScatterND": ([GRID, ints([1, 2]), strings(["x"])], {}),
    "OneHot": ([ints(0, 2), np.array(3), strings(["no", "yes"])], {}),
    "CastLike": ([ints(3, -4), GRID], {}),
}


@pytest.mark.parametrize("constant", [(), (0,), (1, 2, 3, 4)])
@pytest.mark.parametrize("op_type", MOVES)
def test_operator(op_type, constant):
    inputs, options = MOVES[op_type]
    check_node(op_type, inputs, 21, constant=constant, **options)


def test_padding_is_the_empty_string():
    model, feeds = node_model("Pad", [GRID[0], ints(1, 0)], 21)
    check_model(model, feeds, lambda *_: [strings(["", *GRID[0]])])


@pytest.mark.parametrize(
    ("x", "to"),
    [
        (strings(["1e-3", "-INF", "+inf", "NaN", "314.15926"]), TensorProto.FLOAT),
        (strings(["0.1", "1E8"]), TensorProto.DOUBLE),
        (strings(["9007199254740993", "-7", "100.5"]), TensorProto.INT64),
        (strings(["18446744073709551615"]), TensorProto.UINT64),
        (strings([["0", "2"]]), TensorProto.BOOL),
        (GRID, TensorProto.STRING),
        (np.array([0.1, 3, 1e20, np.nan, -np.inf, 1 / 3], np.float32), TensorProto.STRING),
        (np.array([[0.1, 1 / 3]], np.float16), TensorProto.STRING),
        (np.array(-(2**62) - 1), TensorProto.STRING),
        (np.array([True, False]), TensorProto.STRING),
    ],
)
def test_cast(x, to):
    check_node("Cast", [x], 21, to=to)


def test_arithmetic_on_strings_is_refused():
    model, _ = node_model("ScatterND", MOVES["ScatterND"][0], 21, reduction="add")
    with pytest.raises(onnx_fx.UnsupportedError, match="'add' is not defined on strings"):
        onnx_fx.load(model)


@pytest.mark.parametrize("dtype", [object, str, bytes])
def test_any_array_of_strings_is_taken_and_a_plain_one_returned(dtype):
    result = onnx_fx.load(node_model("Transpose", [GRID], 21)[0])(np.array([["a", "bc"]], dtype))
    assert (type(result), result.dtype, result.tolist()) == (np.ndarray, object, [["a"], ["bc"]])


def test_a_returned_constant_is_not_the_models_own():
    module = onnx_fx.load(node_model("Identity", [GRID], 21, constant=(0,))[0])
    module()[0, 0] = "changed"
    assert_same(module(), GRID)


CONTROL = {
    "sequence": """g (string[N] words, bool flag) => (string[M] y, int64 n, seq(string[K]) s) {
        parts = SplitToSequence(words)
        s = SequenceInsert(parts, words)
        n = SequenceLength(s)
        y = ConcatFromSequence<axis = 0>(s)
    }""",
    "if": """g (string[N] words, bool flag) => (string[M] y) {
        y = If(flag) <
            then_branch = t () => (string[M] a) { a = Concat<axis = 0>(words, words) },
            else_branch = e () => (string[M] b) { b = Constant<value = string[1] {"none"}>() }>
    }""",
    "loop": """g (string[N] words, bool flag) => (string[M] y, string[K] rows) {
        n = Size(words)
        y, rows = Loop(n, flag, words) <body = b (int64 i, bool c, string[L] kept)
            => (bool go, string[P] more, string row) {
            go = Identity(c)
            row = Gather(words, i)
            more = Concat<axis = 0>(kept, words)
        }>
    }""",
    "scan": """g (string[N] words, bool flag) => (string[N] y) {
        y = Scan(words) <num_scan_inputs = 1, scan_input_directions = [1],
            body = b (string word) => (string row) { row = Where(flag, word, word) }>
    }""",
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", CONTROL)
def test_control_flow(name, compiled):
    model = parse(CONTROL[name])
    module = onnx_fx.load(model)
    run = torch.compile(module, backend="aot_eager") if compiled else module
    for words, flag in [(GRID[0], True), (GRID[1, :2], True), (GRID[1], False)]:
        feeds = [words, np.array(flag)]
        assert_same(as_outputs(run(*to_torch(feeds))), run_onnxruntime(model, feeds))


MIXED = """g (string[N] words, float[N] x) => (float[N] y, string[N] names) {
    shifted = Sin(x)
    other = Constant<value = string[1] {"fig"}>()
    kept = Equal(words, other)
    ids = ai.onnx.ml.CategoryMapper<cats_strings = ["pear", "fig"], cats_int64s = [4, 9]>(words)
    numbers = Cast<to = 1>(ids)
    y = Where(kept, shifted, numbers)
    names = ai.onnx.ml.CategoryMapper<cats_strings = ["four"], cats_int64s = [4]>(ids)
}"""


def test_the_numbers_around_strings_are_compiled_once_for_all_strings():
    graphs = []
    model = parse(MIXED, 19)
    compiled = torch.compile(onnx_fx.load(model), backend=lambda g, _: graphs.append(g) or g)
    counts = []
    for words in (GRID[0], GRID[1], GRID[1, ::-1].astype(str)):
        feeds = [words, np.arange(3, dtype=np.float32)]
        expected = run_onnxruntime(model, feeds)
        assert_same(as_outputs(compiled(words, torch.from_numpy(feeds[1]))), expected)
        counts.append(len(graphs))
    assert counts[0] == counts[-1]
    assert {torch.sin, torch.where} <= {node.target for g in graphs for node in g.graph.nodes}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_works(duplicate):
    model, feeds = parse(MIXED, 19), [GRID[1], np.arange(3, dtype=np.float32)]
    results = duplicate(onnx_fx.load(model))(*to_torch(feeds))
    assert_same(as_outputs(results), run_onnxruntime(model, feeds))


def test_numbers_from_strings_follow_the_module():
    text = """g (string[N] words) => (bool[N] same, float[N] number, int64[N] id, int64[1] shape) {
        same = Equal(words, words)
        number = Cast<to = 1>(words)
        id = ai.onnx.ml.CategoryMapper<cats_strings = ["1"], cats_int64s = [4]>(words)
        shape = Shape(words)
    }"""
    results = onnx_fx.load(parse(text, 19)).to("meta", torch.float64)(strings(["1", "2"]))
    assert [result.device.type for result in results] == ["meta"] * 4
    assert results[1].dtype == torch.float64
