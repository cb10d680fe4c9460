"""Products of quantised tensors as exact sums of integers, on a CPU.

A model says `(levels - zero) * scale` and multiplies floats. Where the formulas show that the
levels of both operands fit a byte, the scales move behind the sum. A map then packs the levels into
32-bit words, which the library's kernels multiply as they do floats.
"""

import math
import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import torch

from onnx_fx.engine.language import builder, graph, indices, scalars
from onnx_fx.engine.language.graph import Formula, Operand, Value
from onnx_fx.engine.language.scalars import F32, I32, Expr, Size, apply, cast
from onnx_fx.engine.lowering import dtypes, views
from onnx_fx.engine.lowering.tensors import replaced, stage
from onnx_fx.library import toolchain
from onnx_fx.library.kernels import Kernel
from onnx_fx.library.toolchain import Dot

# In multiplications. Below, a nest is as fast as a hand-written kernel.
MIN_WORK = 2**13
# With more, a product gains more from shorts than it loses by reading twice the memory.
_FEW_ROWS = 4
# In levels. A run fills a vector. Measured on the weights of MobileNetV2 and ResNet-18.
_RUN, _MAX_GROUPED_DEPTH = 16, 1024
LARGEST_PRODUCT = 255 * 255
# No way of writing a rounding is deeper than this, and the search must end soon for floats.
_MAX_DEPTH = 6

add, sub, mul = (partial(apply, op) for op in ("add", "sub", "mul"))


def _defined(x: Expr) -> Expr:
    while x.op == "load" and isinstance(x.data.node, graph.Map):
        x = x.data.node.formula.at(list(map(scalars.as_size, x.args)))
    return x


def _limits(x: Expr, depth: int = _MAX_DEPTH) -> tuple[float, float] | None:
    """The lowest and the highest that it can be, if it is always a whole number or NaN."""
    x = _defined(x)
    if x.op == "const":
        return (x.data, x.data) if float(x.data).is_integer() else None
    if x.op == "load" and x.data.storage in (torch.int8, torch.uint8):
        return torch.iinfo(x.data.storage).min, torch.iinfo(x.data.storage).max
    # These two are how `dtypes.rounded` makes a byte.
    if x.dtype == I32 and x.op in ("and", "shr") and x.args[1].op == "const":
        return {("and", 255): (0, 255), ("shr", 24): (-128, 127)}.get((x.op, x.args[1].data))
    if x.op == "rint":
        return -math.inf, math.inf
    if not depth or x.op not in ("cast", "add", "larger", "smaller"):
        return None
    if (first := _limits(x.args[0], depth - 1)) is None or x.op == "cast":
        return first
    if (second := _limits(x.args[1], depth - 1)) is None:
        return None
    combine = {"add": operator.add, "larger": max, "smaller": min}[x.op]
    return combine(first[0], second[0]), combine(first[1], second[1])  # type: ignore[operator]


class Levels(NamedTuple):
    """A tensor as `centred * scale`, where `centred + zero` and `zero` lie within one byte."""

    centred: Value
    zero: Formula  # as an unsigned byte
    scale: Formula | None

    @staticmethod
    def of(x: Value, summed: Sequence[int]) -> "Levels | None":
        """Neither the scale nor the zero point may vary along the axes that are `summed`."""
        index = graph.index_of(x.shape)
        centred, scale, zero = x.at(index), None, scalars.const(0, I32)
        if x.dtype == F32 and (found := _defined(centred)).op == "mul":
            centred, scale = found.args
        levels = centred
        if (found := _defined(centred)).op == "sub":
            levels, zero = found.args
        limits = [_limits(levels), _limits(zero)]
        if x.dtype not in (F32, I32) or limits[0] is None or limits[1] is None:
            return None
        low, high = min(limits[0][0], limits[1][0]), max(limits[0][1], limits[1][1])
        shared = [_defined(y) for y in (zero, scale) if y is not None]
        if high - low > 255 or any(index[i] in y.symbols for i in summed for y in shared):
            return None
        return Levels(
            builder.map_(x.shape, lambda *_: centred),
            Formula(x.shape, sub(cast(shared[0], I32), int(low))),
            None if scale is None else Formula(x.shape, shared[1]),
        )


