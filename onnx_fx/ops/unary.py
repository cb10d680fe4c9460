"""Elementwise operators of one operand that torch has as they are."""

import torch

from onnx_fx.ops.registry import op

for _name, _function in {
    "Ceil": torch.ceil,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Not": torch.logical_not,
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
}.items():
    op(_name)(_function)
