"""Scalar expressions. Equal expressions are one object, so `is` compares them."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeAlias, TypeVar

import torch

# The types of registers. Narrower types are held in these, and rounded after each operation.
F32, F64, I32, I64, BOOL = torch.float32, torch.float64, torch.int32, torch.int64, torch.bool

P = ParamSpec("P")
R = TypeVar("R")

COMPARISONS = ("lt", "le", "eq", "ne")

_SERIALS = itertools.count()
_INTERNED: dict[Any, Any] = {}
_LOCK = threading.RLock()


class Expr:
    """An operation on scalars. `data` is a constant's number, a load's source, and so on.

    Python's arithmetic operators are for sizes and indices, which never wrap. Arithmetic on the
    elements of tensors goes through `apply`.
    """

    __slots__ = ("args", "data", "dtype", "loads", "op", "serial", "symbols")

    def __init__(self, op: str, dtype: torch.dtype, args: tuple["Expr", ...], data: Any) -> None:
        self.op, self.dtype, self.args, self.data = op, dtype, args, data
        self.serial = next(_SERIALS)
        inner = frozenset().union(*(arg.symbols for arg in args))
        self.symbols: frozenset[Expr] = frozenset([self]) if op == "symbol" else inner
        loads = dict.fromkeys(load for arg in args for load in arg.loads)
        self.loads: tuple[Expr, ...] = (*loads, self) if op == "load" else tuple(loads)

    def __add__(self, other: "Size") -> "Size":
        if other == 0 and self.op != "const":
            return self
        return polynomial([*terms(self).items(), *terms(other).items()])

    def __mul__(self, other: "Size") -> "Size":
        if other in (0, 1) and self.op != "const":
            return self if other == 1 else 0
        pairs = itertools.product(terms(self).items(), terms(other).items())
        return polynomial([(a + b, m * n) for (a, m), (b, n) in pairs])

    def __sub__(self, other: "Size") -> "Size":
        return self + other * -1

    def __rsub__(self, other: "Size") -> "Size":
        return self * -1 + other

    __radd__, __rmul__ = __add__, __mul__

    @property
    def is_true(self) -> bool:
        return self.op == "const" and bool(self.data)

    @property
    def is_false(self) -> bool:
        return self.op == "const" and not self.data

    def __bool__(self) -> bool:
        raise TypeError("an expression has no value until the kernel runs")


# A size or an index. One that is constant is always a Python integer.
Size: TypeAlias = Expr | int
Monomial = tuple[Expr, ...]


@contextmanager
def session() -> Iterator[None]:
    """Hold while one kernel is traced and printed. Its source then depends on nothing earlier."""
    with _LOCK:
        is_outermost = _INTERNED.setdefault(_LOCK, token := object()) is token
        try:
            yield
        finally:
            if is_outermost:
                _INTERNED.clear()


def next_serial() -> int:
    """A number that is greater than the serial of every expression so far."""
    return next(_SERIALS)


def make(op: str, dtype: torch.dtype, args: tuple[Expr, ...] = (), data: Any = None) -> Expr:
    # The text tells 0.0 from -0.0, and equals itself for NaN.
    key = op, dtype, args, repr(data) if op == "const" else data
    if key not in _INTERNED:
        _INTERNED[key] = Expr(op, dtype, args, data)
    return _INTERNED[key]


def remembered(function: Callable[P, R]) -> Callable[P, R]:
    """Keep a function's results until the session ends."""

    @functools.wraps(function)
    def look_up(*args: Any) -> R:
        key = function, *args
        if key not in _INTERNED:
            _INTERNED[key] = function(*args)  # type: ignore[call-arg]
        return _INTERNED[key]

    return look_up  # type: ignore[return-value]


def const(value: float, dtype: torch.dtype) -> Expr:
    if dtype in (I32, I64):
        half = 2 ** (8 * dtype.itemsize - 1)
        return make("const", dtype, data=(int(value) + half) % (2 * half) - half)
    return make("const", dtype, data=bool(value) if dtype == BOOL else float(value))


def lift(x: Expr | float, dtype: torch.dtype = I64) -> Expr:
    return x if isinstance(x, Expr) else const(x, dtype)


def as_size(x: Expr) -> Size:
    return x.data if x.op == "const" else x


def symbols_of(*sizes: Size) -> frozenset[Expr]:
    return frozenset().union(*(size.symbols for size in sizes if isinstance(size, Expr)))


def terms(x: Size) -> dict[Monomial, int]:
    """The coefficient of each product of atoms. An atom is anything but a polynomial."""
    x = as_size(x) if isinstance(x, Expr) else x
    if isinstance(x, int):
        return {(): x} if x else {}
    return dict(x.data) if x.op == "polynomial" else {(x,): 1}


def polynomial(parts: list[tuple[Monomial, int]]) -> Size:
    sums: dict[Monomial, int] = {}
    for atoms, factor in parts:
        key = atoms if len(atoms) < 2 else tuple(sorted(atoms, key=lambda atom: atom.serial))
        sums[key] = sums.get(key, 0) + factor
    kept = sorted((t for t in sums.items() if t[1]), key=lambda t: [a.serial for a in t[0]])
    if not any(atoms for atoms, _ in kept):
        return sums.get((), 0)
    if len(kept) == len(kept[0][0]) == kept[0][1] == 1:
        return kept[0][0][0]
    used = tuple(dict.fromkeys(atom for atoms, _ in kept for atom in atoms))
    return make("polynomial", I64, used, tuple(kept))


def _logic(op: str, a: Expr, b: Expr) -> Expr:
    for known, other in ((a, b), (b, a)):
        if known.op == "const":
            return other if known.data == (op == "and") else known
    return make(op, BOOL, (a, b))


def apply(op: str, *operands: Expr | float) -> Expr:
    """An operation on operands of one type, which Python numbers among them take."""
    dtype = next(x.dtype for x in operands if isinstance(x, Expr))
    args = tuple(lift(x, dtype) for x in operands)
    if dtype == BOOL and op in ("and", "or"):
        return _logic(op, *args)
    if dtype == BOOL and op == "not" and args[0].op == "const":
        return const(not args[0].data, BOOL)
    return make(op, BOOL if op in COMPARISONS else dtype, args)


def select(condition: Expr, first: Expr | float, second: Expr | float) -> Expr:
    """Both sides are computed."""
    dtype = next((x.dtype for x in (first, second) if isinstance(x, Expr)), I64)
    a, b = lift(first, dtype), lift(second, dtype)
    if condition.op == "const" or a is b:
        return a if condition.data else b
    return make("select", dtype, (condition, a, b))


def cast(x: Size, dtype: torch.dtype) -> Expr:
    """C's conversion. A float must fit the integer type that it becomes."""
    x = lift(x)
    if x.dtype == dtype:
        return x
    if x.op == "const" and not x.dtype.is_floating_point:
        return const(x.data, dtype)
    return apply("ne", x, 0) if dtype == BOOL else make("cast", dtype, (x,))


def bitcast(x: Expr, dtype: torch.dtype) -> Expr:
    return make("bitcast", dtype, (x,))


def is_nan(x: Expr) -> Expr:
    return apply("ne", x, x) if x.dtype.is_floating_point else const(False, BOOL)


def walk(root: Expr, enters: Callable[[Expr], bool] = lambda _: True) -> list[Expr]:
    """Each distinct part of an expression, down to those that `enters` turns away."""
    found, pending = {root: None}, [root]
    while pending:
        if enters(expr := pending.pop()):
            new = [arg for arg in expr.args if arg not in found]
            found.update(dict.fromkeys(new))
            pending += new
    return list(found)
