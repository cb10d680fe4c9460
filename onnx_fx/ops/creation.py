"""Operators that make ranges, diagonals and one-hot vectors."""

import torch
from torch import Tensor

from onnx_fx.common import dtypes
from onnx_fx.ops.logic import where
from onnx_fx.ops.registry import choices, op
from onnx_fx.ops.sizes import read_int
from onnx_fx.ops.widening import precise, restored


@op("Range", since=11)
@choices(stash_type=(dtypes.FLOAT, dtypes.DOUBLE))
def range_(start: Tensor, limit: Tensor, delta: Tensor, stash_type: int = dtypes.FLOAT) -> Tensor:
    first, step = start.reshape([]), delta.reshape([])
    if start.is_floating_point():
        count = ((limit.double() - start.double()) / delta.double()).ceil().clamp(min=0).long()
        in_double = stash_type == dtypes.DOUBLE and start.element_size() == 2
        first = first.double() if in_double else precise(first)
    else:
        count = (-((start.long() - limit.long()) // delta)).clamp(min=0)
    steps = torch.arange(read_int(count), dtype=first.dtype, device=start.device)
    return restored(first + steps * step, start)


def integer_range(
    start: int, limit: int, delta: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Range on sizes, whose length a trace can follow."""
    end = max(start, limit) if delta > 0 else min(start, limit)
    return torch.arange(start, end, delta, device=device).to(dtype)


@op("EyeLike", since=9)
def eye_like(input: Tensor, dtype: torch.dtype | None = None, k: int = 0) -> Tensor:
    height, width = input.shape
    rows = torch.arange(height, device=input.device).unsqueeze(1)
    diagonal = torch.arange(width, device=input.device) == rows + k
    return diagonal.to(input.dtype if dtype is None else dtype)


@op("OneHot", since=9)
def one_hot_from_zero(indices: Tensor, depth: int, values: Tensor, axis: int = -1) -> Tensor:
    positions = indices.long().unsqueeze(axis)
    shape = [1 for _ in range(positions.dim())]
    shape[axis] = depth
    classes = torch.arange(depth, device=indices.device).reshape(shape)
    return where(positions == classes, values[1], values[0])


@op("OneHot", since=11)
def one_hot(indices: Tensor, depth: int, values: Tensor, axis: int = -1) -> Tensor:
    positions = indices.long()
    if indices.dtype != torch.uint64:
        positions = torch.where(positions < 0, positions + depth, positions)
    return one_hot_from_zero(positions, depth, values, axis)
