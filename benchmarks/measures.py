"""The measurements. Each checks its results, then returns one row of figures."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch.profiler import ProfilerActivity, profile

import onnx_fx
from benchmarks.workloads import Workload
from onnx_fx.checking.reference import Reference
from onnx_fx.checking.timing import race
from tests.support import loop_models
from tests.support.cases import as_outputs, assert_same, to_torch

Row = dict[str, float]


def in_onnxruntime(work: Workload) -> Callable[[], list]:
    session = Reference(work.model).session
    feeds = {port.name: value for port, value in zip(session.get_inputs(), work.inputs)}
    return partial(session.run, None, feeds)


def _ours(work: Workload) -> dict[str, Callable[[], object]]:
    torch.compiler.reset()
    module, inputs = onnx_fx.load(work.model), to_torch(work.inputs)
    return {"eager": partial(module, *inputs), "compiled": partial(torch.compile(module), *inputs)}


def _check(run: Callable[[], object], expected: list, tolerance: float = 1e-3) -> float:
    """The seconds that the call took."""
    start = time.perf_counter()
    results = as_outputs(run())
    seconds = time.perf_counter() - start
    assert_same(results, expected, rtol=1e-3, atol=tolerance)
    return seconds


@torch.no_grad()
def against_onnxruntime(work: Workload) -> Row:
    theirs, ours = in_onnxruntime(work), _ours(work)
    first_call = {name: _check(run, theirs(), work.tolerance) for name, run in ours.items()}
    times = race({"onnxruntime": theirs, **ours})
    return {
        "onnxruntime ms": times["onnxruntime"] * 1e3,
        "eager ×": times["onnxruntime"] / times["eager"],
        "compiled ×": times["onnxruntime"] / times["compiled"],
        "first call s": first_call["compiled"],
    }


def against_eager(runs: dict[str, Callable[[], object]]) -> Row:
    times = race(runs)
    return {"eager ms": times["eager"] * 1e3, "compiled ×": times["eager"] / times["compiled"]}


def with_gradients_enabled(work: Workload) -> Row:
    ours, expected = _ours(work), in_onnxruntime(work)()
    for run in ours.values():
        _check(run, expected)
    return against_eager(ours)


def peak_bytes(run: Callable[[], object]) -> int:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    changes = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    peak = held = 0
    for event in sorted(changes, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


@torch.no_grad()
def ten_times_the_steps(work: Workload) -> Row:
    torch.compiler.reset()
    module = onnx_fx.load(work.model)
    works = [work._replace(inputs=loop_models.LOOPS[work.name][1](n)) for n in (1000, 10000)]
    row = {}
    for mode, model in (("eager", module), ("compiled", torch.compile(module))):
        runs = [partial(model, *to_torch(sized.inputs)) for sized in works]
        for run, sized in zip(runs, works):
            _check(run, in_onnxruntime(sized)())
        times = race({"short": runs[0], "long": runs[1]}, rounds=3)
        row[f"{mode} time"] = times["long"] / times["short"]
        row[f"{mode} memory"] = peak_bytes(runs[1]) / peak_bytes(runs[0])
    return row
