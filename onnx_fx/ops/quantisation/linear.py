"""To levels and back: per tensor, per axis or in blocks."""

from typing import Any

import torch
from onnx_ir import DataType
from torch import Tensor

from onnx_fx.common import dtypes
from onnx_fx.common.graphs import INTERNAL
from onnx_fx.ops.cast import integer_limits, small_float, to_small_float
from onnx_fx.ops.guards import guard_or_false
from onnx_fx.ops.precision import at_least_float32
from onnx_fx.ops.registry import choices, fixed, op, prepared_by
from onnx_fx.ops.widening import precise

_PRECISIONS = (0, dtypes.FLOAT, dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.DOUBLE)


def spread(vector: Tensor, x: Tensor, axis: int) -> Tensor:
    """One value, or one for each position on an axis of `x`, shaped to broadcast."""
    if vector.dim() == 0 or guard_or_false(vector.numel() == 1):
        return vector.reshape([])
    shape = [1 for _ in range(x.dim())]
    axis = 0 if x.dim() == 1 else axis
    shape[axis] = -1 if torch.jit.is_tracing() else x.size(axis)  # a trace cannot tell one value
    return vector.reshape(shape)


def laid_over(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or zero point as floats that broadcast to `x`."""
    parameter = at_least_float32(parameter)
    if block_size == 0 or guard_or_false(parameter.numel() == 1):
        return spread(parameter, x, axis)
    length = x.size(axis)
    blocks = (length + block_size - 1) // block_size
    if parameter.dim() != x.dim() or guard_or_false(parameter.size(axis) != blocks):
        raise ValueError(f"{parameter.shape} does not fit {x.shape} in blocks of {block_size}")
    return parameter.index_select(axis, torch.arange(length, device=x.device) // block_size)


def dequantise(levels: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    """In at least float32, for a scale and a zero point that broadcast."""
    values = at_least_float32(levels)
    if zero_point is not None:
        values = values - at_least_float32(zero_point)
    return values * at_least_float32(scale)


def _nearest_levels(
    steps: Tensor, offset: Tensor | None, dtype: torch.dtype, onnx_type: int, saturate: bool
) -> tuple[Tensor, Tensor]:
    """The levels as floats, and what they would be if the type had no limits."""
    if small_float(dtype, onnx_type)[0] > 0:
        if offset is not None:
            steps = steps - (0.0 - offset)  # unlike a sum, this keeps the sign of a zero
        return to_small_float(steps, dtype, onnx_type, saturate).to(steps.dtype), steps
    unlimited = steps.round() if offset is None else steps.round().add_(offset)
    low, high = integer_limits(dtype, onnx_type)
    if high > 1 << 24:
        unlimited = unlimited.double()
    return unlimited.clamp(low, high), unlimited


def to_levels(steps: Tensor, zero_point: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Round multiples of a scale. `dtype` serves where there is no zero point to give one."""
    if zero_point is None:
        return _nearest_levels(steps, None, dtype, 0, True)[0].to(dtype)
    offset = zero_point.float().reshape([])
    return _nearest_levels(steps, offset, zero_point.dtype, 0, True)[0].to(zero_point.dtype)


@op("WithGradient", domain=INTERNAL)
def with_gradient(levels: Tensor, smooth: Tensor) -> Tensor:
    """The levels as floats, with the gradient of what they were before rounding."""
    floats = at_least_float32(levels)
    return floats - (smooth.detach() - smooth) if torch.is_grad_enabled() else floats


def _divide(x: Tensor, scale: Tensor, precision: int) -> Tensor:
    if precision == dtypes.FLOAT16:
        return (x.half() / scale.half()).float()
    if precision == dtypes.BFLOAT16:
        return (x.to(torch.bfloat16) / scale.to(torch.bfloat16)).float()
    if precision == dtypes.DOUBLE or not x.is_floating_point():
        return x.double() / scale.double()
    return x.float() / scale.float()


def _name_level_type(output_dtype: int = 0, **others: Any) -> dict[str, Any]:
    level_type = int(DataType(output_dtype or DataType.UINT8))
    return others | {"dtype": level_type, "level_type": level_type}


# The rewrite `pass_gradients` writes the internal name, with `straight_through` set.
@op("StraightThroughQuantize", domain=INTERNAL)
@op("QuantizeLinear", since=10)
@choices(precision=_PRECISIONS)
@prepared_by(_name_level_type)
@fixed("y_scale", "y_zero_point")
def quantize_linear(
    x: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor | None,
    dtype: torch.dtype,
    level_type: int,
    opset: int,
    axis: int = 1,
    block_size: int = 0,
    saturate: bool = True,
    precision: int = 0,
    y_scale_type: int = 0,
    y_zero_point_type: int = 0,
    straight_through: bool = False,
) -> Tensor:
    """With `straight_through`, the levels are floats whose gradient only clamping stops."""
    scale = laid_over(y_scale, x, axis, block_size)
    offset: Tensor | None = None
    if y_zero_point is not None:
        offset = laid_over(y_zero_point, x, axis, block_size)
        dtype, level_type = y_zero_point.dtype, y_zero_point_type
    if precision == 0 and opset >= 23:  # before, it is left open, and onnxruntime uses float32
        precision = y_scale_type
    steps = _divide(x.detach(), scale.detach(), precision)
    levels, unlimited = _nearest_levels(steps, offset, dtype, level_type, saturate)
    if not straight_through:
        return levels.to(dtype)
    if not torch.is_grad_enabled():
        return levels
    largest = small_float(dtype, level_type)[2]
    inside = unlimited.abs() <= largest if largest > 0 else unlimited == levels
    return with_gradient(levels, torch.where(inside, precise(x), 0.0) / scale)


def fake_quantise(x: Tensor, scale: Tensor, zero_point: Tensor, level_type: int) -> Tensor:
    """`x` at its nearest integer level. The scale and the zero point broadcast.

    The gradient passes straight through, unless the value is clamped.
    """
    steps, offset = x.detach().float() / scale, zero_point.float()
    levels, unlimited = _nearest_levels(steps, offset, zero_point.dtype, level_type, True)
    values = dequantise(levels.float(), scale, offset)
    if torch.is_grad_enabled() and x.requires_grad:
        values = with_gradient(values, torch.where(unlimited == levels, x, 0.0))
    return values.to(x.dtype)


def _drop_unset_type(output_dtype: int = 0, **others: Any) -> dict[str, Any]:
    return others | {"output_dtype": output_dtype} if output_dtype else others


@op("DequantizeLinear", since=10)
@prepared_by(_drop_unset_type)
@fixed("x_scale", "x_zero_point")
def dequantize_linear(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    output_dtype: torch.dtype,
    axis: int = 1,
    block_size: int = 0,
) -> Tensor:
    offset = None if x_zero_point is None else laid_over(x_zero_point, x, axis, block_size)
    return dequantise(x, laid_over(x_scale, x, axis, block_size), offset).to(output_dtype)


def quantise_to_range(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """uint8 levels that span `x` and zero, with their float32 scale and their zero point."""
    x = x.detach().float()
    if guard_or_false(x.numel() == 0):
        low, high = x.new_zeros([]), x.new_zeros([])
    else:
        low, high = x.min().clamp(max=0.0), x.max().clamp(min=0.0)
    # CUDA would turn a division by a Python number into a product, which rounds differently.
    scale = torch.where(high == low, 1.0, (high - low) / x.new_full([], 255.0))
    zero_point = to_levels(-low / scale, None, torch.uint8)
    return to_levels(x / scale, zero_point, torch.uint8), scale, zero_point


@op("DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    levels, scale, zero_point = quantise_to_range(x)
    return levels, scale.to(x.dtype), zero_point
