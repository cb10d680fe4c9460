"""Compare each value of the rewritten graph with what the file gives each row alone."""

import numpy as np
import onnx_ir as ir

from onnx_fx.common import graphs
from onnx_fx.errors import UnsupportedError
from onnx_fx.frontend.batching import running
from onnx_fx.frontend.batching.rows import Layout
from onnx_fx.frontend.batching.running import Data, Shapes

_ROWS = 2
# Of the largest element. Kernels add in another order for a batch; half precision needs the most.
_TOLERANCES = {8: 1e-6, 4: 1e-3, 2: 3e-2, 1: 0.25}


def _joined(rows: list[np.ndarray], layout: Layout) -> np.ndarray | None:
    rows = list(map(np.atleast_1d, rows))
    if len({row.shape for row in rows}) > 1 or rows[0].ndim <= layout.axis:
        return None
    shape = [size * len(rows) if i == layout.axis else size for i, size in enumerate(rows[0].shape)]
    return np.stack(rows, layout.position).reshape(shape)


def _agree(actual: Data, expected: np.ndarray) -> bool:
    if not isinstance(actual, np.ndarray) or actual.shape != expected.shape:
        return False
    if np.array_equal(actual, expected):
        return True
    if expected.dtype.kind in "iubO":
        return False
    tolerance = _TOLERANCES[expected.itemsize]
    actual, expected = (x.astype(np.promote_types(x.dtype, np.float32)) for x in (actual, expected))
    scale = np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max(initial=0)
    return np.allclose(actual, expected, 0, tolerance * float(scale), equal_nan=True)


class _Row:
    """A run on one row, which goes only as far as it is asked to."""

    def __init__(self, graph: ir.Graph, values: dict[str, Data], wanted: dict[str, Layout]) -> None:
        self._values, self._wanted = dict(values), wanted
        self._steps = running.run(graph, self._values)
        self._ahead: dict[str, Data] = {}

    def take(self, name: str) -> Data:
        while name not in self._ahead:
            _, computed = next(self._steps)
            if computed in self._wanted:
                self._ahead[computed] = self._values[computed]
        return self._ahead.pop(name)


def compare_with_rows(
    graph: ir.Graph, single: ir.Graph, shapes: Shapes, layouts: dict[str, Layout]
) -> None:
    """Raise at the first node that differs. `layouts` has the batched values that both graphs have.

    Each node goes on from the rows' own values, so that rounding cannot add up or flip an index.
    """
    batched = [value.name or "" for value in single.inputs if running.takes_rows(value)]
    feeds = [running.draw(single, shapes, seed) for seed in range(1, _ROWS + 1)]
    feeds = [feeds[0] | {name: row[name] for name in batched} for row in feeds]
    values = feeds[0] | {name: np.concatenate([row[name] for row in feeds]) for name in batched}
    rows = [_Row(single, row, layouts) for row in feeds]
    for node, name in running.run(graph, values):
        if name in layouts and not isinstance(values[name], list):
            expected = _joined([row.take(name) for row in rows], layouts[name])
            if expected is None or not _agree(values[name], expected):
                raise UnsupportedError(
                    f"{graphs.place(node)} gives a row another result in a batch than alone"
                )
            values[name] = expected
