"""Attention on the tensors `[q, k, v]` or `[q, k, v, mask]`, each `[batch, heads, rows, columns]`.

The result is `[batch, queries, heads, width]`, which is how the next layer wants it.
"""

import json
import struct
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from onnx_fx.library import library
from onnx_fx.library.epilogue import Run
from onnx_fx.library.library import ROWS, SLACK, evened, named, parts, pitch_of

# A block of keys and values, and the sums of a block of queries, fit a cache of 512 KB.
_BLOCK_KEYS, _BLOCK_QUERIES = 256, 768
_FEW_QUERIES = 2


def _by_torch(scale: float, nan_to_zero: bool, tensors: Sequence[Tensor]) -> Tensor:
    q, k, v, *mask = tensors
    k, v = (x.repeat_interleave(q.size(1) // max(x.size(1), 1), 1) for x in (k, v))
    weights = sum(mask, q @ k.mT * scale).softmax(-1)
    return ((weights.nan_to_num() if nan_to_zero else weights) @ v).transpose(1, 2).contiguous()


def _plan(options: str, tensors: Sequence[Tensor]) -> Run:
    scale, nan_to_zero = json.loads(options)
    q, k, v, *masks = tensors
    (batch, heads, queries, width), (keys, value_width) = q.shape, v.shape[2:]
    fits = k.shape == (*v.shape[:3], width) and v.size(0) == batch
    if not fits or not all(x.numel() for x in tensors) or heads % v.size(1):
        return partial(_by_torch, scale, nan_to_zero)
    mask = masks[0].expand(batch, heads, queries, keys) if masks else q
    if q.stride(3) != 1:
        return library.after_copying([0], partial(_plan, options), tensors)
    if mask.stride(3) != 1 and keys > 1:
        if masks[0].shape[-1:] != (keys,):
            return partial(_by_torch, scale, nan_to_zero)
        return library.after_copying([3], partial(_plan, options), tensors)
    share = parts(queries, parts(torch.get_num_threads(), batch * heads))
    block_queries = evened(queries, min(_BLOCK_QUERIES, share), ROWS)
    block_keys = evened(keys, _BLOCK_KEYS, 4 * library.lanes())
    key_pitch, value_pitch = (pitch_of(n + 4 * library.lanes()) for n in (block_keys, value_width))
    sums_at = ROWS * key_pitch + SLACK
    keys_at = sums_at + block_queries * value_pitch + SLACK
    values_at = keys_at + (width + 1) * key_pitch
    running_at = values_at + (block_keys + 1) * value_pitch
    is_dense = k.stride(3) == v.stride(3) == 1 and not (width | value_width) % library.lanes()
    plan = {
        **named("q_batch q_head q_row", *q.stride()[:3]),
        **named("k_batch k_head k_row k_column", *k.stride()),
        **named("v_batch v_head v_row v_column", *v.stride()),
        **named("has_mask mask_batch mask_head mask_row", len(masks), *mask.stride()[:3]),
        **named("heads queries width keys value_width", heads, queries, width, keys, value_width),
        **named("block_queries block_keys", block_queries, block_keys),
        **named("key_pitch value_pitch", key_pitch, value_pitch),
        **named("sums_at keys_at values_at running_at", sums_at, keys_at, values_at, running_at),
        "is_in_place": is_dense and queries <= _FEW_QUERIES,
        "sharing": heads // v.size(1),
        "nan_to_zero": nan_to_zero,
        "scale_bits": int.from_bytes(struct.pack("f", scale), "little"),
        "scratch": running_at + pitch_of(2 * block_queries),
        "tasks": batch * heads * parts(queries, block_queries),
    }
    kernel = library.build("attention.c", tuple(plan), False).attention
    return library.Launch(kernel, plan, (batch, queries, heads, value_width))


def _shape(options: str, tensors: Sequence[Tensor]) -> Sequence[int]:
    q, _, v = tensors[:3]
    return q.size(0), q.size(2), q.size(1), v.size(3)


attention = library.define("attention", _plan, _shape)
