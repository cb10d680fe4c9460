"""MurmurHash3 in its 32-bit form, with which scikit-learn's hashing vectorisers are exported."""

import numpy as np
import torch
from torch import Tensor

from onnx_fx import dtypes
from onnx_fx.graphs import MICROSOFT
from onnx_fx.ops.registry import fixed, op


def _rotated(x: np.ndarray, bits: int) -> np.ndarray:
    return (x << bits) | (x >> (32 - bits))


def _scrambled(words: np.ndarray) -> np.ndarray:
    return _rotated(words * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)


def _hashes(keys: np.ndarray, seed: int) -> np.ndarray:
    """The hash of each row of bytes."""
    count, length = keys.shape
    words = _scrambled(np.pad(keys, [(0, 0), (0, 4 - length % 4)]).view("<u4"))
    state = np.full(count, seed % 2**32, np.uint32)
    for word in words.T[:-1]:
        state = _rotated(state ^ word, 13) * np.uint32(5) + np.uint32(0xE6546B64)
    # The last word holds the bytes that are left over. Without any it is 0, and changes nothing.
    state ^= words[:, -1] ^ np.uint32(length)
    state = (state ^ (state >> 16)) * np.uint32(0x85EBCA6B)
    state = (state ^ (state >> 13)) * np.uint32(0xC2B2AE35)
    return state ^ (state >> 16)


def _text_hashes(x: np.ndarray, seed: int) -> np.ndarray:
    """Strings of one length are hashed together."""
    keys = [text.encode() for text in x.flat]
    by_length: dict[int, list[int]] = {}
    for position, key in enumerate(keys):
        by_length.setdefault(len(key), []).append(position)
    hashes = np.empty(len(keys), np.uint32)
    for length, positions in by_length.items():
        joined = np.frombuffer(b"".join(keys[position] for position in positions), np.uint8)
        hashes[positions] = _hashes(joined.reshape(len(positions), length), seed)
    return hashes


@op("MurmurHash3", MICROSOFT)
@fixed("x")
def murmur_hash3(
    x: np.ndarray, device: torch.device, *, positive: bool = True, seed: int = 0
) -> Tensor:
    if isinstance(x, Tensor):
        numbers = np.ascontiguousarray(dtypes.to_numpy(x)).reshape(-1, 1)
        hashes = _hashes(numbers.view(np.uint8), seed)
    else:
        hashes = _text_hashes(x, seed)
    return (
        torch.from_numpy(hashes if positive else hashes.view(np.int32)).reshape(x.shape).to(device)
    )
