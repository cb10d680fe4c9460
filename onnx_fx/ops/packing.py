"""Operators that store small codes in a stream of bits, least significant first."""

from typing import Any

import torch
from onnx_ir import DataType
from torch import Tensor

from onnx_fx.errors import ModelError
from onnx_fx.ops.guards import guard_or_false
from onnx_fx.ops.registry import choices, op, prepared_by


def _unpack_layout(
    bits: int | None = None, radix: int | None = None, group_size: int | None = None, axis: int = -1
) -> dict[str, Any]:
    """`width` is the number of bits that one group of codes takes."""
    if bits is not None and radix is None and group_size is None and 1 <= bits <= 8:
        radix, group_size = 2**bits, 1
    elif bits is not None or radix is None or group_size is None:
        raise ModelError("give either bits, from 1 to 8, or both radix and group_size")
    if not (2 <= radix <= 256 and 0 < group_size < 63 and radix**group_size < 2**63):
        raise ModelError(f"groups of {group_size} codes in radix {radix} are not allowed")
    weights = [radix**digit for digit in range(group_size)]
    width = (radix**group_size - 1).bit_length()
    return {"radix": radix, "weights": weights, "width": width, "axis": axis}


def _pack_layout(
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
    axis: int = -1,
    output_type: int = DataType.UINT8,
) -> dict[str, Any]:
    layout = _unpack_layout(bits, radix, group_size, axis)
    del layout["radix"]
    return layout | {"word_bits": DataType(output_type).bitwidth}


def _groups(x: Tensor, size: int) -> Tensor:
    """The last axis in groups, the last one filled up with zeros."""
    count = (x.size(-1) + size - 1) // size
    return torch.constant_pad_nd(x, [0, count * size - x.size(-1)]).unflatten(-1, [count, size])


def _regroup_bits(x: Tensor, width: int, new_width: int) -> Tensor:
    stream = (x.unsqueeze(-1) >> torch.arange(width, device=x.device)) & 1
    groups = _groups(stream.flatten(-2), new_width)
    return (groups << torch.arange(new_width, device=x.device)).sum(-1)


@op("Pack", since=29)
@choices(output_type=(DataType.UINT8.value, DataType.UINT32.value))
@prepared_by(_pack_layout)
def pack(x: Tensor, weights: Tensor, width: int, axis: int, word_bits: int) -> Tensor:
    groups = (_groups(x.long().movedim(axis, -1), weights.size(0)) * weights).sum(-1)
    words = _regroup_bits(groups, width, word_bits).movedim(-1, axis)
    return words.to(torch.uint8 if word_bits == 8 else torch.uint32)


@op("Unpack", since=29)
@prepared_by(_unpack_layout)
def unpack(x: Tensor, count: int, radix: int, weights: Tensor, width: int, axis: int) -> Tensor:
    word_bits, group_size = 8 * x.element_size(), weights.size(0)
    words = ((count + group_size - 1) // group_size * width + word_bits - 1) // word_bits
    if guard_or_false(x.size(axis) != words):
        raise ValueError(f"{count} codes take {words} words, not {x.size(axis)}")
    groups = _regroup_bits(x.long().movedim(axis, -1), word_bits, width)
    codes = (groups.unsqueeze(-1) // weights % radix).flatten(-2)
    return codes.narrow(-1, 0, count).movedim(-1, axis).to(torch.uint8)
