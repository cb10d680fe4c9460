"""Matrix products, convolutions and pools, each as one reduction."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from onnx_fx.engine.language import builder, graph, indices, scalars
from onnx_fx.engine.language.graph import Value
from onnx_fx.engine.language.scalars import I64, Expr, Size, apply, cast
from onnx_fx.engine.lowering import creation, joining, tensors, views
from onnx_fx.engine.lowering.sizes import assume_equal
from onnx_fx.engine.lowering.tensors import RULES, Staged, lowers, stage
from onnx_fx.fallbacks import Refused

# With so few rows a product waits for its weights, so the part that ignores a loop's state should
# be a product of its own, which can run for many steps at once.
MAX_SPLIT_ROWS = 3


def _sum_of_products(shape: Sequence[Size], depth: Size, factors: Callable[..., Any]) -> Value:
    def term(*index: Size) -> Expr:
        a, b = factors(*index)
        return apply("product" if a.dtype.is_floating_point else "mul", a, b)

    return builder.reduce("add", shape, depth, term)


def _parts(a: Value) -> list[Value]:
    """The blocks of columns that Concat made a matrix of."""
    source = builder.seen_through(a, graph.index_of(a.shape))
    node = graph.Formula(a.shape, source).copied and source.data.node
    is_short = isinstance(a.shape[-2], int) and a.shape[-2] <= MAX_SPLIT_ROWS
    if not (is_short and isinstance(node, graph.Concat) and node.axis == len(a.shape) - 1):
        return [a]
    return [formula.expr.data for formula in node.formulas] if a.is_static else [a]


def _product(a: Staged, b: Staged) -> Staged:
    """Of two matrices, or two stacks of them. The result is not yet rounded."""
    if a.dtype != b.dtype or a.dtype == torch.bool or a.dim() != b.dim():
        raise builder.Invalid("the operands of a product differ in type or rank")
    shape = [*map(assume_equal, a.dims[:-2], b.dims[:-2]), a.dims[-2], b.dims[-1]]
    depth, parts = assume_equal(a.dims[-1], b.dims[-2]), _parts(a.value)
    depths = [part.shape[-1] for part in parts] if len(parts) > 1 else [depth]

    def of_part(part: Value, first: Size, length: Size) -> Staged:
        def factors(*index: Size) -> tuple[Expr, Expr]:
            *batch, row, column, k = index
            return part.at([*batch, row, k]), b.value.at([*batch, first + k, column])

        return stage(_sum_of_products(shape, length, factors))

    total, *others = map(of_part, parts, itertools.accumulate(depths, initial=0), depths)
    for other in others:
        total = RULES["add"](total, other)
    return total


@lowers("mm", "bmm")
def mm(a: Staged, b: Staged) -> Staged:
    return creation.to_dtype(_product(a, b), a.dtype)


@lowers("addmm", "baddbmm")
def addmm(bias: Staged, a: Staged, b: Staged, beta: Any = 1, alpha: Any = 1) -> Staged:
    if bias.dtype != a.dtype:
        raise builder.Invalid("a bias differs in type from its product")
    total = _product(a, b)
    tensors.check_stretches(bias, total.dims)
    total = total if alpha == 1 else RULES["mul"](total, alpha)
    total = total if beta == 0 else RULES["add"](total, stage(bias.value), beta)
    return creation.to_dtype(total, a.dtype)


@lowers("mv")
def mv(a: Staged, b: Staged) -> Staged:
    return views.squeeze(mm(a, views.unsqueeze(b, 1)), 1)


@lowers("dot")
def dot(a: Staged, b: Staged) -> Staged:
    return views.squeeze(mv(views.unsqueeze(a, 0), b), 0)


class _Windows(NamedTuple):
    """How a kernel slides over the last axes of a tensor."""

    kernel: Sequence[Size]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    @staticmethod
    def of(rank: int, *options: Any) -> "_Windows":
        lists = [[option] if isinstance(option, int) else list(option) for option in options]
        return _Windows(*(option * rank if len(option) == 1 else option for option in lists))

    def padded(self, x: Staged, number: float) -> Value:
        pad = [n for n in self.padding[::-1] for _ in range(2)]
        return joining.constant_pad(x, pad, number).value

    def counts(self, padded: Value) -> list[Size]:
        found = []
        for size, length, stride, _, dilation in zip(padded.shape[-len(self.kernel) :], *self):
            room = size - dilation * (length - 1) - 1
            builder.check(indices.at_most(0, room), "a window is larger than its input")
            found.append(indices.floor_divide(room, stride) + 1)
        return found

    def place(self, window: Sequence[Size], offset: Sequence[Size]) -> list[Size]:
        steps = zip(window, self.stride, offset, self.dilation)
        return [i * stride + k * dilation for i, stride, k, dilation in steps]


class _Convolution:
    """Indices are the batch, the group, the output channel in it, the window, and the tap."""

    def __init__(self, x: Staged, weight: Staged, options: Sequence[Any], groups: int) -> None:
        if x.dim() != weight.dim() or x.dtype != weight.dtype or not weight.value.is_static:
            raise builder.Invalid("a convolution's input and weight differ in type or rank")
        assume_equal(x.dims[1], weight.dims[1] * groups)
        self.windows = _Windows.of(x.dim() - 2, weight.dims[2:], *options)
        self.padded, self.taps = self.windows.padded(x, 0), weight.dims[1:]
        self.width = weight.size(0) // groups
        self.shape = [x.dims[0], groups, self.width, *self.windows.counts(self.padded)]
        self.filters = views.view(weight, [groups, self.width, -1]).value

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

        taps = _sum_of_products([rows, groups, self.filters.shape[2], *counts], self.width, factors)
        total = builder.scatter(
            builder.full(self.padded.shape, 0, taps.dtype), taps.shape, put, "add"
        )
        return joining.constant_pad(
            stage(total), [-n for n in self.windows.padding[::-1] for _ in "ab"]
        )


def _direct(x: Staged, weight: Staged, sliding: Sequence[Any], groups: int) -> Staged:
    conv = _Convolution(x, weight, sliding, groups)

    def factors(row: Size, group: Size, channel: Size, *rest: Size) -> tuple[Expr, Expr]:
        place = conv.place(row, group, rest[:-1], rest[-1])
        return conv.filters.at([group, channel, rest[-1]]), conv.padded.at(place)

    grouped = _sum_of_products(conv.shape, conv.filters.shape[2], factors)
    return stage(views.reshaped(grouped, [x.dims[0], weight.dims[0], *conv.shape[3:]]))


def _transposed(x: Staged, weight: Staged, sliding: Any, extra: Any, groups: int) -> Staged:
    windows = _Windows.of(x.dim() - 2, weight.dims[2:], *sliding)
    axes = zip(x.dims[2:], itertools.cycle(extra), *windows)
    sizes = [(n - 1) * s - 2 * p + d * (k - 1) + more + 1 for n, more, k, s, p, d in axes]
    if any(more >= stride for more, stride in zip(extra, windows.stride)):
        raise Refused("a transposed convolution adds more than a stride to its result")
    like = creation.full([x.size(0), weight.size(1) * groups, *sizes], 0, x.dtype)
    conv = _Convolution(like, weight, sliding, groups)
    return conv.spread(views.view(x, conv.shape).value)


@lowers("convolution")
def convolution(x: Staged, weight: Staged, bias: Staged | None, *options: Any) -> Staged:
    *sliding, is_transposed, extra, groups = options
    if is_transposed:
        total = _transposed(x, weight, sliding, extra, groups)
    else:
        total = _direct(x, weight, sliding, groups)
    if bias is not None:
        total = RULES["add"](total, views.view(stage(bias.value), [-1, *[1] * (x.dim() - 2)]))
    return creation.to_dtype(total, x.dtype)


@lowers("convolution_backward")
def convolution_backward(grad: Staged, x: Staged, weight: Staged, _: Any, *options: Any) -> Any:
    *sliding, is_transposed, _, groups, wanted = options
    if is_transposed:
        raise Refused("kernels have no gradient for a transposed convolution")
    conv = _Convolution(x, weight, sliding, groups)
    seeds, (rows, _, _, *counts) = views.view(grad, conv.shape).value, conv.shape

    def for_filters(group: Size, channel: Size, tap: Size, k: Size) -> tuple[Expr, Expr]:
        row, *window = indices.unravel(k, [rows, *counts])
        place = conv.place(row, group, window, tap)
        return seeds.at([row, group, channel, *window]), conv.padded.at(place)

    filters = _sum_of_products(conv.filters.shape, indices.product([rows, *counts]), for_filters)
    bias = RULES["sum"](grad, [0, *range(2, grad.dim())])
    found = conv.spread(seeds), stage(views.reshaped(filters, weight.dims)), bias
    return tuple(creation.to_dtype(g, x.dtype) if keep else None for g, keep in zip(found, wanted))


def _pooled(combine: str, x: Value, windows: _Windows, element: Any = None) -> Value:
    rank = len(windows.kernel)

    def term(*index: Size) -> Expr:
        offset = indices.unravel(index[-1], windows.kernel)
        place = [*index[: -1 - rank], *windows.place(index[-1 - rank : -1], offset)]
        return x.at(place) if element is None else element(index[:-1], place)

    shape = [*x.shape[:-rank], *windows.counts(x)]
    return builder.reduce(combine, shape, indices.product(windows.kernel), term)


def _max_pool(
    rank: int,
    x: Staged,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[Staged, Staged]:
    if ceil_mode or not x.is_floating_point():
        raise Refused("kernels have no such pool")
    windows = _Windows.of(rank, kernel, stride or kernel, padding, dilation)
    padded = windows.padded(x, -torch.inf)
    best, plane = _pooled("max", padded, windows), x.dims[-rank:]

    def position(window: Sequence[Size], place: Sequence[Size]) -> Expr:
        inner = [i - n for i, n in zip(place[-rank:], windows.padding)]
        is_best = apply(
            "or", apply("eq", padded.at(place), best.at(window)), scalars.is_nan(padded.at(place))
        )
        for i, size in zip(inner, plane):
            is_best = apply("and", is_best, indices.within(i, size))
        flat = cast(indices.linear(inner, indices.contiguous_strides(plane)), I64)
        return scalars.select(is_best, flat, indices.product(plane) - 1)

    return stage(best, x.dtype), stage(_pooled("min", padded, windows, position))


def _max_pool_backward(rank: int, grad: Staged, x: Staged, *options: Any) -> Staged:
    flat = lambda tensor: views.view(tensor, [*x.shape[:-rank], -1])  # noqa: E731
    zeros = flat(creation.full_like(x, 0))
    return views.view(RULES["scatter_add"](zeros, -1, flat(options[-1]), flat(grad)), x.shape)


def _average_pool(
    rank: int,
    x: Staged,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: Any = None,
) -> Staged:
    if ceil_mode or not x.is_floating_point():
        raise Refused("kernels have no such pool")
    windows = _Windows.of(rank, kernel, stride or kernel, padding, 1)
    if not (counts_padding or divisor):
        ones = creation.full(x.shape[-rank:], 1, x.value.dtype)
        divisor = stage(_pooled("add", windows.padded(ones, 0), windows))
    total = stage(_pooled("add", windows.padded(x, 0), windows))
    divisor = indices.product(windows.kernel) if divisor is None else divisor
    return creation.to_dtype(RULES["div"](total, divisor), x.dtype)


for _rank in (2, 3):
    RULES[f"max_pool{_rank}d_with_indices"] = partial(_max_pool, _rank)
    RULES[f"max_pool{_rank}d_with_indices_backward"] = partial(_max_pool_backward, _rank)
    RULES[f"avg_pool{_rank}d"] = partial(_average_pool, _rank)
