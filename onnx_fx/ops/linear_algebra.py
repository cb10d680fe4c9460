"""Products of matrices, and determinants."""

import torch
from torch import Tensor

from onnx_fx.ops.guards import guard_or_false
from onnx_fx.ops.registry import ignores, op
from onnx_fx.ops.widening import is_wide_unsigned, precise, restored, widened


def _digits(x: Tensor) -> list[Tensor]:
    """Groups of 11 bits, the lowest first. float64 holds any sum of 2**31 products of two."""
    wide = x.long()
    return [((wide >> shift) & 2047).double() for shift in range(0, 8 * x.element_size(), 11)]


def _product_in_floats(a: Tensor, b: Tensor, equation: str | None = None) -> Tensor:
    """An exact product of integers, which wraps, for devices that multiply only floats."""
    left, right = _digits(a), _digits(b)
    terms: list[Tensor] = []
    for i in range(len(left)):
        for j in range(len(left) - i):
            x, y = left[i], right[j]
            term = x @ y if equation is None else torch.einsum(equation, [x, y])
            terms.append(term.long() << (11 * (i + j)))
    return torch.stack(terms).sum(0).to(a.dtype)


@op("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if not a.is_cpu and not a.is_floating_point():
        return _product_in_floats(a, b)
    return (a.long() @ b.long()).to(a.dtype) if is_wide_unsigned(a) else a @ b


@op("Gemm")
@ignores("broadcast")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: bool = False,
    trans_b: bool = False,
) -> Tensor:
    """As in onnxruntime, a vector is one row. Squeeze without axes makes one of a batch of 1."""
    rows = a.unsqueeze(0) if a.dim() == 1 else a
    return gemm_of_any_rank(rows, b, c, alpha, beta, trans_a, trans_b)


@op("Gemm", since=29)
def gemm_of_any_rank(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: bool = False,
    trans_b: bool = False,
) -> Tensor:
    if trans_a and a.dim() > 1:
        a = a.transpose(-1, -2)
    if trans_b:
        b = b.t()
    if not a.is_floating_point():
        return _integer_gemm(a, b, c, alpha, beta)
    if c is not None and a.dim() == 2 and alpha != 0.0:
        return torch.addmm(c, a, b, beta=beta, alpha=alpha)
    result = a @ b if alpha == 1.0 else alpha * (a @ b)
    return result if c is None or beta == 0.0 else torch.add(result, c, alpha=beta)


def _integer_gemm(a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float) -> Tensor:
    product = matmul(a, b)
    bias = torch.zeros_like(product) if c is None else c
    if alpha == int(alpha) and beta == int(beta):  # float64 would round large integers
        return restored(int(alpha) * widened(product) + int(beta) * widened(bias), a)
    return restored(alpha * product.double() + beta * bias.double(), a)


@op("Einsum", since=12)
def einsum(inputs: list[Tensor], equation: str) -> Tensor:
    if inputs[0].is_floating_point():
        return torch.einsum(equation, inputs)
    first = inputs[0]
    if not first.is_cpu and len(inputs) == 2:
        return _product_in_floats(first, inputs[1], equation)
    # torch widens the operands that it sums, and then refuses the mixed types.
    operands = [operand.long() for operand in inputs]
    if not first.is_cpu and len(inputs) > 2:
        return torch.einsum(equation, [x.cpu() for x in operands]).to(first.device, first.dtype)
    return restored(torch.einsum(equation, operands), first)


@op("Det", since=11)
def det(x: Tensor) -> Tensor:
    return restored(torch.linalg.det(precise(x)), x)


@op("GroupedMatMul", since=29)
def grouped_matmul(
    input: Tensor,
    weights: Tensor,
    group_indices: Tensor,
    bias: Tensor | None = None,
    trans_b: bool = False,
) -> Tensor:
    if trans_b:
        weights = weights.transpose(1, 2)
    rows, selections = group_indices.size(0), group_indices.size(1)
    groups = group_indices.long()
    shape = [rows, selections, weights.size(2)]
    if guard_or_false(rows * selections <= weights.size(0)):
        picked = weights.index_select(0, groups.flatten()).unflatten(0, [rows, selections])
        result = torch.einsum("mk,mskn->msn", [input, picked])
    else:
        # A copy of its matrix for each row would outgrow the products with all groups.
        products = torch.einsum("mk,gkn->mgn", [input, weights])
        result = products.gather(1, groups.unsqueeze(2).expand(shape))
    if bias is None:
        return result
    return result + bias.index_select(0, groups.flatten()).reshape(shape)
