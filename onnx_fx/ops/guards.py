"""Checks of axes, and of sizes that a trace may not know."""

import torch
from torch.fx.experimental import symbolic_shapes


def guard_or_false(condition: bool) -> bool:
    """The condition, or False where it depends on tensor values that a trace cannot see.

    The code for False must be right either way, or else raise.
    """
    if not torch.jit.is_scripting():
        # Under `torch.jit.trace`, sizes are tensors.
        return not isinstance(condition, torch.Tensor) and symbolic_shapes.guard_or_false(condition)
    return condition


def statically_known_true(condition: bool) -> bool:
    """The condition, or False where it depends on a symbolic size. For shortcuts only."""
    if not torch.jit.is_scripting():
        is_tensor = isinstance(condition, torch.Tensor)
        return not is_tensor and symbolic_shapes.statically_known_true(condition)
    return condition


def from_first(axis: int, rank: int) -> int:
    """An axis that may count from the last one."""
    if axis < -rank or axis >= rank:
        raise IndexError(f"a tensor of rank {rank} has no axis {axis}")
    return axis % rank
