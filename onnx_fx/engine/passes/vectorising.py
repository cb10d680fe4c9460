"""Choose the axis of a nest that fills a CPU's vectors, and the tile that stays in its registers.

Costs are rough cycles. They only have to rank the choices for one nest.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from onnx_fx.engine.language import indices, scalars
from onnx_fx.engine.language.scalars import F32, I32, Expr, Size

MIN_LANES = 4
_NEAREST_CACHE = 2**13  # in floats
_LONG_CHAIN = 40  # in cycles
# A square repeats its operations for each row, which the C compiler is slow over.
_MAX_TRANSPOSED_OPERATIONS = 8
_MIN_FETCHED_PITCH = 128
# Every type has these as vector instructions.
VECTOR_OPS = {"add", "sub", "mul", "product", "div", "neg", "fma", "abs", "and", "or", "xor", "not"}
VECTOR_OPS |= {"max", "min", "larger", "smaller", "shl", "shr", "select", "cast", "bitcast"}
VECTOR_OPS |= {*scalars.COMPARISONS, "sqrt", "rint", "copysign", "round_to", "from_bits", "to_bits"}
# float32 has these as polynomials.
APPROXIMATED = {"exp", "expm1", "tanh", "log", "log1p", "erf", "erfc", "sin", "cos"}
APPROXIMATED |= {"gelu", "floor", "ceil", "trunc"}


class Machine(NamedTuple):
    vector_bytes: int
    registers: int
    threads: int


class Nest(NamedTuple):
    axes: list[Expr]
    over: Expr | None
    expr: Expr
    stored_at: Size
    address: Callable[[Expr], Size]  # of a load

    def count(self, axes: list[Expr] | None = None) -> int:
        """The typical number of points of these axes, or of all."""
        chosen = [*self.axes, *[self.over] * (self.over is not None)] if axes is None else axes
        return math.prod(max(1, indices.typical(indices.extent(axis))) for axis in chosen)  # type: ignore[arg-type]


class Choice(NamedTuple):
    cost: float
    axis: Expr | None
    lanes: int


class Tile(NamedTuple):
    rows: Expr | None  # their axis
    height: int
    width: int


def is_counter(x: Expr) -> bool:
    """Whether it is an index as int32, which needs no 64-bit lanes."""
    return x.op == "cast" and x.dtype == I32 and x.args[0].op in ("symbol", "polynomial")


def in_lanes(expr: Expr, axis: Expr | None) -> list[Expr]:
    """The parts of an expression that differ along an axis, less the addresses of its loads."""
    varies = lambda x: axis is None or axis in x.symbols  # noqa: E731
    is_leaf = lambda x: x.op in ("load", "polynomial") or is_counter(x)  # noqa: E731
    return list(filter(varies, scalars.walk(expr, lambda x: varies(x) and not is_leaf(x))))


def full_lanes(nest: Nest, axis: Expr, machine: Machine) -> int:
    widest = max(x.dtype.itemsize for x in (nest.expr, *in_lanes(nest.expr, axis)))
    return machine.vector_bytes // max(widest, 4)


def scattered_loads(nest: Nest, axis: Expr) -> list[Expr]:
    loads = [x for x in in_lanes(nest.expr, axis) if x.op == "load"]
    return [x for x in loads if indices.stride_of(nest.address(x), axis) not in (0, 1)]


def _operation_cost(x: Expr, lanes: int) -> float:
    if x.op in APPROXIMATED and x.dtype == F32:
        return 8
    if x.op in VECTOR_OPS or x.op in ("load", "symbol", "polynomial"):
        return 0.4
    return 0 if x.op == "const" else 20 * lanes


def cost(nest: Nest, axis: Expr | None, lanes: int, are_packed: bool = False) -> float:
    each = 0.3 + sum(_operation_cost(x, lanes) for x in in_lanes(nest.expr, axis))
    if axis is None:
        return nest.count() * each
    for load in [] if are_packed else scattered_loads(nest, axis):
        is_strided = indices.stride_of(nest.address(load), axis) is not None
        each += lanes * (0.7 if is_strided else 2)
    length, outputs = nest.count([axis]), nest.count(nest.axes)
    if axis is nest.over:
        return outputs * ((length // lanes + length % lanes) * each + 4)
    stores = 0 if indices.stride_of(nest.stored_at, axis) == 1 else outputs * 0.8
    return nest.count() / length * -(-length // lanes) * each + stores


def choices(nest: Nest, machine: Machine) -> Iterator[Choice]:
    """The scalar choice, and one for each axis that is long enough. Inner axes come first."""
    yield Choice(cost(nest, None, 1), None, 1)
    for axis in [*nest.axes[::-1], *[nest.over] * (nest.over is not None)]:
        assert axis is not None
        lanes, longest = full_lanes(nest, axis, machine), indices.bounds(indices.extent(axis))[1]
        while lanes > longest:
            lanes //= 2
        if lanes >= MIN_LANES:
            yield Choice(cost(nest, axis, lanes), axis, lanes)


def transposed_axes(nest: Nest, machine: Machine) -> tuple[Expr, Expr, int] | None:
    """For a map that reads along one axis and writes along another, those and the lanes."""
    long = [x for x in nest.axes if isinstance(n := indices.extent(x), int) and n >= MIN_LANES]
    written = next((x for x in long if indices.stride_of(nest.stored_at, x) == 1), None)
    if nest.over is not None or written is None or not scattered_loads(nest, written):
        return None
    for read in long:
        lanes = min(8, full_lanes(nest, read, machine))
        fits = MIN_LANES <= lanes <= min(nest.count([read]), nest.count([written]))
        if fits and read in nest.expr.symbols and not scattered_loads(nest, read):
            is_short = len(in_lanes(nest.expr, read)) <= _MAX_TRANSPOSED_OPERATIONS
            return (read, written, lanes) if is_short else None
    return None


def _row_axis(nest: Nest, columns: Expr | None) -> Expr | None:
    """The axis along which a tile's rows share the most of what its columns load."""
    loads = [x for x in nest.expr.loads if columns in x.symbols]

    def merit(axis: Expr) -> tuple[int, int]:
        return sum(axis not in x.symbols for x in loads), min(nest.count([axis]), 12)

    return max((axis for axis in nest.axes[::-1] if axis is not columns), key=merit, default=None)


