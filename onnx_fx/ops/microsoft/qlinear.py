"""Operators from levels to levels. Each dequantises, computes in float32 and quantises."""

from typing import Any

import torch
from torch import Tensor

from onnx_fx.common.graphs import INTERNAL, MICROSOFT
from onnx_fx.ops import activations, pooling, sliding
from onnx_fx.ops.quantisation import integer, linear
from onnx_fx.ops.registry import choices, fixed, op, prepared_by
from onnx_fx.ops.shape import concat

op("QuantizeLinear", MICROSOFT)(linear.quantize_linear)
op("DequantizeLinear", MICROSOFT)(linear.dequantize_linear)
op("QLinearConv", MICROSOFT)(integer.qlinear_conv)


@op("MoveAxis", INTERNAL)
def move_axis(x: Tensor, start: int, end: int) -> Tensor:
    """Stands before and after a float operator that was written for `channels_last`."""
    return x.movedim(start, end)


def _values(levels: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    offset = None if zero_point is None else zero_point.reshape([])
    return linear.dequantise(levels, scale.reshape([]), offset)


def _levels(values: Tensor, scale: Tensor, zero_point: Tensor | None, like: Tensor) -> Tensor:
    return linear.to_levels(values / scale.reshape([]), zero_point, like.dtype)


@op("QLinearAdd", MICROSOFT)
@fixed("a_scale", "b_scale", "c_scale")
def qlinear_add(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor | None,
    c_scale: Tensor,
    c_zero_point: Tensor | None,
) -> Tensor:
    total = _values(a, a_scale, a_zero_point) + _values(b, b_scale, b_zero_point)
    return _levels(total, c_scale, c_zero_point, a)


@op("QLinearMul", MICROSOFT)
@fixed("a_scale", "b_scale", "c_scale")
def qlinear_mul(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor | None,
    c_scale: Tensor,
    c_zero_point: Tensor | None,
) -> Tensor:
    product = _values(a, a_scale, a_zero_point) * _values(b, b_scale, b_zero_point)
    return _levels(product, c_scale, c_zero_point, a)


@op("QLinearSigmoid", MICROSOFT)
@fixed("x_scale", "y_scale")
def qlinear_sigmoid(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor | None,
) -> Tensor:
    return _levels(_values(x, x_scale, x_zero_point).sigmoid(), y_scale, y_zero_point, x)


@op("QLinearLeakyRelu", MICROSOFT)
@fixed("x_scale", "y_scale")
def qlinear_leaky_relu(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor | None,
    alpha: float = 0.009999999776482582,
) -> Tensor:
    y = activations.leaky_relu(_values(x, x_scale, x_zero_point), alpha)
    return _levels(y, y_scale, y_zero_point, x)


def _softmax_rule(opset: int, axis: int = -1) -> dict[str, Any]:
    """The attribute `opset` says which version of Softmax was quantised."""
    return {"axis": axis, "flattens": opset < 13}


@op("QLinearSoftmax", MICROSOFT)
@prepared_by(_softmax_rule)
@fixed("x_scale", "y_scale")
def qlinear_softmax(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor | None,
    axis: int,
    flattens: bool,
) -> Tensor:
    values = _values(x, x_scale, x_zero_point)
    y = activations.softmax_flattened(values, axis) if flattens else values.softmax(axis)
    # onnxruntime's kernel counts the whole steps in 1.
    return linear.to_levels(y * (1 / y_scale.reshape([])).floor(), y_zero_point, x.dtype)


@op("QLinearWhere", MICROSOFT)
@fixed("x_scale", "y_scale", "z_scale")
def qlinear_where(
    condition: Tensor,
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    y: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    z_scale: Tensor,
    z_zero_point: Tensor,
) -> Tensor:
    z = torch.where(condition, _values(x, x_scale, x_zero_point), _values(y, y_scale, y_zero_point))
    return _levels(z, z_scale, z_zero_point, x)


@op("QLinearConcat", MICROSOFT)
@fixed("y_scale", "inputs")
def qlinear_concat(
    y_scale: Tensor, y_zero_point: Tensor, inputs: list[Tensor], axis: int
) -> Tensor:
    """`inputs` holds the levels, the scale and the zero point of each part in turn."""
    parts = [_values(inputs[i], inputs[i + 1], inputs[i + 2]) for i in range(0, len(inputs), 3)]
    return _levels(concat(parts, axis), y_scale, y_zero_point, inputs[0])


@op("QLinearGlobalAveragePool", MICROSOFT)
@fixed("x_scale", "y_scale")
def qlinear_global_average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    channels_last: bool = False,
) -> Tensor:
    axes = list(range(1, x.dim() - 1)) if channels_last else list(range(2, x.dim()))
    y = _values(x, x_scale, x_zero_point).mean(axes, keepdim=True)
    return _levels(y, y_scale, y_zero_point, x)


@op("QLinearAveragePool", MICROSOFT)
@choices(auto_pad=sliding.AUTO_PADS)
@fixed("x_scale", "y_scale")
def qlinear_average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor | None,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
    channels_last: bool = False,
    count_include_pad: bool = False,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    values = _values(x.movedim(-1, 1) if channels_last else x, x_scale, x_zero_point)
    y = pooling.average_pool(
        values, kernel_shape, auto_pad, ceil_mode, count_include_pad, None, pads, strides
    )
    return _levels(y.movedim(1, -1) if channels_last else y, y_scale, y_zero_point, x)


@op("NhwcMaxPool", MICROSOFT)
@choices(auto_pad=sliding.AUTO_PADS)
def nhwc_max_pool(
    x: Tensor,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    x = x.movedim(-1, 1)
    y = pooling.max_pool(x, kernel_shape, auto_pad, ceil_mode, dilations, pads, strides)
    return y.movedim(1, -1)
