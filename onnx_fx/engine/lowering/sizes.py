"""Sizes and conditions of the language, as the `SymInt` and `SymBool` of torch code."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from onnx_fx._torch.tracing import SymbolicNode
from onnx_fx.engine.language import builder, indices, scalars
from onnx_fx.engine.language.scalars import BOOL, F64, Expr, Size, apply, cast
from onnx_fx.fallbacks import Refused


def _without_wrapping(name: str, a: Size, b: Size) -> Size:
    """Python's integers never wrap, so a kernel must stop where its own would."""
    result = getattr(operator, name)(a, b)
    low, high = indices.bounds(result)
    are_sizes = name == "mul" and all(0 <= x <= y <= 2**62 for x, y in map(indices.bounds, (a, b)))
    is_product_of_sizes = are_sizes and isinstance(a, Expr) and isinstance(b, Expr)
    if (low < indices.LOWEST or high > indices.HIGHEST) and not is_product_of_sizes:
        roughly = apply("abs", apply(name, cast(a, F64), cast(b, F64)))
        builder.assume(apply("lt", roughly, 2.0**63 - 2**12), "an integer fits 64 bits")
    return result


def _dividing(divide: Callable[[Size, Size], Size]) -> Callable[[Size, Size], Size]:
    def checked(a: Size, b: Size) -> Size:
        builder.check(apply("not", indices.equal(b, 0)), "an integer is divided by zero")
        if indices.bounds(b)[0] < 0:
            _without_wrapping("sub", 0, a)
        return divide(a, b)

    return checked


_OPERATIONS: dict[str, Callable[..., Size]] = {
    "add": lambda a, b: _without_wrapping("add", a, b),
    "sub": lambda a, b: _without_wrapping("sub", a, b),
    "mul": lambda a, b: _without_wrapping("mul", a, b),
    "neg": lambda a: _without_wrapping("sub", 0, a),
    "abs": lambda a: indices.maximum(a, _without_wrapping("sub", 0, a)),
    "floordiv": _dividing(indices.floor_divide),
    "mod": _dividing(indices.modulo),
    "min": indices.minimum,
    "max": indices.maximum,
    "eq": indices.equal,
    "ne": lambda a, b: apply("not", indices.equal(a, b)),
    "le": indices.at_most,
    "ge": lambda a, b: indices.at_most(b, a),
    "lt": lambda a, b: apply("not", indices.at_most(b, a)),
    "gt": lambda a, b: apply("not", indices.at_most(a, b)),
}
_LOGIC = {"and_": "and", "or_": "or", "not_": "not"}


class _Node(SymbolicNode):
    def __init__(self, value: Size, is_stride: bool = False) -> None:
        super().__init__(scalars.as_size(value) if isinstance(value, Expr) else value, is_stride)

    def is_bool(self) -> bool:
        return isinstance(self.value, bool) or getattr(self.value, "dtype", None) == BOOL

    def compute(self, name: str, *others: Size) -> Size:
        if name in _LOGIC:
            return apply(_LOGIC[name], *(scalars.lift(x, BOOL) for x in (self.value, *others)))
        if name == "choose":
            return indices.choose(scalars.lift(self.value, BOOL), *map(_integer, others))
        if name not in _OPERATIONS:
            raise Refused("a size that varies is computed with floats")
        return _OPERATIONS[name](*map(_integer, (self.value, *others)))

    def guess(self) -> int:
        if not self.is_bool():
            raise Refused("an operator needs a fixed size, and has one that varies")
        holds = bool(indices.typical(self.value))
        if not self.is_stride:
            condition = self.value if holds else apply("not", self.value)
            builder.assume(condition, builder.GUESS)
        return holds

    def require(self) -> None:
        builder.assume(self.value, "sizes are as an operator expects")

    def wrap_float(self, _: float) -> None:
        self.compute("float")


def _integer(x: Size) -> Size:
    return int(x) if isinstance(x, int) else cast(x, scalars.I64)


def to_torch(x: Size, is_stride: bool = False) -> Any:
    """A size or a condition, for torch."""
    node: Any = _Node(x, is_stride)  # which stands in for a SymNode
    if node.is_constant():
        return node.value
    return torch.SymBool(node) if node.is_bool() else torch.SymInt(node)


def from_torch(x: Any) -> Size:
    is_symbolic = isinstance(x, torch.SymInt | torch.SymBool)
    return x.node.value if is_symbolic else x


def checked_shape(sizes: Sequence[Any]) -> tuple[Size, ...]:
    """Sizes that an operator was given, and that may be anything."""
    shape = tuple(map(from_torch, sizes))
    for size in shape:
        builder.check(indices.at_most(0, size), "a size is negative")
        builder.assume(indices.at_most(size, indices.MAX_SIZE), "no axis is longer than 2**29")
    if indices.bounds(indices.product(shape))[1] > 2**62:
        count = scalars.const(1, F64)
        for size in shape:
            count = apply("mul", count, cast(size, F64))
        builder.assume(apply("lt", count, 2.0**60), "a tensor has fewer than 2**60 elements")
    return shape


def assume_equal(a: Size, b: Size) -> Size:
    """The simpler of two sizes that must be equal."""
    builder.assume(indices.equal(a, b), "two sizes are equal")
    return min(a, b, key=lambda size: max((s.serial for s in scalars.symbols_of(size)), default=-1))
