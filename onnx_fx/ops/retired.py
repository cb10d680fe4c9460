"""The experimental operators that ONNX dropped, and that old Core ML and Caffe2 exports hold."""

import torch
from torch import Tensor

from onnx_fx.ops.activations import softplus, thresholded_relu
from onnx_fx.ops.indexing import slice_
from onnx_fx.ops.registry import op
from onnx_fx.ops.widening import precise, restored


@op("Affine")
def affine(x: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return restored(alpha * precise(x) + beta, x)


@op("Scale")
def scale_(input: Tensor, scale: float = 1.0) -> Tensor:
    return input * scale


@op("ImageScaler")
def image_scaler(input: Tensor, bias: Tensor | None = None, scale: float = 1.0) -> Tensor:
    if bias is None or bias.numel() == 0:
        return input * scale
    if input.dim() != 4 or bias.numel() != input.size(1):
        raise ValueError(f"{bias.numel()} biases do not fit images of the shape {input.shape}")
    return restored(precise(input) * scale + bias.reshape([-1, 1, 1]), input)


@op("ScaledTanh")
def scaled_tanh(input: Tensor, alpha: float, beta: float) -> Tensor:
    return alpha * torch.tanh(beta * input)


@op("ParametricSoftplus")
def parametric_softplus(x: Tensor, alpha: float, beta: float) -> Tensor:
    return restored(alpha * softplus(beta * precise(x)), x)


@op("ThresholdedRelu")
def experimental_thresholded_relu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return thresholded_relu(x, alpha)


@op("Crop")
def crop(input: Tensor, border: list[int], scale: list[int] | None = None) -> Tensor:
    """`border` is left, top, right and bottom. `scale`, if given, is the height and the width."""
    if input.dim() != 4 or len(border) != 4 or min(border) < 0:
        raise ValueError(f"cannot crop the border {border} from the shape {input.shape}")
    left, top, right, bottom = border
    height, width = input.size(2) - top - bottom, input.size(3) - left - right
    if scale is not None and len(scale) > 0:
        height, width = scale
    return input.narrow(2, top, height).narrow(3, left, width)


@op("DynamicSlice")
def dynamic_slice(
    data: Tensor, starts: list[int], ends: list[int], axes: list[int] | None = None
) -> Tensor:
    return slice_(data, starts, ends, axes)
