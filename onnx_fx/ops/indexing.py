"""Operators that select parts of a tensor."""

import torch
from torch import Tensor

from onnx_fx.ops.registry import op


@op("Gather")
def gather(data: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    if axis < 0:
        axis += data.dim()
    # Indexing, unlike `index_select`, accepts negative indices. A 0-d index would be read by Python.
    flat = indices.reshape(-1)
    picked = data[flat] if axis == 0 else data.movedim(axis, 0)[flat].movedim(0, axis)
    dims = list(data.shape)
    return picked.reshape(dims[:axis] + list(indices.shape) + dims[axis + 1 :])


def _slice_backwards(data: Tensor, axis: int, start: int, end: int, step: int) -> Tensor:
    size = data.size(axis)
    if start < -size:  # ONNX clamps this start to the first element, where Python takes nothing.
        start = 0
    # On the flipped axis, position p is -1 - p, whether it counts from the front or the back.
    return torch.ops.aten.slice(data.flip(axis), axis, -1 - start, -1 - end, -step)


@op("Slice")
def slice_(
    data: Tensor,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Tensor:
    for i in range(len(starts)):
        axis = i if axes is None else axes[i]
        # torch's length arithmetic overflows on steps near the int64 limits.
        step = 1 if steps is None else max(-(1 << 62), min(steps[i], 1 << 62))
        if step < 0:
            data = _slice_backwards(data, axis, starts[i], ends[i], step)
        else:
            data = torch.ops.aten.slice(data, axis, starts[i], ends[i], step)
    return data
