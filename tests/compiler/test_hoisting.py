"""Work that is taken out of a loop gives what the loop as written gives."""

import numpy as np
import pytest
import torch

import onnx_fx
from onnx_fx.compiler import routes
from onnx_fx.compiler.routes import Route
from onnx_fx.loops.hoisting import chunks, plan
from onnx_fx.loops.hoisting.schedule import Hoist
from tests.support.cases import assert_same, to_torch
from tests.support.loop_models import LOOPS, floats
from tests.support.loops import as_written, gradients, loops_of, taking
from tests.support.models import parse, run_module, run_onnxruntime

STEPS = 40


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 1)


def _schedule_of(module):
    """What was derived from the module's first loop, once it has run."""
    return plan._KEPT_ALIVE[loops_of(module)[0].body].schedule(Hoist.CLOSED_FORMS)


def _rearranged(module, inputs):
    with taking(Route.REARRANGED):
        return run_module(module, inputs)


@pytest.mark.parametrize("name", LOOPS)
def test_long_loops_match_onnxruntime(name):
    model, inputs = LOOPS[name]
    expected = run_onnxruntime(model, inputs(STEPS))
    with routes.recording() as records:
        assert_same(run_module(onnx_fx.load(model), inputs(STEPS)), expected)
    assert Route.REARRANGED in [record.route for record in records]


@pytest.mark.parametrize(
    "name", ["masked_lstm", "torchscript_selective_scan", "torchscript_crf_viterbi", "hmm_forward"]
)
def test_gradients_are_those_of_the_loop_as_written(name):
    model, inputs = LOOPS[name]
    hoisted, written = onnx_fx.load(model), as_written(onnx_fx.load(model))
    with taking(Route.REARRANGED):
        actual = gradients(hoisted, hoisted, inputs(STEPS))
    assert_same(actual, gradients(written, written, inputs(STEPS)))


def _scan(update, kind="float"):
    return parse(f"""
        g ({kind}[T, 3] x, {kind}[3] start) => ({kind}[3] last, {kind}[3] which, {kind}[T, 3] rows)
        <{kind} one = {{1}}> {{
          last, which, count, rows = Scan(start, start, start, x) <num_scan_inputs = 1, body = step
              ({kind}[3] s, {kind}[3] i, {kind}[3] n, {kind}[3] xt)
              => ({kind}[3] s2, {kind}[3] i2, {kind}[3] n2, {kind}[3] row) {{
            {update}  n2 = Add(n, one)  row = Identity(s2)
          }}>
        }}""")


_RECORDS = [
    f"c = {comparison}({operands})  s2 = Where(c, {choices})  i2 = Where(c, n, i)"
    for comparison in ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
    for operands in ("xt, s", "s, xt")
    for choices in ("xt, s", "s, xt")
]
_OTHERS = [
    "s2 = Max(s, xt)  i2 = Min(xt, i)",
    "s2 = Add(xt, s)  i2 = Neg(s)",
    "c = Greater(xt, one)  s2 = Where(c, xt, s)  i2 = Where(c, i, n)",
]


@pytest.mark.parametrize("special", [0.0, -0.0, np.inf, -np.inf, np.nan, 0.1, 2.0**24])
@pytest.mark.parametrize("update", _RECORDS + _OTHERS)
def test_closed_forms_are_exact_with_ties_and_special_values(update, special):
    x, start = floats(STEPS, 3).round(), np.array([0, -5, 5], np.float32)
    x[[3, 17, 18], [0, 1, 2]] = special
    module, written = onnx_fx.load(_scan(update)), as_written(onnx_fx.load(_scan(update)))
    assert_same(_rearranged(module, [x, start]), run_module(written, [x, start]), rtol=0, atol=0)
    assert _schedule_of(module).core is None


@pytest.mark.parametrize("update", _RECORDS[:8])
def test_a_tie_sends_the_gradient_to_the_row_that_the_loop_picks(update):
    inputs = [floats(STEPS, 3).round(), np.zeros(3, np.float32)]
    module, written = onnx_fx.load(_scan(update)), as_written(onnx_fx.load(_scan(update)))
    assert_same(gradients(module, module, inputs), gradients(written, written, inputs))


def test_integer_sums_wrap_as_the_loop_does():
    model = _scan("s2 = Add(s, xt)  i2 = Max(i, xt)", "int32")
    inputs = [np.full((STEPS, 3), 2**30, np.int32), np.ones(3, np.int32)]
    assert_same(_rearranged(onnx_fx.load(model), inputs), run_onnxruntime(model, inputs))


