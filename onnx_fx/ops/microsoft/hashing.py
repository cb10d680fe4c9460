"""MurmurHash3 in its 32-bit form, with which scikit-learn's hashing vectorisers are exported.

Words are held as int64, since torch computes little with uint32.
"""

import numpy as np
import torch
from torch import Tensor

from onnx_fx.common.graphs import MICROSOFT
from onnx_fx.ops.registry import fixed, op

_WORD = 2**32 - 1


def _rotated(x: Tensor, bits: int) -> Tensor:
    return ((x << bits) | (x >> (32 - bits))) & _WORD


def _times(x: Tensor, factor: int) -> Tensor:
    """Modulo 2**32. As a signed word, the factor keeps the product within int64."""
    return x * (factor - 2**32 if factor >= 2**31 else factor) & _WORD


def _hashes(words: Tensor, length: int, seed: int) -> Tensor:
    """The hash of each row of int32, which holds `length` bytes and then zeros."""
    scrambled = _times(_rotated(_times(words.long() & _WORD, 0xCC9E2D51), 15), 0x1B873593)
    state = scrambled.new_full([words.size(0)], seed & _WORD)
    for index, word in enumerate(scrambled.unbind(1)):
        state = state ^ word
        if index < length // 4:
            state = (_rotated(state, 13) * 5 + 0xE6546B64) & _WORD
    state = state ^ length
    state = _times(state ^ (state >> 16), 0x85EBCA6B)
    state = _times(state ^ (state >> 13), 0xC2B2AE35)
    return state ^ (state >> 16)


def _text_hashes(x: np.ndarray, seed: int) -> Tensor:
    """Strings of one length are hashed together."""
    keys = [text.encode() for text in x.flat]
    by_length: dict[int, list[int]] = {}
    for position, key in enumerate(keys):
        by_length.setdefault(len(key), []).append(position)
    hashes = torch.empty(len(keys), dtype=torch.int64, device="cpu")
    for length, positions in by_length.items():
        joined = b"".join(keys[position] + bytes(-length % 4) for position in positions)
        words = np.frombuffer(joined, "<i4").reshape(len(positions), (length + 3) // 4)
        hashes[positions] = _hashes(torch.from_numpy(words.copy()), length, seed)
    return hashes


@op("MurmurHash3", MICROSOFT)
@fixed("x")
def murmur_hash3(
    x: np.ndarray, device: torch.device, *, positive: bool = True, seed: int = 0
) -> Tensor:
    """`x` is an array of strings, or a tensor of numbers."""
    if isinstance(x, Tensor):
        length = x.element_size()
        words = x.detach().flatten().contiguous().view(torch.int32)
        hashes = _hashes(words.reshape(x.numel(), length // 4), length, seed)
    else:
        hashes = _text_hashes(x, seed)
    return hashes.reshape(x.shape).to(device, torch.uint32 if positive else torch.int32)
