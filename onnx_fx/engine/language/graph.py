"""The graph of a kernel: tensors that formulas define, with branches and loops around them.

A value never changes once it is defined. Memory is assigned later, by `passes/memory.py`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from onnx_fx.engine.language import indices, scalars
from onnx_fx.engine.language.scalars import Expr, Size
from onnx_fx.library.kernels import Kernel

Shape = tuple[Size, ...]


@dataclass(eq=False)
class Formula:
    """An expression for each point of a box. It counts along an axis of size 1 with plain 0."""

    shape: Shape
    expr: Expr

    @staticmethod
    def of(shape: Sequence[Size], element: Callable[..., Size]) -> "Formula":
        return Formula(tuple(shape), scalars.lift(element(*index_of(shape))))

    @property
    def axes(self) -> list[Expr]:
        return [i for i in index_of(self.shape) if isinstance(i, Expr)]

    def at(self, index: Sequence[Size]) -> Expr:
        pairs = zip(index_of(self.shape), index, strict=True)
        return indices.substitute(self.expr, {a: i for a, i in pairs if isinstance(a, Expr)})

    @property
    def copied(self) -> "Value | None":
        """The value that this is a plain copy of."""
        source = self.expr.data if self.expr.op == "load" else None
        if source is None or source.shape != self.shape:
            return None
        return source if source.at(index_of(self.shape)) is self.expr else None

    @property
    def reshaped(self) -> "Value | None":
        """The value that has just these elements, in the same order in memory."""
        source = self.expr.data if self.expr.op == "load" else None
        if source is None or indices.product(source.shape) != indices.product(self.shape):
            return None
        own = indices.linear(index_of(self.shape), indices.contiguous_strides(self.shape))
        return source if address_of(self.expr) == own else None


def index_of(shape: Sequence[Size]) -> list[Size]:
    return [0 if size == 1 else indices.axis(i, size) for i, size in enumerate(shape)]


def typical_count(shape: Sequence[Size]) -> int:
    return indices.typical(indices.product(shape))


@dataclass(eq=False)
class Value:
    """A tensor. Its elements lie in the order of its axes, but with `outermost` first."""

    shape: Shape
    dtype: torch.dtype  # that of a register
    node: "Node | None" = field(default=None, repr=False)
    outermost: int = 0
    is_copy: bool = False  # made for the order of its elements, so that fusion leaves it
    storage: torch.dtype | None = None  # the type of its elements in memory, if that is narrower

    def at(self, index: Sequence[Size]) -> Expr:
        pairs = zip(index, self.shape, strict=True)
        args = tuple(scalars.lift(0 if size == 1 else i) for i, size in pairs)
        return scalars.make("load", self.dtype, args, self)

    def whole(self) -> Formula:
        return Formula.of(self.shape, lambda *index: self.at(index))

    def address(self, index: Sequence[Size]) -> Size:
        order = sorted(range(len(self.shape)), key=lambda i: i != self.outermost)
        strides = indices.contiguous_strides([self.shape[i] for i in order])
        return indices.linear([index[i] for i in order], strides)

    @property
    def is_static(self) -> bool:
        return not scalars.symbols_of(*self.shape)


def address_of(load: Expr) -> Size:
    return _address_of(load, load.data.outermost, load.data.shape)


@scalars.remembered
def _address_of(load: Expr, _outermost: int, _shape: Shape) -> Size:
    return load.data.address(list(map(scalars.as_size, load.args)))


@dataclass(eq=False)
class Slot(Value):
    """A value that a branch or a loop hands on. The sizes at `free` come with it, as symbols."""

    free: tuple[int, ...] = ()


@dataclass(eq=False)
class Block:
    nodes: list["Node"] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)


@dataclass(eq=False, kw_only=True)
class Node:
    formulas: list[Formula] = field(default_factory=list)
    operands: list[Value] = field(default_factory=list)  # taken whole, perhaps with their memory
    blocks: list[Block] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    places: tuple[str, ...] = ()  # the ONNX nodes whose work it does

    @property
    def formula(self) -> Formula:
        return self.formulas[0]


class Map(Node):
    """Each element is the formula at its index. Views, gathers and constants are maps too."""


@dataclass(eq=False, kw_only=True)
class Reduce(Node):
    """The formula, combined along its last axis. A sum adds a `product` with one rounding."""

    combine: str  # add, mul, max or min


@dataclass(eq=False, kw_only=True)
class Scatter(Node):
    """The operand, with one element changed for each point of the formula, in order.

    The formula is a `put` of the new element and its index.
    """

    combine: str | None
    # It writes into an input, as into a decoder's cache. To write the same again does no harm.
    is_effect: bool = False


@dataclass(eq=False, kw_only=True)
class Concat(Node):
    axis: int


class Operand(NamedTuple):
    """How a hand-written kernel wants one of its tensors in memory."""

    storage: torch.dtype = torch.float32
    dense_axes: int = 0  # how many of the last axes must be contiguous


@dataclass(eq=False, kw_only=True)
class Library(Node):
    """A call of a hand-written kernel, on one formula for each of its `layouts`.

    A kernel that is `blocked` hands its result over in blocks of batch, rows and columns.
    `passes/library.py` then adds a last formula, the epilogue, which reads them as `sums`.
    """

    kernel: Kernel
    layouts: tuple[Operand, ...]
    options: tuple[Size | float, ...] = ()
    blocked: Shape | None = None
    sums: Value | None = None


class Reason(NamedTuple):
    """Why a kernel may stop. The text stays in Python, and the kernel returns its number."""

    text: str
    is_error: bool  # the model as written raises here; otherwise the kernel assumed too much


@dataclass(eq=False, kw_only=True)
class Check(Node):
    """Stops the kernel unless the formula holds everywhere. It guards the nodes after it."""

    reason: Reason


@dataclass(eq=False, kw_only=True)
class Let(Node):
    """Reads an integer that sizes and indices can then use."""

    symbol: Expr


class If(Node):
    """Runs the first block if the formula holds, else the second. Its outputs are slots."""


@dataclass(eq=False, kw_only=True)
class Loop(Node):
    """Runs its block at least once, and then until the count is reached or an `Until` holds.

    `state` starts as the operands, and becomes the block's results after each step. The outputs are
    the last state, and then the rows that the block collects. There are `trips` of each.
    """

    step: Expr
    count: Size | None
    trips: Size
    state: list[Slot]
    is_reversed: bool = False  # a counted loop's first step then collects the last row

    @property
    def is_counted(self) -> bool:
        return self.trips == self.count

    def row_of(self, step: Size) -> Size:
        """The row that a step collects, which is also the step that collects a row."""
        return self.trips - 1 - step if self.is_reversed else step

    @property
    def typical_trips(self) -> int:
        return max(1, indices.typical(self.trips))


class Until(Node):
    """Makes this step of the loop the last if the formula holds."""


@dataclass(eq=False, kw_only=True)
class Collect(Node):
    """The formula is this step's row of one of the loop's outputs."""

    rows: Value


@dataclass(eq=False, kw_only=True)
class Output(Node):
    """The formula is a result of the kernel."""

    storage: torch.dtype
    # If it is one share of the result: the whole shape, and the index there of each of its points.
    part_of: tuple[Shape, list[Size]] | None = None


class Program(NamedTuple):
    inputs: list[tuple[Value, torch.dtype]]  # with the type of the elements in memory
    numbers: list[Expr]  # the symbols that a call gives values
    block: Block


def nodes_in(block: Block) -> Iterator[Node]:
    """All nodes at any depth, each before those inside it."""
    for node in block.nodes:
        yield node
        for inner in node.blocks:
            yield from nodes_in(inner)


def runs_in(block: Block, runs: int = 1) -> Iterator[tuple[Node, int]]:
    """All nodes at any depth, each with the number of times that it typically runs."""
    for node in block.nodes:
        yield node, runs
        for inner in node.blocks:
            yield from runs_in(inner, runs * node.typical_trips if isinstance(node, Loop) else runs)


def _free_sizes(values: Sequence[Value]) -> list[Size]:
    return [x.shape[i] for x in values if isinstance(x, Slot) for i in x.free]


def defined_by(node: Node) -> list[Value | Size]:
    """The values and symbols that nodes after this one can use."""
    found: list[Value | Size] = [*node.outputs, *_free_sizes(node.outputs)]
    if isinstance(node, Let):
        found.append(node.symbol)
    if isinstance(node, Loop) and not node.is_counted:
        found.append(node.trips)
    return found


def given_to_block(node: Node) -> list[Value | Size]:
    return [node.step, *node.state, *_free_sizes(node.state)] if isinstance(node, Loop) else []


def used_directly(node: Node) -> set[Value | Size]:
    """The values and symbols that a node uses, apart from those in its blocks."""
    values = [*node.operands, *(x.data for f in node.formulas for x in f.expr.loads)]
    found: set[Value | Size] = {*values}
    for formula in node.formulas:
        found |= formula.expr.symbols - {*formula.axes} | scalars.symbols_of(*formula.shape)
    for value in (*values, *node.outputs):
        found |= scalars.symbols_of(*value.shape)
    if isinstance(node, Loop) and node.count is not None:
        found |= scalars.symbols_of(node.count)
    if isinstance(node, Library):
        found |= scalars.symbols_of(*node.options, *node.blocked or ())  # type: ignore[arg-type]
    return found


def used_by(node: Node) -> set[Value | Size]:
    """The values and symbols from outside a node that it or its blocks use."""
    found = used_directly(node)
    for block in node.blocks:
        inner = {x for child in block.nodes for x in used_by(child)} | {*block.results}
        inner |= scalars.symbols_of(*(size for x in block.results for size in x.shape))
        found |= inner - {x for child in block.nodes for x in defined_by(child)}
    return found - {*defined_by(node), *given_to_block(node)}


def is_safe(node: Node) -> bool:
    """Whether a node provably stays in bounds and cannot fail, so that it may run anywhere."""
    if not isinstance(node, Map | Reduce | Concat):
        return False
    return all(
        all(indices.is_at_most(0, size) for size in formula.shape)
        and all(
            indices.within(scalars.as_size(i), size).is_true
            for load in formula.expr.loads
            for i, size in zip(load.args, load.data.shape)
        )
        for formula in node.formulas
    )
