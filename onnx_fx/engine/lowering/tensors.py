"""Tensors that stand for values of the graph, and the table of rules that compute with them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from onnx_fx._torch.tracing import without_memory
from onnx_fx.engine.language import builder, indices, scalars
from onnx_fx.engine.language.graph import Loop, Shape, Value
from onnx_fx.engine.language.scalars import Expr, Size
from onnx_fx.engine.lowering import dtypes, sizes
from onnx_fx.fallbacks import Refused

F = TypeVar("F", bound=Callable[..., Any])

# By the name of an aten operator, whatever its overload.
RULES: dict[str, Callable[..., Any]] = {}


def lowers(*names: str) -> Callable[[F], F]:
    def register(rule: F) -> F:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


# By a function of torch's. In inference they see the call whole, before it becomes aten calls, and
# may return None to let it go on.
SHORTCUTS: dict[Any, Callable[..., Any]] = {}


def shortcut(*functions: Any) -> Callable[[F], F]:
    def register(rule: F) -> F:
        SHORTCUTS.update(dict.fromkeys(functions, rule))
        return rule

    return register


@dataclass
class Trace:
    """The settings of the one trace that is running."""

    device: torch.device
    # Whether a slice whose bounds are a constant apart may be assumed to lie inside its axis, and
    # a loop that is trained to start.
    is_optimistic: bool
    has_library: bool  # it is inference on a CPU
    has_windows: bool  # it is for a CPU, whose convolutions and pools serve training too
    loops: int = 0  # around the block that is being written
    # Whether the operator that is running writes rows into a cache, and the inputs that got some.
    writes_cache: bool = False
    written: set[Value] = field(default_factory=set)
    # For each padded value: what it was before, the number that fills it, and the offsets.
    padded: dict[Value, tuple[Value, Any, list[Size]]] = field(default_factory=dict)
    # What random numbers derive from, and how many times it has been used in this body.
    stream: Expr | None = None
    draws: int = 0
    is_random: bool = False
    # Each loop that has been differentiated, with the one that goes back through its steps.
    reversals: list[tuple[Loop, Loop]] = field(default_factory=list)
    # What loops would save of their large tables, if a backward pass read it.
    tables: list[Value] = field(default_factory=list)


TRACES: list[Trace] = []


@dataclass
class Memory:
    """What the views of one tensor share."""

    version: int = 0
    is_writable: bool = True
    stored: Value | None = None  # the input, if it is a contiguous one


class Staged(Tensor):
    """A tensor whose elements the kernel will compute."""

    defined_as: Value
    memory: Memory
    version: int

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise Refused("a tensor is used outside the trace that made it")

    @property
    def value(self) -> Value:
        if self.version != self.memory.version:
            raise Refused("a tensor is read after a view of it was changed in place")
        return self.defined_as

    @property
    def dims(self) -> Shape:
        return self.defined_as.shape

    def tolist(self) -> Any:
        if self.dim() == 0:
            return self.item()
        return [self[i].tolist() for i in range(self.size(0))]

    def data_ptr(self, *_: Any, **__: Any) -> Any:
        raise Refused("an operator works on a tensor's memory, in NumPy or in C")

    numpy = __array__ = data_ptr

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Staged({self.dtype}, rank {self.dim()})"


def stage(value: Value, dtype: torch.dtype | None = None) -> Staged:
    shape = list(map(sizes.to_torch, value.shape))
    strides = [sizes.to_torch(n, True) for n in indices.contiguous_strides(value.shape)]
    tensor = without_memory(Staged, shape, strides, dtype or value.dtype, TRACES[-1].device)
    tensor.defined_as, tensor.memory, tensor.version = value, Memory(), 0
    return tensor


def mapped(shape: Sequence[Size], dtype: torch.dtype, element: builder.Element) -> Staged:
    return stage(builder.map_(shape, element), dtype)


def from_first(axis: int, rank: int) -> int:
    if not -max(rank, 1) <= axis < max(rank, 1):
        raise builder.Invalid(f"a tensor of rank {rank} has no axis {axis}")
    return axis % max(rank, 1)


def replaced(items: Sequence[Size], position: int, *new: Size) -> list[Size]:
    return [*items[:position], *new, *items[position + 1 :]]


def broadcast_shape(*operands: Any) -> Shape:
    """A size that varies is taken not to be a 1 that stretches."""
    shapes = [x.dims if isinstance(x, Staged) else x for x in operands]
    shapes = [shape for shape in shapes if isinstance(shape, tuple)]
    result: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for i, size in enumerate(shape, len(result) - len(shape)):
            if size != 1:
                result[i] = size if result[i] == 1 else sizes.assume_equal(result[i], size)
    return tuple(result)


def check_stretches(x: Staged, shape: Sequence[Size]) -> None:
    if x.dim() > len(shape):
        raise builder.Invalid("a tensor has too many axes to be broadcast")
    for size, target in zip(x.dims[::-1], shape[::-1]):
        if size != 1:
            sizes.assume_equal(size, target)


def element_of(x: Any, index: Sequence[Size], dtype: torch.dtype) -> Expr:
    """The element of a broadcast tensor, or a number, in the register of this type."""
    if isinstance(x, Staged):
        element = x.value.at(index[len(index) - x.dim() :])
        return element if x.dtype == dtype else dtypes.converted(element, dtype)
    number = sizes.from_torch(x)
    if isinstance(number, Expr):
        return dtypes.converted(number, dtype)
    if isinstance(number, float) and not dtype.is_floating_point:
        return dtypes.converted(scalars.const(number, scalars.F64), dtype)
    return scalars.const(number, dtypes.register_of(dtype))


def checked_position(position: Any, size: Size) -> Size:
    """A position on an axis, which may count from its end."""
    position = sizes.from_torch(position)
    inside = scalars.apply("and", indices.at_most(0 - size, position), _is_below(position, size))
    builder.check(inside, "an index is out of range")
    return indices.choose(indices.at_most(0, position), position, position + size)


def _is_below(position: Size, size: Size) -> Expr:
    return scalars.apply("not", indices.at_most(size, position))


def only_element(x: Staged) -> Expr:
    for size in x.dims:
        builder.check(indices.equal(size, 1), "a tensor of several elements is taken for a number")
    return builder.seen_through(x.value, [0] * x.dim())


def truth_of(condition: Any) -> Expr:
    """A tensor of one element, a `SymBool` or a Python value, as a condition."""
    given = (
        only_element(condition) if isinstance(condition, Staged) else sizes.from_torch(condition)
    )
    return scalars.cast(scalars.lift(given, scalars.BOOL), scalars.BOOL)
