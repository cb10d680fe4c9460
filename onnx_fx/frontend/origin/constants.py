"""Notice edits of the small buffers that are no part of the `state_dict`."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from onnx_fx.frontend.origin import structure
from onnx_fx.ops.precision import narrowed
from onnx_fx.ops.random import STREAM
from onnx_fx.ops.widening import widened

_HOLDERS = ("_constants", "_exact")
# What `.half()` and the like may have rounded a buffer to, in turn.
_ROUNDINGS = [
    chain
    for length in range(3)
    for chain in itertools.permutations((torch.float32, torch.float16, torch.bfloat16), length)
]


def of(module: nn.Module) -> dict[str, Tensor]:
    """The constants that have elements, those of blocks too, by their path."""
    return {
        f"{path}.{holder}.{name}".lstrip("."): buffer
        for path, child in structure.walk(module)
        for holder in _HOLDERS
        if holder in child._modules
        for name, buffer in child.get_submodule(holder).named_buffers(remove_duplicate=False)
        if buffer.numel() and not name.startswith(STREAM)  # which every call advances
    }


def as_array(constant: Tensor) -> np.ndarray:
    x = widened(constant).cpu()
    return (x.float() if x.dtype == torch.bfloat16 else x).numpy().copy()


def snapshot(module: nn.Module) -> dict[str, np.ndarray]:
    """Arrays, so that `map_location` and `.to()` leave them alone."""
    return {path: as_array(buffer) for path, buffer in of(module).items()}


def is_unchanged(now: Tensor, before: np.ndarray) -> bool:
    """Whether the values are the same, but for the rounding of a change of dtype."""
    old, new = torch.from_numpy(before), widened(now.detach()).cpu()
    if old.shape != new.shape or not old.is_floating_point():
        return torch.equal(old, new)
    for chain in _ROUNDINGS:
        rounded = old
        for dtype in chain:
            rounded = narrowed(rounded, dtype)
        if torch.allclose(rounded.double(), new.double(), 0, 0, equal_nan=True):
            return True
    return False


def edited(module: nn.Module, record: dict[str, Any]) -> dict[str, Tensor]:
    """The constants that differ from their recorded values."""
    now = of(module)
    return {
        path: now[path]
        for path, before in record.get("constants", {}).items()
        if path in now and not now[path].is_meta and not is_unchanged(now[path], before)
    }
