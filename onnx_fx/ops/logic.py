"""Comparisons, truth values and bits."""

import torch
from torch import Tensor

from onnx_fx.ops.registry import choices, op
from onnx_fx.ops.widening import is_wide_unsigned, ordered, restored, widened

op("Not")(torch.logical_not)
op("And", since=7)(torch.logical_and)
op("Or", since=7)(torch.logical_or)
op("Xor", since=7)(torch.logical_xor)
op("Equal", since=7)(torch.eq)


@op("Less", since=7)
def less(a: Tensor, b: Tensor) -> Tensor:
    return ordered(a) < ordered(b)


@op("LessOrEqual", since=12)
def less_or_equal(a: Tensor, b: Tensor) -> Tensor:
    return ordered(a) <= ordered(b)


@op("Greater", since=7)
def greater(a: Tensor, b: Tensor) -> Tensor:
    return ordered(a) > ordered(b)


@op("GreaterOrEqual", since=12)
def greater_or_equal(a: Tensor, b: Tensor) -> Tensor:
    return ordered(a) >= ordered(b)


@op("Where", since=9)
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    if is_wide_unsigned(x):
        return torch.where(condition, x.long(), y.long()).to(x.dtype)
    return torch.where(condition, x, y)


@op("BitwiseNot", since=18)
def bitwise_not(x: Tensor) -> Tensor:
    return restored(~widened(x), x)


@op("BitwiseAnd", since=18)
def bitwise_and(a: Tensor, b: Tensor) -> Tensor:
    return restored(widened(a) & widened(b), a)


@op("BitwiseOr", since=18)
def bitwise_or(a: Tensor, b: Tensor) -> Tensor:
    return restored(widened(a) | widened(b), a)


@op("BitwiseXor", since=18)
def bitwise_xor(a: Tensor, b: Tensor) -> Tensor:
    return restored(widened(a) ^ widened(b), a)


@op("BitShift", since=11)
@choices(direction=("LEFT", "RIGHT"))
def bit_shift(x: Tensor, y: Tensor, direction: str) -> Tensor:
    # torch agrees with ONNX on amounts that are negative or too large.
    value, amount = widened(x), widened(y)
    if direction == "LEFT":
        return restored(value << amount, x)
    if x.dtype != torch.uint64:
        return restored(value >> amount, x)
    # The first step clears the sign bit, which int64 would copy.
    halved = (value >> 1) & 9223372036854775807
    return torch.where(amount == 0, value, halved >> (amount - 1)).to(x.dtype)
