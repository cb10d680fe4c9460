"""Say how a call of a loop would run under `torch.compile`, without compiling it."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from onnx_fx.compiler.hoisting.chunks import run_schedule
from onnx_fx.compiler.hoisting.schedule import Signature
from onnx_fx.compiler.loops import why_as_written
from onnx_fx.compiler.native.arguments import Arguments, steady_growth
from onnx_fx.compiler.native.family import reason_for, trace_step
from onnx_fx.compiler.native.staging import NotStaged, Stager
from onnx_fx.compiler.operands import for_kernels, stack_if_uniform
from onnx_fx.compiler.packing import Packed
from onnx_fx.compiler.plans import plan_for
from onnx_fx.compiler.steps import NO_LIMIT, Outcome, Values, run_steps

TRIAL_STEPS = 4


class Verdict(NamedTuple):
    fast: bool | None  # None if this call makes too few trips to tell
    reason: str


class _Found(Exception):
    pass


def _try_core(
    core: fx.GraphModule, steps: range, state: Values, scanned: Values, captured: Values
) -> Outcome:
    packed, history = Packed(captured), []
    if not packed.is_whole or any(
        isinstance(value, list) and value and isinstance(value[0], Tensor) for value in captured
    ):
        raise NotStaged("the body reads strings, or a sequence whose elements differ in shape")
    for offset, step in enumerate(steps[:TRIAL_STEPS]):
        history.append(Arguments(state, scanned, packed))
        if growth := steady_growth(history):
            numbers = (step, 0, TRIAL_STEPS, *history[-1].sizes)
            growing = {position for position, by in enumerate(growth) if by}
            trace_step(partial(Stager().run, core), history[-1].types, numbers, growth, growing)
            raise _Found(Verdict(True, "one compiled step, repeated without Python"))
        rows = tuple(rows[offset:] for rows in scanned)
        state, _, stopped = run_steps(core, range(step, step + 1), state, rows, captured)
        if stopped:
            break
    if len(history) < TRIAL_STEPS:
        raise _Found(Verdict(None, "these inputs make too few trips to tell"))
    raise NotStaged("a carried value changes its rank, or does not grow by a fixed amount")


@torch.no_grad()
def verdict(
    body: fx.GraphModule,
    count: Tensor | int | None,
    start: Tensor | bool,
    state: Values,
    scanned: Values,
    captured: Values,
    empties: Values,
) -> Verdict:
    """Takes the body and the arguments of a `Loop`."""
    plan = plan_for(body, Signature(len(state), len(scanned), count is not None))
    if reason := why_as_written(body, state, captured) or plan.impurity:
        return Verdict(False, reason)
    limit = NO_LIMIT if count is None else int(count)
    if not start or limit <= 0:
        return Verdict(None, "these inputs make no trips")
    if not all(isinstance(stack_if_uniform(rows), Tensor) for rows in scanned):
        return Verdict(False, "it maps over strings, or over elements that differ in shape")
    given = tuple(map(for_kernels, captured))
    reason = ""
    for schedule, _ in plan.ways(True, state + scanned, given):
        try:
            trial = partial(_try_core, schedule.core.module) if schedule.core else None
            run_schedule(schedule, trial, limit, state, scanned, given)
            return Verdict(True, "all steps are computed at once")
        except _Found as found:
            return found.args[0]
        except GuardOnDataDependentSymNode:
            reason = "a size in the body depends on the values of a tensor"
        except Exception as error:
            reason = reason_for(error)
    return Verdict(False, reason)
