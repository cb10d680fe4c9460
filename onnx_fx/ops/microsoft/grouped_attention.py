"""GroupQueryAttention, which exported language models are built from."""

import torch
from torch import Tensor
from torch.nn import functional

from onnx_fx.common.graphs import MICROSOFT
from onnx_fx.ops.activations import kept_from_fusing
from onnx_fx.ops.attention import join_heads, share_heads, split_heads
from onnx_fx.ops.microsoft.attention import scaled_scores
from onnx_fx.ops.microsoft.rotary import rotary_embedding
from onnx_fx.ops.precision import at_least_float32
from onnx_fx.ops.registry import choices, fixed, ignores, op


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


def _write_in_place(cache: Tensor, new: Tensor, starts: Tensor) -> Tensor:
    """The cache has room for the new rows, and only finite values in those that are unused."""
    rows = starts[:, None, None, None] + torch.arange(new.size(2), device=new.device).unsqueeze(1)
    return cache.scatter_(2, rows.expand_as(new), new.to(cache.dtype))


def _evicted(count: Tensor, capacity: int, window: int) -> Tensor:
    """How many of `count` tokens a windowed cache has dropped. It drops all its slack at once."""
    step = capacity - window + 1
    return ((count - capacity).clamp(min=0) + step - 1) // step * step


def _slid(cache: Tensor, firsts: Tensor, ends: Tensor, capacity: int) -> Tensor:
    """For each batch entry: its rows from first to end, then zeros."""
    rows = firsts[:, None, None, None] + torch.arange(capacity, device=cache.device).unsqueeze(1)
    shape = [cache.size(0), cache.size(1), capacity, cache.size(3)]
    kept = cache.gather(2, rows.clamp(max=cache.size(2) - 1).expand(shape))
    return kept.masked_fill(rows >= ends[:, None, None, None], 0.0)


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
    # Scores soon pass the range of float16.
    key, value = at_least_float32(key), at_least_float32(value)
    scores = scaled_scores(at_least_float32(query), share_heads(key, query.size(1)), scale)
    scores = (scores if softcap == 0 else softcap * torch.tanh(scores / softcap)) + bias
    if sink is None:
        weights = kept_from_fusing(scores.softmax(3))
    else:
        sinks = sink.to(scores.dtype).reshape([-1, 1, 1]).expand_as(scores[:, :, :, :1])
        weights = torch.cat([sinks, scores], 3).softmax(3)[:, :, :, 1:]
    return (weights @ share_heads(value, query.size(1))).to(query.dtype)


@op("GroupQueryAttention", MICROSOFT)
@choices(k_quant_type=["NONE"], v_quant_type=["NONE"], qk_output=[0])
@ignores("k_quant_type", "v_quant_type", "kv_cache_bit_width", "qk_output")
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
    sliding_window_cache: bool = False,
    in_place: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """No file has the last two attributes, and only old pickles the last.

    With `in_place`, a past that has room becomes the present.
    """
    in_place = in_place and past_key is not None and past_key.size(2) >= total_sequence_length
    if head_sink is None and smooth_softmax == 1:
        head_sink = query.new_zeros([num_heads])
    if k_scale is not None or v_scale is not None:
        raise ValueError("k_scale and v_scale belong to a quantised cache")
    if key is None or value is None:
        packed = split_heads(query, num_heads + 2 * kv_num_heads)
        query, key, value = packed.split([num_heads, kv_num_heads, kv_num_heads], 1)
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
    starts, total = starts if has_keys else ends, total_sequence_length
    # The position of each entry's first row, which is 0 unless the cache slides.
    firsts = torch.zeros_like(ends)
    if sliding_window_cache:
        if past_key is None or not 0 < local_window_size <= past_key.size(2):
            raise ValueError("sliding_window_cache needs a past_key that holds local_window_size")
        capacity = past_key.size(2)
        firsts, total = _evicted(starts, capacity, local_window_size), capacity + length
        key = _extend_cache(past_key, key, starts - firsts, total)
        value = _extend_cache(past_value, value, starts - firsts, total)
        kept = _evicted(ends, capacity, local_window_size) - firsts
        present_key = _slid(key, kept, ends - firsts, capacity)
        present_value = _slid(value, kept, ends - firsts, capacity)
    elif in_place and past_key is not None and past_value is not None:
        present_key = _write_in_place(past_key, key, starts)
        present_value = _write_in_place(past_value, value, starts)
        key, value = present_key[:, :, :total], present_value[:, :, :total]
    else:
        key = present_key = _extend_cache(past_key, key, starts, total)
        value = present_value = _extend_cache(past_value, value, starts, total)

    columns = firsts[:, None, None, None] + torch.arange(key.size(2), device=query.device)
    last = (ends - 1)[:, None, None, None]
    if causal:
        last = torch.minimum(last, positions[:, None, :, None])
    hidden = columns > last
    if local_window_size >= 0:
        hidden = hidden | (columns <= last - local_window_size)
    if attention_bias is None:
        bias = query.new_zeros([])
    else:
        bias = attention_bias.expand([query.size(0), -1, -1, -1])
        shape = [-1, bias.size(1), bias.size(2), -1]
        bias = bias.gather(3, columns.clamp(max=bias.size(3) - 1).expand(shape))
    bias = torch.where(hidden, float("-inf"), bias)
    y = _attend(query, key, value, bias, head_sink, scale, softcap)
    return join_heads(y), present_key, present_value
