"""Operators that select parts of a tensor."""

import torch
from torch import Tensor

from onnx_fx.ops.guards import from_first, guard_or_false
from onnx_fx.ops.registry import op
from onnx_fx.ops.sizes import read_int, vector_tensor
from onnx_fx.ops.widening import restored, widened


@op("Gather")
def gather(data: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis = from_first(axis, data.dim())
    # Indexing, unlike `index_select`, accepts negative indices. Python would read a 0-d index.
    flat = indices.reshape(-1).long()  # Exported, int32 indices would make an invalid GatherND.
    picked = data[flat] if axis == 0 else data.movedim(axis, 0)[flat].movedim(0, axis)
    dims = list(data.shape)
    return picked.reshape(dims[:axis] + list(indices.shape) + dims[axis + 1 :])


def _slice_backwards(data: Tensor, axis: int, start: int, end: int, step: int) -> Tensor:
    size = data.size(axis)
    # By the specification these give nothing. Exporters and onnxruntime mean "to the end".
    if guard_or_false(end == 2147483647) or guard_or_false(end == 9223372036854775807):
        end = -1 - size
    start = max(start, -size)  # ONNX clamps it to the first element, where Python takes nothing.
    # On the flipped axis, position p is -1 - p, whether it counts from the front or the back.
    flipped = widened(data).flip(axis)
    return restored(torch.ops.aten.slice(flipped, axis, -1 - start, -1 - end, -step), data)


def _slice_either_way(data: Tensor, axis: int, start: int, end: int, step: int) -> Tensor:
    """For a step whose sign a trace does not know."""
    if guard_or_false(step == 0):
        raise ValueError("the step of a slice cannot be 0")
    size = data.size(axis)
    operands = vector_tensor([start, end, step], torch.int64, data.device)
    bounds, stride = from_front(operands[:2], size), operands[2]
    backwards = (stride < 0).long()
    first = torch.minimum(bounds[0].clamp(min=0), size - backwards)
    stop = bounds[1].clamp(-backwards, size - backwards)
    is_open = (operands[1] == 2147483647) | (operands[1] == 9223372036854775807)
    stop = torch.where(is_open & (stride < 0), -1, stop)
    count = read_int((-((first - stop) // stride)).clamp(min=0))
    return gather(data, first + torch.arange(count, device=data.device) * stride, axis)


@op("Slice")
def slice_(
    data: Tensor,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Tensor:
    for given in [ends, starts if axes is None else axes, starts if steps is None else steps]:
        if len(given) != len(starts):
            raise ValueError("starts, ends, axes and steps must have the same length")
    for i in range(len(starts)):
        axis = i if axes is None else axes[i]
        # torch's length arithmetic overflows on steps near the int64 limits.
        step = 1 if steps is None else max(-(1 << 62), min(steps[i], 1 << 62))
        if guard_or_false(step > 0):
            data = torch.ops.aten.slice(data, axis, starts[i], ends[i], step)
        elif guard_or_false(step < 0):
            data = _slice_backwards(data, axis, starts[i], ends[i], step)
        else:
            data = _slice_either_way(data, axis, starts[i], ends[i], step)
    return data


def from_front(indices: Tensor, size: int) -> Tensor:
    """Indices as `gather` and `scatter` want them. Those out of range stay out of range."""
    return torch.where(indices < 0, indices + size, indices).long()


@op("GatherElements", since=11)
def gather_elements(data: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return restored(widened(data).gather(axis, from_front(indices, data.size(axis))), data)


@op("GatherND", since=11)
def gather_nd(data: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    if guard_or_false(indices.size(-1) == 0) and batch_dims == 0:  # each picks all of the data
        return data.expand(list(indices.shape[:-1]) + list(data.shape))
    coordinates: list[Tensor] = []
    for axis in range(batch_dims):
        shape = [1 for _ in range(indices.dim() - 1)]
        shape[axis] = data.size(axis)
        coordinates.append(torch.arange(data.size(axis), device=data.device).reshape(shape))
    return torch.ops.aten.index(data, coordinates + list(indices.unbind(-1)))


@op("Compress", since=9)
def compress(input: Tensor, condition: Tensor, axis: int | None = None) -> Tensor:
    if axis is None:
        input, axis = input.flatten(), 0
    # Like onnxruntime, ignore conditions past the end of the axis.
    return gather(input, condition.reshape(-1)[: input.size(axis)].nonzero().squeeze(1), axis)


@op("NonZero", since=9)
def non_zero(x: Tensor) -> Tensor:
    return widened(x).nonzero().t()
