"""Exporters' ways to spell a loop become one form, and keep their meaning."""

import itertools

import numpy as np
import pytest
import torch

import onnx_fx
from onnx_fx.ops import sequence
from tests.support.cases import assert_same, model_path
from tests.support.loop_models import floats
from tests.support.loops import loops_of
from tests.support.models import check_model, parse, run_module, run_onnxruntime


def _is_counted(loop):
    return loop.body.graph.output_node().args[0][0] is True


def _targets(module):
    graphs = [child.graph for child in module.modules() if isinstance(child, torch.fx.GraphModule)]
    return [node.target for graph in graphs for node in graph.nodes]


def _counting(comparison, step, kind, cast, first):
    """Without `first`, the counter starts at an input."""
    given, stored = (
        (f"{kind} first,", "") if first is None else ("", f", {kind} first = {{{first}}}")
    )
    operands = "low = Cast<to = 1>(j)  high = Cast<to = 1>(limit)" if cast else ""
    return parse(f"""
        g ({given} {kind} limit, bool start) => ({kind} last, {kind}[T] seen)
        <{kind} by = {{{step}}}, int64 most = {{20}} {stored}> {{
          last, seen = Loop(most, start, first) <body = step (int64 t, bool on, {kind} i)
              => (bool go, {kind} j, {kind} row) {{
            j = Add(i, by)  row = Identity(i)  {operands}
            go = {comparison}({"low, high" if cast else "j, limit"})
          }}>
        }}""")


@pytest.mark.parametrize(("kind", "cast"), [("int64", False), ("int32", True)])
@pytest.mark.parametrize(
    ("comparison", "step"),
    [("Less", 1), ("Less", 3), ("LessOrEqual", 2), ("Greater", -1), ("GreaterOrEqual", -3)],
)
def test_a_counter_compared_with_a_limit_is_a_trip_count(comparison, step, kind, cast):
    for first in (-7, 0, 5):
        model = _counting(comparison, step, kind, cast, first)
        module = onnx_fx.load(model)
        assert _is_counted(*loops_of(module))
        for limit, start in itertools.product([-8, -1, 0, 6], [True, False]):
            inputs = [np.array(limit, kind), np.array(start)]
            assert_same(run_module(module, inputs), run_onnxruntime(model, inputs))


@pytest.mark.parametrize("is_input", [False, True])
@pytest.mark.parametrize(
    ("comparison", "step", "kind", "cast", "first", "limit"),
    [
        pytest.param("Less", 2, "int32", False, 2**31 - 4, 2**31 - 1, id="int32 wraps"),
        pytest.param("Greater", -2, "int32", False, 3 - 2**31, -(2**31), id="int32 wraps down"),
        pytest.param("Less", 1, "int32", True, 2**26, 2**26 + 7, id="floats round"),
        pytest.param("LessOrEqual", 1, "int64", True, 2**26, 2**26 + 1, id="floats tie"),
        pytest.param("Less", 1, "int64", False, 2**62, 2**62 + 5, id="large"),
        pytest.param("Greater", -1, "int64", False, -(2**62), -(2**62) - 5, id="large down"),
        pytest.param("LessOrEqual", 3, "int64", False, -5, 2**63 - 1, id="no limit"),
        pytest.param("Greater", -3, "int64", False, 5, -(2**63), id="no limit down"),
        pytest.param("Less", 1, "int64", False, 2**62, -(2**63), id="far past the limit"),
    ],
)
def test_a_counter_at_the_edge_of_its_type(comparison, step, kind, cast, first, limit, is_input):
    model = _counting(comparison, step, kind, cast, None if is_input else first)
    inputs = [np.array(first, kind)] * is_input + [np.array(limit, kind), np.array(True)]
    check_model(model, inputs)


def test_an_int64_counter_may_start_at_an_input():
    assert _is_counted(*loops_of(onnx_fx.load(_counting("Less", 1, "int64", False, None))))


