"""Loops under a plain `torch.compile`, which runs them in kernels."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import onnx_fx
from onnx_fx.compiler import routes
from onnx_fx.compiler.compiled_step import only_tracing
from onnx_fx.compiler.routes import Route
from tests.support.cases import CASES, assert_same, check_case, model_path, to_torch
from tests.support.loop_models import LOOPS, floats
from tests.support.loops import (
    NotTaken,
    as_written,
    in_one_kernel,
    loops_of,
    python_calls,
    sources,
    taking,
)
from tests.support.models import parse, run_module, run_onnxruntime

_ON_EVERY_TORCH = ("masked_lstm", "causal_pooling", "tf2onnx_decode_cond", "beam_search")
_ON_EVERY_TORCH += ("torchscript_detection_lists", "torchscript_seq2seq_eos")
# Why each of these has no kernel for the whole model.
_REFUSED = {
    "exported/handmade_bidaf": "strings",
    "exported/torchscript_optional_cache": "the data decides whether an optional is present",
}


def _compiled(model):
    torch.compiler.reset()
    module = onnx_fx.load(model)
    return module, torch.compile(module)


def _cases_with_loops():
    for case in CASES:
        if any(
            word in model_path(case).read_bytes()
            for word in (b'"\4Loop', b'"\4Scan', b"SequenceMap")
        ):
            refused = pytest.mark.xfail(reason=_REFUSED.get(case), raises=NotTaken)
            yield pytest.param(case, marks=[refused] if case in _REFUSED else [])


@pytest.mark.parametrize("case", list(_cases_with_loops()))
def test_a_case_is_one_kernel(case):
    with torch.no_grad(), taking(Route.KERNEL):
        check_case(in_one_kernel(onnx_fx.load(model_path(case))), case)


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.every_torch] * (n in _ON_EVERY_TORCH)) for n in LOOPS],
)
def test_steps_run_without_python_and_other_lengths_build_nothing(name):
    model, inputs = LOOPS[name]
    compiled = _compiled(model)[1]

    def check(steps):
        with taking(Route.KERNEL):
            actual = run_module(compiled, inputs(steps))
        assert_same(actual, run_onnxruntime(model, inputs(steps)))
        return python_calls(compiled, *to_torch(inputs(steps)))

    check(40)
    check(50)
    with sources() as built:
        calls = [check(steps) for steps in (9, 30, 230)]
    assert calls[2] <= calls[1] and not built


@pytest.mark.every_torch
@pytest.mark.parametrize("name", ["torchscript_crf_viterbi", "torchscript_seq2seq_eos"])
def test_inside_other_code_each_loop_and_recurrent_layer_is_a_kernel(name):
    model, inputs = LOOPS[name]
    module = _compiled(model)[0]
    compiled = torch.compile(lambda *given: module(*given), fullgraph=True)
    with taking(Route.KERNEL) as records:
        assert_same(run_module(compiled, inputs(20)), run_onnxruntime(model, inputs(20)))
    assert len({record.place for record in records}) == 2


def test_a_loop_that_runs_in_python_leaves_its_inner_loop_a_kernel():
    model, inputs = LOOPS["time_warping"]
    module, compiled = _compiled(model)
    loops_of(module)[0].body.register_forward_hook(lambda *_: None)
    with routes.recording() as records:
        assert_same(run_module(compiled, inputs(20)), run_onnxruntime(model, inputs(20)))
    assert [record.route for record in records[:-1]] == [Route.KERNEL] * 4 + [Route.AS_WRITTEN]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["masked_lstm", "hmm_forward"])
def test_other_float_types(name, dtype):
    model, inputs = LOOPS[name]
    module = onnx_fx.load(model).to(dtype)
    with taking(Route.KERNEL):
        actual = run_module(torch.compile(module), inputs(6))
    step = 8 * torch.finfo(dtype).eps
    assert_same(actual, run_module(as_written(module), inputs(6)), rtol=step, atol=step)


_GROWS = """
    g (float[1, 4] x, float[L, 4] past, float limit) => (float[N, 4] cache, float[T] sums)
    <bool yes = {1}, int64[1] first = {0}> {
      last, cache, sums = Loop(, yes, x, past)
          <body = step (int64 t, bool on, float[1, 4] h, float[K, 4] keys)
          => (bool go, float[1, 4] h2, float[M, 4] more, float total) {
        more = Concat<axis = 0>(keys, h)  mean = ReduceMean(more, first)  h2 = Cos(mean)
        total = ReduceSum<keepdims = 0>(more)  go = Less(total, limit)
      }>
    }"""


def test_a_growing_state_with_an_exit_on_data_runs_without_python():
    model = parse(_GROWS)
    compiled = _compiled(model)[1]
    calls = []
    for past, limit in ((0, 60), (0, 300), (5, 2000), (1, -100)):
        inputs = [floats(1, 4), floats(past, 4), np.array(limit, np.float32)]
        with taking(Route.KERNEL):
            assert_same(run_module(compiled, inputs), run_onnxruntime(model, inputs))
        calls.append(python_calls(run_module, compiled, inputs))
    assert calls[1] <= calls[0]


def test_a_failure_in_a_kernel_raises_the_error_of_eager_mode():
    model = parse("""
        g (int64[N] links, int64 start, int64 steps) => (int64 end) {
          end = Loop(steps, , start) <body = step (int64 t, bool on, int64 at)
              => (bool go, int64 to) {
            go = Identity(on)  [follow] to = Gather(links, at)
          }>
        }""")
    compiled, links = _compiled(model)[1], torch.arange(1, 31)
    with taking(Route.KERNEL):
        assert compiled(links, torch.tensor(0), torch.tensor(30)) == 30
    with pytest.raises(IndexError, match="Gather 'follow'"):
        compiled(links, torch.tensor(0), torch.tensor(31))


def test_changed_weights_take_effect_and_threads_do_not_mix():
    model, inputs = LOOPS["masked_lstm"]
    module, compiled = _compiled(model)
    batches = [[floats(40, 3, 8) + i, *inputs(40)[1:]] for i in range(8)]
    run_module(compiled, batches[0])
    with torch.no_grad():
        for weight in module.parameters():
            weight.mul_(0.5)
    with ThreadPoolExecutor(4) as threads, taking(Route.KERNEL):
        results = list(threads.map(lambda batch: run_module(compiled, batch), batches))
    assert_same(results, [run_module(module, batch) for batch in batches])


_CHUNKS = """
    g (float[T] x, int64 steps) => (float[S] sums) <int64[1] three = {3}, bool yes = {1}> {
      sums = Loop(steps, yes) <body = step (int64 t, bool on) => (bool go, float total) {
        go = Identity(on)  start = Mul(t, three)  end = Add(start, three)
        part = Slice(x, start, end)  total = ReduceSum<keepdims = 0>(part)
      }>
    }"""


def test_a_slice_that_overhangs_its_axis_gets_a_kernel_that_expects_that():
    model = parse(_CHUNKS)
    compiled = _compiled(model)[1]
    for length in (12, 11, 7):
        inputs = [floats(length), np.array(4)]
        with taking(Route.KERNEL):
            assert_same(run_module(compiled, inputs), run_onnxruntime(model, inputs))


# Keras's TimeDistributed cuts the bounds of each step's slice out of a table in this way.
_BOUNDS_FROM_A_SLICE = """
    g (float[T, 3] x, int64[S, 2] bounds, int64[1] width, int64 steps) => (float[S] sums)
    <int64[1] zero = {0}, int64[1] one = {1}, bool yes = {1}> {
      sums = Loop(steps, yes) <body = step (int64 t, bool on) => (bool go, float total) {
        go = Identity(on)  row = Gather(bounds, t)  start = Slice(row, zero, width)
        end = Add(start, one)  part = Slice(x, start, end)  total = ReduceSum<keepdims = 0>(part)
      }>
    }"""


def test_bounds_whose_number_the_data_decides():
    model = parse(_BOUNDS_FROM_A_SLICE)
    compiled, bounds = _compiled(model)[1], np.array([[2, 1], [0, 2], [3, 0]])
    usual, other = ([floats(4, 3), bounds, np.array([n]), np.array(3)] for n in (2, 1))
    with taking(Route.KERNEL):
        assert_same(run_module(compiled, usual), run_onnxruntime(model, usual))
    with only_tracing():
        assert_same(run_module(compiled, other), run_onnxruntime(model, other))


@pytest.mark.parametrize(
    ("image", "filters", "options"),
    [
        ((1, 64, 40, 40), (64, 32, 3, 3), "strides = [2, 2], output_padding = [1, 1]"),
        ((2, 12, 20, 21), (12, 5, 4, 4), "strides = [2, 2], pads = [1, 1, 1, 1], group = 3"),
        ((1, 8, 6, 9, 10), (8, 4, 2, 2, 4), "strides = [2, 1, 2], group = 2"),
    ],
)
def test_a_large_transposed_convolution_stays_in_the_program(image, filters, options):
    x, w = (", ".join(map(str, shape)) for shape in (image, filters))
    model = parse(f"g (float[{x}] x, float[{w}] w) => (y) {{ y = ConvTranspose<{options}>(x, w) }}")
    inputs = [floats(*image), floats(*filters)]
    actual = run_module(in_one_kernel(onnx_fx.load(model)), inputs)
    assert_same(actual, run_onnxruntime(model, inputs))


def test_results_that_outgrow_the_first_memory():
    model = parse(
        _GROWS.replace("ReduceMean(more, first)", "Neg(h)").replace(
            "ReduceSum<keepdims = 0>(more)", "Cast<to = 1>(t)"
        )
    )
    inputs = [floats(1, 4), floats(0, 4), np.array(300_000, np.float32)]
    with taking(Route.KERNEL):
        cache, counts = run_module(_compiled(model)[1], inputs)
    assert torch.equal(counts, torch.arange(300_001.0))
    assert_same(cache[1:], (-cache[:-1]).cos())


@pytest.mark.parametrize(
    ("case", "sign"),
    [
        ("keras_rnn_loop", "SHARES 2"),
        ("selective_scan", "SHARES 2"),
        ("lstm_cell_loop", "num_threads(threads)"),
    ],
)
@pytest.mark.usefixtures("two_threads")
def test_threads_take_rows_that_never_meet_or_else_parts_of_large_nests(case, sign):
    with sources() as built, torch.no_grad():
        check_case(in_one_kernel(onnx_fx.load(model_path(f"bench/{case}"))), f"bench/{case}")
    assert sign in built[-1]
