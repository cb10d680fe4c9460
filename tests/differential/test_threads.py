"""One module, called from several threads at once."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import onnx_fx
from tests.support.cases import assert_same
from tests.support.differential import Trial, rearranging_short_loops
from tests.support.loop_models import LOOPS
from tests.support.models import run_module, run_onnxruntime

_THREADS = 4


@pytest.fixture(autouse=True)
def _frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(interval)


def _check_together(run, feeds, expected):
    """Threads take the inputs in different orders, and share the first call."""
    barrier = threading.Barrier(_THREADS)

    def work(first):
        barrier.wait()
        for turn in range(first, first + 3):
            index = turn % len(feeds)
            assert_same(run_module(run, feeds[index]), expected[index])

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(work, range(_THREADS)))


@pytest.mark.parametrize("seed", range(25))
def test_a_random_model_from_several_threads(seed):
    trial = Trial(seed)
    with rearranging_short_loops():
        _check_together(trial.module, trial.feeds, trial.expected)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_loop_from_several_threads(backend):
    model, inputs = LOOPS["torchscript_lstm_cell_loop"]
    feeds = [inputs(steps) for steps in (20, 33, 50)]
    torch.compiler.reset()
    compiled = torch.compile(onnx_fx.load(model), backend=backend, dynamic=True)
    run_module(compiled, feeds[0])  # torch itself cannot compile in one thread and run in another
    _check_together(compiled, feeds, [run_onnxruntime(model, given) for given in feeds])
