"""The CUDA source of whole loops, run on CPU threads under the sanitisers."""

import re
from unittest import mock

import numpy as np
import pytest
import torch

import onnx_fx
from onnx_fx.compiler import routes
from onnx_fx.compiler.compiled_step import only_tracing
from onnx_fx.compiler.routes import Route
from onnx_fx.engine.targets import cuda
from onnx_fx.engine.targets.cuda import launching
from tests.cuda.emulator import H100, Sanitised, emulating
from tests.cuda.support import BENCHMARKS, ENDLESS, LOOK_UP, benchmark
from tests.support.cases import assert_same, to_torch
from tests.support.loop_models import LOOPS, floats, integers
from tests.support.loops import NotTaken, as_written, gradients, in_one_kernel, taking
from tests.support.models import parse, run_module

_QUICK = ("beam_search", "causal_pooling", "edit_distance", "masked_lstm", "skipping_rnn")
_QUICK += ("tf2onnx_decode_cond", "torchscript_crf_viterbi", "torchscript_detection_lists")


def _check(model, *sets, **tolerance):
    run, eager = in_one_kernel(onnx_fx.load(model)), as_written(onnx_fx.load(model))
    for inputs in sets:
        with taking(Route.KERNEL):
            actual = run_module(run, inputs)
        assert_same(actual, run_module(eager, inputs), **tolerance)


def _named(quick):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in LOOPS]


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_benchmark_as_an_h100_gets_it(name):
    """The decoder's 1,000 words take so many shuffles that fewer threads have to do."""
    gpu = H100._replace(threads=32) if name == "greedy_decode" else H100
    with emulating(gpu) as device:
        _check(*benchmark(name, steps=2 if name == "greedy_decode" else 3))
    assert device.blocks == [{"keras_rnn_loop": 2, "selective_scan": 128}.get(name, 1)]


@pytest.mark.parametrize("name", _named(_QUICK))
def test_a_loop_has_no_race(name):
    model, inputs = LOOPS[name]
    with emulating(sanitiser="thread"):
        _check(model, inputs(6))


@pytest.mark.parametrize("name", _named(["causal_pooling", "masked_lstm"]))
def test_a_loop_stays_in_bounds_at_any_length(name):
    model, inputs = LOOPS[name]
    with emulating(sanitiser="address"):
        _check(model, inputs(4), inputs(7), inputs(5))


@pytest.mark.parametrize("name", ["hmm_forward", "torchscript_crf_viterbi"])
def test_gradients(name):
    model, inputs = LOOPS[name]
    module, eager = onnx_fx.load(model), as_written(onnx_fx.load(model))
    with emulating(), taking(Route.KERNEL, backward=Route.KERNEL):
        actual = gradients(in_one_kernel(module), module, inputs(5))
    assert_same(actual, gradients(eager, eager, inputs(5)))


@pytest.mark.parametrize(
    ("sanitiser", "old", "new", "report"),
    [
        ("thread", r"\n +__syncthreads\(\);", "", "data race"),
        ("thread", r"i64 (n\d+) = share;", r"i64 \1 = 0;", "data race"),
        ("address", r"(ON_CHIP\(\d+), \d+\)", r"\1, 8)", "use-after-poison"),
    ],
    ids=["no barriers", "blocks on the same rows", "short buffers"],
)
def test_the_sanitisers_find_a_planted_fault(sanitiser, old, new, report):
    model, inputs = LOOPS["hmm_forward"]
    with emulating(sanitiser=sanitiser) as device, pytest.raises(Sanitised, match=report):
        device.edit = lambda text: re.sub(old, new, text)
        _check(model, inputs(4))


def test_points_of_a_scatter_that_share_an_address_take_effect_in_order():
    model = parse("""
        g (int64[T, 3, 40] at, float[T, 3, 40] x, float[3, 5] s0)
            => (float[3, 5] s, float[3, 5] u) {
          s, u = Scan(s0, s0, at, x) <num_scan_inputs = 2,
              body = step (float[3, 5] a, float[3, 5] c, int64[3, 40] j, float[3, 40] r)
              => (float[3, 5] b, float[3, 5] d) {
            b = ScatterElements<axis = 1, reduction = "add">(a, j, r)
            e = ScatterElements<axis = 1>(c, j, r)  d = Transpose<perm = [0, 1]>(e)
          }>
        }""")
    with emulating():
        _check(model, [integers(5, 4, 3, 40), floats(4, 3, 40), floats(3, 5)], rtol=0, atol=0)


def test_a_full_arena_starts_the_kernel_again_and_is_remembered(monkeypatch):
    monkeypatch.setattr(launching, "FIRST_GROWING_BYTES", 0)
    model, inputs = LOOPS["causal_pooling"]
    with emulating(sanitiser="address") as device:
        run = in_one_kernel(onnx_fx.load(model))
        first = run_module(run, inputs(40))
        launches = len(device.blocks)
        assert_same(run_module(run, inputs(40)), first, rtol=0, atol=0)
    assert launches > 1 and len(device.blocks) == launches + 1
    assert_same(first, run_module(onnx_fx.load(model), inputs(40)))


