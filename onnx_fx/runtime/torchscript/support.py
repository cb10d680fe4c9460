"""Functions that the generated source calls. They are compiled into the scripted module."""

import torch
from torch import Tensor


def checked_input(x: Tensor, name: str, dtype: torch.dtype, rank: int) -> Tensor:
    """The input in the type that the module computes with. A negative rank is unknown."""
    if rank == 0 and x.numel() == 1:
        x = x.reshape([])
    if rank >= 0 and x.dim() != rank:
        raise ValueError(f"input '{name}' must have rank {rank}, but has the shape {x.shape}")
    if x.dtype == dtype:
        return x
    converted = x.to(dtype)
    if x.is_floating_point() != converted.is_floating_point() or torch.bool in [x.dtype, dtype]:
        raise TypeError(f"input '{name}' has the wrong kind of dtype (float, integer or bool)")
    if not x.is_floating_point() and not torch.equal(converted.long(), x.long()):
        raise ValueError(f"input '{name}' has values that do not fit the type that the model takes")
    return converted


def checked_inputs(xs: list[Tensor], name: str, dtype: torch.dtype) -> list[Tensor]:
    return [checked_input(x, name, dtype, -1) for x in xs]


def check_sizes(x: Tensor, name: str, sizes: list[int]) -> None:
    for axis, size in enumerate(sizes):
        if size >= 0 and x.size(axis) != size:
            raise ValueError(f"with dynamic_batch=True, axis {axis} of '{name}' must be {size}")


def exact_constant(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Undo what `.double()` did to a constant that must keep the file's type."""
    if x.dtype == dtype:
        return x
    restored = x.to(dtype)
    if x.element_size() <= restored.element_size():
        raise TypeError(
            "a constant that must keep its precision was rounded when the scripted module was "
            "cast; cast the module first, then script it"
        )
    return restored


def as_if_narrowed(x: Tensor, has_mask: bool, has_epsilon: bool) -> Tensor:
    """Undo the overflow and underflow of a scripted module's `.half()`, which is torch's own."""
    if x.dtype == torch.float16:
        smallest, largest = 2.0**-24, 65504.0
    else:
        smallest, largest = 2.0**-126, 3.3895313892515355e38  # of bfloat16
    if has_mask:
        x = torch.where(x.isinf(), x.sign() * largest, x)
    if has_epsilon:
        x = torch.where(x == 0, torch.full_like(x, smallest).copysign(x), x)
    return x


def stacked(rows: list[Tensor], no_rows: Tensor) -> Tensor:
    return torch.stack(rows) if len(rows) > 0 else no_rows
