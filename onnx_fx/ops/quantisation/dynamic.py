"""The product of an 8-bit weight with activations that are quantised at each call."""

from typing import Any

import torch
from torch import Tensor

from onnx_fx.common.graphs import MICROSOFT
from onnx_fx.ops import c_kernels, opaque
from onnx_fx.ops.quantisation.integer import rescale
from onnx_fx.ops.quantisation.linear import dequantise, quantise_to_range
from onnx_fx.ops.quantisation.products import level_matmul


def _product(x: Tensor, levels: Tensor, scales: Tensor, zero_points: Tensor | None) -> Tensor:
    x_levels, x_scale, x_zero_point = quantise_to_range(x)
    sums = level_matmul(x_levels, levels, x_zero_point, zero_points)
    return rescale(sums, x_scale, scales, x.dtype)


class _StraightThrough(torch.autograd.Function):
    """Has the gradient of the product with unrounded activations, and keeps no float weight."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, levels: Tensor, scales: Tensor, zeros: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(levels, scales, zeros)
        return _product(x, levels, scales, zeros)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return grad @ dequantise(*ctx.saved_tensors).to(grad.dtype).t(), None, None, None


def dynamic_linear(x: Tensor, levels: Tensor, scales: Tensor, zero_points: Tensor | None) -> Tensor:
    """`x @ weight`, for a matrix of levels with a scale for all of it or for each column."""
    if not torch.jit.is_scripting():
        if opaque.is_writing_onnx() and x.dtype == scales.dtype == torch.float32:
            name, shape = f"{MICROSOFT}::DynamicQuantizeMatMul", [*x.shape[:-1], levels.size(1)]
            inputs = x, levels, scales, zero_points
            return torch.onnx.ops.symbolic(name, inputs, dtype=x.dtype, shape=shape, version=1)
        if c_kernels.needs_gradient(x) and c_kernels.may_be_opaque():
            return _StraightThrough.apply(x, levels, scales, zero_points)
    y = _product(x, levels, scales, zero_points)
    if not (torch.is_grad_enabled() and x.requires_grad):
        return y
    carrier = x @ dequantise(levels, scales, zero_points).to(x.dtype)
    return y - (carrier.detach() - carrier)