def is_large(sizes: Sequence[Size]) -> bool:
    """Sizes that vary may become much larger than they are now."""
    counts = [n if isinstance(n, int) else max(indices.typical(n), 32) for n in sizes]
    return math.prod(counts) >= MIN_WORK


def has_few_rows(x: Value) -> bool:
    return indices.is_at_most(indices.product(x.shape[:-1]), _FEW_ROWS)


def fits_the_sums(x: Value, depth: Size) -> bool:
    """Sums of integers wrap, but those of floats must not."""
    return (
        isinstance(depth, int) and depth > 0 and (x.dtype == I32 or depth * LARGEST_PRODUCT < 2**31)
    )


class Side(NamedTuple):
    """How one of a kernel's operands holds its levels."""

    dot: Dot
    is_left: bool

    @property
    def dtype(self) -> torch.dtype:
        if self.dot == Dot.SHORTS:
            return torch.int16
        return torch.uint8 if self.dot == Dot.MIXED_BYTES and self.is_left else torch.int8

    @property
    def per_word(self) -> int:
        return 4 // self.dtype.itemsize

    def offset(self, x: Levels, index: Sequence[Size]) -> Expr:
        """What stands for 0. Only 16 bits hold the centred levels themselves."""
        if self.dot == Dot.SHORTS:
            return scalars.const(0, I32)
        return add(x.zero.at(index), torch.iinfo(self.dtype).min)

    def word(self, levels: Sequence[Expr]) -> Expr:
        bits = 32 // self.per_word
        parts = [*(apply("and", x, 2**bits - 1) for x in levels[:-1]), levels[-1]]
        shifted = [apply("shl", x, bits * i) if i else x for i, x in enumerate(parts)]
        return reduce(partial(apply, "or"), shifted)

    def total(self, word: Expr) -> Expr:
        shifts = range(0, 32, 32 // self.per_word)
        return reduce(add, [dtypes.rounded(apply("shr", word, n), self.dtype) for n in shifts])

    def totals(self, words: Value) -> Value:
        """Of the levels along the last axis."""
        *shape, length = words.shape
        return builder.reduce("add", shape, length, lambda *at: self.total(words.at(at)))

    def groups_for(self, depth: Size) -> int:
        """Long runs are read fastest as they are, and short ones if they make one stream."""
        groups, rest = divmod(indices.typical(depth), _RUN * self.per_word)
        return 1 if rest or indices.typical(depth) > _MAX_GROUPED_DEPTH else groups

    def words(self, x: Levels, axis: int, groups: int = 1, taps: int = 1) -> Value:
        """A word takes one level from each of several neighbouring runs along the axis.

        So all reads are as contiguous as the tensor is. No word spans two groups, and zeros fill
        up a group's last run. A run holds all `taps` of its channels. A NaN becomes 0.
        """
        shape = x.centred.shape
        length = indices.typical(shape[axis]) // groups
        run = -(-length // (self.per_word * taps)) * taps

        def word(*at: Size) -> Expr:
            before, (group, first), after = at[:axis], at[axis : axis + 2], at[axis + 2 :]

            def level(k: Size) -> Expr:
                index = [*before, group * length + indices.minimum(k, length - 1), *after]
                centred = cast(x.centred.at(index), I32)
                centred = scalars.select(indices.at_most(k, length - 1), centred, 0)
                return centred if self.dot == Dot.SHORTS else add(centred, self.offset(x, index))

            return self.word([level(first + i * run) for i in range(self.per_word)])

        words = builder.map_(replaced(shape, axis, groups, run), word)
        words.is_copy = True
        return views.reshaped(words, replaced(shape, axis, groups * run))


def sides(has_few_rows: bool = False) -> tuple[Side, Side]:
    """With few rows a product waits for its weight, which bytes make half as large as shorts."""
    dot = toolchain.target().processor.dot
    dot = Dot.MIXED_BYTES if has_few_rows and dot == Dot.SHORTS else dot
    return Side(dot, True), Side(dot, False)


def without_offsets(
    sums: Expr, depth: Size, offsets: Sequence[Expr], totals: Sequence[Expr]
) -> Expr:
    """The sum over centred levels, given each operand's offset and the total of what it holds."""
    right = sub(totals[1], mul(offsets[1], cast(depth, I32)))
    return sub(sub(sums, mul(offsets[1], totals[0])), mul(offsets[0], right))


def scaled(sums: Expr, dtype: torch.dtype, *factors: tuple[Levels, Sequence[Size]]) -> Expr:
    """Each operand comes with the index of one of its elements that the sum holds."""
    scales = [x.scale.at(index) for x, index in factors if x.scale is not None]
    return mul(cast(sums, dtype), reduce(mul, scales)) if scales else cast(sums, dtype)


def _stacked(x: Value, batch: Sequence[Size]) -> Value:
    broadcast = builder.map_([*batch, *x.shape[-2:]], lambda *at: x.at(at[-len(x.shape) :]))
    return views.reshaped(broadcast, [indices.product(batch), *x.shape[-2:]])


def multiplied(left: Value, right: Value, shape: Sequence[Size], dot: Dot) -> Value:
    """`left @ right` for words. It has the elements of `shape`, whose last two axes are its own."""
    if len(right.shape) == 2:
        left = views.reshaped(left, [indices.product(left.shape[:-1]), left.shape[-1]])
    batch = () if len(right.shape) == 2 else shape[:-2]
    a, b = _stacked(left, batch), _stacked(right, batch)
    operands, result = [(a, Operand(I32, 1)), (b, Operand(I32))], Value(tuple(shape), I32)
    blocked = (*a.shape[:2], b.shape[2])
    return builder.library(Kernel.of("products", DOT=dot), operands, result, (), blocked)


def _is_transposed(x: Value) -> bool:
    """Whether its last axis but one is that along which its source is contiguous."""
    index = graph.index_of(x.shape)
    element = builder.seen_through(x, index)
    return element.op == "load" and bool(element.args) and element.args[-1] is index[-2]


def _turned(x: Value) -> Value:
    return views.transpose(stage(x), -2, -1).value


def product(a: Value, b: Value, shape: Sequence[Size]) -> Value | None:
    """`a @ b` for stacks of matrices that broadcast, or None if one of them is not quantised."""
    depth, ranks = a.shape[-1], (len(a.shape), len(b.shape))
    if not (depth == b.shape[-2] and fits_the_sums(a, depth) and is_large([*shape, depth])):
        return None
    if not ((y := Levels.of(b, [-2])) and (x := Levels.of(a, [-1]))):
        return None
    left, right = sides(has_few_rows(a) and not _is_transposed(b))
    rows = left.words(x, ranks[0] - 1, groups := left.groups_for(depth))
    if _is_transposed(b):  # as a linear layer's weight is, whose words should stay in that order
        columns = right.words(Levels.of(_turned(b), [-1]), ranks[1] - 1, groups)  # type: ignore[arg-type]
        sums = multiplied(rows, _turned(columns), shape, left.dot)
    else:
        sums = multiplied(rows, words := right.words(y, ranks[1] - 2, groups), shape, left.dot)
        columns = _turned(words)
    totals = [] if left.dot == Dot.SHORTS else [left.totals(rows), right.totals(columns)]

    def element(*at: Size) -> Expr:
        row, column = [*at[:-1], 0][-ranks[0] :], [*at[:-2], 0, at[-1]][-ranks[1] :]
        total = sums.at(at)
        if totals:
            offsets = left.offset(x, row), right.offset(y, column)
            held = totals[0].at(row[:-1]), totals[1].at([*column[:-2], at[-1]])
            total = without_offsets(total, rows.shape[-1] * left.per_word, offsets, held)
        return scaled(total, a.dtype, (x, row), (y, column))

    return builder.map_(shape, element)
