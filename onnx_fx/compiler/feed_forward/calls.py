"""Stand-ins for calls in a graph. Each takes its faster form only where nobody could notice."""

from typing import Any

import torch
from torch import Tensor, nn

from onnx_fx._torch.dynamo import may_freeze_weights, traces_for_inductor
from onnx_fx._torch.lookup import constant_result
from onnx_fx._torch.modes import may_be_transformed
from onnx_fx._torch.modules import has_hooks
from onnx_fx.compiler import products
from onnx_fx.compiler.feed_forward import convolutions, dense
from onnx_fx.frames import not_a_frame

LAYERS = (nn.Linear, nn.Conv2d, nn.ConvTranspose2d)


@constant_result
def _is_for_inductor() -> bool:
    """With `freezing`, inductor packs the weights of torch's own operators, which is faster."""
    return traces_for_inductor() and not may_freeze_weights() and not may_be_transformed()


@not_a_frame
def _may_change(*tensors: Any) -> bool:
    return (
        torch.compiler.is_dynamo_compiling()
        and _is_for_inductor()
        and products.is_inference(*tensors)
    )


@not_a_frame
def _may_bypass(layer: Any, x: Tensor) -> bool:
    is_plain = type(layer) in LAYERS and torch.compiler.is_dynamo_compiling()
    return is_plain and not has_hooks(layer) and _may_change(x, layer.weight, layer.bias)


@not_a_frame
def call_layer(layer: Any, x: Tensor) -> Any:
    if not _may_bypass(layer, x):
        return layer(x)
    if type(layer) is nn.Linear:
        y = dense.linear(x, layer.weight, layer.bias)
    elif type(layer) is nn.Conv2d:
        y = convolutions.conv(layer, x)
    else:
        y = convolutions.conv_transpose(layer, x)
    return layer(x) if y is None else y


@not_a_frame
def call_on_one_hot(layer: Any, x: Tensor, positions: Tensor) -> Any:
    """`x` is `positions == arange(n)` along the last axis. Unused, it is never computed."""
    if (
        _may_bypass(layer, x)
        and type(layer) is nn.Linear
        and products.fits(x, layer.weight, layer.bias)
        and positions.dim() == x.dim()
        and positions.size(-1) == 1
    ):
        return dense.linear_of_one_hot(positions.squeeze(-1).long(), layer.weight, layer.bias)
    return call_layer(layer, x)


@not_a_frame
def matmul(a: Tensor, b: Tensor) -> Tensor:
    y = dense.linear(a, b.t(), None) if _may_change(a, b) and b.dim() == 2 else None
    return torch.matmul(a, b) if y is None else y


@not_a_frame
def tanh(x: Tensor) -> Tensor:
    return dense.tanh(x) if _may_change(x) else torch.tanh(x)
