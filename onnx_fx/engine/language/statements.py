"""A kernel as statements on memory. This is what the printers read.

In their expressions a load has a buffer for its source, and an address for its one operand.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import torch

from onnx_fx.engine.language.graph import Reason, Shape
from onnx_fx.engine.language.scalars import Expr, Size
from onnx_fx.library import kernels

# A buffer of up to this many elements is copied rather than swapped, so it can live in registers.
MAX_SMALL = 16


@dataclass(eq=False)
class Buffer:
    storage: torch.dtype
    count: int | None  # of elements; None if `Reserve` sizes it
    argument: int | None = None  # its position among the call's tensors, if the caller owns it
    is_swapped: bool = False
    home: "Buffer | None" = None  # whose memory it uses, in turns with other buffers

    @property
    def is_small(self) -> bool:
        return self.argument is None and self.count is not None and self.count <= MAX_SMALL


@dataclass(eq=False)
class Store:
    """For each point of the axes, set an element to `expr`, or to its reduction over `over`.

    With `is_scatter`, points may share an address. They then take effect in order, and `combine`
    joins the new element with the one that is there.
    """

    axes: list[Expr]
    buffer: Buffer
    address: Size
    expr: Expr
    over: Expr | None = None
    combine: str | None = None
    is_scatter: bool = False
    # The axes along which a scatter's addresses differ.
    apart: list[Expr] = field(default_factory=list)
    places: tuple[str, ...] = ()


class Strided(NamedTuple):
    buffer: Buffer
    offset: Size
    shape: Shape
    strides: Shape


class Epilogue(NamedTuple):
    """What becomes of each block of a kernel's sums. See `library/calls.h`."""

    store: Store
    sums: Buffer
    given: list[Expr]  # the symbols of its other parameters, from `pitch` to `columns`
    strides: dict[Expr, Size]  # which are symbols too, so that layers of all sizes share the code


@dataclass(eq=False)
class Call:
    """Run a hand-written kernel. If it finds its data invalid, return `reasons[reason]`."""

    kernel: kernels.Kernel
    result: Buffer
    operands: list[Strided]
    options: tuple[Size | float, ...]
    epilogue: Epilogue | None
    reason: int
    places: tuple[str, ...]


@dataclass(eq=False)
class Guard:
    """Return the status of `reasons[reason]` unless `holds` at each point of the axes."""

    axes: list[Expr]
    holds: Expr
    reason: int


@dataclass(eq=False)
class Assign:
    """Give symbols new values, all at once."""

    pairs: list[tuple[Expr, Expr]]


@dataclass(eq=False)
class Reserve:
    """Make room for a shape. The first `kept` elements survive."""

    buffer: Buffer
    shape: Shape
    kept: Size = 0


@dataclass(eq=False)
class Swap:
    first: Buffer
    second: Buffer


@dataclass(eq=False)
class Branch:
    condition: Expr
    sides: list[list["Statement"]]


@dataclass(eq=False)
class Repeat:
    """Run the body, and again until `count` is reached or `done` is 1. `step` ends as the trips."""

    step: Expr
    count: Size | None
    done: Expr | None
    body: list["Statement"]


@dataclass(eq=False)
class Report:
    """Tell the caller a result's address and shape, from this word of the report on."""

    word: int
    buffer: Buffer
    shape: Shape


class Barrier:
    """Where threads share the statements, each waits here for all the others."""


Statement: TypeAlias = (
    Store | Call | Guard | Assign | Reserve | Swap | Branch | Repeat | Report | Barrier
)


class Result(NamedTuple):
    """The caller allocates it from `shape`, or else finds it by the `Report` at `word`."""

    shape: Shape
    word: int | None


@dataclass
class Kernel:
    """A call's tensors are the inputs, and then the results that it can size."""

    numbers: list[Expr]
    body: list[Statement] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    reasons: list[Reason] = field(default_factory=list)
    report_words: int = 0


def statements_in(body: list[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, Branch | Repeat):
            for inner in statement.sides if isinstance(statement, Branch) else [statement.body]:
                yield from statements_in(inner)
