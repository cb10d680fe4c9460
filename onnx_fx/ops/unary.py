"""Elementwise functions of one operand."""

import torch
from torch import Tensor

from onnx_fx.ops.registry import op
from onnx_fx.ops.widening import is_wide_unsigned, restored, widened

for _name, _since, _function in [
    ("Acos", 7, torch.acos),
    ("Acosh", 9, torch.acosh),
    ("Asin", 7, torch.asin),
    ("Asinh", 9, torch.asinh),
    ("Atan", 7, torch.atan),
    ("Atanh", 9, torch.atanh),
    ("Ceil", 1, torch.ceil),
    ("Cos", 7, torch.cos),
    ("Cosh", 9, torch.cosh),
    ("Erf", 13, torch.erf),
    ("Exp", 1, torch.exp),
    ("Expm1", 29, torch.expm1),
    ("Floor", 1, torch.floor),
    ("Log", 1, torch.log),
    ("Log1p", 29, torch.log1p),
    ("Neg", 1, torch.neg),
    ("Reciprocal", 1, torch.reciprocal),
    ("Round", 11, torch.round),
    ("Sin", 7, torch.sin),
    ("Sinh", 9, torch.sinh),
    ("Sqrt", 1, torch.sqrt),
    ("Tan", 7, torch.tan),
]:
    op(_name, since=_since)(_function)


@op("Abs")
def absolute(x: Tensor) -> Tensor:
    return x if is_wide_unsigned(x) else x.abs()


@op("Erf", since=9)
def erf_of_any_number(input: Tensor) -> Tensor:
    return restored(torch.erf(input), input)


@op("Sign", since=9)
def sign(input: Tensor) -> Tensor:
    if is_wide_unsigned(input):
        return (input != 0).to(input.dtype)
    if input.is_floating_point():
        return torch.where(input.isnan(), input, input.sign())
    return input.sign()


@op("IsNaN", since=9)
def is_nan(x: Tensor) -> Tensor:
    return widened(x).isnan()


@op("IsInf", since=10)
def is_inf(x: Tensor, detect_negative: bool = True, detect_positive: bool = True) -> Tensor:
    x = widened(x)
    result = x.isinf()
    if not detect_negative:
        result = result & (x > 0)
    if not detect_positive:
        result = result & (x < 0)
    return result
