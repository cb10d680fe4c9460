"""Copy the rows that a loop's next steps will read into a small buffer, many steps at a time.

A GPU's block has nothing else to do while a step waits for memory, which takes longer than a light
step does.
"""

import itertools
import math
from typing import Any

from onnx_fx.engine.language import indices, scalars
from onnx_fx.engine.language import statements as s
from onnx_fx.engine.language.scalars import Expr
from onnx_fx.engine.passes.barriers import buffers_changed

# The buffers of one loop hold this many elements, for a number of steps within these limits.
ELEMENTS, FEWEST_STEPS, MOST_STEPS = 2**12, 4, 32


def unguarded_stores(loop: s.Repeat) -> list[s.Store]:
    """Those that run in every step and rely on no check in it, so that their reads may go ahead."""
    is_free = lambda x: not any(isinstance(y, s.Guard) for y in s.statements_in([x]))  # noqa: E731
    return [x for x in itertools.takewhile(is_free, loop.body) if isinstance(x, s.Store)]


def _rows_read(
    loop: s.Repeat, stores: list[s.Store], numbers: list[Expr]
) -> dict[Expr, list[Expr]]:
    """The loads that depend on the step and on no data, each with its own axes."""
    found, changed = {}, buffers_changed(loop.body)
    for store in stores:
        axes = [*store.axes, *[store.over] * (store.over is not None)]
        if all(isinstance(n := indices.extent(axis), int) and n > 0 for axis in axes):  # type: ignore[arg-type]
            for load in store.expr.loads:
                is_row = loop.step in load.symbols and load.symbols <= {loop.step, *axes, *numbers}
                if is_row and load.loads == (load,) and load.data not in changed:
                    found[load] = [axis for axis in axes if axis in load.symbols]
    return found  # type: ignore[return-value]


def _prefetch(loop: s.Repeat, kernel: s.Kernel) -> None:
    stores, count = unguarded_stores(loop), 0 if loop.count is None else loop.count
    rows = _rows_read(loop, stores, kernel.numbers)
    shapes: dict[Expr, Any] = {load: list(map(indices.extent, own)) for load, own in rows.items()}
    fitting = ELEMENTS // max(sum(map(math.prod, shapes.values())), 1)
    if not rows or fitting < FEWEST_STEPS or indices.typical(count) < 2 * FEWEST_STEPS:
        return
    steps = min(MOST_STEPS, 1 << (fitting.bit_length() - 1))
    ahead, offset = indices.counter(steps), indices.modulo(loop.step, steps)
    later = indices.minimum(loop.step + ahead, count - 1)
    fills: list[s.Statement] = []
    copies: dict[Expr, Expr] = {}
    for load, own in rows.items():
        kernel.buffers.append(held := s.Buffer(load.data.storage, steps * math.prod(shapes[load])))
        strides = indices.contiguous_strides([steps, *shapes[load]])
        written, read = (indices.linear([first, *own], strides) for first in (ahead, offset))
        source = indices.substitute(load, {loop.step: later})
        fills.append(s.Store([ahead, *own], held, written, source))
        copies[load] = scalars.make("load", load.dtype, (scalars.lift(read),), held)
    for store in stores:
        store.expr = indices.transform(store.expr, copies.get)
    loop.body.insert(0, s.Branch(indices.equal(offset, 0), [fills, []]))


def prefetch_rows(kernel: s.Kernel) -> None:
    for loop in list(s.statements_in(kernel.body)):
        if isinstance(loop, s.Repeat) and loop.done is None:
            _prefetch(loop, kernel)
