"""Products of levels whose result is a float."""

import torch
from torch import Tensor

from onnx_fx.common.graphs import MICROSOFT
from onnx_fx.ops.quantisation.integer import rescale
from onnx_fx.ops.quantisation.linear import quantise_to_range, to_levels, with_gradient
from onnx_fx.ops.quantisation.products import level_matmul, like_product
from onnx_fx.ops.registry import fixed, op


@op("MatMulIntegerToFloat", MICROSOFT)
@fixed("a_scale", "b_scale")
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero_point: Tensor | None,
    b_zero_point: Tensor | None,
    bias: Tensor | None,
    output_dtype: torch.dtype,
) -> Tensor:
    sums = level_matmul(a, b, a_zero_point, b_zero_point)
    y = rescale(sums, like_product(a_scale, a, b), like_product(b_scale, a, b), output_dtype)
    return y if bias is None else y + like_product(bias, a, b)


@op("DynamicQuantizeMatMul", MICROSOFT)
@fixed("b_scale")
def dynamic_quantize_matmul(
    a: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    levels, scale, zero_point = quantise_to_range(a)
    if torch.is_grad_enabled() and a.requires_grad:
        levels = with_gradient(levels, a.float() / scale)
    return matmul_integer_to_float(
        levels, b, scale, b_scale, zero_point, b_zero_point, bias, a.dtype
    )


@op("QGemm", MICROSOFT)
@fixed("a_scale", "b_scale", "y_scale")
def q_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    c: Tensor | None,
    y_scale: Tensor | None,
    y_zero_point: Tensor | None,
    output_dtype: torch.dtype,
    alpha: float = 1.0,
    trans_a: bool = False,
    trans_b: bool = False,
) -> Tensor:
    """The result is a float if it has no scale."""
    a = torch.atleast_2d(a)
    a, b = a.t() if trans_a else a, b.t() if trans_b else b
    sums = level_matmul(a, b, a_zero_point, b_zero_point)
    if c is not None:
        sums = sums + c
    multiplier = alpha * a_scale.float() * b_scale.float()
    if y_scale is None:
        return rescale(sums, multiplier, None, output_dtype)
    return to_levels(sums.float() * (multiplier / y_scale), y_zero_point, a.dtype)
