"""Conversions between element types.

`onnx_type` is ONNX's number for a type. It tells apart the types that share a torch dtype.
"""

import torch
from torch import Tensor

from onnx_fx.common import dtypes
from onnx_fx.ops import opaque
from onnx_fx.ops.precision import at_least_float32
from onnx_fx.ops.registry import choices, op
from onnx_fx.ops.widening import precise, reinterpreted

_ROUND_MODES = ("up", "down", "nearest")


def integer_limits(dtype: torch.dtype, onnx_type: int) -> tuple[int, int]:
    """The smallest and the largest value of an integer type. uint64 stops at 2**63 - 1."""
    if onnx_type in (dtypes.INT2, dtypes.UINT2):
        bits = 2
    elif onnx_type in (dtypes.INT4, dtypes.UINT4):
        bits = 4
    elif dtype in (torch.int8, torch.uint8):
        bits = 8
    elif dtype in (torch.int16, torch.uint16):
        bits = 16
    else:
        bits = 32 if dtype in (torch.int32, torch.uint32) else 64
    highest = 9223372036854775807 >> (64 - bits)
    if dtype in (torch.uint8, torch.uint16, torch.uint32, torch.uint64):
        return 0, highest if bits == 64 else 2 * highest + 1
    return -highest - 1, highest


def small_float(dtype: torch.dtype, onnx_type: int) -> tuple[int, int, float]:
    """Mantissa bits, lowest normal exponent and largest value; zeros for any other type."""
    if dtype == torch.float8_e4m3fn:
        return 3, -6, 448.0
    if dtype == torch.float8_e4m3fnuz:
        return 3, -7, 240.0
    if dtype == torch.float8_e5m2:
        return 2, -14, 57344.0
    if dtype == torch.float8_e5m2fnuz:
        return 2, -15, 57344.0
    if onnx_type == dtypes.FLOAT6E2M3:
        return 3, 0, 7.5
    if onnx_type == dtypes.FLOAT6E3M2:
        return 2, -2, 28.0
    if onnx_type == dtypes.FLOAT4E2M1:
        return 1, 0, 6.0
    return 0, 0, 0.0


def to_small_float(x: Tensor, dtype: torch.dtype, onnx_type: int, saturate: bool) -> Tensor:
    mantissa_bits, lowest_exponent, largest = small_float(dtype, onnx_type)
    x = precise(x).clamp(-2 * largest, 2 * largest)
    exponent = x.detach().abs().log2().floor().clamp(min=lowest_exponent)
    spacing = torch.exp2(exponent - mantissa_bits)
    rounded = (x / spacing).round() * spacing
    if dtype == torch.float32:  # a type below one byte, which has neither infinity nor NaN
        return rounded.clamp(-largest, largest).nan_to_num(-0.0).to(dtype)
    if saturate:
        return rounded.clamp(-largest, largest).to(dtype)
    overflow = float("inf") if dtype == torch.float8_e5m2 else float("nan")
    return torch.where(rounded.abs() > largest, x.detach() * overflow, rounded).to(dtype)


def _to_power_of_two(x: Tensor, saturate: bool, round_mode: str) -> Tensor:
    smallest, largest = 2.0**-127, 2.0**127
    size = precise(x).abs()
    mantissa, exponent = torch.frexp(size.clamp(smallest, largest))
    if round_mode == "up":
        exponent = exponent + (mantissa > 0.5)
    elif round_mode == "nearest":
        exponent = exponent + (mantissa >= 0.75)
    invalid = size.isnan() if saturate else ~((size >= smallest) & (size <= largest))
    bits = torch.where(invalid, 255, exponent + 126).to(torch.uint8)
    return reinterpreted(bits, torch.float8_e8m0fnu)


