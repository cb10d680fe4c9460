"""Loops under a plain `torch.compile`, through inductor."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch._inductor import metrics

import onnx_fx
from tests.support.cases import as_outputs, assert_same, data_sets, model_path, to_torch
from tests.support.loop_models import LOOPS, floats
from tests.support.loops import as_written, gradients, python_calls
from tests.support.models import parse, run_module, run_onnxruntime

pytestmark = pytest.mark.filterwarnings("error:a loop runs in Python")

_QUICK = ("masked_lstm", "skipping_rnn", "causal_pooling", "tf2onnx_decode_cond", "time_warping")
# Their trips do not follow the size of the inputs.
_OTHERS = ("onnxscript_function_loops", "torchscript_kv_cache_decoder", "torchscript_seq2seq_eos")


def _some_slow(names, quick):
    return [pytest.param(name, marks=[] if name in quick else [pytest.mark.slow]) for name in names]


def _compiled(model):
    torch.compiler.reset()
    module = onnx_fx.load(model)
    return module, torch.compile(module)


@pytest.mark.parametrize("name", _some_slow([n for n in LOOPS if n not in _OTHERS], _QUICK))
def test_steps_run_without_python_and_other_lengths_compile_nothing(name):
    model, inputs = LOOPS[name]
    compiled = _compiled(model)[1]

    def check(steps):
        assert_same(run_module(compiled, inputs(steps)), run_onnxruntime(model, inputs(steps)))

    check(40)
    check(50)
    with torch.compiler.set_stance("fail_on_recompile"):
        kernels = metrics.generated_kernel_count
        for steps in (9, 30, 230):
            check(steps)
        assert metrics.generated_kernel_count == kernels
    short, long = (python_calls(run_module, compiled, inputs(steps)) for steps in (30, 230))
    assert long - short < 200


@pytest.mark.slow
@pytest.mark.parametrize("name", _OTHERS)
def test_other_loops_match_onnxruntime(name):
    model, inputs = LOOPS[name]
    compiled = _compiled(model)[1]
    for steps in (40, 20):
        assert_same(run_module(compiled, inputs(steps)), run_onnxruntime(model, inputs(steps)))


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
        assert_same(run_module(compiled, inputs), run_onnxruntime(model, inputs))
        calls.append(python_calls(run_module, compiled, inputs))
    assert calls[1] - calls[0] < 80


def test_a_failure_in_a_kernel_raises_the_error_of_eager_mode():
    model = parse("""
        g (int64[N] links, int64 start, int64 steps) => (int64 end) {
          end = Loop(steps, , start) <body = step (int64 t, bool on, int64 at)
              => (bool go, int64 to) {
            go = Identity(on)  [follow] to = Gather(links, at)
          }>
        }""")
    compiled, links = _compiled(model)[1], torch.arange(1, 31)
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
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda batch: run_module(compiled, batch), batches))
    assert_same(results, [run_module(module, batch) for batch in batches])


_TRAINED = ("torchscript_lstm_cell_loop", "hmm_forward", "skipping_rnn", "causal_pooling")
_TRAINED += ("torchscript_nested_loops_if", "torchscript_selective_scan", "dynamo_while_sinkhorn")
_TRAINED += ("tf2onnx_masked_bigru", "torchscript_crf_viterbi", "beam_search", "kalman_filter")
_TRAINED += ("torchscript_kv_cache_decoder",)


@pytest.mark.parametrize("name", _some_slow(_TRAINED, _TRAINED[:1]))
def test_gradients_are_those_of_the_loop_as_written(name):
    model, inputs = LOOPS[name]
    (module, compiled), written = _compiled(model), as_written(onnx_fx.load(model))
    assert_same(gradients(compiled, module, inputs(24)), gradients(written, written, inputs(24)))


def test_the_backward_pass_runs_without_python():
    model, inputs = LOOPS["torchscript_lstm_cell_loop"]
    module, compiled = _compiled(model)
    for steps in (24, 30, 230):
        gradients(compiled, module, inputs(steps))
    short, long = (python_calls(gradients, compiled, module, inputs(n)) for n in (30, 230))
    assert long - short < 200


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "greedy_decode",
        "keras_rnn_loop",
        "lstm_cell_loop",
        "running_argmax",
        "selective_scan",
        "viterbi",
    ],
)
def test_on_cuda(name, compiled):
    module = onnx_fx.load(model_path(f"bench/{name}")).cuda()
    ((inputs, expected),) = data_sets(f"bench/{name}")
    with torch.no_grad():
        run = torch.compile(module) if compiled else module
        results = as_outputs(run(*(x.cuda() for x in to_torch(inputs))))
    assert all(result.is_cuda for result in results)
    assert_same(results, expected)
