"""Values that hold a batch, and the nodes that move it from one axis to another.

Only operators whose inputs are the same in every opset are written.
"""

import functools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import sympy

from onnx_fx.errors import UnsupportedError

# A size for one row: a number, or a vector of one element that the graph computes.
Size = int | ir.Value
# The sizes for one row in every call: numbers, and expressions in symbols for those that vary.
Shape = tuple[Any, ...]


def are_numbers(items: Iterable[Any]) -> bool:
    return not any(isinstance(item, sympy.Expr) for item in items)


def is_size(element: Any) -> bool:
    """Whether the element is certain not to be negative."""
    return bool(element.is_nonnegative) if isinstance(element, sympy.Expr) else element >= 0


class Layout(NamedTuple):
    """The batch multiplies this axis. Each row is one run of it, unless they are interleaved."""

    axis: int
    interleaved: bool = False

    @property
    def position(self) -> int:
        """Where the batch would lie as an axis of its own."""
        return self.axis + self.interleaved


FIRST = Layout(0)


@dataclass(frozen=True)
class Rows:
    """A value, with the shape that it has for one row. A batched scalar has (1,)."""

    value: ir.Value
    shape: Shape
    layout: Layout | None = None  # None if all rows share the value
    elements: list[Any] | None = None  # of a small tensor: numbers, or expressions in symbols

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def at(self) -> Layout:
        assert self.layout is not None
        return self.layout


def with_item(items: Sequence[Any], index: int, item: Any) -> list[Any]:
    return [*items[:index], item, *items[index + 1 :]]


def reshaped_layout(x: Rows, shape: Shape) -> Layout | None:
    """Where a Reshape leaves the batch. None if that is in the middle of an axis."""
    outside = math.prod(x.shape[: x.at.position])
    places = [i for i in range(len(shape) + 1) if math.prod(shape[:i]) == outside]
    found = [Layout(i) for i in places if shape[i : i + 1] == (1,)]
    # Products and norms work along the last axis, so the batch had better avoid it.
    found += [Layout(i) for i in places if i < len(shape) - 1 or i == 0]
    found += [Layout(i - 1, True) for i in places if i > 0]
    return x.at if x.at in found and shape[x.at.axis] == 1 else next(iter(found), None)


