"""If as `cond`."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from onnx_fx._torch.exporting import cond, on_trial
from onnx_fx._torch.operators import assert_async, check
from onnx_fx.errors import UnsupportedError
from onnx_fx.loops.spec import Values
from onnx_fx.tracing.exported.operands import Operands, fresh, plain, read_size, scalar

Branch = Callable[..., Values]

# What operators raise on operands that do not fit. Subclasses of these are the tracer's own errors.
_WRONG_SIZES = (AssertionError, IndexError, RuntimeError, ValueError)
_GUARDS_ARE_CHECKED = ContextVar("guards_are_checked", default=False)


@contextmanager
def guards_are_checked() -> Iterator[None]:
    """For a writer of ONNX that does not drop a trace's assumptions unseen, as torch's does."""
    token = _GUARDS_ARE_CHECKED.set(True)
    try:
        yield
    finally:
        _GUARDS_ARE_CHECKED.reset(token)


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, int | torch.SymInt | torch.SymBool):
        return scalar(value, torch.bool if isinstance(value, bool | torch.SymBool) else torch.int64)
    raise UnsupportedError("torch cannot export a branch that chooses a sequence or an optional")


class Chosen(NamedTuple):
    """One result of a `cond`, which cannot join most symbolic shapes, and so gets flat tensors."""

    elements: Tensor
    sizes: Values  # as tensors
    shapes: list[list[Any]]  # in each branch, with None for a size that only it can compute
    is_number: bool

    def shaped(self, known: Sequence[Any]) -> Any:
        if not self.sizes:
            return self.elements.item() if self.is_number else self.elements
        shape = [read_size(size) if n is None else n for n, size in zip(known, self.sizes)]
        check(self.elements.size(0) == math.prod(shape))
        return self.elements.view(shape)

    def joined(self) -> Any:
        return self.shaped(
            [
                m if m is not None and n is not None and statically_known_true(m == n) else None
                for m, n in zip(*self.shapes)
            ]
        )


def choose(
    condition: Any, branches: Sequence[Branch], captured: Values, detach: bool = False
) -> list[Chosen]:
    operands = Operands(captured, detach)
    shapes: dict[int, list[torch.Size]] = {}
    is_number: list[bool] = []

    def flat(side: int) -> Branch:
        def run(*given: Any) -> Values:
            with operands.rebuilt(given) as arguments:
                results = branches[side](*arguments)
            tensors = [_as_tensor(x) for x in results]
            is_number[:] = [not isinstance(x, Tensor) for x in results]
            shapes[side] = [x.shape for x in tensors]
            if len({tuple(map(len, found)) for found in shapes.values()}) > 1:
                raise UnsupportedError("torch cannot export branches whose results differ in rank")
            sizes = [scalar(n, torch.int64) for x in tensors for n in x.shape]
            return (*[fresh(fresh(x).flatten() if x.dim() > 1 else x) for x in tensors], *sizes)

        return run

    results = cond(scalar(condition, torch.bool), flat(0), flat(1), operands.flat)
    sizes = iter(results[len(is_number) :])
    return [
        Chosen(
            elements,
            tuple(next(sizes) for _ in pair[0]),
            [[operands.outside(n) for n in shape] for shape in pair],
            number,
        )
        for elements, number, *pair in zip(results, is_number, shapes[0], shapes[1])
    ]


def _ranks(run: Branch, captured: Values) -> list[int] | Exception:
    """The ranks of a branch's results on these sizes, or why it fails."""
    with on_trial():
        try:
            return [_as_tensor(x).dim() for x in run(*captured)]
        except Exception as error:
            return error


def _only_branch(branches: Sequence[Branch], side: int, condition: Any, captured: Values) -> Values:
    """The other branch fails on these sizes. So does the program, if a call takes that one."""
    if torch.onnx.is_in_onnx_export():  # which drops assertions
        raise UnsupportedError(
            "one branch of an If fails on the example's sizes, so torch cannot trace both"
        )
    is_true = scalar(condition, torch.bool)
    assert_async(~is_true if side else is_true, "this branch of an If needs inputs of other sizes")
    return branches[side](*captured)


def branch(branches: Sequence[Branch], condition: Any, captured: Values) -> Values:
    condition = plain(condition)
    if isinstance(condition, bool):
        return branches[not condition](*captured)
    is_data = isinstance(condition, Tensor) or free_unbacked_symbols(condition)
    ranks = [_ranks(run, captured) for run in branches]
    for side in (0, 1) if is_data else ():
        if isinstance(ranks[side], list) and type(ranks[1 - side]) in _WRONG_SIZES:
            return _only_branch(branches, side, condition, captured)
    if is_data or ranks[0] == ranks[1]:
        return tuple(result.joined() for result in choose(condition, branches, captured))
    if torch.onnx.is_in_onnx_export() and not _GUARDS_ARE_CHECKED.get():
        raise UnsupportedError(
            "torch cannot join these two branches, and torch.onnx.export would keep only the one "
            "for the example's sizes; use onnx_fx.export"
        )
    return branches[not condition](*captured)  # The program gets a guard on the sizes.
