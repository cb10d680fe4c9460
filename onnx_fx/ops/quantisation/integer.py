"""Matrix products and convolutions of quantised tensors."""

import torch
from torch import Tensor

from onnx_fx.common.graphs import INTERNAL
from onnx_fx.ops import sliding
from onnx_fx.ops.convolution import add_channel_bias
from onnx_fx.ops.quantisation.linear import spread, to_levels
from onnx_fx.ops.quantisation.products import by_row, level_conv, level_matmul, like_product
from onnx_fx.ops.registry import choices, fixed, ignores, op


@op("MatMulInteger", since=10)
def matmul_integer(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
) -> Tensor:
    return level_matmul(a, b, a_zero_point, b_zero_point)


@op("Rescale", domain=INTERNAL)
@fixed("a_scale", "b_scale")
def rescale(
    sums: Tensor, a_scale: Tensor, b_scale: Tensor | None, output_dtype: torch.dtype
) -> Tensor:
    """Sums of products of levels as values. float16 holds neither the sums nor the joint scale."""
    scale = a_scale.float() if b_scale is None else a_scale.float() * b_scale.float()
    return (sums.float() * scale).to(output_dtype)


@op("QLinearMatMul", since=10)
@fixed("a_scale", "b_scale", "y_scale")
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
) -> Tensor:
    sums = level_matmul(a, b, a_zero_point, b_zero_point)
    multiplier = by_row(a_scale).float() * b_scale.float() / y_scale.float().reshape([])
    return to_levels(sums.float() * like_product(multiplier, a, b), y_zero_point, a.dtype)


@op("ConvInteger", since=10)
@choices(auto_pad=sliding.AUTO_PADS)
@ignores("kernel_shape")  # the weight's shape gives it
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero_point: Tensor | None = None,
    w_zero_point: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    return level_conv(x, w, x_zero_point, w_zero_point, auto_pad, dilations, group, pads, strides)


@op("QLinearConv", since=10)
@choices(auto_pad=sliding.AUTO_PADS)
@ignores("kernel_shape")
@fixed("x_scale", "w_scale", "y_scale")
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    b: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
    channels_last: bool = False,  # only onnxruntime's variant has it
) -> Tensor:
    if channels_last:
        x = x.movedim(-1, 1)
    sums = level_conv(x, w, x_zero_point, w_zero_point, auto_pad, dilations, group, pads, strides)
    multiplier = spread(x_scale.float() * w_scale.float() / y_scale.float(), sums, 1)
    y = to_levels(add_channel_bias(sums, b).float() * multiplier, y_zero_point, x.dtype)
    return y.movedim(1, -1) if channels_last else y
