"""A convolution is one reduction, or on a CPU a call of a hand-written kernel."""

import itertools
from collections.abc import Sequence
from typing import Any

from onnx_fx.engine.language import builder, indices
from onnx_fx.engine.language.graph import Operand, Value
from onnx_fx.engine.language.scalars import Expr, Size
from onnx_fx.engine.lowering import creation, joining, views
from onnx_fx.engine.lowering.products import sum_of_products
from onnx_fx.engine.lowering.sizes import assume_equal, to_torch
from onnx_fx.engine.lowering.tensors import RULES, TRACES, Staged, lowers, stage
from onnx_fx.engine.lowering.windows import Axis, Windows, over_images, slide, suits_library
from onnx_fx.fallbacks import Refused
from onnx_fx.library.kernels import Kernel
from onnx_fx.library.toolchain import Dot

# With fewer, a convolution is a product whose rows are its windows.
_MIN_PIXELS = 8
# With fewer in a group, the gradient of the filters does not repay a copy of the windows.
_MIN_UNFOLDING_FILTERS = 8
# Each word adds 18 products of levels, and 32 bits must hold four times their sum.
_MAX_WINOGRAD_WORDS = 2**31 // (4 * 18 * 255 * 255)
# The height of the filter and the two strides that depthwise.c is faster for than patches.c.
_DEPTHWISE_FORMS = {
    (3, 1, 1),
    (3, 2, 2),
    (5, 1, 1),
    (5, 2, 2),
    (7, 1, 1),
    (3, 2, 1),
    (3, 1, 2),
    (5, 2, 1),
}


