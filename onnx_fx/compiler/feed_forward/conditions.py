"""When a faster form may stand in for a call: only where nobody could notice."""

from typing import Any

import torch
from torch import Tensor, nn

from onnx_fx._torch.dynamo import traces_for_inductor
from onnx_fx._torch.lookup import constant_result
from onnx_fx._torch.modes import is_autocast_enabled, may_be_transformed, may_use_forward_ad
from onnx_fx.common.frames import not_a_frame
from onnx_fx.library import library


@not_a_frame
def is_plain_mode() -> bool:
    return not (may_be_transformed() or is_autocast_enabled() or may_use_forward_ad())


@constant_result
def _takes_kernels() -> bool:
    """Dynamo guards on the modes by itself."""
    if not (traces_for_inductor() and is_plain_mode() and library.is_available()):
        return False
    library.lower_operators()
    return True


@not_a_frame
def are_plain_values(*tensors: Any) -> bool:
    """Whether all are float32 on the CPU, and need no gradient."""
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


@not_a_frame
def is_compiled_inference(*tensors: Any) -> bool:
    """Whether inductor will compute only values from these, and the kernels take them."""
    return torch.compiler.is_dynamo_compiling() and _takes_kernels() and are_plain_values(*tensors)
