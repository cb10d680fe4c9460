"""Attention, MultiHeadAttention and QAttention."""

import torch
from torch import Tensor
from torch.nn import functional

from onnx_fx.common.graphs import MICROSOFT
from onnx_fx.ops.activations import kept_from_fusing
from onnx_fx.ops.attention import join_heads, split_heads
from onnx_fx.ops.guards import guard_or_false
from onnx_fx.ops.microsoft.integer import matmul_integer_to_float
from onnx_fx.ops.precision import at_least_float32, narrowed
from onnx_fx.ops.registry import choices, fixed, ignores, op


def scaled_scores(query: Tensor, key: Tensor, scale: float) -> Tensor:
    """A scale of 0 stands for the usual one."""
    return (query * (scale if scale != 0 else query.size(3) ** -0.5)) @ key.transpose(2, 3)


def _is_padding(mask: Tensor, batch: int, length: int) -> Tensor:
    """Any of the forms of a padding mask, as one that broadcasts to the scores."""
    if mask.dim() == 2:
        return (mask <= 0)[:, None, None]
    if mask.dim() == 3:
        return (mask <= 0)[:, None]
    if mask.dim() != 1:
        raise ValueError(f"a padding mask has rank 1, 2 or 3, but this one has rank {mask.dim()}")
    positions = torch.arange(length, device=mask.device)
    padding = positions >= mask[:batch, None, None, None]
    if mask.size(0) == 2 * batch:
        padding = padding | (positions < mask[batch:, None, None, None])
    return padding


def _score_bias(
    query: Tensor,
    length: int,
    past_length: int,
    mask: Tensor | None,
    bias: Tensor | None,
    mask_filter_value: float,
    unidirectional: bool,
) -> Tensor | None:
    """All that is added to the scores of `length` keys."""
    if mask is not None:
        padding = _is_padding(mask, query.size(0), length)
        # In float32: float16 may hold neither the penalty nor its sum with the bias.
        penalty = torch.where(padding, mask_filter_value, at_least_float32(query.new_zeros([])))
        bias = penalty if bias is None else bias + penalty
    # A single query sees all keys, even more than the past and its own.
    if unidirectional and not guard_or_false(query.size(2) == 1):
        future = query.new_full([query.size(2), length], float("-inf")).triu(past_length + 1)
        bias = future if bias is None else bias + future
    return bias


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    factor, dtype = scale if scale != 0 else None, query.dtype
    if dtype == torch.float16 and query.is_cpu:  # whose kernel would round the scores
        query, key, value = query.float(), key.float(), value.float()
    bias = None if bias is None else narrowed(bias, query.dtype)
    y = functional.scaled_dot_product_attention(query, key, value, bias, scale=factor)
    return join_heads(y.to(dtype))


def _self_attention(
    projections: list[Tensor],
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    heads: int,
    mask_filter_value: float,
    scale: float,
    unidirectional: bool,
    output_count: int,
) -> tuple[Tensor, Tensor]:
    query, key, value = [split_heads(projection, heads) for projection in projections]
    if past is not None:
        key, value = torch.cat([past[0], key], 2), torch.cat([past[1], value], 2)
    length = key.size(2)
    bias = _score_bias(
        query, length, length - query.size(2), mask, bias, mask_filter_value, unidirectional
    )
    output = _attend(query, key, value, bias, scale)
    return output, torch.stack([key, value]) if output_count > 1 else output