class Builder:
    """Writes nodes before `node`, in its scope."""

    def __init__(self, model: ir.Model, first_input: ir.Value) -> None:
        self.graph, self._first_input = model.graph, first_input
        self.opset = model.opset_imports.get("", 0) or model.opset_imports.get("ai.onnx", 0)
        self._taken = set(ir.convenience.create_value_mapping(model.graph))
        self._constants: dict[tuple[Any, ...], ir.Value] = {}
        self.node: ir.Node
        # The values that have been rewritten.
        self.rows: dict[ir.Value | None, Rows] = {}

    def new_name(self, stem: str) -> str:
        count = len(self._taken)
        while (name := f"{stem}__{count}") in self._taken:
            count += 1
        self._taken.add(name)
        return name

    def _insert(self, node: ir.Node) -> ir.Node:
        for value in node.outputs:
            value.name = self.new_name("batch")
        node.metadata_props.update(self.node.metadata_props)
        self.graph.insert_before(self.node, node)
        return node

    def op(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        scope, slash, _ = (self.node.name or "").rpartition("/")
        name = self.new_name(f"{scope}{slash}{op_type}")
        return self._insert(ir.node(op_type, inputs, attributes, name=name)).outputs[0]

    def again(self, inputs: Iterable[Rows | ir.Value | None], **changes: Any) -> Sequence[ir.Value]:
        """The node that is being rewritten, on other inputs and with changed attributes."""
        node = self.node
        values = [x.value if isinstance(x, Rows) else x for x in inputs]
        attributes = dict(node.attributes) | changes
        options: dict[str, Any] = {"domain": node.domain, "num_outputs": len(node.outputs)}
        return self._insert(
            ir.node(node.op_type, values, attributes, name=node.name, **options)
        ).outputs

    def constant(self, numbers: int | Sequence[int]) -> ir.Value:
        array = np.array(numbers, np.int64)
        if (key := (array.ndim, *array.flat)) not in self._constants:
            name = self.new_name("batch")
            self._constants[key] = ir.val(name, const_value=ir.tensor(array, name=name))
            self._constants[key].meta["is_batch_constant"] = True
            self.graph.register_initializer(self._constants[key])
        return self._constants[key]

    def vector(self, sizes: Sequence[Size]) -> ir.Value:
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes)  # type: ignore[arg-type]
        parts = [self.constant([size]) if isinstance(size, int) else size for size in sizes]
        return self.op("Concat", *parts, axis=0)

    def item(self, vector: ir.Value, index: int) -> ir.Value:
        return self.op("Gather", vector, self.constant([index]))

    def product(self, sizes: Iterable[Size]) -> Size:
        def times(a: Size, b: Size) -> Size:
            if isinstance(a, int) and isinstance(b, int):
                return a * b
            return (
                b if a == 1 else a if b == 1 else self.op("Mul", self.vector([a]), self.vector([b]))
            )

        return functools.reduce(times, [1, *sizes])

    def with_sizes(self, vector: Rows, changes: dict[int, Size]) -> ir.Value:
        """A vector of sizes, with some of them replaced."""
        known = vector.elements or []
        node = vector.value.producer()
        if are_numbers(known) and (node is None or node.op_type == "Constant"):
            sizes = [changes.get(i, size) for i, size in enumerate(known)]
            return vector.value if sizes == known else self.vector(sizes)
        return self.vector(
            [changes[i] if i in changes else self.item(vector.value, i) for i in range(len(known))]
        )

    def size(self, x: Rows, axis: int) -> Size:
        if isinstance(x.shape[axis], int):
            return x.shape[axis]
        whole = self.item(self.op("Shape", x.value), axis)
        return self.op("Div", whole, self.count(x)) if x.layout and x.layout.axis == axis else whole

    def sizes(self, x: Rows) -> list[Size]:
        return [self.size(x, axis) for axis in range(x.rank)]

    def count(self, near: Rows) -> ir.Value:
        """The number of rows, if possible from a value at hand, so that a block needs no other."""
        size = near.shape[near.at.axis]
        if not isinstance(size, int) or size == 0:
            return self.item(self.op("Shape", self._first_input), 0)
        whole = self.item(self.op("Shape", near.value), near.at.axis)
        return whole if size == 1 else self.op("Div", whole, self.constant([size]))

    def _reshape(self, value: ir.Value, sizes: Sequence[Size]) -> ir.Value:
        return self.op("Reshape", value, self.vector(sizes))

    def moved(self, x: Rows, layout: Layout) -> Rows:
        """The same rows, with the batch along another axis."""
        if x.at == layout or (x.at.axis == layout.axis and x.shape[layout.axis] == 1):
            return replace(x, layout=layout)
        sizes, value = self.sizes(x), x.value
        start, end = x.at.position, layout.position
        if math.prod(x.shape[min(start, end) : max(start, end)]) != 1:
            order = [axis for axis in range(x.rank + 1) if axis != start]
            value = self._reshape(value, [*sizes[:start], -1, *sizes[start:]])
            value = self.op("Transpose", value, perm=[*order[:end], start, *order[end:]])
        return Rows(self._reshape(value, with_item(sizes, layout.axis, -1)), x.shape, layout)

    def reshaped(self, x: Rows, shape: Shape, sizes: list[Size] | None = None) -> Rows:
        """The rows in another shape. Without `sizes`, only axes of size 1 come or go."""
        if shape == x.shape:
            return x
        if sizes is None:
            kept = [axis for axis in range(x.rank) if x.shape[axis] != 1]
            if len(kept) != sum(size != 1 for size in shape):
                raise UnsupportedError("has an axis whose size may or may not be 1")
            others = (self.size(x, axis) for axis in kept)
            sizes = [1 if size == 1 else next(others) for size in shape]
        if x.layout is None:
            return Rows(self._reshape(x.value, sizes), shape)
        if (layout := reshaped_layout(x, shape)) is None:
            x, layout = self.moved(x, FIRST), FIRST
        return Rows(self._reshape(x.value, with_item(sizes, layout.axis, -1)), shape, layout)

    def raised(self, x: Rows, rank: int) -> Rows:
        """With axes of size 1 in front, as broadcasting adds them."""
        return self.reshaped(x, (1,) * (rank - x.rank) + x.shape)

    def repeated(self, x: Rows, layout: Layout, near: Rows) -> Rows:
        """A value that all rows share, once for each row."""
        counts = self.vector(with_item([1] * x.rank, layout.axis, self.count(near)))
        is_single = x.shape[layout.axis] == 1 and self.opset >= 8
        copies = self.op("Expand" if is_single else "Tile", x.value, counts)
        return self.moved(Rows(copies, x.shape, Layout(layout.axis)), layout)

    def placed(self, x: Rows, layout: Layout, near: Rows) -> Rows:
        return self.repeated(x, layout, near) if x.layout is None else self.moved(x, layout)

    def aligned(self, inputs: Sequence[Rows], busy: Collection[int]) -> list[Rows] | None:
        """The inputs, all with the batch along one axis that is not busy. None if there is none."""
        batched = [x for x in inputs if x.layout]
        shape = batched[0].shape
        others = sorted(range(len(shape)), key=lambda axis: shape[axis] != 1)
        for layout in [*(x.at for x in batched), *map(Layout, others)]:
            if layout.axis not in busy and len({x.shape[layout.axis] for x in inputs}) == 1:
                return [self.placed(x, layout, batched[0]) for x in inputs]
        return None

    def with_new_first_axis(self, x: Rows, rank: int) -> Rows:
        """The rows at `rank`, behind one more axis that holds only the batch."""
        return x if x.layout is None else self.moved(self.raised(x, rank + 1), FIRST)
