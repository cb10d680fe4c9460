"""The record of routes, the log, and what happens when a route breaks."""

import logging

import pytest
import torch
from torch import nn

import onnx_fx
from onnx_fx.compiler import kernel_cache, routes
from onnx_fx.compiler.routes import Route
from onnx_fx.engine.targets import cpu
from onnx_fx.loops.hoisting import plan
from tests.support.cases import assert_same
from tests.support.loop_models import LOOPS, floats
from tests.support.loops import gradients, loops_of, taking
from tests.support.models import parse, run_module, run_onnxruntime

MODEL, INPUTS = LOOPS["torchscript_lstm_cell_loop"]
_DETERMINANTS = """
    g (float[T, 3, 3] x, float s0) => (float s) {
      [product] s = Scan(s0, x) <num_scan_inputs = 1,
          body = step (float a, float[3, 3] m) => (float b) {
        scaled = Mul(m, a)  d = Det(scaled)  b = Cos(d)
      }>
    }"""


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def test_each_route_of_a_loop_is_logged_once(caplog):
    module = onnx_fx.load(MODEL)
    with caplog.at_level(logging.INFO, "onnx_fx"):
        for run in (module, torch.compile(module)):
            for steps in (3, 3, 20, 20):
                run_module(run, INPUTS(steps))
    assert caplog.messages == [
        "Loop '/Loop': as written; not rearranged in Python, as it makes fewer than 16 steps",
        "Loop '/Loop': rearranged in Python",
        "the model: one kernel",
        "Loop '/Loop': one kernel",
    ]


def _break(*_, **__):
    raise ZeroDivisionError("planted")


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_route_that_breaks_warns_or_under_the_variable_raises(is_compiled, monkeypatch):
    monkeypatch.setattr(plan, "run_schedule", _break)
    monkeypatch.setattr(cpu, "compile", _break)
    module = onnx_fx.load(MODEL)
    run = torch.compile(module) if is_compiled else module
    with pytest.raises(ZeroDivisionError, match="planted"):
        run_module(run, INPUTS(20))
    monkeypatch.delenv("ONNX_FX_STRICT")
    with pytest.warns(RuntimeWarning, match="planted"), taking(Route.AS_WRITTEN) as records:
        assert_same(run_module(run, INPUTS(20)), run_onnxruntime(MODEL, INPUTS(20)))
    assert "ZeroDivisionError: planted" in str(records[-1])


def test_a_step_with_an_operator_that_kernels_lack_goes_to_inductor():
    model, inputs = parse(_DETERMINANTS), [floats(20, 3, 3), floats()]
    module = onnx_fx.load(model)
    with taking(Route.COMPILED_STEP) as records:
        assert_same(run_module(torch.compile(module), inputs), run_onnxruntime(model, inputs))
    assert records[0].place == "Scan 'product'"
    assert records[0].refusals == ((Route.KERNEL, "kernels have no aten::_linalg_det"),)


@pytest.mark.slow
def test_gradients_through_a_compiled_step():
    module, inputs = onnx_fx.load(parse(_DETERMINANTS)), [floats(5, 3, 3), floats()]
    with routes.recording() as records:
        actual = gradients(torch.compile(module), module, inputs)
    assert sum(record.route is Route.COMPILED_STEP for record in records) == 2
    assert_same(actual, gradients(module, module, inputs))


def _hook_on_a_layer(module, note):
    next(x for x in module.modules() if isinstance(x, nn.Linear)).register_forward_hook(note)


def _hook_on_the_body(module, note):
    loops_of(module)[0].body.register_forward_hook(note)


def _layer_with_an_effect(module, note):
    class Noting(nn.Sequential):
        def forward(self, x):
            note()
            return self[0](x)

    name, layer = next(pair for pair in module.named_modules() if isinstance(pair[1], nn.Linear))
    module.set_submodule(name, Noting(layer))


@pytest.mark.parametrize("watch", [_hook_on_a_layer, _hook_on_the_body, _layer_with_an_effect])
def test_what_is_added_after_a_kernel_was_built_runs_at_every_step(watch):
    module, calls = onnx_fx.load(MODEL), []
    compiled = torch.compile(module)
    with taking(Route.KERNEL):
        before = run_module(compiled, INPUTS(20))
    watch(module, lambda *_: calls.append(1))
    with taking(Route.AS_WRITTEN) as records:
        assert_same(run_module(compiled, INPUTS(20)), before)
    assert len(calls) == 20
    assert "hooks" in records[-1].refusals[0][1]


def test_edits_of_weights_layers_and_bodies_take_effect_at_the_next_call():
    module = onnx_fx.load(MODEL)
    compiled, seen = torch.compile(module), []
    name, layer = next(pair for pair in module.named_modules() if isinstance(pair[1], nn.Linear))
    activation = nn.LeakyReLU(0.5)

    def edit_body():
        body = loops_of(module)[0].body
        body.graph.find_nodes(op="call_function", target=torch.tanh)[0].target = torch.sin
        body.recompile()

    for edit in (
        lambda: None,
        lambda: layer.weight.data.mul_(0.5),
        lambda: setattr(layer, "weight", nn.Parameter(layer.weight.detach() + 0.1)),
        lambda: module.set_submodule(name, nn.Sequential(layer, activation)),
        lambda: setattr(activation, "negative_slope", 0.1),
        edit_body,
    ):
        edit()
        with taking(Route.KERNEL):
            results = run_module(compiled, INPUTS(5))
        assert_same(results, run_module(module, INPUTS(5)))
        assert not any(torch.allclose(results[0], earlier) for earlier in seen)
        seen.append(results[0])


def test_the_number_of_kernels_of_a_loop_is_bounded(monkeypatch):
    monkeypatch.setattr(kernel_cache, "MAX_KERNELS", 1)
    model, inputs = LOOPS["biquad_filter"]
    compiled = torch.compile(onnx_fx.load(model))
    run_module(compiled, inputs(5))
    with routes.recording() as records:
        assert_same(run_module(compiled, inputs(6)), run_onnxruntime(model, inputs(6)))
    assert "more than 1 kinds of arguments" in str(records[-1])
