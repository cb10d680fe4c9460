"""What is derived from a loop's body: its schedules, with their kernels, and which to try when."""

import copy
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, fx, nn

from onnx_fx.compiler.hoisting.chunks import run_schedule
from onnx_fx.compiler.hoisting.recurrences import Rounds
from onnx_fx.compiler.hoisting.schedule import Hoist, Schedule, Signature
from onnx_fx.compiler.identity import digests
from onnx_fx.compiler.packing import Packed
from onnx_fx.compiler.purity import why_impure
from onnx_fx.compiler.steps import Outcome, Runner, Values, run_steps

# With fewer weights, a product costs less in the fused step than batching it does.
MIN_BATCHED_WEIGHTS = 2**14


class Way(NamedTuple):
    schedule: Schedule
    run_core: Runner | None


class Plan:
    """Equal bodies share a plan, so it has a copy of its own."""

    def __init__(self, body: fx.GraphModule, signature: Signature) -> None:
        self.impurity = why_impure(body)
        self._body = body if self.impurity else copy.deepcopy(body)
        self._signature = signature
        self._sums_round = False

    def _in_python(self, hoist: Hoist) -> Way:
        schedule = Schedule(self._body, self._signature, hoist)
        return Way(schedule, schedule.core and partial(run_steps, schedule.core.module.forward))

    def _with_kernels(self, hoist: Hoist) -> Way:
        # Importing inductor takes seconds, which eager mode should not pay.
        from onnx_fx.compiler.native.gradients import DifferentiableRunner

        schedule = Schedule(self._body, self._signature, hoist)
        core, states = schedule.core, len(schedule.states)
        return Way(schedule, core and DifferentiableRunner(core.module, states, schedule.owned))

    solved = cached_property(lambda self: self._in_python(Hoist.RECURRENCES))
    _batched = cached_property(lambda self: self._in_python(Hoist.ROWS))
    _batched_products = cached_property(lambda self: self._with_kernels(Hoist.PRODUCTS))
    _fused = cached_property(lambda self: self._with_kernels(Hoist.INVARIANTS))

    def ways(self, native: bool, inputs: Values, captured: Values) -> Iterator[Way]:
        """The ways to try, best first. `inputs` are the state and the scanned values."""
        can_solve = not (self._sums_round and self.solved.schedule.solved)
        if not native:
            yield from [self.solved] if can_solve else []
            yield from [self._batched] if self.solved.schedule.solved else []
            return
        on_cpu = all(x.is_cpu for x in (*inputs, *captured) if isinstance(x, Tensor))
        # On a CPU a fused step costs less than passes over all rows do, except for their gradients.
        if can_solve and not self.solved.run_core and (torch.is_grad_enabled() or not on_cpu):
            yield self.solved
        positions = self._batched_products.schedule.weights
        weights = (
            Packed([captured[position] for position in positions]).tensors if positions else []
        )
        is_large = any(x.numel() >= MIN_BATCHED_WEIGHTS or not x.is_cpu for x in weights)
        yield self._batched_products if is_large else self._fused

    def run(
        self, native: bool, count: int, state: Values, scanned: Values, captured: Values
    ) -> Outcome | None:
        """None if the body must run as it is written."""
        for way in self.ways(native, state + scanned, captured):
            try:
                return run_schedule(*way, count, state, scanned, captured)
            except Rounds:
                self._sums_round = True
            except Exception:
                # The body is pure, so it can start again. As written, it either takes what this
                # way could not, or raises the true error at the right node.
                continue
        return None


_PLANS: WeakValueDictionary[Any, Plan] = WeakValueDictionary()
_KEPT_ALIVE: WeakKeyDictionary[nn.Module, Plan] = WeakKeyDictionary()


def plan_for(body: fx.GraphModule, signature: Signature) -> Plan:
    key = digests(body), signature
    plan = _KEPT_ALIVE[body] = _PLANS.get(key) or _PLANS.setdefault(key, Plan(body, signature))
    return plan
