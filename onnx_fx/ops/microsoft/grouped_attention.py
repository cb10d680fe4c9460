"""GroupQueryAttention and RotaryEmbedding, which exported language models are built from."""

import torch
from torch import Tensor
from torch.nn import functional

from onnx_fx.graphs import MICROSOFT
from onnx_fx.ops import attention
from onnx_fx.ops.activations import kept_from_fusing
from onnx_fx.ops.attention import join_heads, share_heads, split_heads
from onnx_fx.ops.microsoft.attention import scaled_scores
from onnx_fx.ops.registry import choices, fixed, ignores, op


@op("RotaryEmbedding", MICROSOFT)
@choices(scale=[1.0])
@ignores("scale", "is_packed_batching")
@fixed("cos_cache", "sin_cache")
def rotary_embedding(
    input: Tensor,
    position_ids: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    if position_ids.dim() < 2:  # where the sequence starts
        steps = torch.arange(input.size(-2), device=input.device)
        position_ids = (position_ids.reshape([]) + steps).unsqueeze(0)
    if num_heads == 0 and input.dim() == 3:
        num_heads = input.size(2) // (2 * cos_cache.size(1))
    return attention.rotary_embedding(
        input,
        cos_cache.to(input.dtype),
        sin_cache.to(input.dtype),
        position_ids,
        interleaved=interleaved,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )


def _rotate(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """The width of the tables says how much of each head turns."""
    return rotary_embedding(x, positions, cos, sin, interleaved, 0, 2 * cos.size(1))


def _normalised(x: Tensor, weight: Tensor | None, epsilon: float | None, default: float) -> Tensor:
    if weight is None:
        return x
    return torch.rms_norm(x, [x.size(3)], weight, default if epsilon is None else epsilon)


def _extend_cache(past: Tensor | None, new: Tensor, starts: Tensor, total: int) -> Tensor:
    """For each batch entry: the past up to its start, then the new rows, then zeros.

    A past that is at least `total` long is a buffer with room to spare, and keeps its length.
    """
    if past is None:
        past = new[:, :, :0]
    room = max(max(total, new.size(2)), past.size(2)) - past.size(2)
    cache = torch.cat([past, new.new_zeros([new.size(0), new.size(1), room, new.size(3)])], 2)
    starts = starts[:, None, None, None]
    # Unused rows may hold NaN, which a weight of zero would not hide.
    unused = torch.arange(cache.size(2), device=new.device).unsqueeze(1) >= starts
    rows = starts + torch.arange(new.size(2), device=new.device).unsqueeze(1)
    return cache.masked_fill_(unused, 0.0).scatter_(2, rows.expand_as(new), new)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor,
    sink: Tensor | None,
    scale: float,
    softcap: float,
) -> Tensor:
    if sink is None and softcap == 0:
        factor = scale if scale != 0 else None
        return functional.scaled_dot_product_attention(
            query, key, value, bias, scale=factor, enable_gqa=True
        )
    scores = scaled_scores(query, share_heads(key, query.size(1)), scale)
    scores = (scores if softcap == 0 else softcap * torch.tanh(scores / softcap)) + bias
    if sink is None:
        weights = kept_from_fusing(scores.softmax(3))
    else:
        sinks = sink.reshape([-1, 1, 1]).expand_as(scores[:, :, :, :1])
        weights = torch.cat([sinks, scores], 3).softmax(3)[:, :, :, 1:]
    return weights @ share_heads(value, query.size(1))


@op("GroupQueryAttention", MICROSOFT)
@choices(k_quant_type=["NONE"], v_quant_type=["NONE"], qk_output=[0], sliding_window_cache=[0])
@ignores("k_quant_type", "v_quant_type", "kv_cache_bit_width", "qk_output", "sliding_window_cache")
@fixed("cos_cache", "sin_cache")
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: int,
    cos_cache: Tensor | None,
    sin_cache: Tensor | None,
    position_ids: Tensor | None,
    attention_bias: Tensor | None,
    head_sink: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    q_norm_weight: Tensor | None,
    k_norm_weight: Tensor | None,
    query_seqlens: Tensor | None,
    num_heads: int,
    kv_num_heads: int,
    causal: bool = True,
    do_rotary: bool = False,
    rotary_interleaved: bool = False,
    local_window_size: int = -1,
    scale: float = 0.0,
    softcap: float = 0.0,
    smooth_softmax: int = -1,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    if k_scale is not None or v_scale is not None:
        raise ValueError("k_scale and v_scale belong to a quantised cache")
    if key is None or value is None:
        heads = split_heads(query, num_heads + 2 * kv_num_heads)
        query, key, value = heads.split([num_heads, kv_num_heads, kv_num_heads], 1)
    else:
        query = split_heads(query, num_heads)
        key, value = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    query = _normalised(query, q_norm_weight, q_norm_epsilon, qk_norm_epsilon)
    key = _normalised(key, k_norm_weight, k_norm_epsilon, qk_norm_epsilon)

    # Entries are padded on the right, so each has its own range of positions.
    length = query.size(2)
    steps = torch.arange(length, device=query.device)
    ends = seqlens_k.reshape([-1]).long() + 1
    starts = (ends - length).clamp(min=0) if query_seqlens is None else ends - query_seqlens
    positions = starts.unsqueeze(1) + steps
    # A layer that reads another layer's cache brings no keys of its own.
    has_keys = key.size(2) > 0

    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise ValueError("do_rotary needs cos_cache and sin_cache")
        angles = positions if position_ids is None else position_ids[:, :length]
        if position_ids is not None and query_seqlens is None:
            # A first prompt counts on from the first position, whatever the others say.
            is_prompt = ends.new_zeros([]) + total_sequence_length == length
            angles = torch.where(is_prompt, position_ids[:1, :1] + steps, angles)
        query = _rotate(query, angles, cos_cache, sin_cache, rotary_interleaved)
        if has_keys:
            key = _rotate(key, angles, cos_cache, sin_cache, rotary_interleaved)
    key = _extend_cache(past_key, key, starts if has_keys else ends, total_sequence_length)
    value = _extend_cache(past_value, value, starts if has_keys else ends, total_sequence_length)

    columns = torch.arange(key.size(2), device=query.device)
    last = (ends - 1)[:, None, None, None]
    if causal:
        last = torch.minimum(last, positions[:, None, :, None])
    hidden = columns > last
    if local_window_size >= 0:
        hidden = hidden | (columns <= last - local_window_size)
    if attention_bias is None:
        bias = query.new_zeros([])
    else:
        bias = functional.pad(attention_bias, [0, key.size(2) - attention_bias.size(3)])
    bias = torch.where(hidden, float("-inf"), bias)
    if head_sink is None and smooth_softmax == 1:
        head_sink = query.new_zeros([1])
    return join_heads(_attend(query, key, value, bias, head_sink, scale, softcap)), key, value