def _kernel_for(weight: Sequence[int], groups: int, down: Axis, across: Axis, dot: int) -> Kernel:
    filters, channels = weight[0] // groups, weight[1]
    form = (down.kernel, down.stride, across.stride)
    is_dense = down.dilation == across.dilation == 1
    if filters == channels == 1 and is_dense and not dot and form in _DEPTHWISE_FORMS:
        return Kernel.of("depthwise", TAPS=indices.typical(form[0]), DOWN=form[1], ACROSS=form[2])
    # With fewer channels, filters or tiles, Winograd's transforms cost what its products save.
    tiles = [(n + 1) // 2 if isinstance(n, int) else 4 for n in (down.result, across.result)]
    is_large = min(filters, channels, tiles[0] * tiles[1]) >= 16 and min(tiles) >= 2
    is_exact = not dot or (dot == Dot.SHORTS and channels <= _MAX_WINOGRAD_WORDS)
    if groups == 1 and is_large and is_exact and down[:3] == across[:3] == (3, 1, 1):
        return Kernel.of("winograd", DOT=dot)
    # Unfolding copies each pixel once for each tap, which only many filters repay, or half as many
    # if it is strided. Each block lists those copies, which only many channels repay.
    is_large = filters * across.stride >= 96 and channels >= 16
    if (
        groups == 1
        and is_large
        and across.stride <= 2
        and indices.typical(down.kernel * across.kernel) <= 64
    ):
        return Kernel.of("unfolded", DOT=dot)
    return Kernel.of("patches", ONE_FILTER=filters == 1 and not dot, DOT=dot)


class _Convolution:
    """Indices are the batch, the group, the output channel in it, the window, and the tap."""

    def __init__(self, x: Staged, weight: Staged, options: Sequence[Any], groups: int) -> None:
        assume_equal(x.dims[1], weight.dims[1] * groups)
        self.windows = Windows.of(x.dim() - 2, weight.dims[2:], *options)
        self.padded, self.taps = self.windows.padded(x, 0), weight.dims[1:]
        self.width = weight.size(0) // groups
        self.shape = [x.dims[0], groups, self.width, *self.windows.counts(x)]
        self.filters = views.view(weight, [groups, self.width, -1]).value

    @property
    def has_few_pixels(self) -> bool:
        return indices.is_at_most(indices.product(self.shape[3:]), _MIN_PIXELS - 1)

    def place(self, row: Size, group: Size, window: Sequence[Size], tap: Size) -> list[Size]:
        channel, *offset = indices.unravel(tap, self.taps)
        return [row, group * self.taps[0] + channel, *self.windows.place(window, offset)]

    def spread(self, outputs: Value) -> Staged:
        """The transposed convolution: each output goes back to the inputs of its window."""
        rows, groups, _, *counts = self.shape

        def factors(row: Size, group: Size, tap: Size, *rest: Size) -> tuple[Expr, Expr]:
            *window, channel = rest
            return self.filters.at([group, channel, tap]), outputs.at(
                [row, group, channel, *window]
            )

        def put(row: Size, group: Size, tap: Size, *window: Size) -> tuple[Expr, list[Size]]:
            return taps.at([row, group, tap, *window]), self.place(row, group, window, tap)

        taps = sum_of_products([rows, groups, self.filters.shape[2], *counts], self.width, factors)
        total = builder.scatter(
            builder.full(self.padded.shape, 0, taps.dtype), taps.shape, put, "add"
        )
        return joining.constant_pad(
            stage(total), [-n for n in self.windows.padding[::-1] for _ in "ab"]
        )


def _by_library(x: Staged, weight: Staged, sliding: Sequence[Any], groups: int) -> Staged | None:
    """None also for a plain product, which `passes/library.py` finds by itself."""
    windows = Windows.of(x.dim() - 2, weight.dims[2:], *sliding)
    counts = windows.counts(x)
    if not suits_library(x, counts, indices.product(weight.dims)) or 0 in weight.dims:
        return None
    is_pointwise = {*windows.kernel} == {1} and {*windows.padding} == {0}
    if groups == 1 and (
        is_pointwise or indices.is_at_most(indices.product(counts), _MIN_PIXELS - 1)
    ):
        return None
    return by_kernel(x, weight, windows, groups)


def by_kernel(x: Staged, weight: Staged, windows: Windows, groups: int, dot: int = 0) -> Staged:
    """With `dot`, the elements are words of small integers in that form."""
    assume_equal(x.dims[1], weight.dims[1] * groups)
    if x.dim() == 5:
        return _by_slices(x, weight, windows, groups, dot)
    images, down, across = over_images(x, windows, 0)
    filters = views.reshaped(weight.value, [*weight.dims[:2], down.kernel, across.kernel])
    kernel = _kernel_for(weight.shape, groups, down, across, dot)
    operands = [(images, Operand(images.dtype, 1)), (filters, Operand(images.dtype, 4))]
    return slide(kernel, operands, down, across, [x.dims[0], weight.dims[0], *windows.counts(x)])


def _by_slices(x: Staged, weight: Staged, windows: Windows, groups: int, dot: int) -> Staged:
    """In 3-D: each slice is an image, with the first taps as channels."""
    rows, channels, taps, slices = *x.dims[:2], weight.dims[2], windows.counts(x)[0]
    padded = joining.constant_pad(x, [0] * 4 + [windows.padding[0]] * 2, 0).value

    def pixel(row: Size, slice_: Size, channel: Size, tap: Size, *place: Size) -> Expr:
        return padded.at([row, channel, *windows.place([slice_], [tap]), *place])

    stacked = builder.map_([rows, slices, channels, taps, *x.dims[3:]], pixel)
    stacked.is_copy = True
    images = views.reshaped(stacked, [rows * slices, channels * taps, *x.dims[3:]])
    count, own, _, *kernel = weight.dims
    filters = views.reshaped(weight.value, [count, own * taps, *kernel])
    in_2d = Windows._make(option[1:] for option in windows)
    y = by_kernel(stage(images), stage(filters), in_2d, groups, dot)
    return views.transpose(stage(views.reshaped(y.value, [rows, slices, *y.dims[1:]])), 1, 2)


def _direct(x: Staged, weight: Staged, sliding: Sequence[Any], groups: int) -> Staged:
    if (called := _by_library(x, weight, sliding, groups)) is not None:
        return called
    conv = _Convolution(x, weight, sliding, groups)

    def factors(row: Size, group: Size, channel: Size, *rest: Size) -> tuple[Expr, Expr]:
        place = conv.place(row, group, rest[:-1], rest[-1])
        return conv.filters.at([group, channel, rest[-1]]), conv.padded.at(place)

    if TRACES[-1].has_library and groups == 1 and conv.has_few_pixels:
        by_windows = sum_of_products(
            [x.dims[0], *conv.shape[3:], conv.width],
            conv.filters.shape[2],
            lambda row, *rest: factors(row, 0, rest[-2], *rest[:-2], rest[-1]),
        )
        return views.permute(stage(by_windows), [0, -1, *range(1, x.dim() - 1)])
    grouped = sum_of_products(conv.shape, conv.filters.shape[2], factors)
    return stage(views.reshaped(grouped, [x.dims[0], weight.dims[0], *conv.shape[3:]]))


def _by_phases(
    x: Staged, weight: Staged, windows: Windows, sizes: Sequence[Size], groups: int
) -> Staged:
    """A transposed convolution as an ordinary one, with a channel for each phase of the stride."""
    channels, (width, *kernel), strides = weight.size(0) // groups, weight.dims[1:], windows.stride
    filters = groups * width
    taps = [indices.typical(length) // stride for length, stride in zip(kernel, strides)]

    def tap(phased: Size, channel: Size, *offset: Size) -> Expr:
        group, filter_, *phase = indices.unravel(phased, [groups, width, *strides])
        place = [
            (n - 1 - i) * stride + at for n, i, stride, at in zip(taps, offset, strides, phase)
        ]
        return weight.value.at([group * channels + channel, filter_, *place])

    def pixel(row: Size, filter_: Size, *place: Size) -> Expr:
        phased = [filter_, *map(indices.modulo, place, strides)]
        channel = indices.linear(phased, indices.contiguous_strides([filters, *strides]))
        return y.at([row, channel, *map(indices.floor_divide, place, strides)])

    turned = builder.map_([filters * indices.product(strides), channels, *taps], tap)
    y = _direct(x, stage(turned, x.dtype), [[1], [n - 1 for n in taps], [1]], groups).value
    whole = builder.map_(
        [x.dims[0], filters, *(n * k for n, k in zip(y.shape[2:], strides))], pixel
    )
    # Fused with a crop, its quotients could no longer become axes of their own.
    whole.is_copy = whole.is_copy or any(windows.padding)
    cropped = lambda *at: whole.at([*at[:2], *(i + n for i, n in zip(at[2:], windows.padding))])  # noqa: E731
    return stage(builder.map_([*whole.shape[:2], *sizes], cropped))


def _transposed(x: Staged, weight: Staged, sliding: Any, extra: Any, groups: int) -> Staged:
    windows = Windows.of(x.dim() - 2, weight.dims[2:], *sliding)
    axes = list(zip(x.dims[2:], itertools.cycle(extra), *windows[:4]))
    sizes = [(n - 1) * s - 2 * p + d * (k - 1) + more + 1 for n, more, k, s, p, d in axes]
    if any(more >= stride for more, stride in zip(extra, windows.stride)):
        raise Refused("a transposed convolution adds more than a stride to its result")
    has_phases = all(k % s == 0 and d == 1 and more <= p for _, more, k, s, p, d in axes)  # type: ignore[operator]
    if has_phases and suits_library(x, x.dims[2:], indices.product(weight.dims)):
        for size in sizes:
            builder.check(indices.at_most(1, size), "a transposed convolution has no result")
        return _by_phases(x, weight, windows, list(map(indices.as_one_factor, sizes)), groups)
    like = creation.full([x.size(0), weight.size(1) * groups, *map(to_torch, sizes)], 0, x.dtype)
    conv = _Convolution(like, weight, sliding, groups)
    return conv.spread(views.view(x, conv.shape).value)


@lowers("convolution")
def convolution(x: Staged, weight: Staged, bias: Staged | None, *options: Any) -> Staged:
    *sliding, is_transposed, extra, groups = options
    if x.dim() != weight.dim() or x.dtype != weight.dtype:
        raise builder.Invalid("a convolution's input and weight differ in type or rank")
    if not weight.value.is_static:
        raise Refused("the sizes of a convolution's weight vary")
    if is_transposed:
        total = _transposed(x, weight, sliding, extra, groups)
    else:
        total = _direct(x, weight, sliding, groups)
    if bias is not None:
        total = RULES["add"](total, views.view(stage(bias.value), [-1, *[1] * (x.dim() - 2)]))
    return creation.to_dtype(total, x.dtype)


def _input_gradient(grad: Staged, x: Staged, weight: Staged, conv: _Convolution) -> Staged:
    """With strides of 1 it is a convolution too, with the filters turned around."""
    (kernel, stride, padding, dilation, _), groups = conv.windows, conv.shape[1]
    pads = [gap * (indices.typical(n) - 1) - pad for n, gap, pad in zip(kernel, dilation, padding)]

    def tap(channel: Size, filter_: Size, *offset: Size) -> Expr:
        group, own = indices.unravel(channel, [groups, weight.dims[1]])
        turned = [n - 1 - i for n, i in zip(kernel, offset)]
        return weight.value.at([group * conv.width + filter_, own, *turned])

    if {*stride} == {1} and min(pads) >= 0:
        filters = builder.map_([groups * weight.dims[1], conv.width, *kernel], tap)
        if (y := _by_library(grad, stage(filters), [stride, pads, dilation], groups)) is not None:  # type: ignore[arg-type]
            return stage(builder.map_(x.dims, lambda *index: y.value.at(index)))
    return conv.spread(views.view(grad, conv.shape).value)


def _filters_gradient(grad: Staged, x: Staged, conv: _Convolution) -> Value:
    seeds, (rows, groups, width, *counts) = views.view(grad, conv.shape).value, conv.shape
    depth = indices.product([rows, *counts])

    def factors(group: Size, channel: Size, tap: Size, k: Size) -> tuple[Expr, Expr]:
        row, *window = indices.unravel(k, [rows, *counts])
        place = conv.place(row, group, window, tap)
        return seeds.at([row, group, channel, *window]), conv.padded.at(place)

    is_narrow = indices.typical(width) < _MIN_UNFOLDING_FILTERS
    if is_narrow or not suits_library(x, counts, indices.product(conv.filters.shape)):
        return sum_of_products(conv.filters.shape, depth, factors)

    # For the library's product, both factors are copied so that its terms lie side by side.
    def unfolded(channel: Size, *rest: Size) -> Expr:
        offset, (row, *window) = rest[: len(counts)], rest[len(counts) :]
        return conv.padded.at([row, channel, *conv.windows.place(window, offset)])

    copies = [
        builder.map_([groups, width, rows, *counts], lambda g, c, n, *at: seeds.at([n, g, c, *at])),
        builder.map_([x.dims[1], *conv.taps[1:], rows, *counts], unfolded),
    ]
    for copy in [copy for copy in copies if copy is not seeds and copy is not conv.padded]:
        copy.is_copy = True
    a, b = (views.reshaped(v, [groups, n, depth]) for v, n in zip(copies, conv.filters.shape[1:]))
    term = lambda group, i, j, k: (a.at([group, i, k]), b.at([group, j, k]))  # noqa: E731
    return sum_of_products(conv.filters.shape, depth, term)


@lowers("convolution_backward")
def convolution_backward(grad: Staged, x: Staged, weight: Staged, _: Any, *options: Any) -> Any:
    *sliding, is_transposed, _, groups, wanted = options
    if is_transposed:
        raise Refused("kernels have no gradient for a transposed convolution")
    conv = _Convolution(x, weight, sliding, groups)
    parts = (
        lambda: _input_gradient(grad, x, weight, conv),
        lambda: stage(views.reshaped(_filters_gradient(grad, x, conv), weight.dims)),
        lambda: RULES["sum"](grad, [0, *range(2, grad.dim())]),
    )
    return tuple(
        creation.to_dtype(g(), x.dtype) if keep else None for g, keep in zip(parts, wanted)
    )
