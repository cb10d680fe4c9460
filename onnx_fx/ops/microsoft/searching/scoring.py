"""From a decoder's logits to the scores of the next token, with penalties and bans."""

import torch
from torch import Tensor

from onnx_fx._torch.operators import assert_async
from onnx_fx.common.graphs import INTERNAL, MICROSOFT
from onnx_fx.ops.precision import at_least_float32
from onnx_fx.ops.registry import fixed, op


def _banned(scores: Tensor, mask: Tensor) -> Tensor:
    """The lowest float32, which unlike minus infinity still ranks when everything is banned."""
    return torch.where(mask, -3.4028234663852886e38, scores)


def _among(tokens: Tensor, counted: Tensor, scores: Tensor) -> Tensor:
    """For each row and each word of the vocabulary, whether it is one of the counted tokens."""
    size = scores.size(1)
    found = scores.new_zeros([scores.size(0), size + 1], dtype=torch.bool)
    return found.scatter(1, torch.where(counted, tokens.long(), size), True)[:, :size]


def _repeats_ngram(sequences: Tensor, scores: Tensor, size: int) -> Tensor:
    """Which next tokens would end a run of `size` tokens that their row already has."""
    length = sequences.size(1)
    # In front is what no token equals, so that a row may be shorter than a run.
    padded = torch.constant_pad_nd(sequences, [size - 1, 0], -1)
    follows = torch.arange(length, device=sequences.device) >= size - 1
    for offset in range(size - 1):
        wanted = padded.narrow(1, length + offset, 1)
        follows = follows & (padded.narrow(1, offset, length) == wanted)
    return _among(sequences, follows, scores)


@op("NGramRepeatBlock", MICROSOFT)
def ngram_repeat_block(input_ids: Tensor, scores: Tensor, ngram_size: int) -> Tensor:
    if ngram_size < 1:
        raise ValueError(f"ngram_size must be positive, not {ngram_size}")
    return scores.masked_fill(_repeats_ngram(input_ids, scores, ngram_size), float("-inf"))


@op("NextLogits", INTERNAL)
def next_logits(logits: Tensor, vocab_size: int, normalise: bool) -> Tensor:
    """A positive `vocab_size` cuts off the columns by which a converter padded the last layer."""
    last = at_least_float32(logits[:, -1])
    last = last.narrow(1, 0, vocab_size) if vocab_size > 0 else last
    return last.log_softmax(1) if normalise else last


@op("ProcessLogits", INTERNAL)
@fixed("repetition_penalty", "temperature")
def process_logits(
    scores: Tensor,
    sequences: Tensor,
    prompt: Tensor,
    min_length: Tensor | None,
    repetition_penalty: Tensor | None,
    vocab_mask: Tensor | None,
    prefix_vocab_mask: Tensor | None,
    temperature: Tensor | None,
    presence_mask: Tensor | None,
    eos_token_id: int,
    no_repeat_ngram_size: int = 0,
    presence_penalty: float = 0.0,
) -> Tensor:
    length = sequences.new_full([], sequences.size(1))
    if repetition_penalty is not None:
        assert_async((repetition_penalty > 0).all(), "repetition_penalty must be positive")
        penalty, seen = repetition_penalty.to(scores.dtype), sequences.long()
        before = scores.gather(1, seen)
        # Not a scatter of the new scores, whose gradient would count a repeated token twice.
        factors = torch.where(before < 0, penalty, 1 / penalty)
        scores = scores * torch.ones_like(scores).scatter(1, seen, factors)
    if no_repeat_ngram_size > 0:
        scores = _banned(scores, _repeats_ngram(sequences, scores, no_repeat_ngram_size))
    if vocab_mask is not None:
        scores = _banned(scores, vocab_mask.reshape([scores.size(1)]) == 0)
    if prefix_vocab_mask is not None:
        scores = _banned(scores, prefix_vocab_mask == torch.where(length == prompt.size(1), 0, -1))
    if min_length is not None:
        words = torch.arange(scores.size(1), device=scores.device)
        scores = _banned(scores, words == torch.where(length < min_length, eos_token_id, -1))
    if temperature is not None:
        scores = scores / torch.where(temperature > 0, temperature, 1.0).to(scores.dtype)
    if presence_mask is not None:
        scores = scores - presence_mask * presence_penalty
    return scores


@op("TimestampRules", INTERNAL)
def timestamp_rules(
    scores: Tensor,
    sequences: Tensor,
    logits_processor: Tensor,
    eos_token_id: int,
    first_timestamp: int,
    never: list[int],
    only_in_prompt: list[int],
) -> Tensor:
    """Whisper's rules, if `logits_processor` is 1: timestamps come in pairs and never go back."""
    # Most of the vocabulary is plain text, which the rules ban as a whole or not at all.
    split = eos_token_id
    for token in never + only_in_prompt:
        split = min(split, token) if token >= 0 else split
    text, special = scores[:, :split], scores[:, split:]
    words = torch.arange(split, scores.size(1), device=scores.device)
    are_times, stamps = words >= first_timestamp, sequences >= first_timestamp
    has_begun, last_is_time = stamps[:, :-1].any(1, True), stamps[:, -1:]
    is_open = last_is_time & has_begun & ~stamps[:, -2:-1].all(1, True)
    places = stamps * torch.arange(sequences.size(1), device=scores.device)
    latest = sequences.gather(1, places.amax(1, True))
    earliest = torch.where(stamps.any(1, True), latest + (~is_open).int(), 0)

    mask = are_times & ((words < earliest) | (last_is_time & ~is_open))
    mask = mask | (is_open & (words < eos_token_id))
    mask = mask | (~has_begun & (words > first_timestamp + 50))  # the first second
    for token in never:
        mask = mask | (words == token)
    for token in only_in_prompt:
        mask = mask | (has_begun & (words == token))
    allowed = _banned(special.detach(), mask)
    best_other = allowed[:, : first_timestamp - split].amax(1, True)
    if split > 0:
        best_other = torch.maximum(best_other, _banned(text.detach().amax(1, True), is_open))
    needs_time = allowed[:, first_timestamp - split :].logsumexp(1, True) > best_other
    is_on = logits_processor == 1
    text = _banned(text, is_on & (is_open | needs_time))
    return torch.cat([text, _banned(special, is_on & (mask | (needs_time & ~are_times)))], 1)


@op("ForceTokens", INTERNAL)
def force_tokens(scores: Tensor, sequences: Tensor, prompt: Tensor, forced: Tensor) -> Tensor:
    """Makes each row's next forced token certain, while there is one and it is not negative."""
    padded = torch.constant_pad_nd(forced, [0, 1], -1)
    step = forced.new_full([1], sequences.size(1) - prompt.size(1), dtype=torch.int64)
    token = padded.index_select(1, step.clamp(max=forced.size(1)))
    others = torch.arange(scores.size(1), device=scores.device) != token
    return torch.where(token >= 0, _banned(torch.zeros_like(scores), others), scores)


@op("TokenProbability", INTERNAL)
def token_probability(logits: Tensor, output_dtype: torch.dtype, token: int) -> Tensor:
    return at_least_float32(logits[:, -1]).softmax(1)[:, token].to(output_dtype)
