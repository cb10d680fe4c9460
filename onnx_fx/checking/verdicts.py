"""Learn how a module, its loops and its branches would run under `torch.compile`."""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn

from onnx_fx.backend import to_torch
from onnx_fx.checking.comparing import explained, outputs_of
from onnx_fx.checking.generating import CannotGenerate
from onnx_fx.checking.reference import Feeds
from onnx_fx.compiler import routes
from onnx_fx.compiler.compiled_step import only_tracing
from onnx_fx.compiler.routes import Route
from onnx_fx.compiler.sites import run_untraced
from onnx_fx.frontend.conversion.scope import python_type
from onnx_fx.loops.purity import graphs_in, why_impure
from onnx_fx.loops.reference import steps_of
from onnx_fx.loops.spec import LoopCall
from onnx_fx.runtime.control import If, Loop
from onnx_fx.runtime.module import OnnxModule
from onnx_fx.runtime.signature import bind

# A run is stopped at this many trips of one loop, or when it has spent this long in loops.
MAX_TRIPS = 10_000
MAX_SECONDS = 10.0
_MAX_RUNS = 3
# A run in which a loop makes more trips than this shows it at work.
_FEW_TRIPS = 4


class Verdict(NamedTuple):
    route: Route | None  # None if these inputs do not tell
    reason: str

    @property
    def is_fast(self) -> bool | None:
        return None if self.route is None else self.route in (Route.KERNEL, Route.COMPILED_STEP)


class _Endless(Exception):
    pass


def _calls(module: nn.Module) -> Iterator[tuple[fx.Node, Any]]:
    for owner in graphs_in(module):
        for node in owner.graph.find_nodes(op="call_module"):
            if isinstance(child := owner.get_submodule(node.target), If | Loop):
                yield node, child


def graph_breaks(module: OnnxModule) -> dict[str, str]:
    """By place, why a loop or a branch on data cannot be part of one compiled graph."""
    found = {}
    for node, child in _calls(module):
        condition = node.args[0]
        on_data = isinstance(condition, fx.Node) and python_type(condition) is Tensor
        if isinstance(child, If) and not on_data:
            continue
        if reason := why_impure(child, allows_dropout=True):
            found[node.meta["onnx_node"]] = reason
        elif np.ndarray in map(python_type, node.all_input_nodes):
            found[node.meta["onnx_node"]] = "it is given strings"
    return found


@dataclass
class _Call:
    args: tuple[Any, ...]
    trips: int = 0
    finished: bool = False


# The longest call of each loop in one eager run, what ended the run early, and its inputs.
_Run = tuple[dict[Loop, _Call], Exception | None, Feeds]


def _watch(hooks: ExitStack, loop: Loop, longest: dict[Loop, _Call], started: list[float]) -> None:
    call = _Call(())

    def enter(_: nn.Module, args: tuple[Any, ...]) -> None:
        nonlocal call
        call = _Call(args)
        longest.setdefault(loop, call)
        started[:] = started or [time.monotonic()]

    def trip(*_: Any) -> None:
        call.trips += 1
        if call.trips > longest[loop].trips:
            longest[loop] = call
        if call.trips > MAX_TRIPS or time.monotonic() > started[0] + MAX_SECONDS:
            raise _Endless

    def leave(*_: Any) -> None:
        call.finished = True

    hooks.enter_context(loop.register_forward_pre_hook(enter))
    hooks.enter_context(loop.body.register_forward_hook(trip))
    hooks.enter_context(loop.register_forward_hook(leave))


def _observe(module: OnnxModule, feeds: Feeds) -> _Run:
    longest: dict[Loop, _Call] = {}
    started: list[float] = []
    with ExitStack() as hooks:
        for loop in (child for child in module.modules() if isinstance(child, Loop)):
            _watch(hooks, loop, longest, started)
        try:
            outputs_of(module, feeds)
        except Exception as error:
            return longest, error, feeds
    return longest, None, feeds


def _best_run(module: OnnxModule, candidates: Iterable[Feeds], loop_count: int) -> _Run:
    """The first run that shows every loop at work, or else the one that shows the most."""

    def score(run: _Run) -> tuple[int, bool]:
        return sum(call.trips > _FEW_TRIPS for call in run[0].values()), run[1] is None

    runs: list[_Run] = []
    try:
        for feeds in candidates:
            runs.append(run := _observe(module, feeds))
            if isinstance(run[1], _Endless) or score(run) == (loop_count, True):
                break
            if sum(ended is None for _, ended, _ in runs) == _MAX_RUNS:
                break
    except CannotGenerate as error:
        return {}, error, {}
    return max(runs, key=score)


@torch.no_grad()
def _verdict(loop: Loop, call: LoopCall) -> Verdict:
    """Run the call as `torch.compile` would, and read the record. The loop's own comes last."""
    if not steps_of(call):
        return Verdict(None, "these inputs make no trips")
    with routes.recording() as records, only_tracing():
        run_untraced(loop.body, call, stacks_sequences=True)
    own = [record for record in records if record.place == routes.place_of(loop.body)][-1]
    return Verdict(own.route, own.explanation)


def _ask(loop: Loop | None, call: _Call | None, ended: Exception | None) -> Verdict:
    is_endless = isinstance(ended, _Endless)
    # The loop runs again, which is safe only for trips that are known to end.
    if loop and call and (call.finished or (is_endless and call.trips > _FEW_TRIPS)):
        args = LoopCall(*call.args)
        return _verdict(loop, args if call.finished else args._replace(count=_FEW_TRIPS))
    if is_endless:
        return Verdict(None, "the run was stopped in a loop that may never end on these inputs")
    if isinstance(ended, CannotGenerate):
        return Verdict(None, str(ended))
    if ended:
        return Verdict(None, f"the model fails on these inputs: {explained(ended)}")
    return Verdict(None, "these inputs do not reach it")


@torch.no_grad()
def _model_verdict(module: OnnxModule, feeds: Feeds) -> Verdict:
    inputs = bind(module, module._inputs, to_torch(list(feeds.values())), {})
    with routes.recording() as records, only_tracing():
        module._entry.attempt(inputs)
    own = [record for record in records if record.place == routes.MODEL][-1]
    return Verdict(own.route, own.explanation)


def verdicts_of(module: OnnxModule, candidates: Iterable[Feeds]) -> dict[str, Verdict]:
    """By place, a `Verdict` for the model and each loop, from the first inputs that run."""
    loops = [(node, child) for node, child in _calls(module) if isinstance(child, Loop)]
    longest, ended, feeds = _best_run(module, candidates, len(loops))
    found = {routes.MODEL: _ask(None, None, ended) if ended else _model_verdict(module, feeds)}
    for node, loop in loops:
        # An old Scan becomes two loops at one place. The outer one comes first, and decides.
        found.setdefault(node.meta["onnx_node"], _ask(loop, longest.get(loop), ended))
    return found
