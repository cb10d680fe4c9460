"""A loop's steps, one after the other, in Python. Every faster way must give what this gives."""

from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from onnx_fx.loops.spec import LoopCall, Values

# (step, *state, *scanned rows, *captured) -> (go on, *state, *rows)
Step = Callable[..., Values]
# The rows of one output, in order: each block is a list of rows, or a tensor of stacked ones.
Blocks = list[Any]

NO_LIMIT = 2**63 - 1


class Outcome(NamedTuple):
    state: Values
    rows: list[Blocks]
    stopped: bool  # by the body's condition


# Runs at least one of these steps, on state, scanned inputs that start at the first step, captured.
Runner = Callable[[range, Values, Values, Values], Outcome]


def run_steps(
    body: Step, steps: range, state: Values, scanned: Values, captured: Values
) -> Outcome:
    sources = [item.unbind(0) if isinstance(item, Tensor) else item for item in scanned]
    inputs: Iterable[Values] = zip(*sources) if sources else repeat(())
    split = len(state) + 1
    # One flat list, since a tuple for each step would keep the garbage collector busy.
    collected: list[Any] = []
    stopped, width = False, 0
    for step, rows in zip(steps, inputs):
        results = body(step, *state, *rows, *captured)
        state, width = results[1:split], len(results) - split
        collected += results[split:]
        if not results[0]:
            stopped = True
            break
    return Outcome(state, [[collected[column::width]] for column in range(width)], stopped)


def add_rows(rows: list[Blocks], more: list[Blocks]) -> list[Blocks]:
    for blocks, new in zip(rows, more):
        blocks.extend(new)
    return rows or more


def stacked(blocks: Blocks) -> Any:
    if not isinstance(blocks[0][0], Tensor):
        return np.stack(listed(blocks))
    parts = [block if isinstance(block, Tensor) else torch.stack(block) for block in blocks]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def listed(blocks: Blocks) -> list[Any]:
    return [row for block in blocks for row in block]


def is_uniform(blocks: Blocks) -> bool:
    """Whether there are rows, and they are tensors that can be stacked."""
    samples = [row for b in blocks for row in (b[:1] if isinstance(b, Tensor) else b)]
    if not all(isinstance(row, Tensor) for row in samples):
        return False
    return len({(row.shape, row.dtype) for row in samples}) == 1


def results_of(call: LoopCall, outcome: Outcome, stacks_sequences: bool = False) -> Values:
    """The last state, and then each collected output."""
    pairs = zip(outcome.rows, call.empties)
    is_stacked = lambda rows, empty: empty is not None or (stacks_sequences and is_uniform(rows))  # noqa: E731
    return (*outcome.state, *[stacked(x) if is_stacked(x, e) else listed(x) for x, e in pairs])


def steps_of(call: LoopCall) -> range:
    limit = NO_LIMIT if call.count is None else int(call.count)
    return range(limit if call.start else 0)


def run_as_written(body: Step, call: LoopCall, stacks_sequences: bool = False) -> Values:
    if not (steps := steps_of(call)):
        return call.without_steps()
    outcome = run_steps(body, steps, call.state, call.scanned, call.captured)
    return results_of(call, outcome, stacks_sequences)
