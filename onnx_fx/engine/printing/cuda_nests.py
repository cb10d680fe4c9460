"""One nest of loops for the threads of a block. A few lanes of a warp share each reduction."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from onnx_fx.engine.language import builder, indices, scalars
from onnx_fx.engine.language.scalars import Expr, Size
from onnx_fx.engine.language.statements import Store
from onnx_fx.engine.printing.scalar_code import TYPES, Code
from onnx_fx.library.cuda import WARP

Point = dict[Expr, Size]


def _count(axes: list[Expr]) -> Size:
    return indices.product(map(indices.extent, axes))


def _power_of_two_in(n: int) -> int:
    return 1 << max(n.bit_length() - 1, 0)


class Spread(NamedTuple):
    """How the points of a nest are dealt out. With one thread, each thread visits them all."""

    axes: list[Expr]
    over: Expr | None
    threads: int
    lanes: int = 1  # that share the terms of one point

    @staticmethod
    def of(store: Store, threads: int) -> "Spread":
        """With as many lanes as keep all threads busy."""
        if store.over is None:
            return Spread(store.axes, None, threads)
        idle = threads // max(indices.typical(_count(store.axes)), 1)
        lanes = _power_of_two_in(min(WARP, idle, indices.typical(indices.extent(store.over))))
        return Spread(store.axes, store.over, threads, lanes)

    def coalesced(self, loads: list[Expr]) -> "Spread":
        """With whole warps along the terms, if that is how one of these matrices lies."""
        if (over := self.over) is None:
            return self
        matrices = [x for x in loads if not x.symbols.isdisjoint(self.axes[-1:])]
        if all(indices.stride_of(x.args[0], over) != 1 for x in matrices):
            return self
        most = min(WARP, self.threads, indices.typical(indices.extent(over)))
        return self._replace(lanes=_power_of_two_in(most))

    @property
    def rounds(self) -> Size:
        return indices.divide_up(_count(self.axes), self.threads // self.lanes)

    @property
    def terms(self) -> Size:
        """How many each thread visits in a round."""
        return 1 if self.over is None else indices.divide_up(indices.extent(self.over), self.lanes)


class Held(NamedTuple):
    """The elements that a thread reads through one load, kept from one step to the next.

    The first are in registers, and the others in memory. No other thread reads either.
    """

    load: Expr
    name: str
    in_registers: int

    def at(self, slot: str) -> str:
        first, name = self.in_registers, self.name
        rest = f"{name}_rest[({slot} - {first}) * THREADS + threadIdx.x]"
        return f"*({slot} < {first} ? &{name}[{slot}] : &{rest})" if first else rest


class NestPrinter:
    def __init__(self, code: Code, spread: Spread, held: list[Held]) -> None:
        self._code, self._spread, self._held = code, spread, held
        self._thread = "threadIdx.x" if spread.threads > 1 else "0"

    @contextmanager
    def _counting(self, end: Size) -> Iterator[str]:
        """An array stays in registers only if every index into it is a constant."""
        if any(held.in_registers for held in self._held):
            self._code.line("#pragma unroll")
        with self._code.counting(end) as i:
            yield i

    def _position(self, turn: str, stride: int, offset: str, end: Size) -> tuple[Expr, str]:
        """A symbol for an index, and the condition that it is below its end."""
        # A GPU divides 32-bit integers much faster.
        narrow = "(u32)" * indices.is_at_most(end, indices.MAX_SIZE)
        name = self._code.variable("i64", f"{narrow}({turn} * {stride} + {offset})")
        is_inside = "1" if indices.modulo(end, stride) == 0 else f"{name} < {self._code.size(end)}"
        return self._code.bind(name, end), is_inside

    @contextmanager
    def points(self) -> Iterator[tuple[Point, str, str]]:
        """All threads make all rounds. Yields a point, whether it exists, and the round."""
        axes, _, threads, lanes = self._spread
        with self._counting(self._spread.rounds) as turn:
            offset = f"{self._thread} / {lanes}"
            position, is_inside = self._position(turn, threads // lanes, offset, _count(axes))
            index = indices.unravel(position, list(map(indices.extent, axes)))
            yield dict(zip(axes, index)), is_inside, turn

    @contextmanager
    def _terms(self, point: Point, turn: str) -> Iterator[tuple[Point, str]]:
        """Yields the point with one of this thread's terms, and their slot in what is held."""
        _, over, _, lanes = self._spread
        if over is None:
            yield point, turn
            return
        with self._counting(self._spread.terms) as j:
            k, is_inside = self._position(
                j, lanes, f"{self._thread} % {lanes}", indices.extent(over)
            )
            with self._code.braces(f"if ({is_inside})"):
                yield point | {over: k}, f"({turn} * {self._code.size(self._spread.terms)} + {j})"

    def fill(self) -> None:
        """Read what is held."""
        code = self._code
        with (
            self.points() as (point, is_inside, turn),
            code.braces(f"if ({is_inside})"),
            self._terms(point, turn) as (point, slot),
        ):
            for held in self._held:
                code.line(f"{held.at(slot)} = {code.scalar(indices.substitute(held.load, point))};")

    def _element(self, expr: Expr, point: Point, slot: str) -> Expr:
        names = {x.load: self._variable(x.at(slot), x.load) for x in self._held}
        return indices.substitute(indices.transform(expr, names.get), point)

    def _write(self, store: Store, point: Point, value: str) -> None:
        address = self._code.size(indices.substitute(store.address, point))
        self._code.line(f"{self._code.name(store.buffer)}[{address}] = {value};")

    def map(self, store: Store) -> None:
        with self.points() as (point, is_inside, turn), self._code.braces(f"if ({is_inside})"):
            self._write(store, point, self._code.scalar(self._element(store.expr, point, turn)))

    def _variable(self, start: str, like: Expr) -> Expr:
        symbol = scalars.make("symbol", like.dtype, data=indices.Range())
        self._code.names[symbol] = self._code.variable(TYPES[like.dtype], start)
        return symbol

    def _accumulate(self, store: Store, total: Expr, term: Expr) -> None:
        with self._code.braces():
            joined = self._code.scalar(builder.combined(str(store.combine), total, term))
            self._code.line(f"{self._code.name(total)} = {joined};")

    def reduce(self, store: Store) -> None:
        code, lanes = self._code, self._spread.lanes
        start = code.scalar(builder.identity(str(store.combine), store.expr.dtype))
        with self.points() as (point, is_inside, turn):
            total = self._variable(start, store.expr)
            with code.braces(f"if ({is_inside})"), self._terms(point, turn) as (term, slot):
                self._accumulate(store, total, self._element(store.expr, term, slot))
            for distance in [n for n in (16, 8, 4, 2, 1) if n < lanes]:
                other = f"__shfl_xor_sync(0xffffffffu, {code.name(total)}, {distance})"
                self._accumulate(store, total, self._variable(other, total))
            with code.braces(f"if ({is_inside} && {self._thread} % {lanes} == 0)"):
                self._write(store, point, code.name(total))

    def scatter(self, store: Store) -> None:
        """The spread has only axes along which addresses differ. One thread runs the others."""
        code, expr = self._code, store.expr
        if store.combine is not None:
            old = scalars.make("load", expr.dtype, (scalars.lift(store.address),), store.buffer)
            expr = builder.combined(store.combine, old, expr)
        with self.points() as (point, is_inside, _), ExitStack() as loops:
            loops.enter_context(code.braces(f"if ({is_inside})"))
            for axis in [axis for axis in store.axes if axis not in point]:
                extent = indices.extent(axis)
                point[axis] = code.bind(loops.enter_context(code.counting(extent)), extent)
            self._write(store, point, code.scalar(indices.substitute(expr, point)))
