"""Elementwise operators of several operands."""

import torch
from torch import Tensor

from onnx_fx.ops.registry import op

for _name, _function in {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Equal": torch.eq,
    "Less": torch.lt,
    "Greater": torch.gt,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Where": torch.where,
}.items():
    op(_name, since=7)(_function)


@op("Div", since=7)
def div(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")
