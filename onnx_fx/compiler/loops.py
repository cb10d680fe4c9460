"""Run one call of a loop: by its plan where that is right, and else as it is written."""

from typing import Any

import torch
from torch import Tensor, fx, nn

from onnx_fx.compiler.hoisting.schedule import Signature
from onnx_fx.compiler.mode import is_native
from onnx_fx.compiler.operands import for_kernels
from onnx_fx.compiler.plans import Plan, plan_for
from onnx_fx.compiler.purity import is_stock, is_watched
from onnx_fx.compiler.steps import (
    NO_LIMIT,
    Blocks,
    Values,
    is_uniform,
    listed,
    run_steps,
    stacked,
    without_trips,
)

# In eager mode, fewer steps do not repay the hoisting.
MIN_HOISTED_STEPS = 16


def why_as_written(body: nn.Module, state: Values, captured: Values) -> str | None:
    """What makes this call run the body just as it is written."""
    if any(map(is_watched, body.modules())):
        return "the body has hooks"
    if not all(is_stock(value) for value in captured if isinstance(value, nn.Module)):
        return "a layer in the body has hooks, was replaced, or is training Dropout or BatchNorm"
    if not all(isinstance(value, Tensor) for value in state):
        return "the loop carries a sequence, an optional or strings"
    return "autocast is on" if torch._C._is_any_autocast_enabled() else None


def _joined(blocks: Blocks, empty: Any, stack_sequences: bool) -> Any:
    if empty is None and not (stack_sequences and is_uniform(blocks)):
        return listed(blocks)
    return stacked(blocks)


def run_loop(
    body: fx.GraphModule, args: Values, stack_sequences: bool = False, plan: Plan | None = None
) -> Values:
    """`args` are those of `Loop.forward`. A caller that gives a plan has made sure it applies."""
    count, start, state, scanned, captured, empties = args
    limit, native = NO_LIMIT if count is None else int(count), is_native()
    if not start or limit <= 0:
        return without_trips(state, empties)
    outcome = None
    if native or limit >= MIN_HOISTED_STEPS:
        if plan is None and not why_as_written(body, state, captured):
            plan = plan_for(body, Signature(len(state), len(scanned), count is not None))
        if plan is not None and not plan.impurity:
            given = tuple(map(for_kernels, captured)) if native else captured
            outcome = plan.run(native, limit, state, scanned, given)
    state, rows, _ = outcome or run_steps(body, range(limit), state, scanned, captured)
    return (*state, *[_joined(*pair, stack_sequences) for pair in zip(rows, empties)])
