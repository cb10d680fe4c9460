"""Widen values to a type that torch has kernels for.

torch stores uint16, uint32, uint64 and the float8 types, but computes little with them.
"""

import torch
from torch import Tensor


def is_wide_unsigned(x: Tensor) -> bool:
    return x.dtype in (torch.uint16, torch.uint32, torch.uint64)


def is_float8(x: Tensor) -> bool:
    return x.is_floating_point() and x.element_size() == 1


def widened(x: Tensor) -> Tensor:
    """For moving elements, and for arithmetic that wraps. `restored` undoes it."""
    if is_wide_unsigned(x):
        return x.long()
    return x.float() if is_float8(x) else x


def restored(result: Tensor, like: Tensor) -> Tensor:
    return result if result.dtype == like.dtype else result.to(like.dtype)


def reinterpreted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bits as another type."""
    if not torch.jit.is_scripting():
        return x.view(dtype)
    return torch.view_copy(x, dtype=dtype)  # TorchScript refuses `view` with a dtype


def _flip_sign_bit(x: Tensor) -> Tensor:
    return x ^ (-9223372036854775807 - 1)


def ordered(x: Tensor) -> Tensor:
    """For comparing: a uint64 above 2**63 would be negative as int64. `unordered` undoes it."""
    if not is_wide_unsigned(x):
        return x
    return _flip_sign_bit(x.long()) if x.dtype == torch.uint64 else x.long()


def unordered(result: Tensor, like: Tensor) -> Tensor:
    if not is_wide_unsigned(like):
        return result
    return (_flip_sign_bit(result) if like.dtype == torch.uint64 else result).to(like.dtype)


def precise(x: Tensor) -> Tensor:
    """For real arithmetic: at least float32, and float64 for integers."""
    if not x.is_floating_point():
        return x.double()
    return x.float() if x.element_size() < 4 else x
