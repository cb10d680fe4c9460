"""Choose the fastest way that is right for one call of a loop."""

import copy
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, fx, nn

from onnx_fx.compiler.hoisting.chunks import run_schedule
from onnx_fx.compiler.hoisting.recurrences import Rounds
from onnx_fx.compiler.hoisting.schedule import Schedule, Signature
from onnx_fx.compiler.identity import digests
from onnx_fx.compiler.mode import is_native
from onnx_fx.compiler.purity import is_stock, is_watched, why_impure
from onnx_fx.compiler.steps import (
    NO_LIMIT,
    Blocks,
    Outcome,
    Runner,
    Values,
    is_uniform,
    listed,
    run_steps,
    stacked,
)

# In eager mode, fewer steps do not repay the hoisting.
MIN_HOISTED_STEPS = 16


class Plan:
    """What has been derived from one body. Equal bodies share it, so it has a copy of its own."""

    def __init__(self, body: fx.GraphModule, signature: Signature) -> None:
        self.impurity = why_impure(body)
        self._body = body if self.impurity else copy.deepcopy(body)
        self._signature = signature
        self.rounds = False

    @cached_property
    def _fullest(self) -> Schedule:
        return Schedule(self._body, self._signature, solve=True, only_products=False)

    @cached_property
    def eager_ways(self) -> list[tuple[Schedule, Any]]:
        schedules = [self._fullest]
        if self._fullest.solved:
            schedules.append(Schedule(self._body, self._signature, False, only_products=False))
        return [(s, s.core and partial(run_steps, s.core.module.forward)) for s in schedules]

    @cached_property
    def native_ways(self) -> list[tuple[Schedule, Any]]:
        # Importing inductor takes seconds, which eager mode should not pay.
        from onnx_fx.compiler.native.gradients import DifferentiableRunner

        fused = Schedule(self._body, self._signature, solve=False, only_products=True)
        runner: Runner | None = None
        if fused.core:
            runner = DifferentiableRunner(fused.core.module, len(fused.states), bool(fused.owned))
        return [*([] if self._fullest.core else [(self._fullest, None)]), (fused, runner)]


_PLANS: WeakValueDictionary[Any, Plan] = WeakValueDictionary()
_KEPT_ALIVE: WeakKeyDictionary[nn.Module, Plan] = WeakKeyDictionary()


def plan_for(body: fx.GraphModule, signature: Signature) -> Plan:
    key = digests(body), signature
    plan = _KEPT_ALIVE[body] = _PLANS.get(key) or _PLANS.setdefault(key, Plan(body, signature))
    return plan


def why_as_written(body: nn.Module, state: Values, captured: Values) -> str | None:
    """What makes this call run the body just as it is written."""
    if any(map(is_watched, body.modules())):
        return "the body has hooks"
    if not all(is_stock(value) for value in captured if isinstance(value, nn.Module)):
        return "a layer in the body has hooks, was replaced, or is training Dropout or BatchNorm"
    if not all(isinstance(value, Tensor) for value in state):
        return "the loop carries a sequence, an optional or strings"
    return "autocast is on" if torch._C._is_any_autocast_enabled() else None


def stack_if_uniform(value: Any) -> Any:
    return torch.stack(value) if isinstance(value, list) and is_uniform([value]) else value


def _run(body: Any, count: int | None, state: Values, scanned: Values, captured: Values) -> Outcome:
    limit, native = NO_LIMIT if count is None else count, is_native()
    if (native or limit >= MIN_HOISTED_STEPS) and not why_as_written(body, state, captured):
        plan = plan_for(body, Signature(len(state), len(scanned), count is not None))
        ways = [] if plan.impurity else plan.native_ways if native else plan.eager_ways
        given = tuple(map(stack_if_uniform, captured)) if native else captured
        for schedule, run_core in ways:
            if schedule.solved and plan.rounds:
                continue
            try:
                return run_schedule(schedule, run_core, limit, state, scanned, given)
            except Rounds:
                plan.rounds = True
            except Exception:
                # The body is pure, so it can start again. As written, it either takes what this
                # way could not, or raises the true error at the right node.
                continue
    return run_steps(body, range(limit), state, scanned, captured)


def _joined(blocks: Blocks, empty: Any, stack_sequences: bool) -> Any:
    if empty is None and not (stack_sequences and is_uniform(blocks)):
        return listed(blocks)
    return stacked(blocks)


def without_trips(state: Values, empties: Values) -> Values:
    return (*state, *[[] if empty is None else empty for empty in empties])


def run_loop(
    body: fx.GraphModule,
    count: Tensor | int | None,
    start: Tensor | bool,
    state: Values,
    scanned: Values,
    captured: Values,
    empties: Values,
    stack_sequences: bool = False,
) -> Values:
    count = None if count is None else int(count)
    if not start or (count is not None and count <= 0):
        return without_trips(state, empties)
    state, rows, _ = _run(body, count, state, scanned, captured)
    return (*state, *(_joined(*pair, stack_sequences) for pair in zip(rows, empties)))
