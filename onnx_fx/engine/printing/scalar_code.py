"""Scalar expressions as lines of C, which CUDA reads too. `scalars.h` has what they call."""

import ctypes
import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from onnx_fx.engine.language import indices, scalars
from onnx_fx.engine.language.scalars import BOOL, F32, F64, I32, I64, Expr, Size
from onnx_fx.engine.language.statements import Buffer
from onnx_fx.engine.printing import halves

TYPES = {F32: "f32", F64: "f64", I32: "i32", I64: "i64", BOOL: "i32"}
TYPES |= {torch.int8: "i8", torch.uint8: "u8", torch.int16: "i16"}

INFIX = {"add": "+", "sub": "-", "mul": "*", "product": "*", "div": "/", "shl": "<<", "shr": ">>"}
INFIX |= {"and": "&", "or": "|", "xor": "^", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_WRAPPING = ("add", "sub", "mul", "shl")


def literal(number: float, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point:
        wrapped = scalars.const(number, I64 if dtype == BOOL else dtype).data
        text = f"{wrapped}" if abs(wrapped) < 2**31 else f"{wrapped % 2**64}ULL"
        return text if dtype != I64 and 0 <= wrapped < 2**31 else f"(({TYPES[dtype]}){text})"
    rounded = ctypes.c_float(number).value if dtype == F32 else number
    if math.isfinite(rounded):
        return f"({rounded.hex()}{'f' * (dtype == F32)})"
    special = "NOT_A_NUMBER" if math.isnan(rounded) else "-" * (rounded < 0) + "INFINITE"
    return f"(({TYPES[dtype]})({special}))"


@scalars.remembered
def _spelled(function: Callable[[Expr], Expr], x: Expr) -> Expr:
    return function(x)


class Code:
    """The lines of one function. An expression is computed once in each scope of braces."""

    # Functions of float32 that are spelled out instead of called.
    approximations: Mapping[str, Callable[[Expr], Expr]] = {}

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[Expr | Buffer, str] = {}
        self.outer: list[Expr | Buffer] = []  # the symbols and buffers that it does not declare
        self._known: ChainMap[Any, str] = ChainMap()
        self._numbers, self._depth = itertools.count(), 1

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    @contextmanager
    def braces(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._known, self._depth = self._known.new_child(), self._depth + 1
        yield
        self._known, self._depth = self._known.parents, self._depth - 1
        self.line("}")

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def name(self, thing: Expr | Buffer) -> str:
        if thing not in self.names:
            self.names[thing] = self.fresh("b" if isinstance(thing, Buffer) else "n")
            self.outer.append(thing)
        return self.names[thing]

    def variable(self, kind: str, text: str) -> str:
        self.line(f"{kind} {(name := self.fresh('t'))} = {text};")
        return name

    def bind(self, text: str, below: Size) -> Expr:
        """A symbol for a C variable that holds an index."""
        self.names[symbol := indices.counter(below)] = text
        return symbol

    @contextmanager
    def counting(self, end: Size, step: int | str = 1, start: str = "0") -> Iterator[str]:
        i = self.fresh("k")
        with self.braces(f"for (i64 {i} = {start}; {i} < {self.size(end)}; {i} += {step})"):
            yield i

    def size(self, x: Size) -> str:
        """An integer in one C expression, as the head of a loop needs it."""
        x = scalars.lift(x)
        if x.op == "polynomial":
            parts = [
                [literal(n, I64)] * (n != 1 or not atoms) + [*map(self.size, atoms)]
                for atoms, n in x.data
            ]
            return f"({' + '.join(map(' * '.join, parts))})"
        if x.op in ("min", "max", "floordiv", "mod") and not x.loads:
            return self.operation(x, list(map(self.size, x.args)))
        return self.scalar(x)

    def expanded(self, x: Expr) -> Expr | None:
        if x.op in halves.CONVERSIONS:
            return halves.CONVERSIONS[x.op](x.args[0], x.data)
        if x.op == "add" and x.dtype == F32 and "one_plus_exp" in self.approximations:
            for power, one in x.args, x.args[::-1]:
                if power.op == "exp" and one is scalars.const(1, F32):
                    return _spelled(self.approximations["one_plus_exp"], *power.args)
        is_approximated = x.op in self.approximations and x.dtype == F32
        return _spelled(self.approximations[x.op], *x.args) if is_approximated else None

    def scalar(self, x: Expr) -> str:
        if x.op in ("const", "symbol"):
            return literal(x.data, x.dtype) if x.op == "const" else self.name(x)
        if x.op == "polynomial":
            return self.size(x)
        if (spelled := self.expanded(x)) is not None:
            return self.scalar(spelled)
        if x not in self._known:
            text = self.operation(x, list(map(self.scalar, x.args)))
            self._known[x] = self.variable(TYPES[x.dtype], text)
        return self._known[x]

    def operation(self, x: Expr, args: list[str]) -> str:
        """One operation on operands that are already text."""
        op, kind, operand = x.op, TYPES[x.dtype], x.args[-1].dtype
        if op == "load":
            return f"{self.name(x.data)}[{args[0]}]"
        if op == "select":
            return "{} ? {} : {}".format(*args)
        if op == "cast":
            return f"({kind}){args[0]}"
        if op == "bitcast":
            return f"bits_as_{kind}({args[0]})"
        if op == "not":
            return f"{'!' if operand == BOOL else '~'}{args[0]}"
        if op == "patched":
            return f"{args[0]} ? {x.data}f({args[2]}) : {args[1]}"
        if operand.is_floating_point:
            return self._on_floats(op, operand, args)
        return self._on_integers(x, kind, args)

    @staticmethod
    def _on_floats(op: str, dtype: torch.dtype, args: list[str]) -> str:
        if op in INFIX or op == "neg":
            return f"-{args[0]}" if op == "neg" else f"{args[0]} {INFIX[op]} {args[1]}"
        if op in ("max", "min", "larger", "smaller", "fma"):
            return f"{op}_{TYPES[dtype]}({', '.join(args)})"
        return f"{'fabs' if op == 'abs' else op}{'f' * (dtype == F32)}({', '.join(args)})"

    @staticmethod
    def _on_integers(x: Expr, kind: str, args: list[str]) -> str:
        """Sums and products go through unsigned types, since not every compiler lets them wrap."""
        op, unsigned = x.op, f"(u{kind[1:]})"
        if op in ("neg", "abs"):
            negated = f"({kind})(0 - {unsigned}{args[0]})"
            return negated if op == "neg" else f"{args[0]} < 0 ? {negated} : {args[0]}"
        if op in _WRAPPING:
            return f"({kind})({unsigned}{args[0]} {INFIX[op]} {unsigned}{args[1]})"
        if op in INFIX:
            return f"{args[0]} {INFIX[op]} {args[1]}"
        least = [indices.bounds(arg)[0] if arg.dtype == I64 else -1 for arg in x.args]
        if op in ("floordiv", "mod") and least[0] >= 0 and least[1] > 0:
            return f"((i64)((u64){args[0]} {'%' if op == 'mod' else '/'} (u64){args[1]}))"
        return f"(({kind}){op}_i64({', '.join(args)}))"
