"""Recurrences whose states can be computed for all steps at once, to the last bit.

Each form takes the initial state and its operands' rows, and returns the state before each step.
It raises `NoClosedForm` for values on which it would not equal the loop.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from onnx_fx.fallbacks import Refused
from onnx_fx.loops.hoisting.kinds import Kind, Kinds, holds_tensor
from onnx_fx.ops import arithmetic

# For `a op b`: whether it holds for a large `a`, and whether it holds for a tie.
_COMPARISONS: dict[Any, tuple[bool, bool]] = {
    operator.gt: (True, False),
    operator.ge: (True, True),
    operator.lt: (False, False),
    operator.le: (False, True),
}


class NoClosedForm(Refused):
    def __init__(self) -> None:
        super().__init__("a closed form would not equal the loop on these values")


class Rounds(NoClosedForm):
    """A sum of fractions. Other inputs will hardly differ in that."""


class Recurrence(NamedTuple):
    form: Callable[..., Tensor]
    operands: list[fx.Node]


def _like(initial: Tensor, rows: Tensor) -> Tensor:
    """Rows in the shape of the state. The state must not grow by broadcasting."""
    pairs = zip(rows.shape[:0:-1], initial.shape[::-1])
    if rows.dim() > initial.dim() + 1 or any(size not in (1, own) for size, own in pairs):
        raise NoClosedForm
    lifted = rows.reshape(len(rows), *[1] * (initial.dim() + 1 - rows.dim()), *rows.shape[1:])
    return lifted.expand(len(rows), *initial.shape)


def _after(initial: Tensor, rows: Tensor) -> Tensor:
    if rows.dtype != initial.dtype:
        raise NoClosedForm
    return torch.cat([initial.unsqueeze(0), _like(initial, rows)[:-1]])


def _delayed(initial: Tensor, rows: Tensor) -> Tensor:
    if rows.shape[1:] != initial.shape:
        raise NoClosedForm
    return _after(initial, rows)


def _running_sum(initial: Tensor, rows: Tensor) -> Tensor:
    terms = _after(initial, rows)
    if terms.is_floating_point():
        # Only small whole numbers add up without the rounding that the loop would do.
        small = terms.abs().sum(0, dtype=torch.float64) < 1 / torch.finfo(terms.dtype).eps
        if not (small.all() and terms.equal(terms.trunc())):
            raise Rounds
    return terms.cumsum(0, dtype=terms.dtype)


def _counter(increment: Any, initial: Tensor, count: int) -> Tensor:
    return _running_sum(initial, initial.new_full([count], increment))


def _held(takes_if: bool, initial: Tensor, conditions: Tensor, rows: Tensor) -> Tensor:
    """The latest row that was taken."""
    takes = _like(initial, conditions if takes_if else ~conditions)
    positions = _like(initial, torch.arange(1, len(rows) + 1, device=rows.device))
    latest = _after(positions.new_zeros(initial.shape), positions * takes).cummax(0).values
    return _after(initial, rows).gather(0, latest)


def _running_extreme(largest: bool, initial: Tensor, rows: Tensor) -> Tensor:
    terms = _after(initial, rows)
    return (terms.cummax(0) if largest else terms.cummin(0)).values


def _record(largest: bool, takes_ties: bool, initial: Tensor, rows: Tensor) -> Tensor:
    """An extreme that a comparison picks. That says which of equal rows it is, and skips NaN."""
    if initial.isnan().any() or rows.isnan().any():
        raise NoClosedForm
    best, rows = _running_extreme(largest, initial, rows), _like(initial, rows)
    beats = rows > best if largest else rows < best
    return _held(True, initial, beats | (rows == best) if takes_ties else beats, rows)


def _other(state: fx.Node, pair: Any) -> Any:
    return next((b for a, b in (pair, pair[::-1]) if a is state and b is not state), state)


def _selection(state: fx.Node, update: fx.Node, kinds: Kinds) -> Recurrence | None:
    condition: Any
    condition, *choices = update.args
    row = _other(state, choices)
    if kinds[row] is Kind.STATE or not holds_tensor(row):
        return None
    takes_if = choices[0] is row
    if kinds[condition] is not Kind.STATE:
        return Recurrence(partial(_held, takes_if), [condition, row])
    if condition.target not in _COMPARISONS or set(condition.args) != {state, row}:
        return None
    large_first, holds_for_tie = _COMPARISONS[condition.target]
    largest = (large_first == (condition.args[0] is row)) == takes_if
    return Recurrence(partial(_record, largest, holds_for_tie == takes_if), [row])


def recognise(state: fx.Node, update: Any, kinds: Kinds) -> Recurrence | None:
    """The closed form of a state whose next value is `update`."""
    if not holds_tensor(state) or not holds_tensor(update):
        return None
    if kinds[update] is not Kind.STATE:
        return Recurrence(_delayed, [update])
    if update.kwargs:
        return None
    if update.target is torch.where:
        return _selection(state, update, kinds)
    is_extreme = update.target in (arithmetic.maximum, arithmetic.minimum)
    pair = update.args[0] if is_extreme else update.args
    if not (is_extreme or update.target is operator.add) or len(pair) != 2:
        return None
    row = _other(state, pair)
    if isinstance(row, int | float):
        return Recurrence(partial(_counter, row), [])
    if kinds[row] is Kind.STATE or not holds_tensor(row):
        return None
    largest = update.target is arithmetic.maximum
    return Recurrence(partial(_running_extreme, largest) if is_extreme else _running_sum, [row])