@op("Attention", MICROSOFT)
@choices(do_rotary=[0], past_present_share_buffer=[0])
@ignores("do_rotary", "rotary_embedding_dim", "past_present_share_buffer")
def attention(
    input: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    mask_index: Tensor | None,
    past: Tensor | None,
    attention_bias: Tensor | None,
    past_sequence_length: Tensor | None,  # matters only to a shared buffer
    num_heads: int,
    output_count: int,
    mask_filter_value: float = -10000.0,
    qkv_hidden_sizes: list[int] | None = None,
    scale: float = 0.0,
    unidirectional: bool = False,
) -> tuple[Tensor, Tensor]:
    is_widened = input.dtype == torch.float16 and input.is_cpu
    if is_widened:  # as in onnxruntime, where the projections may so exceed float16
        input, weights = input.float(), weights.float()
        bias = None if bias is None else bias.float()
    joined = functional.linear(input, weights.t(), bias)
    if qkv_hidden_sizes is None:
        qkv_hidden_sizes = [joined.size(2) // 3 for _ in range(3)]
    output, present = _self_attention(
        list(joined.split(qkv_hidden_sizes, 2)),
        mask_index,
        past,
        attention_bias,
        num_heads,
        mask_filter_value,
        scale,
        unidirectional,
        output_count,
    )
    return (output.half(), present.half()) if is_widened else (output, present)


@op("QAttention", MICROSOFT)
@choices(do_rotary=[0], past_present_share_buffer=[0])
@ignores("do_rotary", "past_present_share_buffer")
@fixed("input_scale", "weight_scale")
def q_attention(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    input_scale: Tensor,
    weight_scale: Tensor,
    mask_index: Tensor | None,
    input_zero_point: Tensor | None,
    weight_zero_point: Tensor | None,
    past: Tensor | None,
    num_heads: int,
    output_count: int,
    output_dtype: torch.dtype,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: bool = False,
) -> tuple[Tensor, Tensor]:
    joined = matmul_integer_to_float(
        input,
        weight,
        input_scale,
        weight_scale,
        input_zero_point,
        weight_zero_point,
        bias,
        output_dtype,
    )
    return _self_attention(
        list(joined.unflatten(2, [3, -1]).unbind(2)),
        mask_index,
        past,
        None,
        num_heads,
        mask_filter_value,
        scale,
        unidirectional,
        output_count,
    )


def _separate_heads(
    query: Tensor, key: Tensor | None, value: Tensor | None, bias: Tensor | None, heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Query, key and value by heads and with their bias, however they were packed."""
    if key is None:
        query, key, value = [part.flatten(2) for part in query.unbind(3)]
    elif value is None:
        key, value = [part.flatten(2) for part in key.unbind(3)]
    hidden = query.size(2)
    query = split_heads(query if bias is None else query + bias[:hidden], heads)
    if key.dim() == 4:  # the cache of a cross-attention, which has its bias already
        return query, key, value
    if bias is not None:
        key, value = key + bias[hidden : 2 * hidden], value + bias[2 * hidden :]
    return query, split_heads(key, heads), split_heads(value, heads)


def _write_in_buffer(
    buffer: Tensor, new: Tensor, start: int, beams: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The buffer with the new rows in it, and the rows to attend to."""
    rows = torch.arange(new.size(2), device=new.device) + start
    past = buffer.narrow(2, 0, start)
    if beams is not None:
        # For each position, the beam of the same batch entry that holds it.
        by_beam = past.unflatten(0, [-1, beams.size(1)])
        sources = beams.narrow(2, 0, start)[:, :, None, :, None].long().expand_as(by_beam)
        past = by_beam.gather(1, sources).flatten(0, 1)
    return buffer.index_copy(2, rows, new), torch.cat([past, new], 2)


@op("MultiHeadAttention", MICROSOFT)
def multi_head_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    bias: Tensor | None,
    key_padding_mask: Tensor | None,
    attention_bias: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    past_sequence_length: int | None,
    cache_indirection: Tensor | None,
    num_heads: int,
    output_count: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    query, keys, values = _separate_heads(query, key, value, bias, num_heads)
    new_length = keys.size(2)
    if past_key is None or past_value is None:
        present_key, present_value = keys, values
    elif past_sequence_length is None:
        keys, values = torch.cat([past_key, keys], 2), torch.cat([past_value, values], 2)
        present_key, present_value = keys, values
    else:
        start = past_sequence_length
        present_key, keys = _write_in_buffer(past_key, keys, start, cache_indirection)
        present_value, values = _write_in_buffer(past_value, values, start, cache_indirection)
    length = keys.size(2)
    added = _score_bias(
        query,
        length,
        length - new_length,
        key_padding_mask,
        attention_bias,
        mask_filter_value,
        unidirectional,
    )
    if output_count < 4:
        output = _attend(query, keys, values, added, scale)
        return output, present_key, present_value, output
    scores = scaled_scores(at_least_float32(query), at_least_float32(keys), scale)
    scores = scores if added is None else scores + added
    output = join_heads(kept_from_fusing(scores.softmax(3)) @ at_least_float32(values))
    return output.to(query.dtype), present_key, present_value, scores.to(query.dtype)
