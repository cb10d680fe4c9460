"""Softmax attention and rotary embeddings.

Heads are `[batch, heads, tokens, width]`, or packed as `[batch, tokens, heads * width]`.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from onnx_fx.common import dtypes
from onnx_fx.common.graphs import INTERNAL
from onnx_fx.ops.guards import statically_known_true
from onnx_fx.ops.precision import at_least_float32
from onnx_fx.ops.registry import choices, ignores, op


def split_heads(x: Tensor, heads: int) -> Tensor:
    if x.dim() == 4:
        return x
    if heads <= 0:
        raise ValueError("an input of rank 3 needs the number of heads as an attribute")
    return x.unflatten(2, [heads, x.size(2) // heads]).transpose(1, 2)


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def share_heads(x: Tensor, heads: int, axis: int = 1) -> Tensor:
    """Repeat each head of `x` for the adjacent ones that share it, until there are `heads`."""
    if heads % x.size(axis) != 0:
        raise ValueError(f"{heads} heads cannot share {x.size(axis)} evenly")
    return x if x.size(axis) == heads else x.repeat_interleave(heads // x.size(axis), axis)


def _with_past(past: Tensor | None, new: Tensor, heads: int) -> Tensor:
    new = split_heads(new, heads)
    return new if past is None else torch.cat([past, new], 2)


def _mask_as_bias(mask: Tensor, q: Tensor, keys: int) -> Tensor:
    if mask.dtype == torch.bool:
        bias = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -math.inf)
    else:
        bias = mask.to(q.dtype)
    bias = torch.atleast_2d(bias)
    if statically_known_true(bias.size(-1) == keys):
        return bias
    return functional.pad(bias, [0, keys - bias.size(-1)], value=-math.inf)


def _bias(
    q: Tensor,
    keys: int,
    mask: Tensor | None,
    past_key: Tensor | None,
    lengths: Tensor | None,
    left: int,
    right: int,
) -> Tensor | None:
    """What is added to the scores. A query sees `left` and `right` keys around it; -1 is all."""
    bias: Tensor | None = None if mask is None else _mask_as_bias(mask, q, keys)
    if lengths is None and left < 0 and right < 0:
        return bias
    key = torch.arange(keys, device=q.device).unsqueeze(0)
    query = torch.arange(q.size(2), device=q.device).unsqueeze(1)
    hidden = torch.zeros_like(key, dtype=torch.bool)
    if lengths is not None:
        ends = lengths.reshape([-1, 1, 1, 1])
        hidden, query = key >= ends, query + ends - q.size(2)
    elif past_key is not None:
        query = query + past_key.size(2)
    if left >= 0:
        hidden = hidden | (query - key > left)
    if right >= 0:
        hidden = hidden | (key - query > right)
    return torch.where(hidden, -math.inf, q.new_zeros([]) if bias is None else bias)


def _scores(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    factor = 1 / math.sqrt(q.size(3)) if scale is None else scale
    return (at_least_float32(q) * factor) @ at_least_float32(share_heads(k, q.size(1))).mT


def _attend_in_steps(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    scale: float | None,
    softcap: float,
    softmax_precision: int,
) -> tuple[Tensor, list[Tensor]]:
    """The result, and the scores after each step, as `qk_matmul_output_mode` numbers them."""
    scores = _scores(q, k, scale)
    capped = (scores / softcap).tanh() * softcap if softcap > 0 else scores
    biased = capped if bias is None else capped + bias
    precise = biased.double() if softmax_precision == dtypes.DOUBLE else biased
    # A query that may see no key gives zeros. The first fill keeps its gradient finite.
    blind = (precise == -math.inf).all(-1, keepdim=True)
    weights = precise.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0).to(scores.dtype)
    y = weights @ share_heads(v, q.size(1)).to(scores.dtype)
    return y.to(q.dtype), [scores, capped, biased, weights]


def _attend_fused(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, triangular: bool, scale: float | None
) -> Tensor:
    # The fused kernels round their intermediate results to float16, which costs the last two bits.
    dtype = torch.float32 if q.dtype == torch.float16 else q.dtype
    k, v = share_heads(k.to(dtype), q.size(1)), share_heads(v.to(dtype), q.size(1))
    bias = None if bias is None else bias.to(dtype)
    return functional.scaled_dot_product_attention(
        q.to(dtype), k, v, bias, is_causal=triangular, scale=scale
    ).to(q.dtype)


@op("Attention", since=23)
@choices(qk_matmul_output_mode=(0, 1, 2, 3))
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    nonpad_kv_seqlen: Tensor | None = None,
    output_count: int = 1,
    is_causal: bool = False,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The scores, which are the last result, are computed only for a node with four outputs."""
    if (past_key is None) != (past_value is None):
        raise ValueError("past_key and past_value must be given together")
    if past_key is not None and nonpad_kv_seqlen is not None:
        raise ValueError("nonpad_kv_seqlen cannot be given with past_key and past_value")
    query = split_heads(q, q_num_heads)
    k, v = _with_past(past_key, k, kv_num_heads), _with_past(past_value, v, kv_num_heads)
    fused = output_count < 4 and softcap <= 0 and softmax_precision != dtypes.DOUBLE
    fused = fused and q.dtype == v.dtype
    triangular = fused and is_causal and left_window_size < 0
    triangular = triangular and attn_mask is None and past_key is None and nonpad_kv_seqlen is None
    right = 0 if is_causal else right_window_size
    bias: Tensor | None = None
    if not triangular:
        bias = _bias(
            query, k.size(2), attn_mask, past_key, nonpad_kv_seqlen, left_window_size, right
        )
    if fused:
        y = _attend_fused(query, k, v, bias, triangular, scale)
        scores = y
    else:
        y, steps = _attend_in_steps(query, k, v, bias, scale, softcap, softmax_precision)
        scores = steps[qk_matmul_output_mode].to(q.dtype)
    return join_heads(y) if q.dim() == 3 else y, k, v, scores


@op("AttentionScores", INTERNAL)
@ignores("softmax_precision")
def attention_scores(
    q: Tensor, k: Tensor, output_dtype: torch.dtype, scale: float | None = None
) -> Tensor:
    """What comes before FlexAttention's own graphs."""
    return _scores(q, k, scale).to(output_dtype)


@op("WeighValues", INTERNAL)
def weigh_values(weights: Tensor, v: Tensor) -> Tensor:
    """What comes after them."""
    return (weights @ share_heads(v, weights.size(1)).to(weights.dtype)).to(v.dtype)


@op("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    position_ids: Tensor | None = None,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = split_heads(x, num_heads)
    width = heads.size(3) if rotary_embedding_dim == 0 else rotary_embedding_dim
    if 2 * cos_cache.size(-1) != width:
        raise ValueError(f"rotating {width} values needs half as many angles: {cos_cache.size(-1)}")
    if position_ids is not None:
        cos_cache, sin_cache = cos_cache[position_ids], sin_cache[position_ids]
    cos, sin = cos_cache.unsqueeze(-3), sin_cache.unsqueeze(-3)
    if interleaved:
        a, b = heads[..., 0:width:2], heads[..., 1:width:2]
        parts = [torch.stack([cos * a - sin * b, sin * a + cos * b], -1).flatten(-2)]
    else:
        a, b = heads[..., : width // 2], heads[..., width // 2 : width]
        parts = [cos * a - sin * b, sin * a + cos * b]
    y = torch.cat(parts + [heads[..., width:]], -1)
    return join_heads(y) if x.dim() == 3 else y
