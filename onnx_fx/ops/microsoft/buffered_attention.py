"""Attention that writes its keys and values into buffers with room for all tokens."""

import torch
from torch import Tensor
from torch.nn import functional

from onnx_fx.common.graphs import MICROSOFT
from onnx_fx.ops.attention import join_heads, split_heads
from onnx_fx.ops.microsoft.attention import multi_head_attention
from onnx_fx.ops.microsoft.rotary import rotary_embedding
from onnx_fx.ops.registry import fixed, ignores, op


@op("DecoderMaskedMultiHeadAttention", MICROSOFT)
@ignores("output_qk")  # the node's outputs say so
def decoder_masked_multi_head_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    mask_index: Tensor | None,
    attention_bias: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    past_sequence_length: int | None,
    beam_width: Tensor | None,  # which cache_indirection has as its second size
    cache_indirection: Tensor | None,
    bias: Tensor | None,
    num_heads: int,
    output_count: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    past_present_share_buffer: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if key is None:
        query, key, value = query.chunk(3, 2)
    if past_key is not None:
        if not past_present_share_buffer or past_sequence_length is None:
            raise ValueError("a past needs past_present_share_buffer and past_sequence_length")
        # These may be as long as the buffer.
        if mask_index is not None:
            mask_index = mask_index.narrow(1, 0, past_sequence_length + 1)
        if attention_bias is not None:
            attention_bias = attention_bias.narrow(3, 0, past_sequence_length + 1)
    return multi_head_attention(
        query,
        key,
        value,
        bias,
        mask_index,
        attention_bias,
        past_key,
        past_value,
        past_sequence_length,
        cache_indirection,
        num_heads,
        output_count,
        mask_filter_value,
        scale,
    )


def _layouts(row_starts: Tensor, columns: Tensor) -> Tensor:
    """Compressed sparse rows as `[layouts, blocks, blocks]`: which blocks each block sees."""
    count, blocks = row_starts.size(0), row_starts.size(1) - 1
    entries = torch.arange(columns.size(1), device=columns.device, dtype=row_starts.dtype)
    # The padding after a layout's last entry falls into one more row.
    rows = torch.searchsorted(
        row_starts[:, 1:].contiguous(), entries.repeat([count, 1]), right=True
    )
    places = torch.where(rows < blocks, rows * blocks + columns, blocks * blocks)
    seen = columns.new_zeros([count, blocks * blocks + 1], dtype=torch.bool).scatter(
        1, places, True
    )
    return seen[:, :-1].unflatten(1, [blocks, blocks])


def _written(buffer: Tensor, new: Tensor, positions: Tensor, total: int) -> Tensor:
    buffer = torch.constant_pad_nd(buffer, [0, 0, 0, max(total - buffer.size(2), 0)])
    return buffer.scatter(2, positions[:, None, :, None].expand_as(new), new)


@op("SparseAttention", MICROSOFT)
@fixed("cos_cache", "sin_cache")
def sparse_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor,
    past_value: Tensor,
    block_row_indices: Tensor,
    block_col_indices: Tensor,
    total_sequence_length: int,
    key_total_sequence_lengths: Tensor,
    cos_cache: Tensor | None,
    sin_cache: Tensor | None,
    num_heads: int,
    kv_num_heads: int,
    sparse_block_size: int,
    do_rotary: bool = False,
    rotary_interleaved: bool = False,
    scale: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    if key is None or value is None:
        packed = split_heads(query, num_heads + 2 * kv_num_heads)
        query, key, value = packed.split([num_heads, kv_num_heads, kv_num_heads], 1)
    else:
        query = split_heads(query, num_heads)
        key, value = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    # Entries are padded on the right, so each has its own range of positions.
    total, length = total_sequence_length, query.size(2)
    starts = (key_total_sequence_lengths.reshape([-1, 1]).long() - length).clamp(min=0)
    positions = starts + torch.arange(length, device=query.device)
    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise ValueError("do_rotary needs cos_cache and sin_cache")
        width = 2 * cos_cache.size(1)
        query = rotary_embedding(
            query, positions, cos_cache, sin_cache, rotary_interleaved, 0, width
        )
        key = rotary_embedding(key, positions, cos_cache, sin_cache, rotary_interleaved, 0, width)
    present_key = _written(past_key, key, positions, total)
    present_value = _written(past_value, value, positions, total)

    columns = torch.arange(total, device=query.device)
    layouts = _layouts(block_row_indices, block_col_indices)
    seen = layouts[:, positions // sparse_block_size].index_select(3, columns // sparse_block_size)
    seen = (seen & (columns <= positions.unsqueeze(2))).transpose(0, 1)
    # Unused rows may hold NaN, which a weight of zero would not hide.
    unused = (columns >= starts + length)[:, None, :, None]
    y = functional.scaled_dot_product_attention(
        query,
        present_key.narrow(2, 0, total).masked_fill(unused, 0.0),
        present_value.narrow(2, 0, total).masked_fill(unused, 0.0),
        seen.repeat([1, num_heads // layouts.size(0), 1, 1]),
        scale=scale if scale != 0 else None,
        enable_gqa=True,
    )
    return join_heads(y), present_key, present_value
