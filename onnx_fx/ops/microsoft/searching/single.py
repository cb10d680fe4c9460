"""The searches that keep one sequence for each batch entry: the best token, or a drawn one."""

import torch
from torch import Tensor

from onnx_fx.common.graphs import INTERNAL
from onnx_fx.ops.registry import op


@op("AppendTokens", INTERNAL)
def append_tokens(
    chosen: Tensor, sequences: Tensor, ended: Tensor, eos_token_id: int, pad_token_id: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Whether to go on, the new tokens, the sequences, and which of them have ended.

    The token that ends a sequence is itself replaced by padding.
    """
    ended = ended | (chosen == eos_token_id)
    tokens = chosen.masked_fill(ended, pad_token_id).to(sequences.dtype)
    return ~ended.all(), tokens, torch.cat([sequences, tokens], 1), ended


@op("KeepNucleus", INTERNAL)
def keep_nucleus(
    scores: Tensor,
    top_p: float = 0.0,
    min_tokens_to_keep: int = 0,
    custom: bool = False,
    filter_value: float = -1e20,
) -> Tensor:
    """Filters all but the likeliest tokens, whose probabilities add up to `top_p`."""
    ranked, order = scores.sort(1, custom)
    totals = ranked.softmax(1).cumsum(1)
    if custom:
        filtered = torch.constant_pad_nd(totals[:, :-1], [1, 0]) > top_p
    else:
        ranks = torch.arange(scores.size(1), device=scores.device)
        # Rounding must not decide whether the best token stays.
        filtered = (totals <= 1 - top_p) & (ranks < scores.size(1) - max(min_tokens_to_keep, 1))
    return scores.masked_fill(filtered.scatter(1, order, filtered), filter_value)


# onnxruntime draws from C++'s `minstd_rand0`, whose next state is `state * 16807 % (2**31 - 1)`.
# A seed is an input of the model, so it must give the same tokens here.


@op("SeedDraws", INTERNAL)
def seed_draws(rows: Tensor, seed: Tensor | None) -> tuple[Tensor, Tensor]:
    """The generator's first state, and for each row the two factors that lead to its draws."""
    modulus = 2147483647
    state = rows.new_zeros([1], dtype=torch.int64) if seed is None else seed.long().reshape([1])
    exponents = torch.arange(1, 2 * rows.size(0) + 1, device=rows.device)
    factors, square = torch.ones_like(exponents), 16807
    for bit in range(24):
        factors = torch.where((exponents >> bit) % 2 == 1, factors * square % modulus, factors)
        square = square * square % modulus
    return (state % 4294967296 % modulus).clamp(min=1), factors.reshape([-1, 2])


@op("DrawTokens", INTERNAL)
def draw_tokens(scores: Tensor, state: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    """A token for each row, and the generator's next state."""
    states = state * factors % 2147483647
    digits = (states - 1).double() / 2147483646
    uniform = digits[:, 1:] + digits[:, :1] / 2147483646
    totals = scores.double().softmax(1).cumsum(1)
    return (totals[:, :-1] <= uniform * totals[:, -1:]).sum(1, True), states[-1, 1:]
