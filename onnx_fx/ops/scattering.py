"""Operators that write parts of a copy of a tensor."""

import torch
from torch import Tensor

from onnx_fx.ops.indexing import from_front
from onnx_fx.ops.registry import choices, op
from onnx_fx.ops.sizes import product
from onnx_fx.ops.widening import ordered, precise, restored, unordered, widened

_REDUCTIONS = ("none", "add", "mul", "max", "min", "mean")


def _scatter_mean(data: Tensor, axis: int, positions: Tensor, updates: Tensor) -> Tensor:
    ones = torch.ones_like(positions)
    counts = torch.ones_like(data, dtype=torch.int64).scatter_add(axis, positions, ones)
    if data.is_floating_point():
        total = precise(data).scatter_add(axis, positions, precise(updates))
        return restored(total / counts, data)
    # Quotients and remainders are summed apart, so that no total overflows.
    old, new = ordered(data).long(), ordered(updates).long()
    shares = counts.gather(axis, positions)
    quotients = (old // counts).scatter_add(axis, positions, new // shares)
    remainders = (old % counts).scatter_add(axis, positions, new % shares)
    return restored(unordered(quotients + remainders // counts, data), data)


def _scatter(data: Tensor, axis: int, positions: Tensor, updates: Tensor, reduction: str) -> Tensor:
    updates = restored(updates, data)  # they differ under autocast
    if reduction == "none":
        return restored(widened(data).scatter(axis, positions, widened(updates)), data)
    if reduction == "add":
        return restored(widened(data).scatter_add(axis, positions, widened(updates)), data)
    if reduction == "mul":
        result = widened(data).scatter_reduce(axis, positions, widened(updates), "prod")
        return restored(result, data)
    if reduction == "mean":
        return _scatter_mean(data, axis, positions, updates)
    extreme = "amax" if reduction == "max" else "amin"
    return unordered(ordered(data).scatter_reduce(axis, positions, ordered(updates), extreme), data)


@op("Scatter", since=9)
@op("ScatterElements", since=11)
@choices(reduction=_REDUCTIONS)
def scatter_elements(
    data: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none"
) -> Tensor:
    return _scatter(data, axis, from_front(indices, data.size(axis)), updates, reduction)


@op("ScatterND", since=11)
@choices(reduction=_REDUCTIONS)
def scatter_nd(data: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    coordinates = list(indices.unbind(-1))
    depth = len(coordinates)
    if depth > 0 and reduction in ("none", "add"):
        adds = reduction == "add"
        values = widened(restored(updates, data))
        result = torch.ops.aten.index_put(widened(data), coordinates, values, adds)
        return restored(result, data)
    dims, tuples = list(data.shape), list(indices.shape)[:-1]
    rows, width, count = product(dims[:depth]), product(dims[depth:]), product(tuples)
    # Looking the row numbers up checks each coordinate against its own axis.
    numbers = torch.arange(rows, device=data.device).reshape(dims[:depth])
    chosen = torch.ops.aten.index(numbers, coordinates) if depth > 0 else numbers.expand(tuples)
    positions = chosen.reshape(count, 1).expand(count, width)
    table = data.reshape(rows, width)
    return _scatter(table, 0, positions, updates.reshape(count, width), reduction).reshape(dims)


@op("TensorScatter", since=24)
@choices(mode=("linear", "circular"))
def tensor_scatter(
    past_cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    shape = [1 for _ in range(update.dim())]
    shape[axis] = update.size(axis)
    positions = torch.arange(update.size(axis), device=update.device).reshape(shape)
    if write_indices is not None:
        per_sample = [update.size(0)] + [1 for _ in range(update.dim() - 1)]
        positions = positions + write_indices.reshape(per_sample)
    if mode == "circular":
        positions = positions % past_cache.size(axis)
    return _scatter(past_cache, axis, positions.expand(update.shape), update, "none")
