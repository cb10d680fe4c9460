"""What a search gives its encoder and its decoder, and the limits of its loop."""

import torch
from torch import Tensor

from onnx_fx.common.graphs import INTERNAL
from onnx_fx.ops.guards import guard_or_false
from onnx_fx.ops.registry import op


@op("SearchSteps", INTERNAL)
def search_steps(prompt: Tensor, max_length: int) -> Tensor:
    """The most tokens that a search may add."""
    length = prompt.size(1)
    if guard_or_false(max_length <= length):
        raise ValueError(f"max_length={max_length} leaves no room after the {length} first tokens")
    return prompt.new_full([], max_length - length, dtype=torch.int64)


@op("PromptPositions", INTERNAL)
def prompt_positions(input_ids: Tensor, pad_token_id: int) -> tuple[Tensor, Tensor, Tensor]:
    """The mask of the tokens that are no padding, their positions, and that of the next token."""
    mask = (input_ids != pad_token_id).int()
    counts = mask.cumsum(1).int()
    return mask, (counts - 1) * mask, counts[:, -1].unsqueeze(1)


@op("EncoderMask", INTERNAL)
def encoder_mask(input_ids: Tensor, pad_token_id: int) -> Tensor:
    """Hides padding on the left only, since a text may end with a token of the same number."""
    return ((input_ids != pad_token_id).cumsum(1) > 0).int()


@op("StartTokens", INTERNAL)
def start_tokens(input: Tensor, token: int) -> Tensor:
    return input.new_full([input.size(0), 1], token, dtype=torch.int32)


@op("ExtendMask", INTERNAL)
def extend_mask(mask: Tensor) -> Tensor:
    return torch.constant_pad_nd(mask, [0, 1], 1)


@op("EmptyCache", INTERNAL)
def empty_cache(
    tokens: Tensor, output_dtype: torch.dtype, heads: int, width: int, paired: bool
) -> Tensor:
    """A paired cache stacks keys and values."""
    shape = [tokens.size(0), heads, 0, width]
    return tokens.new_zeros([2] + shape if paired else shape, dtype=output_dtype)


@op("CacheAsBuffer", INTERNAL)
def cache_as_buffer(cache: Tensor, max_length: int) -> Tensor:
    """The cache with room for all tokens, for a decoder that writes into it."""
    return torch.constant_pad_nd(cache, [0, 0, 0, max_length - cache.size(-2)])


@op("OwnBeams", INTERNAL)
def own_beams(tokens: Tensor, num_beams: int, max_length: int) -> Tensor:
    """A `cache_indirection` in which each beam reads its own cache, as the search reorders them."""
    beams = torch.arange(tokens.size(0), dtype=torch.int32, device=tokens.device) % num_beams
    return beams.reshape([-1, num_beams, 1]).repeat([1, 1, max_length])


@op("PadSequences", INTERNAL)
def pad_sequences(sequences: Tensor, max_length: int, pad_token_id: int) -> Tensor:
    return torch.constant_pad_nd(sequences, [0, max_length - sequences.size(-1)], pad_token_id)
