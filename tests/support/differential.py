"""Compare onnxruntime with each road that a random model can take through onnx_fx.

For a long run: `python -m tests.support.differential --count 10000 --roads eager saved`.
`--show SEED` prints a model.
"""

import argparse
import collections
import contextlib
import functools
import gc
import os
import subprocess
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import torch
from torch._dynamo import exc
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._pytree import tree_leaves, tree_map_only

import onnx_fx
from onnx_fx.compiler import eager as eager_routes
from onnx_fx.compiler import routes
from onnx_fx.library import toolchain
from onnx_fx.loops.hoisting import chunks
from tests.support.cases import as_outputs, assert_same, to_torch
from tests.support.kernels import as_if_large
from tests.support.loops import NotTaken, in_one_kernel
from tests.support.promises import checking_backend
from tests.support.random_models import random_model
from tests.support.random_models.hostile import with_hostile_indices

_NOT_ONE_GRAPH = (exc.Unsupported, exc.UserError, GuardOnDataDependentSymNode)


class Refused(Exception):
    """onnxruntime cannot run the model, so there is nothing to compare with."""


def _run_as_written(data, feeds):
    """onnxruntime's optimiser has faults of its own in nested graphs."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    names = [value.name for value in session.get_inputs()]
    return [session.run(None, dict(zip(names, inputs))) for inputs in feeds]


def _with_known_sizes(expected, result):
    """After zero trips onnxruntime gives 0 for a row's sizes that it could not infer."""
    if not isinstance(expected, np.ndarray) or expected.shape[:1] != (0,):
        return expected
    sizes = zip(expected.shape[1:], result.shape[1:], strict=True)
    return expected.reshape([0, *(theirs or ours for theirs, ours in sizes)])


class Trial:
    def __init__(self, seed):
        self.seed = seed
        self.model, self.feeds = random_model(seed)
        try:
            self.expected = _run_as_written(self.model.SerializeToString(), self.feeds)
        except Exception as error:
            raise Refused(str(error)) from error

    @functools.cached_property
    def module(self):
        return onnx_fx.load(self.model)

    def check(self, run):
        for inputs, expected in zip(self.feeds, self.expected):
            given = to_torch(inputs)
            originals = tree_map_only(torch.Tensor, torch.clone, given)
            with torch.no_grad():
                results = as_outputs(run(*given))
            assert len(results) == len(expected)
            assert_same(results, list(map(_with_known_sizes, expected, results)))
            assert_same(given, originals, rtol=0, atol=0)


@contextlib.contextmanager
def rearranging_short_loops():
    """Short loops take the paths of long ones: they are hoisted, a few steps at a time."""
    with (
        mock.patch.object(eager_routes, "MIN_HOISTED_STEPS", 1),
        mock.patch.multiple(chunks, CHUNK_ELEMENTS=1, MIN_CHUNK_STEPS=4),
    ):
        yield


def eager(trial):
    with rearranging_short_loops() if trial.seed % 2 else contextlib.nullcontext():
        trial.check(trial.module)


def saved(trial):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        onnx_fx.save(trial.module, path)
        assert_same(_run_as_written(str(path), trial.feeds), trial.expected, rtol=0, atol=0)


def scripted(trial):
    trial.check(torch.jit.script(trial.module))


def _compile(trial, backend, **options):
    torch.compiler.reset()
    dynamic = (None, True)[trial.seed % 2]
    return torch.compile(trial.module, backend=backend, dynamic=dynamic, **options)


def compiled(trial):
    """As one graph if it can be, which a sequence whose length depends on the data cannot."""
    try:
        trial.check(_compile(trial, checking_backend, fullgraph=True))
    except _NOT_ONE_GRAPH:
        trial.check(_compile(trial, checking_backend))
        return "agrees, in several graphs"


def _gradients(run, module, inputs):
    given = to_torch(inputs)
    leaves = [*module.parameters()]
    leaves += [x.requires_grad_() for x in _floats(given)]
    terms = [(y.flatten() * torch.linspace(-1, 2, y.numel())).sum() for y in _floats(run(*given))]
    loss = sum(terms, 0 * leaves[-1].sum())
    return torch.autograd.grad(loss, leaves, materialize_grads=True)


def _floats(values):
    return [x for x in tree_leaves(values) if x is not None and x.is_floating_point()]


def _check_gradients(trial, run, context=contextlib.nullcontext):
    inputs = trial.feeds[1]
    with mock.patch.object(eager_routes, "MIN_HOISTED_STEPS", 2**63):
        expected = _gradients(trial.module, trial.module, inputs)
    with context():
        assert_same(_gradients(run, trial.module, inputs), expected, atol=1e-3)


def hoisted_gradients(trial):
    _check_gradients(trial, trial.module, rearranging_short_loops)


def compiled_gradients(trial):
    _check_gradients(trial, _compile(trial, "aot_eager"))


