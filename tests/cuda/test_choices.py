"""The routes that a plain `torch.compile` takes, given the limits of real GPUs."""

import weakref
from unittest import mock

import pytest
import torch

import onnx_fx
from onnx_fx.compiler import routes
from onnx_fx.compiler.compiled_step import only_tracing
from onnx_fx.compiler.routes import Route
from onnx_fx.engine.passes import phases
from onnx_fx.engine.targets import cuda, cuda_graphs, phased
from tests.cuda.emulator import H100, SMALL, T4, Recorder, emulating, only_choosing
from tests.cuda.support import (
    BENCHMARKS,
    benchmark,
    forget_compiled_models,
    wide_rnn,
)
from tests.support.cases import assert_same, to_torch
from tests.support.loop_models import LOOPS
from tests.support.loops import NotTaken, as_written, gradients, in_one_kernel, taking
from tests.support.models import run_module

GPUS = {"H100": H100, "T4": T4}
_WITHOUT_GRADIENTS = ("running_argmax", "edit_distance", "torchscript_detection_lists")
_QUICK = [("lstm_cell_loop", 64, "H100"), ("keras_rnn_loop", 1, "T4")]


def _in_kernels(model, inputs, trains):
    """The second training step is the first that knows of its backward pass."""
    module = onnx_fx.load(model)
    run = in_one_kernel(module)
    with taking(Route.KERNEL):
        run_module(run, inputs)
    for _ in range(2 * trains):
        with taking(Route.KERNEL, backward=Route.KERNEL):
            gradients(run, module, inputs)


@pytest.mark.parametrize(
    ("name", "batch", "gpu"),
    [
        pytest.param(*case, marks=[pytest.mark.slow] * (case not in _QUICK))
        for case in [(name, n, gpu) for name in BENCHMARKS for n in (1, 64) for gpu in GPUS]
        if case[0] != "greedy_decode"
    ],
)
def test_a_benchmark_takes_kernels_both_ways(name, batch, gpu):
    with only_choosing(GPUS[gpu]) as device:
        _in_kernels(*benchmark(name, batch=batch), name not in _WITHOUT_GRADIENTS)
    if (name, batch) == ("lstm_cell_loop", 64):
        assert device.blocks.count(64) >= 6  # in each pass of each step, the rows stay apart


@pytest.mark.slow
@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_takes_kernels(name, gpu):
    """Without values, the results have no sizes for a backward pass where the data decides them."""
    with only_choosing(GPUS[gpu]):
        _in_kernels(LOOPS[name][0], LOOPS[name][1](24), trains=False)


@pytest.mark.slow
def test_a_backward_kernel_that_nvrtc_would_be_slow_to_build_is_refused_with_its_forward_pass(
    request,
):
    model, inputs = benchmark("greedy_decode", steps=2)
    module = onnx_fx.load(model)
    run = in_one_kernel(module)
    with emulating(H100._replace(threads=32), None), routes.recording() as records:
        gradients(run, module, inputs)
        with pytest.raises(NotTaken):
            gradients(run, module, inputs)
    assert "NVRTC is slow to build" in str(records[-1]) and not records[-1].is_backward


@pytest.mark.parametrize(
    "name",
    ["torchscript_lstm_cell_loop", pytest.param("tf2onnx_masked_bigru", marks=pytest.mark.slow)],
)
def test_products_between_kernels_give_the_gradients_of_the_loop_as_written(name, monkeypatch):
    monkeypatch.setattr("onnx_fx.engine.passes.batching.MIN_WEIGHTS", 8)
    monkeypatch.setattr(cuda, "MIN_PRODUCT_WORK", 64)
    for limit in ("MIN_PRODUCT_WORK", "MIN_APART_POINTS"):
        monkeypatch.setattr(phases, limit, 64)
    model, inputs = LOOPS[name]
    module, written = onnx_fx.load(model), as_written(onnx_fx.load(model))
    counted = mock.patch.object(phased, "_Multiplying", side_effect=phased._Multiplying)
    with emulating(sanitiser=None), taking(Route.KERNEL, Route.KERNEL), counted as products:
        actual = gradients(torch.compile(module), module, inputs(9))
    assert_same(actual, gradients(written, written, inputs(9)))
    assert products.call_count >= 2


@pytest.mark.parametrize("gpu", [pytest.param("H100", marks=pytest.mark.slow), "T4"])
def test_heavy_steps_with_layers_replay_graphs_that_end_with_the_model(gpu):
    model, inputs = wide_rnn(1024, steps=20, batch=2)
    module, made = onnx_fx.load(model), []
    expected = gradients(module, module, inputs), run_module(module, inputs)
    remember = lambda device: made.append(weakref.ref(x := cuda_graphs.Graphs(device))) or x  # noqa: E731
    noting = mock.patch("onnx_fx.compiler.step_graphs.Graphs", remember)
    with emulating(GPUS[gpu]), only_tracing(), noting:
        compiled = torch.compile(module)
        with taking(Route.CUDA_GRAPH):
            assert_same(
                (gradients(compiled, module, inputs), run_module(compiled, inputs)), expected
            )
        assert (Recorder.captures, Recorder.replays) == (4, 6) and made[0]() is not None
        del module, compiled
        forget_compiled_models()
        assert [graphs() for graphs in made] == [None]


@torch.no_grad()
def test_a_kernel_gives_up_before_a_watchdog_would_end_it():
    model, inputs = LOOPS["hmm_forward"]
    with emulating(SMALL._replace(has_watchdog=True), None) as device:
        run, launch, pending = in_one_kernel(onnx_fx.load(model)), device.launch, []
        with taking(Route.KERNEL):
            run(*to_torch(inputs(4)))
        device.launch = lambda *args: pending.append(args)
        device.wait = lambda seconds=None: not seconds and (not pending or launch(*pending.pop()))
        for _ in range(2):
            with routes.recording() as records, pytest.raises(NotTaken):
                run(*to_torch(inputs(5)))
    assert "watchdog" in str(records[0]) and len(device.blocks) == 2
