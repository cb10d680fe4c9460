"""Computing in another precision than a tensor is stored in."""

import torch
from torch import Tensor

from onnx_fx._torch.modes import is_autocast_enabled


def at_least_float32(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def is_mask(number: float) -> bool:
    """Whether a number stands for infinity, as -3.4e38 and 1e9 do. `narrowed` has these bounds."""
    return number < -65504.0 or number >= 1e8


def narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A cast that leaves masks finite and epsilons above zero, so that neither makes NaN."""
    if x.dtype == dtype or dtype == torch.float64:
        return x.to(dtype)
    x = at_least_float32(x)
    if dtype == torch.float16:
        smallest, largest = 2.0**-24, 65504.0
    else:
        smallest = 2.0**-126
        largest = 3.3895313892515355e38 if dtype == torch.bfloat16 else 3.4028234663852886e38
    masked = ((x < -65504.0) | (x >= 1e8)) & x.isfinite()
    x = torch.where(masked, x.clamp(-largest, largest), x)
    return torch.where((x.abs() < smallest) & (x != 0), x.sign() * smallest, x).to(dtype)


def each_narrowed(xs: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    if len(xs) == 0 or xs[0].dtype == dtype or not xs[0].is_floating_point():
        return xs
    return [narrowed(x, dtype) for x in xs]


def exact_matmul(a: Tensor, b: Tensor) -> Tensor:
    """A product that autocast does not round, since it leaves float64 alone."""
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only such a block)
        if is_autocast_enabled():
            return torch.matmul(a.double(), b.double()).to(a.dtype)
    return torch.matmul(a, b)