def test_a_limit_that_is_cast_to_int32_loses_its_high_bits():
    model = parse("""
        g (int64 limit) => (int32 last) <int32 first = {0}, int32 one = {1}, int64 most = {9}> {
          last = Loop(most, , first) <body = step (int64 t, bool on, int32 i) => (bool go, int32 j)
          {
            j = Add(i, one)  low = Cast<to = 6>(limit)  go = Less(j, low)
          }>
        }""")
    check_model(model, [np.array(2**32 + 3)])


@pytest.mark.parametrize(
    "case",
    [
        "torchscript_lstm_cell_loop",
        "torchscript_nested_loops_if",
        "tf2onnx_custom_cell_rnn",
        "tf2onnx_masked_bigru",
        "tf2onnx_scan_returns",
    ],
)
def test_exporters_counted_loops_are_recognised(case):
    assert all(map(_is_counted, loops_of(onnx_fx.load(model_path(f"exported/{case}")))))


def test_weights_that_are_carried_unchanged_are_no_state():
    (loop,) = loops_of(onnx_fx.load(model_path("exported/tf2onnx_custom_cell_rnn")))
    go_on, state, row = loop.body.graph.output_node().args[0]
    assert state is row


_APPENDS = """
    g (float[T, 2] x, seq(float[2]) given) => (seq(float[2]) rows, int64 length)
    <float zero = {0}> {
      steps = Shape<end = 1>(x)
      rows = Loop(steps, , given) <body = step (int64 t, bool on, seq(float[2]) before)
          => (bool go, seq(float[2]) after) {
        go = Identity(on)  xt = Gather(x, t)  %s
      }>
      length = SequenceLength(given)
    }"""
_READS_LAST = "end = SequenceLength(before)  back = Sub(end, end)  head = SequenceAt(before, back)"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("after = SequenceInsert(before, xt)", sequence.extend),
        (
            f"{_READS_LAST}  row = Add(head, xt)  after = SequenceInsert(before, row, back)",
            sequence.insert_in_place,
        ),
        (
            """total = ReduceSum<keepdims = 0>(xt)  keep = Greater(total, zero)
            after = If(keep) <
              then_branch = a () => (seq(float[2]) more) { more = SequenceInsert(before, xt) },
              else_branch = b () => (seq(float[2]) same) { same = Identity(before) }>""",
            sequence.insert_in_place,
        ),
        (
            """total = ReduceSum<keepdims = 0>(xt)  keep = Greater(total, zero)
            longer = SequenceInsert(before, xt)
            after = If(keep) <
              then_branch = a () => (seq(float[2]) more) { more = Identity(longer) },
              else_branch = b () => (seq(float[2]) same) { same = Identity(before) }>""",
            sequence.insert,
        ),
        (
            """longer = SequenceInsert(before, xt)  stale = ConcatFromSequence<axis = 0>(before)
            scale = ReduceSum<keepdims = 0>(stale)  row = Mul(xt, scale)
            after = SequenceInsert(longer, row)""",
            sequence.insert,
        ),
    ],
)
def test_a_list_is_copied_at_each_step_only_if_the_old_one_is_read(body, expected):
    model, inputs = parse(_APPENDS % body), [floats(5, 2), [floats(2)]]
    module = onnx_fx.load(model)
    ways = {sequence.extend, sequence.insert_in_place, sequence.insert}
    assert ways.intersection(_targets(module)) == {expected}
    assert_same(run_module(module, inputs), run_onnxruntime(model, inputs))


@pytest.mark.parametrize("case", ["dynamo_lstm_decomposed", "handmade_lstm_split_keepdims0"])
def test_a_split_that_is_read_at_constant_positions_is_no_sequence(case):
    targets = _targets(onnx_fx.load(model_path(f"exported/{case}")))
    assert not {sequence.at, sequence.split_evenly}.intersection(targets)
