"""When a faster form may stand in for a call: only where nobody could notice."""

from typing import Any

import torch
from torch import Tensor, nn

from onnx_fx._torch.dynamo import traces_for_inductor
from onnx_fx._torch.lookup import constant_result
from onnx_fx._torch.modes import is_autocast_enabled, may_be_transformed, may_use_forward_ad
from onnx_fx.frames import not_a_frame
from onnx_fx.products import library


@constant_result
def _takes_kernels() -> bool:
    """Dynamo guards on these modes by itself."""
    has_mode = may_be_transformed() or is_autocast_enabled() or may_use_forward_ad()
    if not traces_for_inductor() or has_mode or not library.is_available():
        return False
    library.lower_operators()
    return True


@not_a_frame
def is_compiled_inference(*tensors: Any) -> bool:
    """Whether inductor will compute only values from these, and all are float32 on the CPU."""
    if not (torch.compiler.is_dynamo_compiling() and _takes_kernels()):
        return False
    for x in tensors:
        if (
            type(x) not in (Tensor, nn.Parameter)
            or x.device.type != "cpu"
            or x.dtype != torch.float32
        ):
            return False
        if x.layout != torch.strided or (x.requires_grad and torch.is_grad_enabled()):
            return False
    return True
