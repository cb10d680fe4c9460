"""Elementwise arithmetic of several operands."""

import torch
from torch import Tensor

from onnx_fx.ops.registry import choices, op
from onnx_fx.ops.widening import is_wide_unsigned, ordered, restored, unordered, widened


@op("Add", since=7)
def add(a: Tensor, b: Tensor) -> Tensor:
    return (a.long() + b.long()).to(a.dtype) if is_wide_unsigned(a) else a + b


@op("Mul", since=7)
def mul(a: Tensor, b: Tensor) -> Tensor:
    return (a.long() * b.long()).to(a.dtype) if is_wide_unsigned(a) else a * b


@op("Sub", since=7)
def sub(a: Tensor, b: Tensor) -> Tensor:
    return (a.long() - b.long()).to(a.dtype) if is_wide_unsigned(a) else a - b


def _divide_uint64(a: Tensor, b: Tensor) -> Tensor:
    # Half of `a` fits an int64, and twice its quotient is at most one short.
    dividend, divisor = a.long(), b.long()
    half = (dividend >> 1) & 9223372036854775807
    quotient = torch.where(divisor < 0, 0, half // divisor * 2)
    rest = (dividend - quotient * divisor).to(a.dtype)
    return (quotient + (ordered(rest) >= ordered(b))).to(a.dtype)


@op("Div", since=7)
def div(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return a / b
    if a.dtype == torch.uint64:
        return _divide_uint64(a, b)
    # torch's truncating division kills the process on the smallest integer over -1.
    dividend, divisor = widened(a), widened(b)
    return restored((dividend - torch.fmod(dividend, divisor)) // divisor, a)


@op("Mod", since=10)
@choices(fmod=(0, 1))
def mod(a: Tensor, b: Tensor, fmod: bool = False) -> Tensor:
    if is_wide_unsigned(a):
        return sub(a, mul(div(a, b), b))
    if fmod:
        return torch.fmod(a, b)
    result = torch.remainder(a, b)
    # A zero, too, has the sign of the divisor.
    return result.copysign(b) if a.is_floating_point() else result


@op("Pow", since=7)
def power(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype == y.dtype:
        return torch.pow(x, y)
    if x.is_floating_point() or y.is_floating_point():
        return torch.pow(x.double(), y.double()).to(x.dtype)
    return torch.pow(x.long(), y.long()).to(x.dtype)


@op("Max")
def maximum(data_0: list[Tensor]) -> Tensor:
    result = ordered(data_0[0])
    for other in data_0[1:]:
        result = torch.maximum(result, ordered(other))
    return unordered(result, data_0[0])


@op("Min")
def minimum(data_0: list[Tensor]) -> Tensor:
    result = ordered(data_0[0])
    for other in data_0[1:]:
        result = torch.minimum(result, ordered(other))
    return unordered(result, data_0[0])


def _wide_total(terms: list[Tensor]) -> Tensor:
    """A partial sum may overflow float16 where the result does not."""
    wide = [x.float() if x.dtype == torch.float16 else x for x in terms]
    result = wide[0]
    for other in wide[1:]:
        result = result + other
    return result


@op("Sum")
def total(data_0: list[Tensor]) -> Tensor:
    if len(data_0) == 2:
        return data_0[0] + data_0[1]
    return restored(_wide_total(data_0), data_0[0])


@op("Mean")
def mean(data_0: list[Tensor]) -> Tensor:
    return restored(_wide_total(data_0) / len(data_0), data_0[0])