def _route_of(check):
    """A refusal is no fault, but it is counted with its reason."""
    with routes.recording() as records:
        try:
            check()
        except NotTaken:
            reasons = [reason for record in records[-1:] for _, reason in record.refusals]
            return f"no kernel: {reasons[0] if reasons else 'no node is left'}"
    slower = [record for record in records if record.refusals and record.is_backward]
    return f"agrees, backward pass in Python: {slower[0].refusals[0][1]}" if slower else None


def kernel(trial):
    return _route_of(lambda: trial.check(in_one_kernel(trial.module)))


def first_kernel(trial):
    """With one of the two inputs, which spares the second kernel that sizes which vary get."""
    del trial.feeds[trial.seed % 2], trial.expected[trial.seed % 2]
    return kernel(trial)


def kernel_gradients(trial):
    return _route_of(lambda: _check_gradients(trial, in_one_kernel(trial.module)))


def large_kernel(trial):
    with as_if_large(threads=1 + trial.seed % 3):
        return kernel(trial)


def large_kernel_gradients(trial):
    with as_if_large(threads=1 + trial.seed % 3):
        return kernel_gradients(trial)


def _outcome(run, inputs):
    try:
        with torch.no_grad():
            return as_outputs(run(*inputs))
    except (IndexError, RuntimeError, ValueError) as error:
        return type(error), str(error)


def hostile(trial):
    """With indices and trip counts that leave their axes, kernels do as eager mode does."""
    module = onnx_fx.load(with_hostile_indices(trial.model, trial.seed))
    raised = []

    def check():
        for inputs in map(to_torch, trial.feeds):
            expected, actual = (_outcome(run, inputs) for run in (module, in_one_kernel(module)))
            raised.append(isinstance(expected, tuple))
            if raised[-1]:
                assert actual == expected
            else:
                assert_same(actual, expected)

    return _route_of(check) or ("raises as eager mode does" if any(raised) else None)


def inductor(trial):
    trial.check(_compile(trial, "inductor"))


def inductor_gradients(trial):
    _check_gradients(trial, _compile(trial, "inductor"))


_ROADS = (eager, saved, scripted, compiled, inductor)
_ROADS += (kernel, first_kernel, kernel_gradients, large_kernel, large_kernel_gradients, hostile)
_ROADS += (hoisted_gradients, compiled_gradients, inductor_gradients)
ROADS = {road.__name__: road for road in _ROADS}


def _outcomes(seed, roads):
    try:
        trial = Trial(seed)
    except Refused as error:
        print(f"seed {seed}: onnxruntime: {error!s:.300}", flush=True)
        yield "onnxruntime", "refuses"
        return
    for road in roads:
        try:
            yield road, ROADS[road](trial) or "agrees"
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            where, what = (
                f"{Path(frame.filename).name}:{frame.lineno}",
                " ".join(str(error).split()),
            )
            print(f"seed {seed}: {road}: {where}: {type(error).__name__}: {what:.300}", flush=True)
            yield road, "FAULT"


def run_sanitised(*arguments):
    """Run this module in a process whose kernels check addresses and undefined behaviour."""
    library = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    # The sanitiser must come first, and needs to find C++'s exceptions when it starts.
    settings = {"LD_PRELOAD": f"{library} libstdc++.so.6", "ASAN_OPTIONS": "detect_leaks=0"}
    flags = "--flags=-O0 -fsanitize=address,undefined -fno-sanitize-recover=all"
    command = [sys.executable, "-m", __spec__.name, flags, *arguments]
    root = Path(__file__).parents[2]
    done = subprocess.run(
        command, cwd=root, env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    return done.stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, nargs="+", help="these, in place of a range")
    parser.add_argument("--roads", nargs="+", choices=ROADS, default=["eager", "saved"])
    parser.add_argument("--flags", type=str.split, default=[], help="for the C compiler")
    parser.add_argument("--sanitise", action="store_true")
    parser.add_argument("--show", type=int, metavar="SEED")
    options = parser.parse_args()
    if options.show is not None:
        print(onnx.printer.to_text(random_model(options.show)[0]))
        return
    if options.sanitise:
        print(run_sanitised(*(word for word in sys.argv[1:] if word != "--sanitise")))
        return
    torch.set_num_threads(1)
    os.environ["ONNX_FX_STRICT"] = "1"
    toolchain.FLAGS += options.flags
    gc.freeze()  # or each collection goes through all of torch
    gc.set_threshold(20_000)
    warnings.filterwarnings("ignore", ".*torch.jit.script")
    counts = collections.Counter()
    for seed in options.seeds or range(options.first_seed, options.first_seed + options.count):
        print(f"seed {seed}", end="\r", file=sys.stderr, flush=True)  # names a crash or a hang
        counts.update(_outcomes(seed, options.roads))
    for (road, outcome), count in sorted(counts.items()):
        print(f"{road}: {outcome}: {count}")
    sys.exit(any(outcome == "FAULT" for _, outcome in counts))


if __name__ == "__main__":
    main()
