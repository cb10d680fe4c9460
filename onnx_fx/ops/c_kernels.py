"""When an operator may be one call that torch cannot look into, such as that of a C kernel."""

import torch
from torch import Tensor

from onnx_fx._torch.lookup import constant_result
from onnx_fx._torch.modes import is_exporting, may_be_transformed, may_use_forward_ad

# Operators defined here cost a third of what `torch.library.custom_op` does for each call.
OPERATORS = torch.library.Library("onnx_fx", "FRAGMENT")


@constant_result
def _may_be_transformed() -> bool:
    return may_be_transformed()


def may_be_opaque() -> bool:
    """Whether nothing needs to see the steps of an operator: no export, trace or `torch.func`."""
    is_recorded = is_exporting() or torch.jit.is_tracing()
    return not (is_recorded or _may_be_transformed() or may_use_forward_ad())


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any([x is not None and x.requires_grad for x in tensors])  # noqa: C419
