"""What onnxruntime's optimiser writes into Stable Diffusion. Images have their channels last."""

import torch
from torch import Tensor
from torch.nn import functional

from onnx_fx.common.graphs import MICROSOFT
from onnx_fx.ops import sliding
from onnx_fx.ops.convolution import conv
from onnx_fx.ops.precision import at_least_float32
from onnx_fx.ops.registry import choices, op


def _normalise(
    x: Tensor, gamma: Tensor, beta: Tensor, groups: int, epsilon: float, silu: bool, last: bool
) -> Tensor:
    images = x.movedim(-1, 1) if last else x
    y = torch.group_norm(images, groups, gamma.to(x.dtype), beta.to(x.dtype), epsilon)
    y = functional.silu(y) if silu else y
    return y.movedim(1, -1) if last else y


@op("GroupNorm", MICROSOFT)
@choices(activation=(0, 1))
def group_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    activation: bool,
    groups: int,
    channels_last: bool = True,
    epsilon: float = 1e-5,
) -> Tensor:
    wide = at_least_float32(x)
    return _normalise(wide, gamma, beta, groups, epsilon, activation, channels_last).to(x.dtype)


@op("SkipGroupNorm", MICROSOFT)
@choices(activation=(0, 1))
def skip_group_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    skip: Tensor,
    bias: Tensor | None,
    activation: bool,
    groups: int,
    channels_last: bool = True,
    epsilon: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """The second result is the sum. `skip` may hold one value for each image and channel."""
    if skip.dim() == 2:
        skip = skip[:, None, None] if channels_last else skip[:, :, None, None]
    total = at_least_float32(x) + skip
    if bias is not None:
        total = total + (bias if channels_last else bias[:, None, None])
    y = _normalise(total, gamma, beta, groups, epsilon, activation, channels_last)
    return y.to(x.dtype), total.to(x.dtype)


@op("NhwcConv", MICROSOFT)
@choices(auto_pad=sliding.AUTO_PADS)
def nhwc_conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    """The weight has its channels last too, as the optimiser stores it and the kernel reads it."""
    x, w = x.movedim(-1, 1), w.movedim(-1, 1)
    return conv(x, w, b, auto_pad, dilations, group, kernel_shape, pads, strides).movedim(1, -1)


@op("BiasSplitGelu", MICROSOFT)
def bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    if x.size(-1) % 2 != 0:
        raise ValueError(f"the last axis must have two halves, but has size {x.size(-1)}")
    value, gate = (at_least_float32(x) + bias).chunk(2, -1)
    return (value * functional.gelu(gate)).to(x.dtype)


@op("BiasAdd", MICROSOFT)
def bias_add(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return (at_least_float32(x) + bias + skip).to(x.dtype)
