"""Operators that reduce axes, or accumulate along one."""

import torch
from torch import Tensor

from onnx_fx.ops.arithmetic import div
from onnx_fx.ops.guards import from_first, guard_or_false
from onnx_fx.ops.registry import op
from onnx_fx.ops.sizes import product
from onnx_fx.ops.unary import absolute
from onnx_fx.ops.widening import is_wide_unsigned, ordered, precise, restored, unordered, widened


def _reduced(data: Tensor, axes: list[int] | None, noop_with_empty_axes: bool) -> list[int]:
    """The axes to reduce. Callers handle none themselves: to torch, none means all."""
    if axes is None or len(axes) == 0 or data.dim() == 0:  # onnxruntime takes any axis of a scalar
        return list(range(0 if noop_with_empty_axes else data.dim()))
    dims: list[int] = []
    for axis in axes:
        dim = from_first(axis, data.dim())
        if dim not in dims:  # torch refuses an axis that is listed twice
            dims.append(dim)
    return dims


@op("ReduceSum")
def reduce_sum(
    data: Tensor,
    axes: list[int] | None = None,
    keepdims: bool = True,
    noop_with_empty_axes: bool = False,
) -> Tensor:
    dims = _reduced(data, axes, noop_with_empty_axes)
    if len(dims) == 0:
        return data
    if data.is_floating_point():
        return data.sum(dims, keepdims)
    return widened(data).sum(dims, keepdims).to(data.dtype)


@op("ReduceMean")
def reduce_mean(
    data: Tensor,
    axes: list[int] | None = None,
    keepdims: bool = True,
    noop_with_empty_axes: bool = False,
) -> Tensor:
    dims = _reduced(data, axes, noop_with_empty_axes)
    if len(dims) == 0:
        return data
    terms = product([data.size(dim) for dim in dims])
    if data.is_floating_point() and guard_or_false(terms > 0):
        return data.mean(dims, keepdims)
    # The mean of nothing is not specified. In onnxruntime it is 0.
    total = (precise(data) if data.is_floating_point() else data.long()).sum(dims, keepdims)
    count = torch.full_like(total, terms).clamp(min=1)
    if is_wide_unsigned(data):
        total, count = total.to(torch.uint64), count.to(torch.uint64)
    return div(total, count).to(data.dtype)


@op("ReduceProd")
def reduce_prod(
    data: Tensor,
    axes: list[int] | None = None,
    keepdims: bool = True,
    noop_with_empty_axes: bool = False,
) -> Tensor:
    dims = _reduced(data, axes, noop_with_empty_axes)
    result = widened(data)
    for dim in dims:
        result = result.prod(dim, True)
    return restored(result if keepdims or len(dims) == 0 else result.squeeze(dims), data)


def _extreme_of_nothing(data: Tensor, dims: list[int], keepdims: bool, largest: bool) -> Tensor:
    """The largest or the smallest value of the type, in the shape of the result."""
    zeros = widened(data).sum(dims, keepdims)
    if data.is_floating_point():
        return torch.full_like(zeros, float("inf") if largest else float("-inf"))
    if data.dtype in (torch.bool, torch.uint8) or is_wide_unsigned(data):
        return torch.full_like(zeros, -1 if largest else 0).to(data.dtype)
    highest = 9223372036854775807 >> (64 - 8 * data.element_size())
    return torch.full_like(zeros, highest if largest else -highest - 1).to(data.dtype)


@op("ReduceMax")
def reduce_max(
    data: Tensor,
    axes: list[int] | None = None,
    keepdims: bool = True,
    noop_with_empty_axes: bool = False,
) -> Tensor:
    dims = _reduced(data, axes, noop_with_empty_axes)
    if len(dims) == 0:
        return data
    if guard_or_false(data.numel() == 0):
        return _extreme_of_nothing(data, dims, keepdims, largest=False)
    if is_wide_unsigned(data):
        return unordered(ordered(data).amax(dims, keepdims), data)
    return data.amax(dims, keepdims)