def convert(
    x: Tensor, dtype: torch.dtype, onnx_type: int, saturate: bool = True, round_mode: str = "up"
) -> Tensor:
    """Cast's conversion: floats round to even, and integers truncate and wrap."""
    if small_float(dtype, onnx_type)[0] > 0:
        return to_small_float(x, dtype, onnx_type, saturate)
    if dtype == torch.float8_e8m0fnu:
        return _to_power_of_two(x, saturate, round_mode)
    if onnx_type in (dtypes.INT4, dtypes.UINT4, dtypes.INT2, dtypes.UINT2):
        low, high = integer_limits(dtype, onnx_type)
        integral = x.long()
        if x.is_floating_point():  # Out of range is undefined; ONNX's reference gives 0.
            return torch.where((integral < low) | (integral > high), 0, integral).to(dtype)
        return (((integral - low) & (high - low)) + low).to(dtype)
    return x.to(dtype)


@torch.jit.unused
def _nearest_float16(x: Tensor) -> Tensor:
    """The values that a cast to float16 gives, in the type of `x` and with a gradient of 1."""
    values = x.detach()
    spacing = torch.exp2(values.abs().log2().floor().clamp(-14, 15) - 10)
    rounded = (values / spacing).round() * spacing
    return torch.where(rounded.abs() > 65504, values * float("inf"), x + (rounded - values))


def cast_and_round(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A cast that rounds on every route. Inductor skips one to float16 inside a kernel."""
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only such a block)
        if dtype == torch.float16 and x.dtype != dtype and opaque.may_reach_inductor():
            x = _nearest_float16(at_least_float32(x))
    return x.to(dtype)


def round_and_saturate(
    x: Tensor, dtype: torch.dtype, onnx_type: int, saturate: bool = True
) -> Tensor:
    """The nearest value of a type of up to 32 bits, ties to even. Integers always saturate."""
    if torch.empty([0], dtype=dtype).is_floating_point():
        return convert(x, dtype, onnx_type, saturate)
    low, high = integer_limits(dtype, onnx_type)
    wide = x.double() if high > 1 << 24 else precise(x)
    return wide.round().clamp(low, high).to(dtype)


@op("Cast")
@choices(round_mode=_ROUND_MODES)
def cast(
    input: Tensor,
    to: torch.dtype,
    output_type: int = 0,
    saturate: bool = True,
    round_mode: str = "up",
) -> Tensor:
    return convert(input, to, output_type, saturate, round_mode)


@op("CastLike", since=15)
@choices(round_mode=_ROUND_MODES)
def cast_like(
    input: Tensor,
    target_type: Tensor,
    output_type: int = 0,
    saturate: bool = True,
    round_mode: str = "up",
) -> Tensor:
    return convert(input, target_type.dtype, output_type, saturate, round_mode)


def _as_declared(dtype: torch.dtype, onnx_type: int) -> torch.dtype:
    """The file's float type, whatever `.half()` or `.double()` has made of it."""
    if onnx_type == dtypes.FLOAT16:
        return torch.float16
    if onnx_type == dtypes.BFLOAT16:
        return torch.bfloat16
    if onnx_type == dtypes.FLOAT:
        return torch.float32
    return torch.float64 if onnx_type == dtypes.DOUBLE else dtype


def _float4_bits(x: Tensor) -> Tensor:
    size = x.abs()
    code = torch.where(size <= 2, size * 2, torch.where(size <= 4, size + 2, 7.0))
    return code.long() + 8 * x.signbit()


def _float4_value(bits: Tensor) -> Tensor:
    code = (bits & 7).float()
    size = torch.where(code <= 4, code / 2, torch.where(code <= 6, code - 2, 6.0))
    return torch.where((bits & 8) != 0, -size, size)


@op("BitCast", since=26)
def bit_cast(input: Tensor, to: int, output_dtype: torch.dtype, input_type: int = 0) -> Tensor:
    if input_type == dtypes.FLOAT4E2M1:
        input = _float4_bits(input)
    if to == dtypes.FLOAT4E2M1:
        return _float4_value(input)
    if to in (dtypes.INT4, dtypes.UINT4, dtypes.INT2, dtypes.UINT2):
        return convert(input, output_dtype, to)
    source = input.to(_as_declared(input.dtype, input_type))
    result = reinterpreted(source.unsqueeze(-1), _as_declared(output_dtype, to))
    if result.element_size() != source.element_size():
        raise ValueError("BitCast needs two types of the same width")
    return result.squeeze(-1).to(output_dtype)
