"""Strings as numbers, so that an operator with a vocabulary is an operator on tensors.

Such an operator is marked `@coded_by`. Where its first input holds strings, it gets their positions
among its keys, or -1. Where it has strings to return, its first output is positions among them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnx_fx.ops.registry import F, Function

# From the attributes, and whether the input holds strings: the keys, and the strings to return.
Vocabularies = Callable[[dict[str, Any], bool], tuple[Sequence[str], Sequence[str]]]
VOCABULARIES: dict[Function, Vocabularies] = {}


def coded_by(vocabularies: Vocabularies) -> Callable[[F], F]:
    def record(function: F) -> F:
        VOCABULARIES[function] = vocabularies
        return function

    return record


def code_table(keys: Sequence[str]) -> dict[str, int]:
    """The code of each string. A repeated one has its last position."""
    return {key: position for position, key in enumerate(keys)}


def codes_of(keys: Sequence[str]) -> np.ndarray:
    """The keys as the operator will meet them in its input."""
    table = code_table(keys)
    return np.array([table[key] for key in keys], np.int64)


def encode(x: np.ndarray, device: torch.device, *, table: dict[str, int]) -> Tensor:
    codes = np.array([table.get(item, -1) for item in x.flat], np.int64)
    return torch.from_numpy(codes.reshape(x.shape)).to(device)


def decode(codes: Tensor, *, strings: np.ndarray) -> np.ndarray:
    return strings[codes.cpu().numpy().ravel()].reshape(codes.shape)


def find(keys: Tensor, x: Tensor) -> Tensor:
    """The position of each element among sorted keys, or -1. There is at least one key."""
    x = x.to(keys.dtype).contiguous()
    positions = torch.searchsorted(keys, x).clamp(max=keys.size(0) - 1)
    found = keys.index_select(0, positions.reshape(-1)).reshape(x.shape)
    return torch.where(found == x, positions, -1)


def like(x: np.ndarray, device: torch.device) -> Tensor:
    """A tensor for operators that read nothing but the shape."""
    return torch.zeros([], device=device).expand(x.shape)


def _whole_number(text: str) -> int:
    """The bits of the number as an int64 has them. A fraction is dropped."""
    number = int(text) if text.strip().lstrip("+-").isdigit() else int(float(text))
    return (number + 2**63) % 2**64 - 2**63


def parse_numbers(x: np.ndarray, device: torch.device, *, whole: bool) -> Tensor:
    """Cast from strings, as far as int64 or float64."""
    parse, dtype = (_whole_number, torch.int64) if whole else (float, torch.float64)
    numbers = [parse(text) for text in x.flat]
    return torch.tensor(numbers, dtype=dtype, device=device).reshape(x.shape)


def _spell(number: float) -> str:
    if isinstance(number, int):
        return str(int(number))
    # Eight digits, as onnxruntime writes them.
    return "NaN" if math.isnan(number) else f"{number:.8g}".replace("inf", "INF")


def spell_numbers(x: Tensor) -> np.ndarray:
    """Cast to strings."""
    numbers = (x.double() if x.is_floating_point() else x).reshape(-1).tolist()
    return np.array([_spell(number) for number in numbers], dtype=object).reshape(x.shape)
