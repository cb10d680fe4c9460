"""Beam search. Each batch entry has live beams, and as many places for the best that have ended."""

import torch
from torch import Tensor

from onnx_fx._torch.operators import check
from onnx_fx.common.graphs import INTERNAL
from onnx_fx.ops.guards import guard_or_false, statically_known_true
from onnx_fx.ops.precision import at_least_float32, narrowed
from onnx_fx.ops.registry import fixed, op
from onnx_fx.ops.sorting import top_k


@op("RepeatForBeams", INTERNAL)
def repeat_for_beams(x: Tensor, num_beams: int) -> Tensor:
    if guard_or_false(num_beams < 1):
        raise ValueError(f"num_beams must be positive, not {num_beams}")
    if not torch.jit.is_scripting():
        check(num_beams >= 1)  # for an exporter, which does not know the number
    return x.unsqueeze(1).expand([-1, num_beams] + list(x.shape[1:])).flatten(0, 1)


@op("FollowBeams", INTERNAL)
def follow_beams(cache: Tensor, sources: Tensor, axis: int) -> Tensor:
    """For each beam, the cache of the one that it continues."""
    if statically_known_true(sources.size(1) == 1):
        return cache
    return cache.index_select(axis, sources.flatten())


@op("StartBeams", INTERNAL)
def start_beams(
    prompt: Tensor, source: Tensor, num_beams: int, output_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The totals of the live beams, the scores and tokens of ended ones, and who is done.

    All beams start alike, so only the first counts. An empty place has the score minus infinity.
    """
    kept = prompt.reshape([source.size(0), num_beams, prompt.size(1)])
    zeros = at_least_float32(kept.new_zeros(kept.shape[:2], dtype=output_dtype))
    totals = zeros.masked_fill(torch.arange(num_beams, device=prompt.device) > 0, -1e9)
    done = kept.new_zeros([source.size(0), 1], dtype=torch.bool)
    return totals, zeros.double() - float("inf"), kept.clone(), done


def _by_length(totals: Tensor, length: int, length_penalty: Tensor | None) -> Tensor:
    divisor = totals.new_full([], length)
    return totals / (divisor if length_penalty is None else divisor ** length_penalty.to(divisor))


def _keep_best(
    kept_scores: Tensor, kept: Tensor, scores: Tensor, beams: Tensor, offered: Tensor
) -> tuple[Tensor, Tensor]:
    """The best of the kept beams and the offered ones, in order. Of equals the earlier wins."""
    # In float64 a banned beam, whose score may be minus infinity, still ranks above an empty place.
    scores = scores.double().clamp(min=-1e300).masked_fill(~offered, float("-inf"))
    scores, order = top_k(torch.cat([kept_scores, scores], 1), kept.size(1), 1)
    return scores, torch.cat([kept, beams], 1).gather(1, order.unsqueeze(2).expand_as(kept))


def _best_candidates(candidates: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`top_k` of each entry's candidates. The best lie in the blocks with the greatest maxima."""
    flat, block = candidates.flatten(1), 128
    if not statically_known_true(candidates.size(2) >= 8 * block):
        return top_k(flat, count, 1)
    padded = torch.constant_pad_nd(flat, [0, -flat.size(1) % block], float("-inf"))
    blocks = top_k(padded.detach().unflatten(1, [-1, block]).amax(2), count, 1)[1].sort(1)[0]
    places = (blocks.unsqueeze(2) * block + torch.arange(block, device=flat.device)).flatten(1)
    best, among = top_k(padded.gather(1, places), count, 1)
    return best, places.gather(1, among)


def _best_in_view(candidates: Tensor) -> Tensor:
    """The total by which onnxruntime's CPU kernel judges whether an entry can still improve.

    It steps through all candidates by half an entry's share, so only the first entry sees its own.
    When a search stops decides its result, so this is followed.
    """
    batch = candidates.size(0)
    halves = candidates.unflatten(1, [2, candidates.size(1) // 2]).amax(2).reshape([2 * batch, 1])
    return torch.maximum(halves.narrow(0, 0, batch), halves.narrow(0, 1, batch))


@op("BeamCandidates", INTERNAL)
def beam_candidates(scores: Tensor, totals: Tensor) -> Tensor:
    """The total of each beam with each next token, as `[batch, beams, vocabulary]`."""
    return scores.unflatten(0, totals.shape) + totals.unsqueeze(2)


@op("AdvanceBeams", INTERNAL)
@fixed("length_penalty")
def advance_beams(
    candidates: Tensor,
    sequences: Tensor,
    kept_scores: Tensor,
    kept: Tensor,
    done: Tensor,
    length_penalty: Tensor | None,
    eos_token_id: int,
    pad_token_id: int,
    early_stopping: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Whether to go on, the new tokens, the sequences, the rows that they continue, and the state
    that `start_beams` began."""
    batch, count, size = candidates.shape
    length = sequences.size(1)
    # Each beam ends in one way only, so twice as many candidates leave enough that go on.
    best, places = _best_candidates(candidates, 2 * count)
    words = (places % size).to(sequences.dtype)
    rows = places // size + torch.arange(batch, device=places.device).unsqueeze(1) * count
    ends = words == eos_token_id

    scores = _by_length(best.narrow(1, 0, count), length, length_penalty)
    offered = ends.narrow(1, 0, count) & ~done
    ending = sequences[rows.narrow(1, 0, count)]
    kept_scores, kept = _keep_best(kept_scores, kept, scores, ending, offered)
    kept = torch.constant_pad_nd(kept, [0, 1], pad_token_id)

    live = ends.int().sort(dim=1, stable=True)[1].narrow(1, 0, count)
    totals = best.gather(1, live).masked_fill(done, 0.0)
    tokens = words.gather(1, live).masked_fill(done, pad_token_id).reshape([-1, 1])
    sources = rows.gather(1, live).masked_fill(done, 0)
    sequences = torch.cat([sequences[sources.flatten()], tokens], 1)

    worst = kept_scores[:, -1].unsqueeze(1)
    finishes = worst > float("-inf")
    if not early_stopping:
        finishes = finishes & (worst >= _by_length(_best_in_view(best), length, length_penalty))
    done = done | finishes
    return ~done.all(), tokens, sequences, sources, totals, kept_scores, kept, done


@op("BestBeams", INTERNAL)
@fixed("length_penalty")
def best_beams(
    sequences: Tensor,
    totals: Tensor,
    kept_scores: Tensor,
    kept: Tensor,
    done: Tensor,
    length_penalty: Tensor | None,
    num_return_sequences: int,
    output_dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The scores and the tokens of the best beams. Where a search was cut off, live ones count."""
    count = num_return_sequences
    if guard_or_false(count < 1) or guard_or_false(count > kept.size(1)):
        raise ValueError(f"num_return_sequences={count} is not from 1 to num_beams={kept.size(1)}")
    scores = _by_length(totals, sequences.size(1), length_penalty)
    scores, kept = _keep_best(kept_scores, kept, scores, sequences.reshape(kept.shape), ~done)
    return narrowed(scores.narrow(1, 0, count).to(totals.dtype), output_dtype), kept.narrow(
        1, 0, count
    )


@op("AllCandidates", INTERNAL)
def all_candidates(
    later: Tensor, first: Tensor | None, steps: int, output_dtype: torch.dtype
) -> Tensor:
    """The candidates of every step, and zeros for the steps that were not needed."""
    if first is not None:
        later = torch.cat([first.unsqueeze(0), later.reshape([later.size(0)] + list(first.shape))])
    padded = torch.constant_pad_nd(later, [0, 0, 0, 0, 0, 0, 0, steps - later.size(0)])
    return narrowed(padded, output_dtype)
