"""Pools as reductions over their windows. On a CPU, a large MaxPool has a kernel."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from onnx_fx.engine.language import builder, indices, scalars
from onnx_fx.engine.language.graph import Operand, Value
from onnx_fx.engine.language.scalars import F32, I64, Expr, Size, apply, cast
from onnx_fx.engine.lowering import creation, views
from onnx_fx.engine.lowering.tensors import RULES, Staged, stage
from onnx_fx.engine.lowering.windows import Windows, over_images, slide, suits_library
from onnx_fx.fallbacks import Refused
from onnx_fx.library.kernels import Kernel


def pooled(combine: str, x: Value, windows: Windows, counts: Any, element: Any = None) -> Value:
    rank = len(windows.kernel)

    def term(*index: Size) -> Expr:
        offset = indices.unravel(index[-1], windows.kernel)
        place = [*index[: -1 - rank], *windows.place(index[-1 - rank : -1], offset)]
        return x.at(place) if element is None else element(index[:-1], place)

    shape = [*x.shape[:-rank], *counts]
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
    if not x.is_floating_point():
        raise Refused("kernels have no pools of integers")
    windows = Windows.of(rank, kernel, stride or kernel, padding, dilation, ceil_mode=ceil_mode)
    padded, counts, plane = windows.padded(x, -torch.inf), windows.counts(x), x.dims[-rank:]
    if rank <= 2 and suits_library(x, counts, 4 * x.dims[1] * indices.product(windows.kernel)):
        images, down, across = over_images(x, windows, -torch.inf)
        pool, shape = Kernel.of("patches", POOLS=True), [*x.dims[:2], *counts]
        best = slide(pool, [(images, Operand(F32, 1))], down, across, shape).value
    else:
        best = pooled("max", padded, windows, counts)

    def position(window: Sequence[Size], place: Sequence[Size]) -> Expr:
        inner = [i - n for i, n in zip(place[-rank:], windows.padding)]
        is_best = apply(
            "or", apply("eq", padded.at(place), best.at(window)), scalars.is_nan(padded.at(place))
        )
        for i, size in zip(inner, plane):
            is_best = apply("and", is_best, indices.within(i, size))
        flat = cast(indices.linear(inner, indices.contiguous_strides(plane)), I64)
        return scalars.select(is_best, flat, indices.product(plane) - 1)

    return stage(best, x.dtype), stage(pooled("min", padded, windows, counts, position))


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
    if not x.is_floating_point():
        raise Refused("kernels have no pools of integers")
    windows = Windows.of(rank, kernel, stride or kernel, padding, 1, ceil_mode=ceil_mode)
    counts = windows.counts(x)
    if divisor is None and (any(windows.overhang) or (any(windows.padding) and not counts_padding)):
        # The overhang never counts.
        ones = creation.full(x.shape[-rank:], 1, x.value.dtype)
        inner = windows._replace(overhang=[0] * rank).padded(ones, int(counts_padding))
        counted = windows._replace(padding=[0] * rank).padded(stage(inner), 0)
        divisor = stage(pooled("add", counted, windows, counts))
    total = stage(pooled("add", windows.padded(x, 0), windows, counts))
    divisor = indices.product(windows.kernel) if divisor is None else divisor
    return creation.to_dtype(RULES["div"](total, divisor), x.dtype)


for _rank in (2, 3):
    RULES[f"max_pool{_rank}d_with_indices"] = partial(_max_pool, _rank)
    RULES[f"max_pool{_rank}d_with_indices_backward"] = partial(_max_pool_backward, _rank)
    RULES[f"avg_pool{_rank}d"] = partial(_average_pool, _rank)
