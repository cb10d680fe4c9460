"""The fastest matrix product for this CPU, where no gradient is needed.

torch multiplies with MKL, which leaves AVX-512 unused on AMD's processors. oneDNN uses it.
"""

import torch
from torch import Tensor, nn

from onnx_fx._torch.modes import is_autocast_enabled, may_use_forward_ad
from onnx_fx._torch.operators import onednn_linear
from onnx_fx.ops.guards import statically_known_true

_CPU = torch.cpu.get_capabilities()
HAS_AVX512 = bool(_CPU.get("avx512_f")) and torch.backends.mkldnn.is_available()
_MKL_IS_SLOW = HAS_AVX512 and bool(_CPU.get("sse4a"))  # which only AMD has

# Smaller products do not repay oneDNN's setup and its copy of the weight.
_MIN_MULTIPLICATIONS = 2**21
_MIN_SIDE = 16


def is_inference(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary float32 tensors on the CPU, and only values are asked for."""
    if is_autocast_enabled() or may_use_forward_ad():
        return False
    for x in tensors:
        if x is not None and not (
            type(x) in (Tensor, nn.Parameter)
            and x.device.type == "cpu"
            and x.dtype == torch.float32
            and x.layout == torch.strided
            and not (x.requires_grad and torch.is_grad_enabled())
        ):
            return False
    return True


def suits_onednn(rows: int, weight: Tensor) -> bool:
    """A number of rows that a trace leaves open counts as large."""
    return (
        _MKL_IS_SLOW
        and not statically_known_true(weight.size(0) < _MIN_SIDE)
        and not statically_known_true(rows < _MIN_SIDE)
        and not statically_known_true(rows * weight.numel() < _MIN_MULTIPLICATIONS)
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`torch.nn.functional.linear` for tensors that pass `is_inference`."""
    if not (torch.backends.mkldnn.enabled and suits_onednn(x.shape[:-1].numel(), weight)):
        return nn.functional.linear(x, weight, bias)
    if not weight.is_contiguous() and not weight.t().is_contiguous():
        weight = weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    return onednn_linear(x, weight, bias)


def fits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the shapes are those of a linear layer. torch reports or broadcasts any others."""
    return (
        weight.dim() == 2
        and x.dim() > 0
        and statically_known_true(x.size(-1) == weight.size(1))
        and (
            bias is None
            or (bias.dim() == 1 and statically_known_true(bias.size(0) == weight.size(0)))
        )
    )
