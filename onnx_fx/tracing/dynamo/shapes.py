"""Find the shapes that a loop or branch returns, by running its bodies on fake tensors."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols, guard_or_false

from onnx_fx._torch.fakes import is_undecided
from onnx_fx._torch.operators import check
from onnx_fx.loops.interpreting import BodyRunner
from onnx_fx.loops.spec import LoopCall, Values


class ShapesUnknown(Exception):
    pass


def _like(tensor: Tensor, shape: Iterable[Any]) -> Tensor:
    return tensor.new_empty(list(shape))


def _check_alike(a: Any, b: Any) -> None:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        raise ShapesUnknown("a sequence or an optional depends on the data")
    if (a.dim(), a.dtype, a.device) != (b.dim(), b.dtype, b.device):
        raise ShapesUnknown("a rank depends on the data")


class ShapeFinder(BodyRunner):
    """Sizes that depend on the data, or on the step, are unbacked symbols."""

    def __init__(self, env: ShapeEnv) -> None:
        self._env = env

    def _unknown(self) -> Any:
        size: Any = self._env.create_unbacked_symint()
        check(size >= 0)
        return size

    def _either(self, a: Any, b: Any) -> Any:
        if a is b:
            return a
        if all(isinstance(n, int | torch.SymInt) and not isinstance(n, bool) for n in (a, b)):
            return a if guard_or_false(a == b) else self._env.create_unbacked_symint()
        _check_alike(a, b)
        sizes = zip(a.shape, b.shape)
        return _like(a, (m if guard_or_false(m == n) else self._unknown() for m, n in sizes))

    def branch(self, first: Any, second: Any, condition: Any, captured: Values) -> Values:
        if not isinstance(condition, Tensor):
            for branch, taken in ((first, condition), (second, torch.sym_not(condition))):
                if guard_or_false(taken):
                    return self.run(branch, *captured)
        valid = []
        for branch in (first, second):
            try:
                valid.append(self.run(branch, *captured))
            except Exception as error:
                # Otherwise it fails for inputs of these shapes, and so returns nothing.
                if isinstance(error, ShapesUnknown) or is_undecided(error):
                    raise
        if not valid:
            raise ShapesUnknown("both branches fail")
        return tuple(map(self._either, valid[0], valid[-1]))

    def _fixed_point(self, body: Any, state: Values, *rest: Any) -> tuple[Values, Values]:
        """A state that stands for that of any step, and what the body makes of it."""
        step = self._unknown()
        varying: set[tuple[int, int]] = set()

        def general() -> Values:
            return tuple(
                _like(
                    x, (self._unknown() if (i, d) in varying else n for d, n in enumerate(x.shape))
                )
                for i, x in enumerate(state)
            )

        for value in state:
            _check_alike(value, value)
        while True:
            results, count = self.run(body, step, *general(), *rest), len(varying)
            for i, (before, after) in enumerate(zip(state, results[1:])):
                _check_alike(before, after)
                sizes = enumerate(zip(before.shape, after.shape))
                varying.update((i, d) for d, (m, n) in sizes if not guard_or_false(m == n))
            if len(varying) == count:
                return general(), results

    def loop(self, body: Any, call: LoopCall) -> Values:
        count: Any
        start: Any
        count, start, state, scanned, captured, empties = call
        is_number = isinstance(count, int | torch.SymInt)
        if start is False or (is_number and guard_or_false(count <= 0)):
            return call.without_steps()
        if not all(isinstance(rows, Tensor) for rows in scanned):
            raise ShapesUnknown("the elements of a sequence differ in shape")
        rows = [_like(rows, rows.shape[1:]) for rows in scanned]
        outer = set(self._env.var_to_range)
        final, (go_on, *results) = self._fixed_point(body, state, *rows, *captured)
        starts = not isinstance(start, Tensor) and guard_or_false(start)
        runs = starts and (count is None or (is_number and guard_or_false(count > 0)))
        trips = count if runs and is_number and go_on is True else self._unknown()
        if runs:
            check(trips > 0)
        joined = []
        for row, empty in zip(results[len(state) :], empties):
            _check_alike(row, row)
            if empty is None and not outer.issuperset(free_unbacked_symbols(row.shape)):
                raise ShapesUnknown("the elements of a sequence may differ in shape")
            if not runs and empty is not None:
                row = self._either(row, _like(empty, empty.shape[1:]))
            joined.append(_like(row, [trips, *row.shape]))
        return (*final, *joined)