def tile(nest: Nest, columns: Expr, lanes: int, machine: Machine) -> Tile:
    """How many rows, and how many vectors of columns, of a reduction to work on together."""
    axis = _row_axis(nest, columns)
    rows, vectors = nest.count([] if axis is None else [axis]), -(-nest.count([columns]) // lanes)
    is_shared = all(axis not in x.symbols for x in nest.expr.loads if columns in x.symbols)
    is_large = nest.over is not None and nest.count([columns, nest.over]) > _NEAREST_CACHE
    most = machine.registers - 2 if nest.expr.op == "product" else 4

    def fits(shape: Tile) -> bool:
        held = shape.height * shape.width
        return held <= most and held + shape.width * (shape.height > 1) < machine.registers

    def cycles(shape: Tile) -> tuple[float, int]:
        _, height, width = shape
        passes, loads = -(-rows // height), height + width * (is_shared or height)
        # Two multiply-adds and two loads start in a cycle, and a sum waits four for the last.
        each = max(height * width / 2, loads * 0.55, 4) + 0.5
        # The first of several passes over a large operand waits for the second-level cache.
        waiting = max(1.6 * width - each, 0) if is_large and is_shared and passes > 1 else 0
        total = (passes * each + waiting) * -(-vectors // width)
        return total * (1.05 if vectors % width else 1), height * width

    shapes = itertools.product(range(1, min(rows, 12) + 1), range(1, min(vectors, 12) + 1))
    return min(filter(fits, (Tile(axis, *shape) for shape in shapes)), key=cycles)


@scalars.remembered
def _latency(x: Expr, axis: Expr) -> int:
    """The cycles of the longest chain of operations that differ along an axis."""
    if axis not in x.symbols or x.op in ("load", "polynomial"):
        return 0
    is_approximated = x.op in APPROXIMATED and x.dtype == F32
    own = _LONG_CHAIN if is_approximated else 11 if x.op in ("div", "sqrt") else 3
    return own + max((_latency(arg, axis) for arg in x.args), default=0)


def interleaving(nest: Nest, columns: Expr, lanes: int, machine: Machine) -> int:
    """How many vectors of a map to compute side by side. One long chain would stall the CPU."""
    if _latency(nest.expr, columns) < _LONG_CHAIN:
        return 1
    return min(machine.registers // 8 + 1, max(1, nest.count([columns]) // (2 * lanes)))


def broken_streams(nest: Nest, columns: Expr) -> Iterator[tuple[Expr, Size]]:
    """The loads of a part of each row of a loop's sequence, with the distance to the next row.

    They come from far memory, in runs that are too short for the processor to fetch ahead.
    """
    rows, length = nest.axes[-2:-1] if columns is nest.axes[-1] else [], nest.count([columns])
    for load, row in itertools.product(nest.expr.loads, rows):
        address = nest.address(load)
        steps = [x for x in scalars.symbols_of(address) - {*nest.axes} if x.data.below is not None]
        pitch = indices.stride_of(address, row)
        is_run = indices.stride_of(address, columns) == 1 and not scalars.lift(address).loads
        if steps and is_run and isinstance(pitch, int) and length < pitch >= _MIN_FETCHED_PITCH:
            yield load, pitch
