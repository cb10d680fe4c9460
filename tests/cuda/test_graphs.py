"""Steps in CUDA graphs, with a stand-in for the capture. Dynamo traces the steps."""

from unittest import mock

import pytest
import torch

import onnx_fx
from onnx_fx.compiler import routes, step_graphs
from onnx_fx.compiler.compiled_step import only_tracing
from onnx_fx.compiler.routes import Route
from onnx_fx.compiler.sites import building
from onnx_fx.engine.targets import cuda, cuda_graphs
from onnx_fx.fallbacks import Refused
from tests.cuda.emulator import Recorder, emulating
from tests.cuda.support import CHAIN, chain_inputs
from tests.support.cases import assert_same, to_torch
from tests.support.loop_models import LOOPS
from tests.support.loops import as_written, gradients, taking
from tests.support.models import run_module

MODELS = LOOPS | {"chain": (CHAIN, chain_inputs)}


@pytest.fixture(autouse=True)
def _without_kernels(monkeypatch):
    monkeypatch.setattr(cuda, "compile", mock.Mock(side_effect=Refused("it is heavy")))
    monkeypatch.setattr(step_graphs, "CHUNK_STEPS", 4)
    with emulating(), only_tracing():
        yield


def _load(name):
    """The module, a call of it whose loops take the compiled routes, and the module as written."""
    module, eager = (onnx_fx.load(MODELS[name][0]) for _ in range(2))
    return module, lambda *inputs: building(True, lambda: module(*inputs)), as_written(eager)


@pytest.mark.parametrize(
    ("name", "captures"),
    # A graph for 4 steps, and one for each other length. With step numbers, one for each chunk.
    [("torchscript_lstm_cell_loop", 3), ("masked_lstm", 4), ("chain", 1)],
)
def test_graphs_serve_other_values_and_lengths(name, captures):
    module, run, eager = _load(name)
    for steps in (10, 8, 10, 1):
        for weights in zip(module.parameters(), eager.parameters()):
            for weight in weights:
                weight.data.mul_(0.9)
        with taking(Route.CUDA_GRAPH):
            actual = run_module(run, MODELS[name][1](steps))
        assert_same(actual, run_module(eager, MODELS[name][1](steps)))
    assert (Recorder.captures, Recorder.replays) == (captures, 9)


@pytest.mark.parametrize("name", ["torchscript_lstm_cell_loop", "chain"])
def test_the_backward_pass_replays_graphs_too(name):
    (module, run, eager), inputs = _load(name), MODELS[name][1](10)
    with taking(Route.CUDA_GRAPH):
        actual = gradients(run, module, inputs)
    assert Recorder.replays == 6
    assert_same(actual, gradients(eager, eager, inputs))


def test_training_under_autocast():
    name = "torchscript_lstm_cell_loop"
    (module, run, eager), inputs = _load(name), MODELS[name][1](8)
    cast = torch.autocast("cpu", torch.bfloat16)
    with taking(Route.CUDA_GRAPH):
        actual = gradients(cast(run), module, inputs)
    assert_same(actual, gradients(cast(eager), eager, inputs), rtol=0.03, atol=0.03)
    assert not torch.allclose(actual[0], gradients(eager, eager, inputs)[0], rtol=1e-4)


def test_second_derivatives():
    def second(run):
        x, start = (x.requires_grad_() for x in to_torch(MODELS["hmm_forward"][1](6)))
        (first,) = torch.autograd.grad(run(x, start).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), start)

    _, run, eager = _load("hmm_forward")
    with taking(Route.CUDA_GRAPH):
        actual = second(run)
    assert_same(actual, second(eager))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("time_warping", "holds another loop"),
        ("tf2onnx_decode_cond", "use their number"),
        ("torchscript_nested_loops_if", "the host reads a value"),
    ],
)
def test_what_no_graph_can_hold_is_refused(name, reason):
    (_, run, eager), inputs = _load(name), MODELS[name][1](4)
    refuse = mock.patch("onnx_fx.compiler.compiled_step.run_steps", side_effect=Refused("planted"))
    with refuse, routes.recording() as records:
        actual = run_module(run, inputs)
    assert_same(actual, run_module(eager, inputs))
    assert any(reason in dict(x.refusals).get(Route.CUDA_GRAPH, "") for x in records), records


def test_a_capture_that_fails_warns_once_and_the_next_route_runs(monkeypatch):
    monkeypatch.delenv("ONNX_FX_STRICT")
    monkeypatch.setattr(Recorder, "capture", mock.Mock(side_effect=RuntimeError("planted")))
    (_, run, eager), inputs = _load("biquad_filter"), MODELS["biquad_filter"][1](6)
    with pytest.warns(RuntimeWarning, match="planted") as warned, taking(Route.COMPILED_STEP):
        results = [run_module(run, inputs) for _ in range(2)]
    assert_same(results, [run_module(eager, inputs)] * 2)
    assert [x.category for x in warned].count(RuntimeWarning) == 1


@pytest.mark.parametrize("route", [Route.CUDA_GRAPH, Route.COMPILED_STEP])
def test_a_route_that_gives_other_values_warns_once_and_is_not_tried_again(route, monkeypatch):
    monkeypatch.delenv("ONNX_FX_STRICT")
    calls = []

    def faulty(step, _):
        def run(*args):
            calls.append(go_on := step(*args))
            return (go_on[0], *(x + 1 for x in go_on[1:]))

        return run

    monkeypatch.setattr("onnx_fx.compiler.compiled_step.compiled_step", faulty)
    if route is Route.COMPILED_STEP:
        monkeypatch.setattr("onnx_fx.compiler.sites.has_graphs", lambda _: False)
    (_, run, eager), inputs = _load("biquad_filter"), MODELS["biquad_filter"][1](6)
    with pytest.warns(RuntimeWarning, match="against the loop as written"):
        assert_same(run_module(run, inputs), run_module(eager, inputs))
    calls.clear()
    with taking(Route.AS_WRITTEN) as records:
        assert_same(run_module(run, inputs), run_module(eager, inputs))
    assert not calls and "differs at" in dict(records[0].refusals)[route]


def test_graphs_that_have_repaid_their_capture_make_room_for_others(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MAX_GRAPHS", 1)
    monkeypatch.setattr(cuda_graphs, "REPLAYS_FOR_A_CAPTURE", 2)
    _, run, eager = _load("biquad_filter")
    graph, step = Route.CUDA_GRAPH, Route.COMPILED_STEP
    for steps, route in [(4, graph), (3, step), (4, graph), (3, graph)]:
        inputs = MODELS["biquad_filter"][1](steps)
        with taking(route):
            actual = run_module(run, inputs)
        assert_same(actual, run_module(eager, inputs))
