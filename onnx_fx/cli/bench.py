"""`onnx-fx bench`."""

import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from onnx_fx.backend import to_torch, without_tf32
from onnx_fx.checking.comparing import Tolerance
from onnx_fx.checking.compiling import compile_module, require_compiler, seconds_by_node
from onnx_fx.checking.reference import NoReference
from onnx_fx.checking.timing import finishing, race
from onnx_fx.checking.verification import Trial, Verification
from onnx_fx.cli import verify
from onnx_fx.cli.terminal import Report, one_line, progress, table

_MAX_SHOWN = 20


def _report(result: Verification, times: dict[str, float], compiling: float | None) -> Report:
    exit, text, data = verify.report(result)
    threads = torch.get_num_threads()
    rows = [
        (name, f"{seconds * 1e3:10.3f} ms", f"{times['onnxruntime'] / seconds:6.2f}x")
        for name, seconds in times.items()
    ]
    lines = [text]
    if rows:
        lines += [f"Time for a call, and speed against onnxruntime (threads: {threads})"]
        lines += table(rows)
    if compiling is not None:
        lines.append(f"The first compiled call took {compiling:.1f} s.")
    timings = {"threads": threads, "seconds": times, "compile_seconds": compiling}
    return Report(exit, "\n".join(lines), data | timings)


def _with_profile(report: Report, spent: dict[tuple[str, ...], float]) -> Report:
    total = sum(spent.values()) or 1
    rows = [
        (f"{seconds * 1e3:10.3f} ms", f"{seconds / total:6.1%}", one_line(", ".join(places)))
        for places, seconds in list(spent.items())[:_MAX_SHOWN]
    ]
    heading = f"Time in the CPU's programs, by groups of fused nodes ({len(rows)} of {len(spent)})"
    profile = [{"nodes": list(places), "seconds": seconds} for places, seconds in spent.items()]
    text = "\n".join([report.text, heading, *table(rows)])
    return Report(report.exit, text, report.data | {"profile": profile})


@torch.no_grad()
def run(options: Namespace) -> Report:
    """Time onnxruntime, the eager module and the compiled one, side by side."""
    tolerance = Tolerance(options.rtol, options.atol)
    if options.threads:
        torch.set_num_threads(options.threads)
    if not options.no_compile:
        require_compiler()
    try:
        trial = Trial(
            options.model,
            options.inputs,
            verify.wishes(options),
            optimise=True,
            device=options.device,
        )
    except NoReference as error:
        return _report(Verification("inconclusive", str(error)), {}, None)
    del trial.sets[1:]
    feeds = trial.sets[0][0]
    inputs = to_torch(list(feeds.values()), options.device)
    runs: dict[str, Callable[[], Any]] = {
        "onnxruntime": partial(trial.reference.session.run, None, feeds),
        "eager": finishing(partial(trial.module, *inputs), options.device),
    }
    result, compiling = trial.check(tolerance), None
    if result.status != "mismatch" and not options.no_compile:
        progress("Compiling, which can take minutes the first time")
        start = time.perf_counter()
        compiled = compile_module(trial.module)
        result = trial.check(tolerance, compiled)
        compiling = time.perf_counter() - start
        runs["compiled"] = finishing(partial(compiled, *inputs), options.device)
    if result.status == "mismatch":
        return _report(result, {}, compiling)
    progress("Timing")
    with without_tf32(options.device):  # so that it times what it has checked
        report = _report(result, race(runs, options.rounds), compiling)
    if options.profile:
        progress("Profiling")
        return _with_profile(report, seconds_by_node(trial.module, inputs))
    return report
