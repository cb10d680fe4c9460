"""One nest of loops for a CPU: in vectors, in tiles that stay in registers, and on threads."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

from onnx_fx.engine.language import builder, indices, scalars
from onnx_fx.engine.language.scalars import BOOL, Expr, Size
from onnx_fx.engine.language.statements import Store
from onnx_fx.engine.passes import vectorising
from onnx_fx.engine.passes.vectorising import Machine, Nest
from onnx_fx.engine.printing.scalar_code import TYPES
from onnx_fx.engine.printing.vector_code import VectorCode

# Waking the other threads takes a few microseconds, which a nest of fewer cycles does not repay.
MIN_THREADED_CYCLES = 2**15
# A long sum of floats is added up in blocks, so that its error stays that of a short one.
MAX_PLAIN_SUM, SUM_BLOCK = 2**13, 2**9
# A convolution's taps are unrolled this far, which makes their offsets constants.
MAX_UNROLLED_TAPS = 9

Point = dict[Expr, Size]


class _Tiled(NamedTuple):
    axis: Expr
    size: int  # the number of positions in a tile
    lanes: int  # at each position


def _divisor_of(axis: Expr, parts: Expr) -> Size | None:
    """A number that divides the axis evenly, and by which its index is divided."""
    for x in scalars.walk(parts):
        if x.op in ("floordiv", "mod") and x.args[0] is axis and not x.args[1].loads:
            divisor = scalars.as_size(x.args[1])
            is_fixed = all(symbol.data.below is None for symbol in x.args[1].symbols)
            if (
                is_fixed
                and indices.is_at_most(1, divisor)
                and indices.modulo(indices.extent(axis), divisor) == 0
            ):
                return divisor
    return None


def split_axes(store: Store) -> Store:
    """An axis whose index is divided becomes two, so that addresses move by fixed strides."""
    parts = scalars.make("put", store.expr.dtype, (store.expr, scalars.lift(store.address)))
    pending, axes = store.axes[::-1], []
    while pending:
        if (divisor := _divisor_of(axis := pending.pop(), parts)) is None:
            axes.append(axis)
            continue
        outer = indices.counter(indices.floor_divide(indices.extent(axis), divisor))
        pending += [inner := indices.counter(divisor), outer]
        parts = indices.substitute(parts, {axis: outer * divisor + inner})
    return replace(store, axes=axes, expr=parts.args[0], address=scalars.as_size(parts.args[1]))


def merged_axes(store: Store) -> Store:
    """Neighbouring axes that all addresses run through in order become one."""
    axes = list(store.axes)
    parts = scalars.make("put", store.expr.dtype, (store.expr, scalars.lift(store.address)))
    for outer, inner in list(itertools.pairwise(axes))[::-1]:
        inner = axes[axes.index(outer) + 1]
        users = [x for x in scalars.walk(parts) if outer in x.args or inner in x.args]
        strides = [(indices.stride_of(x, outer), indices.stride_of(x, inner)) for x in users]
        length = indices.extent(inner)
        if all(x.op == "polynomial" for x in users) and all(
            b is not None and a == b * length for a, b in strides
        ):
            both = indices.counter(indices.extent(outer) * length)
            parts = indices.substitute(parts, {outer: 0, inner: both})
            axes[axes.index(outer) : axes.index(inner) + 1] = [both]
    expr, address = parts.args
    return replace(store, axes=axes, expr=expr, address=scalars.as_size(address))


class NestPrinter:
    def __init__(self, code: VectorCode, store: Store, machine: Machine) -> None:
        # Whether points may be written again and in any order, as those of a padded copy may.
        self._may_repeat = not store.is_scatter or (
            store.combine is None and store.apart == store.axes
        )
        self._code, self._store, self._machine = code, merged_axes(split_axes(store)), machine
        store = self._store
        address = lambda load: scalars.as_size(load.args[0])  # noqa: E731
        self._nest = Nest(store.axes, store.over, store.expr, store.address, address)
        self._over = indices.counter(1) if store.over is None else store.over

    def _may_vectorise(self, axis: Expr | None) -> bool:
        """The lanes of a scatter must not share an address."""
        is_plain = axis is None or not self._store.is_scatter
        return is_plain or indices.stride_of(self._store.address, axis) == 1  # type: ignore[arg-type]

    def print(self) -> None:
        code, nest = self._code, self._nest
        options = [
            c for c in vectorising.choices(nest, self._machine) if self._may_vectorise(c.axis)
        ]
        self._cycles, axis, code.lanes = min(options, key=lambda choice: choice.cost)
        if self._may_repeat and (square := vectorising.transposed_axes(nest, self._machine)):
            self._transpose(*square)
        elif self._store.is_scatter:
            self._scatter(axis)
        elif (
            axis is None
            or axis is nest.over
            or indices.is_at_most(code.lanes, indices.extent(axis))
        ):
            self._tiles(axis)
        else:
            with code.braces(f"if ({code.size(indices.extent(axis))} >= {code.lanes})"):
                self._tiles(axis)
            with code.braces("else"):
                code.lanes = 1
                self._tiles(None, is_rare=True)

    def _start(self, text: str, extent: Size) -> Expr:
        """A symbol for the indices of a vector. What is proved of it must hold in every lane."""
        symbol = self._code.bind(text, extent)
        self._code.starts.add(symbol)
        return symbol

    def _value(self, x: Expr, is_vector: bool) -> str:
        return self._code.vector(x) if is_vector else self._code.scalar(x)

    def _write(self, point: Point, value: str, is_vector: bool) -> None:
        code, store = self._code, self._store
        address = scalars.as_size(indices.substitute(store.address, point))
        if is_vector:
            code.store(store.buffer, address, value, store.expr.dtype)
        else:
            code.line(f"{code.name(store.buffer)}[{code.size(address)}] = {value};")

    def _scatter(self, vector_axis: Expr | None) -> None:
        code, store = self._code, self._store
        point: Point = {}
        expr = store.expr
        if store.combine is not None:
            old = scalars.make("load", expr.dtype, (scalars.lift(store.address),), store.buffer)
            expr = builder.combined(store.combine, old, expr)

        def update(point: Point, is_vector: bool) -> None:
            self._write(point, self._value(indices.substitute(expr, point), is_vector), is_vector)

        with ExitStack() as loops:
            for axis in [axis for axis in store.axes if axis is not vector_axis]:
                extent = indices.extent(axis)
                point[axis] = code.bind(loops.enter_context(code.counting(extent)), extent)
            if vector_axis is None:
                return update(point, False)
            extent = indices.extent(vector_axis)
            whole = extent - indices.modulo(extent, code.lanes)
            with code.counting(whole, code.lanes) as i:
                update(point | {vector_axis: self._start(i, extent)}, True)
            if whole != extent:
                with code.counting(extent, 1, code.size(whole)) as i:
                    update(point | {vector_axis: code.bind(i, extent)}, False)
        return None

    def _tiling(self, vector_axis: Expr | None, is_rare: bool) -> list[_Tiled]:
        """The loops from the outermost. Rows are innermost, so that columns stay in the cache."""
        nest, lanes = self._nest, self._code.lanes
        if vector_axis is None or vector_axis is nest.over:
            vector_axis, lanes = None, 1
        columns = nest.axes[-1] if vector_axis is None and nest.axes else vector_axis
        rows, height, width = None, 1, 1
        if nest.over is not None and columns is not None and not is_rare:
            rows, height, width = vectorising.tile(nest, columns, lanes, self._machine)
        elif columns is not None and lanes > 1:
            width = vectorising.interleaving(nest, columns, lanes, self._machine)
        tiled = [_Tiled(x, 1, 1) for x in nest.axes if x is not columns and x is not rows]
        tiled += [] if columns is None else [_Tiled(columns, width, lanes)]
        return tiled + ([] if rows is None else [_Tiled(rows, height, 1)])

    def _positions(self, tiled: _Tiled, first: str) -> list[Size]:
        """The last tile moves back to end with the axis, and computes some elements again."""
        code, (axis, count, lanes) = self._code, tiled
        extent = indices.extent(axis)

        def symbol(text: str, span: int) -> Expr:
            return (self._start if lanes > 1 else code.bind)(text, extent - span + lanes)

        def moved_back(text: str, span: int) -> Expr:
            return symbol(
                code.variable("i64", f"min_i64({text}, {code.size(extent - span)})"), span
            )

        if indices.modulo(extent, count * lanes) == 0:
            start = symbol(first, count * lanes)
            return [start + i * lanes for i in range(count)]
        if isinstance(extent, int):
            start = moved_back(first, span := min(count * lanes, extent))
            return [start + min(i * lanes, span - lanes) for i in range(count)]
        return [moved_back(f"{first} + {i * lanes}", lanes) for i in range(count)]

    @contextmanager
    def _looping(self, tiling: list[_Tiled]) -> Iterator[list[Point]]:
        """The loops over all tiles. It gives the points of one."""
        code = self._code
        ends = [code.size(indices.extent(x.axis)) for x in tiling]
        if self._machine.threads > 1 and self._cycles >= MIN_THREADED_CYCLES and tiling:
            code.line(f"#pragma omp parallel for collapse({len(tiling)}) num_threads(threads)")
        with ExitStack() as loops:
            firsts = []
            for end, tiled in zip(ends, tiling):
                firsts.append(i := code.fresh("k"))
                head = f"for (i64 {i} = 0; {i} < {end}; {i} += {tiled.size * tiled.lanes})"
                loops.enter_context(code.braces(head))
            places = itertools.product(*map(self._positions, tiling, firsts))
            yield [dict(zip((x.axis for x in tiling), place)) for place in places]

    def _tiles(self, vector_axis: Expr | None, is_rare: bool = False) -> None:
        store, tiling = self._store, self._tiling(vector_axis, is_rare)
        is_vector = any(x.lanes > 1 for x in tiling)
        with self._looping(tiling) as points:
            if store.over is None:
                exprs = [indices.substitute(store.expr, point) for point in points]
                if is_vector and vector_axis is not None:
                    self._fetch_ahead(vector_axis, points[:: max(16 // self._code.lanes, 1)])
                if is_vector and exprs[1:]:
                    self._code.side_by_side(exprs)
                values = [self._value(x, is_vector) for x in exprs]
            else:
                values = self._reduced(points, is_vector, vector_axis is store.over)
            for point, value in zip(points, values):
                self._write(point, value, is_vector)

    def _fetch_ahead(self, columns: Expr, points: list[Point]) -> None:
        code = self._code
        for load, pitch in vectorising.broken_streams(self._nest, columns):
            for point in points:
                ahead = code.size(indices.substitute(load.args[0] + pitch, point))
                code.line(f"__builtin_prefetch({code.name(load.data)} + {ahead});")

    def _transpose(self, read: Expr, written: Expr, lanes: int) -> None:
        """Squares are loaded along one axis, turned in registers, and stored along the other."""
        code, store = self._code, self._store
        code.lanes, dtype = lanes, store.expr.dtype
        others = [_Tiled(x, 1, 1) for x in store.axes if x is not read and x is not written]
        square = [_Tiled(read, 1, lanes), _Tiled(written, lanes, 1)]
        # The shorter axis is innermost, so that lines are still in the cache for the next pass.
        square.sort(key=lambda tiled: -self._nest.count([tiled.axis]))
        with self._looping([*others, *square]) as points:
            rows = [code.vector(indices.substitute(store.expr, point)) for point in points]
            mask = code.kind(scalars.I64 if dtype.itemsize == 8 else BOOL)
            for d in [d for d in (1, 2, 4, 8) if d < lanes]:
                for i in [i for i in range(lanes) if not i & d]:
                    low = [j - d + lanes if j & d else j for j in range(lanes)]
                    high = [j + lanes if j & d else j + d for j in range(lanes)]
                    shuffle = f"SHUFFLE({mask}, {rows[i]}, {rows[i + d]}, %s)"
                    rows[i], rows[i + d] = (
                        code.variable(code.kind(dtype), shuffle % str(order)[1:-1])
                        for order in (low, high)
                    )
            first, code.starts = points[0], set(scalars.symbols_of(points[0][written]))
            for i, row in enumerate(rows):
                self._write(first | {read: first[read] + i}, row, True)

    def _totals(self, count: int, is_vector: bool) -> list[str]:
        code, dtype = self._code, self._store.expr.dtype
        start = self._value(builder.identity(str(self._store.combine), dtype), is_vector)
        kind = code.kind(dtype) if is_vector else TYPES[dtype]
        return [code.variable(kind, start) for _ in range(count)]

    def _joined(self, total: str, terms: Sequence[str], is_vector: bool) -> str:
        """The text of a total with one more term, or with the product of two."""
        dummy = scalars.const(0, self._store.expr.dtype)
        op, args = (
            ("fma", [*terms, total]) if len(terms) == 2 else (self._store.combine, [total, *terms])
        )
        x = scalars.make(str(op), dummy.dtype, (dummy,) * len(args))
        return self._code.on_vectors(x, args) if is_vector else self._code.operation(x, args)

    def _add_terms(self, totals: list[str], points: list[Point], k: Size, is_vector: bool) -> None:
        store = self._store
        # Row by row, each scalar is broadcast once and then dropped.
        for total, point in sorted(zip(totals, points), key=lambda pair: self._row_of(pair[1])):
            term = indices.substitute(store.expr, point | {self._over: k})
            factors = [
                self._value(x, is_vector) for x in (term.args if term.op == "product" else [term])
            ]
            self._code.line(f"{total} = {self._joined(total, factors, is_vector)};")

    @staticmethod
    def _row_of(point: Point) -> tuple[int, int]:
        row = list(point.values())[-1] if point else 0
        return max((x.serial for x in scalars.symbols_of(row)), default=0), indices.typical(row)

    def _taps(self) -> int:
        over, length = self._over, indices.extent(self._over)
        parts = [x for x in scalars.walk(self._store.expr) if x.op in ("floordiv", "mod")]
        divisors = [x.args[1].data for x in parts if x.args[0] is over and x.args[1].op == "const"]
        fitting = [n for n in divisors if n <= MAX_UNROLLED_TAPS and indices.modulo(length, n) == 0]
        return max(fitting, default=1)

    def _blocks(
        self, totals: list[str], length: Size, unit: int, is_vector: bool
    ) -> Iterator[tuple[list[str], str, str]]:
        """Yields once, inside the loop over blocks if there is one: the totals, start and end."""
        code, store = self._code, self._store
        is_float_sum = store.combine == "add" and store.expr.dtype.is_floating_point
        if not is_float_sum or indices.is_at_most(length * unit, MAX_PLAIN_SUM):
            yield totals, "0", code.size(length)
            return
        with code.counting(length, SUM_BLOCK) as first:
            parts = self._totals(len(totals), is_vector)
            yield (
                parts,
                first,
                code.variable("i64", f"min_i64({first} + {SUM_BLOCK}, {code.size(length)})"),
            )
            for total, part in zip(totals, parts):
                code.line(f"{total} += {part};")

    def _reduced(self, points: list[Point], is_vector: bool, is_across_lanes: bool) -> list[str]:
        code, length = self._code, indices.extent(self._over)
        if is_across_lanes:
            return self._reduced_across_lanes(points, length)
        totals, taps = self._totals(len(points), is_vector), self._taps()
        groups = indices.floor_divide(length, taps)
        for parts, start, end in self._blocks(totals, groups, taps, is_vector):
            with code.braces(f"for (i64 {(i := code.fresh('k'))} = {start}; {i} < {end}; {i}++)"):
                group = code.bind(i, groups)
                for tap in range(taps):
                    with code.braces():
                        self._add_terms(parts, points, group * taps + tap, is_vector)
        return totals

    def _reduced_across_lanes(self, points: list[Point], length: Size) -> list[str]:
        code, lanes, count = self._code, self._code.lanes, len(points)
        # With few sums in flight, each addition would wait for the one before.
        chains = max(1, min(4 // count, indices.typical(length) // (2 * lanes)))
        totals = self._totals(count * chains, True)
        groups = indices.floor_divide(length, chains * lanes)
        for parts, start, end in self._blocks(totals, groups, 1, True):
            with code.braces(f"for (i64 {(i := code.fresh('k'))} = {start}; {i} < {end}; {i}++)"):
                for chain in range(chains):
                    k = self._start(
                        code.variable("i64", f"({i} * {chains} + {chain}) * {lanes}"), length
                    )
                    self._add_terms(parts[chain * count :], points, k, True)
        for total, other in zip(itertools.cycle(totals[:count]), totals[count:]):
            code.line(f"{total} = {self._joined(total, [other], True)};")
        done, whole = groups * chains * lanes, indices.floor_divide(length, lanes) * lanes
        if done != whole:
            with code.counting(whole, lanes, code.size(done)) as i:
                self._add_terms(totals, points, self._start(i, length), True)
        results = list(map(self._across_lanes, totals[:count]))
        if whole != length:
            with code.counting(length, 1, code.size(whole)) as i:
                self._add_terms(results, points, code.bind(i, length), False)
        return results

    def _across_lanes(self, total: str) -> str:
        code, dtype = self._code, self._store.expr.dtype
        mask = code.kind(scalars.I64 if dtype.itemsize == 8 else BOOL)
        for distance in (8, 4, 2, 1):
            if distance < code.lanes:
                order = ", ".join(str(i ^ distance) for i in range(code.lanes))
                other = code.variable(
                    code.kind(dtype), f"SHUFFLE({mask}, {total}, {total}, {order})"
                )
                code.line(f"{total} = {self._joined(total, [other], True)};")
        return code.variable(TYPES[dtype], f"{total}[0]")