@op("ReduceMin")
def reduce_min(
    data: Tensor,
    axes: list[int] | None = None,
    keepdims: bool = True,
    noop_with_empty_axes: bool = False,
) -> Tensor:
    dims = _reduced(data, axes, noop_with_empty_axes)
    if len(dims) == 0:
        return data
    if guard_or_false(data.numel() == 0):
        return _extreme_of_nothing(data, dims, keepdims, largest=True)
    if is_wide_unsigned(data):
        return unordered(ordered(data).amin(dims, keepdims), data)
    return data.amin(dims, keepdims)


@op("ReduceSumSquare")
def reduce_sum_square(
    data: Tensor,
    axes: list[int] | None = None,
    keepdims: bool = True,
    noop_with_empty_axes: bool = False,
) -> Tensor:
    return reduce_sum(data * data, axes, keepdims, noop_with_empty_axes)


@op("ReduceL1")
def reduce_l1(
    data: Tensor,
    axes: list[int] | None = None,
    keepdims: bool = True,
    noop_with_empty_axes: bool = False,
) -> Tensor:
    return reduce_sum(absolute(data), axes, keepdims, noop_with_empty_axes)


@op("ReduceL2")
def reduce_l2(
    data: Tensor,
    axes: list[int] | None = None,
    keepdims: bool = True,
    noop_with_empty_axes: bool = False,
) -> Tensor:
    dims = _reduced(data, axes, noop_with_empty_axes)
    if len(dims) == 0:
        return absolute(data)
    return restored(torch.linalg.vector_norm(precise(data), 2, dims, keepdims), data)


@op("ReduceLogSum")
def reduce_log_sum(
    data: Tensor,
    axes: list[int] | None = None,
    keepdims: bool = True,
    noop_with_empty_axes: bool = False,
) -> Tensor:
    return restored(reduce_sum(precise(data), axes, keepdims, noop_with_empty_axes).log(), data)


@op("ReduceLogSumExp")
def reduce_log_sum_exp(
    data: Tensor,
    axes: list[int] | None = None,
    keepdims: bool = True,
    noop_with_empty_axes: bool = False,
) -> Tensor:
    dims = _reduced(data, axes, noop_with_empty_axes)
    return data if len(dims) == 0 else restored(precise(data).logsumexp(dims, keepdims), data)


@op("ArgMax")
def arg_max(
    data: Tensor, axis: int = 0, keepdims: bool = True, select_last_index: bool = False
) -> Tensor:
    if data.dim() == 0:
        return torch.zeros_like(data, dtype=torch.int64)
    if select_last_index:
        return data.size(axis) - 1 - ordered(data).flip(axis).argmax(axis, keepdims)
    return ordered(data).argmax(axis, keepdims)


@op("ArgMin")
def arg_min(
    data: Tensor, axis: int = 0, keepdims: bool = True, select_last_index: bool = False
) -> Tensor:
    if data.dim() == 0:
        return torch.zeros_like(data, dtype=torch.int64)
    if select_last_index:
        return data.size(axis) - 1 - ordered(data).flip(axis).argmin(axis, keepdims)
    return ordered(data).argmin(axis, keepdims)


def _accumulate(x: Tensor, axis: int, exclusive: bool, reverse: bool, multiply: bool) -> Tensor:
    terms = widened(x).flip(axis) if reverse else widened(x)
    if exclusive:
        # Shifting is exact, where taking each term out of its total again is not.
        shape = list(terms.shape)
        shape[axis] = 1
        neutral = terms.new_full(shape, 1 if multiply else 0)
        terms = torch.cat([neutral, terms], axis).narrow(axis, 0, x.size(axis))
    result = terms.cumprod(axis) if multiply else terms.cumsum(axis)
    return restored(result.flip(axis) if reverse else result, x)


@op("CumSum", since=11)
def cum_sum(x: Tensor, axis: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return _accumulate(x, axis, exclusive, reverse, multiply=False)


@op("CumProd", since=26)
def cum_prod(x: Tensor, axis: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return _accumulate(x, axis, exclusive, reverse, multiply=True)


@op("LogCumSumExp", since=29)
def log_cum_sum_exp(x: Tensor, axis: int = 0) -> Tensor:
    return restored(precise(x).logcumsumexp(axis), x)
