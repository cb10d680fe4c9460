"""Activations, and float products with an activation or transposes folded in."""

import torch
from torch import Tensor
from torch.nn import functional

from onnx_fx.common.graphs import MICROSOFT
from onnx_fx.ops import activations, sliding
from onnx_fx.ops.convolution import conv
from onnx_fx.ops.linear_algebra import gemm
from onnx_fx.ops.precision import at_least_float32
from onnx_fx.ops.recurrent.cells import activate
from onnx_fx.ops.registry import choices, op

_SHARED = ("", "Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid")
_AFTER_CONV = (*_SHARED, "Clip", "HardSwish")
_AFTER_GEMM = (*_SHARED, "Elu", "Selu", "Softplus", "Softsign", "ScaledTanh", "ThresholdedRelu")


@op("Gelu", MICROSOFT)
def gelu(x: Tensor) -> Tensor:
    return functional.gelu(x)


@op("BiasGelu", MICROSOFT)
def bias_gelu(a: Tensor, b: Tensor) -> Tensor:
    return functional.gelu(at_least_float32(a) + b).to(a.dtype)


@op("FastGelu", MICROSOFT)
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    total = x if bias is None else at_least_float32(x) + bias
    return functional.gelu(total, approximate="tanh").to(x.dtype)


@op("QuickGelu", MICROSOFT)
def quick_gelu(x: Tensor, alpha: float = 1.7020000219345093) -> Tensor:
    return activations.swish(x, alpha)


def _activated(x: Tensor, name: str, alpha: float, beta: float) -> Tensor:
    if name == "":
        return x
    if name == "Clip":
        return x.clamp(alpha, beta) if x.element_size() > 2 else x.float().clamp(alpha, beta).to(x)
    if name == "HardSwish":
        return functional.hardswish(x)
    if name == "Selu":
        return activations.selu(x, alpha, beta)
    return activate(x, (name.lower(), alpha, beta), None)


@op("FusedConv", MICROSOFT)
@choices(auto_pad=sliding.AUTO_PADS, activation=_AFTER_CONV)
def fused_conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    z: Tensor | None = None,
    activation: str = "",
    activation_params: list[float] | None = None,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    y = conv(x, w, b, auto_pad, dilations, group, kernel_shape, pads, strides)
    if activation_params is None:
        if activation in ["LeakyRelu", "HardSigmoid", "Clip"]:
            raise ValueError(f"{activation} needs activation_params")
        parameters = [0.0, 0.0]
    else:
        parameters = activation_params + [0.0, 0.0]
    return _activated(y if z is None else y + z, activation, parameters[0], parameters[1])


@op("FusedGemm", MICROSOFT)
@choices(activation=_AFTER_GEMM)
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: bool = False,
    trans_b: bool = False,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float = 0.0,
    activation_gamma: float = 0.0,
) -> Tensor:
    y = gemm(a, b, c, alpha, beta, trans_a, trans_b)
    if activation_alpha is None:
        if activation not in ["", "Relu", "Tanh", "Sigmoid", "Softplus", "Softsign"]:
            raise ValueError(f"{activation} needs activation_alpha")
        return _activated(y, activation, 0.0, 0.0)
    second = activation_gamma if activation == "Selu" else activation_beta
    return _activated(y, activation, activation_alpha, second)


def _arranged(x: Tensor, transposed: bool, rows_first: bool) -> Tensor:
    if rows_first:
        x = x.movedim(0, -2)
    return x.transpose(-1, -2) if transposed and x.dim() > 1 else x


@op("TransposeMatMul", MICROSOFT)
@op("FusedMatMul", MICROSOFT)
def fused_matmul(
    a: Tensor,
    b: Tensor,
    alpha: float = 1.0,
    trans_a: bool = False,
    trans_b: bool = False,
    trans_batch_a: bool = False,
    trans_batch_b: bool = False,
) -> Tensor:
    # Scaled first: the product alone may not fit in float16.
    a = _arranged(a if alpha == 1.0 else a * alpha, trans_a, trans_batch_a)
    return torch.matmul(a, _arranged(b, trans_b, trans_batch_b))
