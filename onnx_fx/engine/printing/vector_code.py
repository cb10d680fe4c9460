"""Expressions on the vectors of GCC and Clang. `library/vectors.h` defines them."""

from collections.abc import Sequence

import torch

from onnx_fx.engine.language import indices, scalars
from onnx_fx.engine.language.scalars import BOOL, I32, I64, Expr, Size
from onnx_fx.engine.language.statements import Buffer
from onnx_fx.engine.passes.vectorising import VECTOR_OPS, is_counter
from onnx_fx.engine.printing import approximations
from onnx_fx.engine.printing.scalar_code import INFIX, TYPES, Code


def _mask_of(dtype: torch.dtype) -> torch.dtype:
    return I64 if dtype.itemsize == 8 else I32


class VectorCode(Code):
    """A symbol in `starts` stands for `lanes` neighbouring indices, of which it holds the first.

    A vector of truth values is a mask of int32.
    """

    approximations = approximations.FUNCTIONS

    def __init__(self) -> None:
        super().__init__()
        self.lanes = 1
        self.starts: set[Expr] = set()

    def kind(self, dtype: torch.dtype) -> str:
        return f"{TYPES[dtype]}x{self.lanes}"

    def _converted(self, text: str, source: torch.dtype, target: torch.dtype) -> str:
        is_same = TYPES[source] == TYPES[target]
        return text if is_same else f"__builtin_convertvector({text}, {self.kind(target)})"

    def _of_lanes(self, dtype: torch.dtype, lanes: list[str]) -> str:
        return f"{'-' * (dtype == BOOL)}({self.kind(dtype)}){{{', '.join(lanes)}}}"

    def lane(self, x: Size, position: int) -> Expr:
        return indices.substitute(x, {start: start + position for start in self.starts})

    def _stride(self, x: Size) -> Size | None:
        (start,) = scalars.symbols_of(x) & self.starts or [None]
        return 0 if start is None else indices.stride_of(x, start)

    def _lane_by_lane(self, x: Expr) -> str:
        return self._of_lanes(x.dtype, [self.scalar(self.lane(x, i)) for i in range(self.lanes)])

    def vector(self, x: Expr) -> str:
        if x.symbols & self.starts and (spelled := self.expanded(x)) is not None:
            return self.vector(spelled)
        if (x, self.lanes) not in self._known:
            self._known[x, self.lanes] = self.variable(self.kind(x.dtype), self._text(x))
        return self._known[x, self.lanes]

    def side_by_side(self, exprs: Sequence[Expr]) -> None:
        """Compute expressions of one form, an operation at a time for all of them."""
        first = exprs[0]
        if (first, self.lanes) in self._known or len({(x.op, len(x.args)) for x in exprs}) > 1:
            return None
        if first.symbols & self.starts and first.op not in ("load", "polynomial"):
            if self.expanded(first) is not None:
                return self.side_by_side(list(map(self.expanded, exprs)))  # type: ignore[arg-type]
            for operands in () if is_counter(first) else zip(*(x.args for x in exprs)):
                self.side_by_side(operands)
        for x in exprs:
            self.vector(x)
        return None

    def _text(self, x: Expr) -> str:
        kind = self.kind(x.dtype)
        if x.symbols.isdisjoint(self.starts):
            return f"({TYPES[x.dtype]}){'-' * (x.dtype == BOOL)}{self.scalar(x)} - ({kind}){{0}}"
        if x.op == "load":
            if self._stride(x.args[0]) != 1:
                return self._lane_by_lane(x)
            stored = (
                f"*({self.kind(x.data.storage)}*)({self.name(x.data)} + {self.size(x.args[0])})"
            )
            if x.data.storage.itemsize < 4:  # GCC 12 widens in one instruction only if told so
                narrow = self.variable(self.kind(x.data.storage), stored)
                return self._of_lanes(x.dtype, [f"{narrow}[{i}]" for i in range(self.lanes)])
            return "-" * (x.dtype == BOOL) + self._converted(stored, x.data.storage, x.dtype)
        if x.op in ("symbol", "polynomial") or is_counter(x):
            stride = self._stride(x.args[0] if is_counter(x) else x)
            if not isinstance(stride, int) or abs(stride) > 2**20:
                return self._lane_by_lane(x)
            steps = self._of_lanes(x.dtype, [str(stride * i) for i in range(self.lanes)])
            return f"{steps} + ({TYPES[x.dtype]}){self.scalar(x)}"
        return self.on_vectors(x, list(map(self.vector, x.args)))

    def on_vectors(self, x: Expr, args: list[str]) -> str:
        op, kind, operand = x.op, self.kind(x.dtype), x.args[-1].dtype
        if op == "patched":
            result = self.variable(kind, args[1])
            with (
                self.braces(f"if (any_{self.kind(BOOL)}({args[0]}))"),
                self.counting(self.lanes) as i,
            ):
                self.line(f"if ({args[0]}[{i}]) {result}[{i}] = {x.data}f({args[2]}[{i}]);")
            return result
        if op not in VECTOR_OPS:
            each = [self.operation(x, [f"{a}[{i}]" for a in args]) for i in range(self.lanes)]
            return self._of_lanes(x.dtype, each)
        if op in scalars.COMPARISONS:
            compared = f"({self.kind(_mask_of(operand))})({args[0]} {INFIX[op]} {args[1]})"
            return self._converted(compared, _mask_of(operand), BOOL)
        if op in INFIX:
            return f"{args[0]} {INFIX[op]} {args[1]}"
        if op in ("neg", "not", "bitcast"):
            return {"neg": "-", "not": "~", "bitcast": f"({kind})"}[op] + args[0]
        if op == "cast":
            return self._converted(f"{'-' * (operand == BOOL)}{args[0]}", operand, x.dtype)
        if op == "select":
            args = [self._converted(args[0], BOOL, _mask_of(x.dtype)), *args[1:]]
        return f"{op}_{kind}({', '.join(args)})"

    def store(self, buffer: Buffer, address: Size, value: str, dtype: torch.dtype) -> None:
        """Write a vector, whose first lane belongs at the address."""
        value = self.variable(self.kind(dtype), f"-{value}") if dtype == BOOL else value
        if self._stride(address) == 1:
            place = f"*({self.kind(buffer.storage)}*)({self.name(buffer)} + {self.size(address)})"
            self.line(f"{place} = {self._converted(value, dtype, buffer.storage)};")
            return
        for i in range(self.lanes):
            self.line(f"{self.name(buffer)}[{self.size(self.lane(address, i))}] = {value}[{i}];")
