"""The one test of whether a call may run where torch cannot see it."""

import torch
from torch import Tensor, nn

from onnx_fx._torch.modes import has_function_mode, may_be_transformed, may_use_forward_ad
from onnx_fx._torch.tracing import is_intercepted

WATCHED = "a transform or a mode of torch's is active"


def is_watched() -> bool:
    """Whether something expects to see each operator, as `vmap` or a counter of FLOPs does."""
    return may_be_transformed() or may_use_forward_ad() or is_intercepted() or has_function_mode()


def is_plain(x: Tensor) -> bool:
    """Whether its memory holds just its elements, and no subclass gives them another meaning."""
    is_strided = x.layout is torch.strided and not (x.is_nested or x.is_quantized)
    return type(x) in (Tensor, nn.Parameter) and is_strided and not x.is_neg()