_READS_ROWS = """
    g (float[T, 2] x, int64[T] picks, int64 steps, float limit) => (float total)
    <float zero = {0}> {
      total = Loop(steps, , zero) <body = step (int64 t, bool on, float s) => (bool go, float s2) {
        row = Gather(x, t)  pick = Gather(picks, t)  [the_pick] value = Gather(row, pick)
        half = Tanh(s)  s2 = Add(half, value)  go = %s
      }>
    }"""


def test_work_after_an_early_exit_is_not_done():
    model = parse(_READS_ROWS % "Less(s2, limit)")
    x, picks = np.ones((STEPS, 2), np.float32), np.zeros(STEPS, np.int64)
    x[20], picks[21:] = 100, 7
    inputs = [x, picks, np.array(10**6), np.array(50, np.float32)]
    assert_same(_rearranged(onnx_fx.load(model), inputs), run_onnxruntime(model, inputs))


def test_a_failure_in_hoisted_work_names_its_node():
    picks = np.zeros(STEPS, np.int64)
    picks[30] = 7
    inputs = [floats(STEPS, 2), picks, np.array(STEPS), np.array(0, np.float32)]
    with pytest.raises(onnx_fx.Error, match="body > Gather 'the_pick'"):
        run_module(onnx_fx.load(parse(_READS_ROWS % "Identity(on)")), inputs)


_WRITES_ROWS = """
    g (float[T, 2] table, float[T, 2] x) => (float[T, 2] filled, float[T, 2] rows)
    <int64[2] cell = {1, 1}, int64[1] axis = {0}> {
      steps = Shape<end = 1>(x)
      filled, rows = Loop(steps, , table) <body = step (int64 t, bool on, float[T, 2] before)
          => (bool go, float[T, 2] after, float[2] row) {
        go = Identity(on)  old = Gather(before, t)  xt = Gather(x, t)  new = Mul(old, xt)
        at = Reshape(t, cell)  block = Unsqueeze(new, axis)  after = ScatterND(before, at, block)
        %s
      }>
    }"""


@pytest.mark.parametrize(
    ("row", "in_place"),
    [
        ("row = Identity(old)", True),
        ("row = Gather(after, t)", True),
        ("late = Neg(t)  row = Gather(before, late)", False),
        ("row = ReduceSum<keepdims = 0>(after, axis)", False),
    ],
)
def test_a_write_in_place_is_seen_by_nobody_else(row, in_place):
    model, inputs = parse(_WRITES_ROWS % row), [floats(STEPS, 2), floats(STEPS, 2) + 1]
    module, written, given = onnx_fx.load(model), as_written(onnx_fx.load(model)), to_torch(inputs)
    with taking(Route.REARRANGED):
        assert_same(module(*given), run_onnxruntime(model, inputs))
    assert_same(given, inputs, rtol=0, atol=0)
    assert_same(gradients(module, module, inputs), gradients(written, written, inputs))
    assert bool(_schedule_of(module).owned) == in_place


def test_a_hook_on_a_layer_fires_at_every_step():
    model, inputs = LOOPS["torchscript_lstm_cell_loop"]
    module, shapes = onnx_fx.load(model), []
    layer = next(child for child in module.modules() if isinstance(child, torch.nn.Linear))
    layer.register_forward_hook(lambda _, args, result: shapes.append(result.shape))
    run_module(module, inputs(STEPS))
    assert shapes == [(2, 64)] * STEPS


@pytest.mark.parametrize("operator", ["RandomUniformLike", "local.Tick"])
def test_random_and_supplied_operators_run_at_every_step(operator):
    ticks = iter(range(STEPS))
    onnx_fx.op("Tick", domain="local")(lambda x: x + next(ticks))
    model = parse(f"""
        g (float[1] x, int64 steps) => (float[T, 1] rows) {{
          rows = Loop(steps, ) <body = step (int64 t, bool on) => (bool go, float[1] row) {{
            go = Identity(on)  row = {operator}(x)
          }}>
        }}""")
    assert onnx_fx.load(model)(torch.zeros(1), torch.tensor(STEPS)).unique().numel() == STEPS


def test_an_edited_body_is_the_one_that_runs():
    model, inputs = LOOPS["hmm_forward"]
    module, twin = onnx_fx.load(model), onnx_fx.load(model)
    before = run_module(module, inputs(STEPS))
    for edited in (module, as_written(twin)):
        body = edited.scan.body
        body.graph.output_node().args[0][1].target = torch.sub
        body.recompile()
    assert_same(run_module(module, inputs(STEPS)), run_module(twin, inputs(STEPS)))
    assert_same(run_module(onnx_fx.load(model), inputs(STEPS)), before)
