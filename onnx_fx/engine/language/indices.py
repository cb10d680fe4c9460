"""Arithmetic on sizes and indices, and what can be proved of them."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnx_fx.engine.language import scalars
from onnx_fx.engine.language.scalars import BOOL, I64, Expr, Size, as_size, lift, make, terms

LOWEST, HIGHEST = -(2**63), 2**63 - 1
# Kernels check that no axis is longer, so that products of sizes stay far from wrapping, and the
# 10**9 with which exporters end a slice is known to lie beyond it.
MAX_SIZE = 2**29
# For choices of speed, a size that only a run will tell is taken to be this.
TYPICAL_SIZE = 32


@dataclass(frozen=True, eq=False)
class Range:
    """What is known of a symbol."""

    low: int = LOWEST
    high: int = HIGHEST
    typical: int = 1
    below: Size | None = None


def symbol(known: Range) -> Expr:
    return make("symbol", I64, data=known)


def size_symbol(typical: int = TYPICAL_SIZE, low: int = 0) -> Expr:
    return symbol(Range(low, MAX_SIZE, typical))


def counter(below: Size) -> Expr:
    """A symbol that counts from 0. No loop lives to make 2**48 steps."""
    return symbol(Range(0, max(0, min(bounds(below)[1] - 1, 2**48)), typical(below) // 2, below))


@scalars.remembered
def axis(position: int, size: Size) -> Expr:
    """The symbol of an axis. It is the same in all formulas, so that equal ones are one."""
    return counter(size)


def extent(x: Expr) -> Size:
    return x.data.below


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)  # type: ignore[type-var, return-value]


def _atom_bounds(x: Expr) -> tuple[int, int]:
    if x.op == "symbol":
        return x.data.low, x.data.high
    if x.op == "cast" and x.args[0].dtype != I64 and not x.args[0].dtype.is_floating_point:
        return (0, 1) if x.args[0].dtype == BOOL else (-(2**31), 2**31 - 1)
    if x.op not in ("min", "max", "select", "floordiv", "mod"):
        return LOWEST, HIGHEST
    (a, b), (c, d) = map(bounds, x.args[-2:])
    if x.op in ("min", "max", "select"):
        return (max if x.op == "max" else min)(a, c), (min if x.op == "min" else max)(b, d)
    if c < 0:
        return LOWEST, HIGHEST
    # A kernel takes both results to be 0 for a divisor of 0.
    if x.op == "mod":
        return 0, max(d - 1, 0)
    return (min(a // c, a // d), max(b // c, b // d)) if c else (min(a, 0), max(b, 0))


@scalars.remembered
def bounds(x: Size) -> tuple[int, int]:
    """The least and the greatest value."""
    low = high = 0
    for atoms, factor in terms(x).items():
        ends = [factor]
        for atom in atoms:
            ends = [end * other for end in (min(ends), max(ends)) for other in _atom_bounds(atom)]
        low, high = low + min(ends), high + max(ends)
    return low, high


def _upper_limits(x: Expr) -> list[Size]:
    if x.op == "symbol":
        return [] if x.data.below is None else [x.data.below - 1]
    if x.op == "mod" and bounds(x.args[1])[0] > 0:
        return [x.args[1] - 1]
    return list(map(as_size, x.args)) if x.op == "min" else []


@scalars.remembered
def is_at_most(a: Size, b: Size) -> bool:
    """Whether `a <= b` is proved."""
    gap = b - a
    if bounds(gap)[0] >= 0:
        return True
    for atoms, factor in reversed(terms(gap).items()):
        if factor < 0 and all(_atom_bounds(atom)[0] >= 0 for atom in atoms):
            for position, atom in enumerate(atoms):
                rest = factor * product(atoms[:position] + atoms[position + 1 :])
                if limits := _upper_limits(atom):
                    return any(is_at_most(0, gap + rest * (limit - atom)) for limit in limits)
    return False


def at_most(a: Size, b: Size) -> Expr:
    if (holds := is_at_most(a, b)) or is_at_most(b + 1, a):
        return scalars.const(holds, BOOL)
    return make("le", BOOL, (lift(a), lift(b)))


def equal(a: Size, b: Size) -> Expr:
    if (holds := a == b) or is_at_most(a + 1, b) or is_at_most(b + 1, a):
        return scalars.const(holds, BOOL)
    return make("eq", BOOL, (lift(a), lift(b)))


def within(index: Size, size: Size) -> Expr:
    return scalars.apply("and", at_most(0, index), at_most(index + 1, size))


def minimum(a: Size, b: Size) -> Size:
    if (first := is_at_most(a, b)) or is_at_most(b, a):
        return a if first else b
    return make("min", I64, (lift(a), lift(b)))


def maximum(a: Size, b: Size) -> Size:
    if (second := is_at_most(a, b)) or is_at_most(b, a):
        return b if second else a
    return make("max", I64, (lift(a), lift(b)))


def choose(condition: Expr, a: Size, b: Size) -> Size:
    return as_size(scalars.select(condition, a, b))


def _split(x: Size, divisor: Size) -> tuple[Size, Size]:
    """`q` and `r` such that `x == q * divisor + r`, with as much as is evident in `q`."""
    if x == divisor or len(terms(divisor)) != 1:
        return (1, 0) if x == divisor else (0, x)
    [(by_atoms, by_factor)] = terms(divisor).items()
    quotient: Size = 0
    for atoms, factor in terms(x).items():
        if all(atoms.count(atom) >= by_atoms.count(atom) for atom in by_atoms):
            rest = list(atoms)
            for atom in by_atoms:
                rest.remove(atom)
            if factor % by_factor == 0:
                quotient += factor // by_factor * product(rest)
    return quotient, x - quotient * divisor


def floor_divide(x: Size, divisor: Size) -> Size:
    """The divisor is not 0."""
    if isinstance(x, int) and isinstance(divisor, int):
        return x // divisor if divisor else 0
    quotient, rest = _split(x, divisor)
    if rest == 0 or within(rest, divisor).is_true:
        return quotient
    if isinstance(rest, Expr) and rest.op == "floordiv":
        inner = as_size(rest.args[1])
        if is_at_most(0, inner) and is_at_most(0, divisor):
            return quotient + floor_divide(rest.args[0], inner * divisor)
    return quotient + make("floordiv", I64, (lift(rest), lift(divisor)))


def modulo(x: Size, divisor: Size) -> Size:
    """The divisor is not 0."""
    if isinstance(x, int) and isinstance(divisor, int):
        return x % divisor if divisor else 0
    rest = _split(x, divisor)[1]
    if rest == 0 or within(rest, divisor).is_true:
        return rest
    return make("mod", I64, (lift(rest), lift(divisor)))


def divide_up(x: Size, divisor: int) -> Size:
    return floor_divide(x + divisor - 1, divisor)


def _atom_count(x: Size) -> int:
    return sum(atom.op != "symbol" for atoms in terms(x) for atom in atoms)


def linear(index: Sequence[Size], strides: Sequence[Size]) -> Size:
    """The position of an element. Quotients and remainders that belong together are joined."""
    plain: Size = sum(i * stride for i, stride in zip(index, strides))
    if not any(atom.op == "mod" for atoms in terms(plain) for atom in atoms):
        return plain

    def without_remainder(atom: Expr) -> Size:
        if atom.op != "mod":
            return atom
        x, divisor = map(as_size, atom.args)
        return x - divisor * floor_divide(x, divisor)

    joined = sum(n * product(map(without_remainder, atoms)) for atoms, n in terms(plain).items())
    return min(plain, joined, key=_atom_count)


def contiguous_strides(shape: Sequence[Size]) -> list[Size]:
    return [product(shape[i + 1 :]) for i in range(len(shape))]


def unravel(position: Size, shape: Sequence[Size]) -> list[Size]:
    pairs = enumerate(zip(shape, contiguous_strides(shape)))
    quotients = [(i, size, floor_divide(position, stride)) for i, (size, stride) in pairs]
    return [modulo(quotient, size) if i else quotient for i, size, quotient in quotients]


@scalars.remembered
def stride_of(position: Size, along: Expr) -> Size | None:
    """How far a position moves when a symbol grows by 1, or None if that varies."""
    stride: Size = 0
    for atoms, factor in terms(position).items():
        others = [atom for atom in atoms if atom is not along]
        if len(others) < len(atoms) - 1 or along in scalars.symbols_of(*others):
            return None
        if len(others) < len(atoms):
            stride += factor * product(others)
    return stride


_SIMPLIFIED: dict[str, Callable[[Size, Size], Size]] = {
    "floordiv": floor_divide,
    "mod": modulo,
    "min": minimum,
    "max": maximum,
}


def transform(root: Expr, change: Callable[[Expr], Size | None]) -> Expr:
    """Rebuild an expression from its leaves up. `change` may replace symbols and loads."""
    done: dict[Expr, Expr] = {}

    def rebuilt(x: Expr, args: tuple[Expr, ...]) -> Size:
        if x.op == "polynomial":
            return sum(n * product(as_size(done[atom]) for atom in atoms) for atoms, n in x.data)
        if x.op in _SIMPLIFIED and x.dtype == I64 and not any(arg.loads for arg in args):
            return _SIMPLIFIED[x.op](*map(as_size, args))
        return make(x.op, x.dtype, args, x.data)

    def visit(x: Expr) -> Expr:
        if x not in done:
            args = tuple(map(visit, x.args))
            new = x if args == x.args else lift(rebuilt(x, args))
            changed = change(new) if x.op in ("symbol", "load") else None
            done[x] = new if changed is None else lift(changed)
        return done[x]

    return visit(root)


def substitute(root: Size, values: Mapping[Expr, Size]) -> Expr:
    """Replace symbols, all at once."""
    root = lift(root)
    if root.symbols.isdisjoint(values):
        return root
    return transform(root, lambda x: values.get(x) if x.op == "symbol" else None)


_EVALUATED: dict[str, Callable[..., Any]] = {
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "select": lambda condition, a, b: a if condition else b,
    "cast": int,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    **{name: getattr(operator, name) for name in scalars.COMPARISONS},
}


def evaluate(x: Size, value_of: Callable[[Expr], int]) -> int:
    """The value of a size or of a condition on sizes, given those of its symbols."""
    if isinstance(x, int):
        return x
    if x.op in ("const", "symbol"):
        return x.data if x.op == "const" else value_of(x)
    if x.op == "polynomial":
        return sum(n * math.prod(evaluate(a, value_of) for a in atoms) for atoms, n in x.data)
    return _EVALUATED[x.op](*(evaluate(arg, value_of) for arg in x.args))


@scalars.remembered
def typical(x: Size) -> int:
    return evaluate(x, lambda unknown: unknown.data.typical)


def strides_of(position: Size, axes: Sequence[Size]) -> tuple[Size, list[Size]] | None:
    """The offset and the strides of a position, if it is linear in the axes. Some may be 0."""
    strides = [stride_of(position, axis) if isinstance(axis, Expr) else 0 for axis in axes]
    own = {axis for axis in axes if isinstance(axis, Expr)}
    if any(n is None or not own.isdisjoint(scalars.symbols_of(n)) for n in strides):
        return None
    offset = substitute(position, dict.fromkeys(own, 0))
    return None if lift(position).loads else (as_size(offset), strides)  # type: ignore[return-value]


def as_one_factor(size: Size) -> Size:
    """A size of at least 1, in a form that products with it do not multiply out."""
    return size if len(terms(size)) <= 1 else make("max", I64, (lift(size), lift(1)))