@torch.no_grad()
def test_a_counted_loop_waits_at_most_once_for_each_size():
    model, inputs = LOOPS["hmm_forward"]
    with emulating(sanitiser=None) as device:
        run = in_one_kernel(onnx_fx.load(model))
        for steps in (4, 4, 4, 6, 6, 6):
            run(*to_torch(inputs(steps)))
    assert len(device.blocks) == 6 and device.waits <= 1


@torch.no_grad()
def test_a_bad_index_in_any_block_raises_the_error_of_its_node():
    picks, *others = to_torch([integers(10, 4, 11), floats(10, 8), floats(11, 8)])
    with emulating(sanitiser="address") as device:
        run = in_one_kernel(onnx_fx.load(LOOK_UP))
        expected = run(picks, *others)
        for row, index in enumerate((10, -11, 2**40)):
            bad = picks.clone()
            bad[2, 5 * row] = index
            with pytest.raises(IndexError, match="Gather 'look'"):
                run(bad, *others)
        assert_same(run(picks, *others), expected)
        device.is_capturing = lambda: True
        with routes.recording() as records, pytest.raises(NotTaken):
            run(picks, *others)
    assert device.blocks == [8] * 5 and "captured graph" in str(records[0])


@torch.no_grad()
def test_ctrl_c_ends_an_endless_kernel():
    with emulating(sanitiser=None) as device:
        launch, pending = device.launch, []
        device.launch = lambda *args: pending.append(args)
        waits = iter([mock.Mock(side_effect=KeyboardInterrupt), lambda: launch(*pending.pop())])
        device.wait = lambda *_: next(waits)()
        with pytest.raises(KeyboardInterrupt):
            in_one_kernel(onnx_fx.load(ENDLESS))(torch.ones(4))
    assert device.blocks == [1]


@pytest.mark.parametrize("fault", ["a wrong value", "a failed launch", "a failed build"])
def test_a_faulty_kernel_warns_and_the_next_route_runs(fault, monkeypatch):
    monkeypatch.delenv("ONNX_FX_STRICT")
    model, inputs = LOOPS["biquad_filter"]
    expected = run_module(onnx_fx.load(model), inputs(6))
    with emulating(sanitiser=None) as device, only_tracing():
        if fault == "a wrong value":
            device.edit = lambda text: re.sub(r"(f32 t\d+ = t\d+) - ", r"\1 + ", text)
        else:
            broken = mock.Mock(side_effect=OSError("planted"))
            setattr(device, "launch" if "launch" in fault else "load", broken)
        compiled = torch.compile(onnx_fx.load(model))
        with pytest.warns(RuntimeWarning, match="differs at|planted"), taking(Route.CUDA_GRAPH):
            assert_same(run_module(compiled, inputs(6)), expected)
        launches = len(device.blocks)
        with taking(Route.CUDA_GRAPH):
            assert_same(run_module(compiled, inputs(6)), expected)
    assert len(device.blocks) == launches


def test_a_loop_that_amplifies_rounding_is_judged_by_its_first_steps():
    model = parse("""
        g (float[64] x, float[64, 64] w, float[T] clock) => (float[T, 64] y) {
          last, y = Scan(x, clock) <num_scan_inputs = 1,
              body = step (float[64] a, float t) => (float[64] b, float[64] row) {
            p = MatMul(a, w)  b = Sin(p)  row = Identity(b)
          }>
        }""")
    inputs = [floats(64), floats(64, 64), floats(30)]
    (expected,) = run_module(onnx_fx.load(model), inputs)
    with emulating(sanitiser=None), taking(Route.KERNEL):
        (actual,) = run_module(in_one_kernel(onnx_fx.load(model)), inputs)
    assert_same(actual[:2], expected[:2], atol=1e-3)
    assert np.abs(np.asarray(actual[-1]) - np.asarray(expected[-1])).max() > 0.1
    with emulating(sanitiser=None) as device, pytest.raises(ArithmeticError, match=r"at \[0, "):
        device.edit = lambda text: text.replace("sinf(", "1.01f * sinf(")
        run_module(in_one_kernel(onnx_fx.load(model)), inputs)


def test_a_step_that_is_too_heavy_for_a_block_is_refused():
    model = parse("""
        g (float[1, N] x, float[N, N] w, float[T] clock) => (float[1, N] y) {
          y = Scan(x, clock) <num_scan_inputs = 1,
              body = step (float[1, N] a, float t) => (float[1, N] b) {
            p = MatMul(a, w)  b = Tanh(p)
          }>
        }""")
    inputs = [floats(1, 1024), floats(1024, 1024), floats(2 * cuda.POINTS_FOR_A_CALL // 2**20)]
    with emulating(H100), routes.recording() as records, pytest.raises(NotTaken):
        run_module(in_one_kernel(onnx_fx.load(model)), inputs)
    assert "its steps do not fit one block" in str(records[0])
