"""Engram: hashes of n-grams that index a table of embeddings, and the gate on what they find."""

import torch
from torch import Tensor

from onnx_fx._torch.operators import assert_async
from onnx_fx.common.graphs import MICROSOFT
from onnx_fx.ops.microsoft import requests
from onnx_fx.ops.microsoft.streams import branchwise_rms_norm
from onnx_fx.ops.precision import at_least_float32
from onnx_fx.ops.registry import op


def _hashes(
    windows: Tensor,
    segments: Tensor | None,
    filler: Tensor,
    resets: bool,
    multipliers: Tensor,
    vocab_sizes: Tensor,
    head_offsets: Tensor | None,
) -> Tensor:
    """The last axis of `windows` has the tokens that end with each one, and `segments` theirs.

    `filler` stands for tokens of an earlier segment. With `resets`, it also ends a segment.
    """
    assert_async((vocab_sizes > 0).all(), "vocab_sizes must be positive")
    size = windows.size(-1)
    mixed = windows[..., -1] * multipliers[0]
    is_cut = torch.zeros_like(mixed, dtype=torch.bool)
    orders: list[Tensor] = []
    for shift in range(1, size):
        token = windows.select(-1, size - 1 - shift)
        if resets:
            is_cut = is_cut | (token == filler)
        if segments is not None:
            is_cut = is_cut | (segments.select(-1, size - 1 - shift) != segments[..., -1])
        mixed = mixed ^ (torch.where(is_cut, filler, token) * multipliers[shift])
        orders.append(mixed)
    hashes = (torch.stack(orders, -1).unsqueeze(-1) % vocab_sizes.reshape([size - 1, -1])).flatten(
        -2
    )
    return hashes if head_offsets is None else hashes + head_offsets


def _filler(input_ids: Tensor, eos_token_id: Tensor | None, pad_id: int) -> Tensor:
    return input_ids.new_full([], pad_id) if eos_token_id is None else eos_token_id.reshape([])


def _check_heads(vocab_sizes: Tensor, max_ngram_size: int, n_head_per_ngram: int) -> None:
    if max_ngram_size < 2 or vocab_sizes.numel() != (max_ngram_size - 1) * n_head_per_ngram:
        raise ValueError("vocab_sizes needs a size for each head of each order from 2 on")


@op("NGramHashMapping", MICROSOFT)
def ngram_hash_mapping(
    input_ids: Tensor,
    multipliers: Tensor,
    vocab_sizes: Tensor,
    past_ids: Tensor | None,
    head_offsets: Tensor | None,
    eos_token_id: Tensor | None,
    segment_ids: Tensor | None,
    max_ngram_size: int,
    n_head_per_ngram: int,
    pad_id: int,
    reset_on_eos: bool = False,
) -> tuple[Tensor, Tensor]:
    _check_heads(vocab_sizes, max_ngram_size, n_head_per_ngram)
    filler = _filler(input_ids, eos_token_id, pad_id)
    history = [input_ids.size(0), max_ngram_size - 1]
    tokens = torch.cat([filler.expand(history) if past_ids is None else past_ids, input_ids], 1)
    steps = torch.arange(max_ngram_size, device=tokens.device)
    windows = torch.arange(input_ids.size(1), device=tokens.device).unsqueeze(1) + steps
    if segment_ids is not None:  # the past is in the segment of the first token
        segment_ids = segment_ids[:, (windows - history[1]).clamp(min=0)]
    resets = reset_on_eos and eos_token_id is not None
    hashes = _hashes(
        tokens[:, windows], segment_ids, filler, resets, multipliers, vocab_sizes, head_offsets
    )
    return hashes, tokens[:, input_ids.size(1) :]


@op("VarlenNGramHashMapping", MICROSOFT)
def varlen_ngram_hash_mapping(
    input_ids: Tensor,
    multipliers: Tensor,
    vocab_sizes: Tensor,
    cumulative_sequence_length: Tensor,
    past_ids: Tensor | None,
    head_offsets: Tensor | None,
    eos_token_id: Tensor | None,
    segment_ids: Tensor | None,
    past_segment_ids: Tensor | None,
    capture_count: Tensor | None,
    max_ngram_size: int,
    n_head_per_ngram: int,
    pad_id: int,
    reset_on_eos: bool = False,
    state_update_capacity: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    _check_heads(vocab_sizes, max_ngram_size, n_head_per_ngram)
    offsets, filler = cumulative_sequence_length, _filler(input_ids, eos_token_id, pad_id)
    history = [offsets.size(0) - 1, max_ngram_size - 1]
    past = filler.expand(history) if past_ids is None else past_ids
    tokens, places, last = requests.with_histories(input_ids, past, offsets)
    windows = places.unsqueeze(1) + torch.arange(1 - max_ngram_size, 1, device=tokens.device)
    if segment_ids is None:
        segments = torch.zeros_like(tokens, dtype=torch.int32)
    else:
        if past_segment_ids is None:
            past_segment_ids = segment_ids[offsets[:-1]].unsqueeze(1).expand(history)
        segments = requests.with_histories(segment_ids, past_segment_ids, offsets)[0]
    resets, seen = reset_on_eos and eos_token_id is not None, tokens[windows]
    hashes = _hashes(
        seen, segments[windows], filler, resets, multipliers, vocab_sizes, head_offsets
    )
    first, present = requests.leading(offsets, state_update_capacity, capture_count)
    update = seen[:, 1:][first].masked_fill(~present.unsqueeze(2), pad_id)
    return hashes, tokens[last], segments[last], update


@op("EngramGate", MICROSOFT)
def engram_gate(
    key: Tensor,
    query: Tensor,
    value: Tensor,
    key_norm_scale: Tensor,
    query_norm_scale: Tensor,
    conv_norm_scale: Tensor | None,
    output_count: int,
    epsilon: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    keys = branchwise_rms_norm(at_least_float32(key), key_norm_scale, epsilon)
    queries = branchwise_rms_norm(at_least_float32(query), query_norm_scale, epsilon)
    dot = (keys * queries).sum(3, keepdim=True) * key.size(3) ** -0.5
    gated = torch.sigmoid(dot.sign() * dot.abs().clamp(min=1e-6).sqrt()) * value.unsqueeze(2)
    normed = gated if output_count < 2 else branchwise_rms_norm(gated, conv_norm_scale, epsilon)
    return gated.to(key.dtype), normed.to(key.dtype)
