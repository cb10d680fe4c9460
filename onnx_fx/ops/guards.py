"""Checks of axes, and of sizes that a trace may not know."""

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false


def known(condition: bool) -> bool:
    """The condition, or False where it depends on tensor values that a trace cannot see.

    The code for False must be right either way, or else raise.
    """
    if not torch.jit.is_scripting():
        # Under `torch.jit.trace`, sizes are tensors.
        return not isinstance(condition, torch.Tensor) and guard_or_false(condition)
    return condition


def from_first(axis: int, rank: int) -> int:
    """An axis that may count from the last one."""
    if axis < -rank or axis >= rank:
        raise IndexError(f"a tensor of rank {rank} has no axis {axis}")
    return axis % rank
