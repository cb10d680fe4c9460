"""The schedules of one body, and which of them a call may take."""

import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import fx, nn

from onnx_fx.loops.hoisting.chunks import run_schedule
from onnx_fx.loops.hoisting.closed_forms import NoClosedForm, Rounds
from onnx_fx.loops.hoisting.parts import ancestors
from onnx_fx.loops.hoisting.schedule import Hoist, Schedule
from onnx_fx.loops.identity import digests, private_copy
from onnx_fx.loops.operands import Packed
from onnx_fx.loops.reference import Outcome, Runner, run_steps
from onnx_fx.loops.spec import LoopCall, LoopSpec
from onnx_fx.ops import reductions

_WITHOUT_GRADIENT = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
_WITHOUT_GRADIENT += (reductions.arg_max, reductions.arg_min)  # type: ignore[assignment]


def _forgets_steps(spec: LoopSpec) -> bool:
    """Whether a state is overwritten, so that no gradient may reach the earlier steps.

    Autograd skips those. Work for many steps at once would multiply them by zeros, and make NaN.
    """
    cut = {node for node in spec.body.graph.nodes if node.target in _WITHOUT_GRADIENT}
    pairs = zip(spec.states, spec.updates)
    return any(state not in ancestors([update], cut) for state, update in pairs)


class Plan:
    """Equal bodies share a plan, so it has a copy of its own. The body must be pure."""

    def __init__(self, body: fx.GraphModule, call: LoopCall) -> None:
        spec = LoopSpec.of(private_copy(body), call)
        self.schedule = cache(partial(Schedule, spec))
        self._forgets_steps = cache(partial(_forgets_steps, spec))
        self._sums_round = False

    def _level(self, call: LoopCall) -> Hoist:
        tensors = Packed(call).tensors if torch.is_grad_enabled() else []
        if any(x.requires_grad for x in tensors):
            # A closed form would also share the gradient of a tie otherwise.
            return Hoist.INVARIANTS if self._forgets_steps() else Hoist.ROWS
        return Hoist.ROWS if self._sums_round else Hoist.CLOSED_FORMS

    def run_at(
        self,
        level: Hoist,
        call: LoopCall,
        count: int,
        runner_of: Callable[[Any], Runner] | None = None,
    ) -> Outcome:
        """`runner_of` takes the core's module, and gives what repeats it."""
        schedule = self.schedule(level)
        core = schedule.core and schedule.core.module
        runner = core and (runner_of(core) if runner_of else partial(run_steps, core.forward))
        return run_schedule(schedule, runner, count, call.state, call.scanned, call.captured)

    def run(self, call: LoopCall, count: int) -> Outcome:
        try:
            return self.run_at(self._level(call), call, count)
        except NoClosedForm as error:
            self._sums_round |= isinstance(error, Rounds)
        return self.run_at(Hoist.ROWS, call, count)


_PLANS: WeakValueDictionary[Any, Plan] = WeakValueDictionary()
_KEPT_ALIVE: WeakKeyDictionary[nn.Module, Plan] = WeakKeyDictionary()


def plan_for(body: fx.GraphModule, call: LoopCall) -> Plan:
    key = digests(body), len(call.state), len(call.scanned), call.count is None
    plan = _KEPT_ALIVE[body] = _PLANS.get(key) or _PLANS.setdefault(key, Plan(body, call))
    return plan
