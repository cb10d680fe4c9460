"""Operators that add or remove a border."""

import torch
from torch import Tensor

from onnx_fx.ops.guards import from_first, guard_or_false
from onnx_fx.ops.registry import choices, op
from onnx_fx.ops.widening import restored, widened

_MODES = ("constant", "edge", "reflect", "wrap")


def _pairs(rank: int, pads: list[int], axes: list[int] | None) -> list[int]:
    """ONNX lists all beginnings and then all ends; torch wants pairs, from the last axis on."""
    padded = list(range(rank)) if axes is None else axes
    if len(pads) != 2 * len(padded):
        raise ValueError(f"padding {len(padded)} axes takes two amounts each, not {len(pads)}")
    pairs = [0 for _ in range(2 * rank)]
    for i, axis in enumerate(padded):
        position = 2 * (rank - 1 - from_first(axis, rank))
        pairs[position] = pads[i]
        pairs[position + 1] = pads[i + len(padded)]
    return pairs


def _bordered(data: Tensor, pairs: list[int], value: float = 0.0) -> Tensor:
    for amount in pairs:
        if guard_or_false(amount < 0):
            # torch crops first, and so cannot crop into the border at the other end.
            grown = torch.constant_pad_nd(data, [max(n, 0) for n in pairs], value)
            return torch.constant_pad_nd(grown, [min(n, 0) for n in pairs])
    return torch.constant_pad_nd(data, pairs, value)


def _fill(data: Tensor, pairs: list[int], value: Tensor | None) -> Tensor:
    padded = _bordered(data, pairs)
    if value is None or value.numel() == 0:
        return padded
    # The value stays a tensor: as a Python number it would be read, rounded and not trained.
    inside = _bordered(torch.ones_like(data, dtype=torch.bool), pairs)
    return torch.where(inside, padded, widened(value).reshape([]))


def _continue_axis(data: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    # Negative amounts crop first, so what they remove is not repeated at the other end.
    front, back = max(-before, 0), max(-after, 0)
    size = data.size(axis) - front - back
    if guard_or_false(size + before + front + after + back == 0):
        return data.narrow(axis, 0, 0)
    kept = data.narrow(axis, front, size)
    positions = torch.arange(-before - front, size + after + back, device=data.device)
    if mode == "edge":
        positions = positions.clamp(0, size - 1)
    elif mode == "wrap":
        positions = positions % size
    else:
        period = max(2 * size - 2, 1)
        positions = positions % period
        positions = torch.minimum(positions, period - positions)
    return kept.index_select(axis, positions)


@op("Pad", since=11)
@choices(mode=_MODES)
def pad(
    data: Tensor,
    pads: list[int],
    constant_value: Tensor | None = None,
    axes: list[int] | None = None,
    mode: str = "constant",
) -> Tensor:
    pairs = _pairs(data.dim(), pads, axes)
    result = widened(data)
    if mode == "constant":
        return restored(_fill(result, pairs, constant_value), data)
    for i in range(data.dim()):
        before, after = pairs[2 * i], pairs[2 * i + 1]
        if not (guard_or_false(before == 0) and guard_or_false(after == 0)):
            result = _continue_axis(result, -1 - i, before, after, mode)
    return restored(result, data)


@op("Pad", since=2)
@choices(mode=_MODES)
def pad_by_attributes(
    data: Tensor, pads: list[int], value: float = 0.0, mode: str = "constant"
) -> Tensor:
    if mode == "constant":
        return _bordered(data, _pairs(data.dim(), pads, None), value)
    return pad(data, pads, mode=mode)


@op("Pad")
@choices(mode=_MODES)
def pad_by_paddings(
    data: Tensor, paddings: list[int], value: float = 0.0, mode: str = "constant"
) -> Tensor:
    return pad_by_attributes(data, paddings, value, mode)


@op("CenterCropPad", since=18)
def center_crop_pad(input_data: Tensor, shape: list[int], axes: list[int] | None = None) -> Tensor:
    before: list[int] = []
    after: list[int] = []
    for i, size in enumerate(shape):
        growth = size - input_data.size(i if axes is None else axes[i])
        # The odd element is added or removed at the end.
        before.append(max(growth, 0) // 2 - max(-growth, 0) // 2)
        after.append(growth - before[-1])
    return pad(input_data, before + after, axes=axes)
