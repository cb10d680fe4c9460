"""Weights of a few bits, with a scale for each block of them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnx_fx.common import dtypes
from onnx_fx.common.graphs import MICROSOFT
from onnx_fx.ops.quantisation.blockwise import block_linear
from onnx_fx.ops.quantisation.linear import dequantise, spread
from onnx_fx.ops.quantisation.packed import unpack_bits
from onnx_fx.ops.registry import choices, fixed, ignores, op, prepared_by

# What the codes of bitsandbytes stand for: in its float4, and in NormalFloat4.
_BNB_LEVELS = (
    [sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3)],
    [
        *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
)


@op("MatMulNBits", MICROSOFT)
@choices(bits=[2, 4, 8], weight_prepacked=[0])
@ignores("weight_prepacked")
@fixed("scales", "zero_points")
def matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    g_idx: Tensor | None,
    bias: Tensor | None,
    k: int,
    n: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    if b.numel() == 0:  # a projection that was left out
        zeros = a.new_zeros(list(a.shape[:-1]) + [n])
        return zeros if bias is None else zeros + bias
    y = block_linear(a, b, scales, zero_points, g_idx, n, k, block_size, bits, accuracy_level)
    return y if bias is None else y + bias


def _name_levels(quant_type: int, **others: Any) -> dict[str, Any]:
    return others | {"levels": _BNB_LEVELS[quant_type]}


@op("MatMulBnb4", MICROSOFT)
@choices(quant_type=(0, 1))
@prepared_by(_name_levels)
@ignores("training_mode")
@fixed("absmax")
def matmul_bnb4(
    a: Tensor,
    b: Tensor,
    absmax: Tensor,
    levels: list[float],
    k: int,
    n: int,
    block_size: int,
    trans_b: bool = True,
) -> Tensor:
    """Blocks run over the flattened weight, and each byte holds its first code on top."""
    codes = torch.stack([b >> 4, b & 15], -1).flatten()[: n * k]
    scales = absmax.flatten().repeat_interleave(block_size)[: n * k]
    table = torch.tensor(levels, dtype=torch.float32, device=a.device)
    weight = (table[codes.long()] * scales).to(a.dtype).reshape([n, k])
    return functional.linear(a, weight) if trans_b else a @ weight


def _pick(
    parameter: Tensor, rows: Tensor, like: Tensor, axis: int, block_axis: int, block_size: int
) -> Tensor:
    """The scales or zero points for the rows that were gathered into `like`."""
    if axis == block_axis:
        return parameter.index_select(axis, rows // block_size)
    if parameter.size(axis) != 1:
        parameter = parameter.index_select(axis, rows)
    return parameter.repeat_interleave(block_size, block_axis).narrow(
        block_axis, 0, like.size(block_axis)
    )


@op("GatherBlockQuantized", MICROSOFT)
@choices(bits=[2, 4, 8])
@fixed("scales")
def gather_block_quantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    data_type: int,
    output_dtype: torch.dtype,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    axis, block_axis = gather_axis % data.dim(), quantize_axis % data.dim()
    count = data.size(axis)
    wanted = indices.reshape([-1]).long()
    # By this operator's definition, an index out of range gives zeros.
    outside = (wanted < -count) | (wanted >= count)
    rows = wanted % count
    levels = data.index_select(axis, rows)
    # torch holds uint4 in uint8 too, but unpacked.
    is_packed = data.dtype == torch.uint8 and data_type != dtypes.UINT4
    if is_packed:
        levels = unpack_bits(levels, bits)
    if block_size == 0:
        block_size = data.size(block_axis)
    offsets = scales.new_full([], 1 << (bits - 1) if is_packed else 0)
    if zero_points is not None:
        if is_packed:
            zero_points = unpack_bits(zero_points, bits).narrow(-1, 0, scales.size(-1))
        offsets = _pick(zero_points, rows, levels, axis, block_axis, block_size)
    values = dequantise(levels, _pick(scales, rows, levels, axis, block_axis, block_size), offsets)
    values = values.masked_fill(spread(outside, values, axis), 0.0)
    shape = list(values.shape)
    values = values.reshape(shape[:axis] + list(indices.shape) + shape[axis + 1 :])
    return values.to(output_dtype)
