"""Convolutions of quantised tensors as exact sums of integers, on a CPU. See `levels.py`."""

from collections.abc import Sequence
from typing import Any

import torch

from onnx_fx.engine.language import builder, graph, indices
from onnx_fx.engine.language.graph import Value
from onnx_fx.engine.language.scalars import F32, Expr, Size
from onnx_fx.engine.lowering import creation, joining, levels, library, views
from onnx_fx.engine.lowering.convolutions import by_kernel
from onnx_fx.engine.lowering.levels import Levels, Side
from onnx_fx.engine.lowering.pools import pooled
from onnx_fx.engine.lowering.sizes import assume_equal, to_torch
from onnx_fx.engine.lowering.tensors import RULES, Staged, shortcut, stage
from onnx_fx.engine.lowering.windows import Windows
from onnx_fx.library.toolchain import Dot

Pads = Sequence[tuple[Size, Size]]


def _padded(x: Value, pads: Pads) -> Staged:
    return joining.constant_pad(stage(x), [to_torch(n) for pair in pads[::-1] for n in pair])


def _surrounded(x: Value, pads: Pads, word: Expr) -> Staged:
    if all(pair == (0, 0) for pair in pads):
        return stage(x)
    shape = [*x.shape[:2], *(n + before + after for n, (before, after) in zip(x.shape[2:], pads))]
    place = lambda at: [*at[:2], *(i + pair[0] for i, pair in zip(at[2:], pads))]  # noqa: E731
    return views.placed(stage(builder.map_(shape, lambda *_: word)), stage(x), place)


def _pointwise(images: Staged, filters: Value, windows: Windows, dot: Dot) -> Value:
    (batch, words, *_), counts = images.dims, windows.counts(images)
    first = lambda *at: images.value.at([*at[:2], *windows.place(at[2:], [0] * len(counts))])  # noqa: E731
    pixels = builder.map_([batch, words, *counts], first)
    pixels = views.reshaped(pixels, [batch, words, indices.product(counts)])
    shape = [batch, filters.shape[0], pixels.shape[2]]
    sums = levels.multiplied(filters, pixels, shape, dot)
    return views.reshaped(sums, [*shape[:2], *counts])


def _totals(side: Side, words: Value, groups: int) -> Value:
    """Of the levels in each group's channels."""
    batch, channels, *sizes = words.shape
    run = indices.typical(channels) // groups

    def term(row: Size, group: Size, *rest: Size) -> Expr:
        return side.total(words.at([row, group * run + rest[-1], *rest[:-1]]))

    return builder.reduce("add", [batch, groups, *sizes], run, term)


def _by_words(x: Levels, weight: Levels, windows: Windows, pads: Pads, groups: int) -> Value:
    """The weight is a matrix, with a row for each filter."""
    left, right = levels.sides()
    taps, rank = graph.typical_count(windows.kernel), len(windows.kernel)
    parts = left.groups_for(weight.centred.shape[1]) if taps == 1 else 1
    words, rows = right.words(x, 1, groups * parts), left.words(weight, 1, parts, taps)
    count, depth = map(indices.typical, rows.shape)
    filters = views.reshaped(
        rows, [count, indices.typical(words.shape[1]) // groups, *windows.kernel]
    )
    offset = right.offset(x, [0] * (rank + 2))
    if left.dot == Dot.SHORTS:
        images = _padded(words, pads)
    else:  # the kernels can only pad with 0
        pads = [(n.before, n.after) for n in windows.axes(words.shape[2:], pads)]
        images = _surrounded(words, pads, right.word([offset] * right.per_word))
        windows = windows._replace(padding=[0] * rank)
    if groups == 1 and {*windows.kernel} == {1} and {*windows.padding} == {0}:
        sums = _pointwise(images, rows, windows, left.dot)
    else:
        sums = by_kernel(images, stage(filters), windows, groups, left.dot).value
    if left.dot == Dot.SHORTS:
        return sums
    by_filter = left.totals(rows)
    by_window = pooled("add", _totals(right, images.value, groups), windows, sums.shape[2:])

    def element(row: Size, filter_: Size, *place: Size) -> Expr:
        offsets = left.offset(weight, [filter_, 0]), offset
        group = indices.floor_divide(filter_, count // groups)
        totals = by_filter.at([filter_]), by_window.at([row, group, *place])
        total = sums.at([row, filter_, *place])
        return levels.without_offsets(total, depth * left.per_word, offsets, totals)

    return builder.map_(sums.shape, element)


def _by_floats(x: Value, weight: Value, sliding: Any, pads: Pads, groups: int) -> Value:
    images, filters = (creation.to_dtype(stage(y), F32) for y in (x, weight))
    images = _padded(images.value, pads)
    return RULES["convolution"](images, filters, None, *sliding, False, [0], groups).value


@shortcut(torch.conv1d, torch.conv2d, torch.conv3d)
def convolution(
    x: Staged,
    weight: Staged,
    bias: Staged | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Staged | None:
    is_valid = x.dim() == weight.dim() > 2 and x.dtype == weight.dtype == x.value.dtype
    depth, rank = indices.product(weight.dims[1:]), x.dim() - 2
    if not (is_valid and weight.value.is_static and levels.fits_the_sums(x.value, depth)):
        return None
    source, pads = joining.without_padding(x.value, 0, 2)
    rows = views.reshaped(weight.value, [weight.dims[0], depth])
    filters = None if isinstance(padding, str) else Levels.of(rows, [1])
    if not (filters and (images := Levels.of(source, range(x.dim())))):
        return None
    sliding = stride, padding, dilation
    windows = Windows.of(rank, weight.dims[2:], *sliding)
    is_large = levels.is_large([x.dims[0], *weight.dims, *windows.counts(x)])
    if not (is_large and library.has_elements(stage(source), weight)):
        return None
    assume_equal(x.dims[1], weight.dims[1] * groups)
    # One channel cannot fill a word, and float32 holds the sums of so few taps exactly.
    if weight.dims[1] == 1 and indices.typical(depth) * levels.LARGEST_PRODUCT < 2**24:
        sums = _by_floats(
            images.centred, views.reshaped(filters.centred, weight.dims), sliding, pads, groups
        )
    else:
        sums = _by_words(images, filters, windows, pads, groups)

    def element(*at: Size) -> Expr:
        factors = (images, [0] * len(at)), (filters, [at[1], 0])
        y = levels.scaled(sums.at(at), x.dtype, *factors)
        return y if bias is None else levels.add(y, bias.value.at(at[1:2]))

    if bias is not None and (bias.dims != weight.dims[:1] or bias.dtype != x.dtype):
        raise builder.Invalid("a convolution's bias does not fit its weight")
    return stage(builder.map_(sums.shape, element))
