"""Matrix products, each as one reduction."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnx_fx.engine.language import builder, graph
from onnx_fx.engine.language.graph import Value
from onnx_fx.engine.language.scalars import Expr, Size, apply
from onnx_fx.engine.lowering import creation, levels, tensors, views
from onnx_fx.engine.lowering.sizes import assume_equal
from onnx_fx.engine.lowering.tensors import RULES, TRACES, Staged, lowers, shortcut, stage

# With so few rows a product waits for its weights, so the part that ignores a loop's state should
# be a product of its own, which can run for many steps at once.
MAX_SPLIT_ROWS = 3


def sum_of_products(shape: Sequence[Size], depth: Size, factors: Callable[..., Any]) -> Value:
    def term(*index: Size) -> Expr:
        a, b = factors(*index)
        return apply("product" if a.dtype.is_floating_point else "mul", a, b)

    return builder.reduce("add", shape, depth, term)


def _parts(a: Value) -> list[Value]:
    """The blocks of columns that Concat made a matrix of."""
    source = builder.seen_through(a, graph.index_of(a.shape))
    node = graph.Formula(a.shape, source).copied and source.data.node
    is_short = isinstance(a.shape[-2], int) and a.shape[-2] <= MAX_SPLIT_ROWS
    if not (is_short and isinstance(node, graph.Concat) and node.axis == len(a.shape) - 1):
        return [a]
    return [formula.expr.data for formula in node.formulas] if a.is_static else [a]


def _product(a: Staged, b: Staged) -> Staged:
    """Of two matrices, or of stacks of them that broadcast. The result is not yet rounded."""
    if a.dtype != b.dtype or a.dtype == torch.bool:
        raise builder.Invalid("the operands of a product differ in type")
    shape = [*tensors.broadcast_shape(a.dims[:-2], b.dims[:-2]), a.dims[-2], b.dims[-1]]
    depth, parts = assume_equal(a.dims[-1], b.dims[-2]), _parts(a.value)
    if TRACES[-1].has_library and (exact := levels.product(a.value, b.value, shape)):
        return stage(exact)
    depths = [part.shape[-1] for part in parts] if len(parts) > 1 else [depth]

    def of_part(part: Value, first: Size, length: Size) -> Staged:
        def factors(*index: Size) -> tuple[Expr, Expr]:
            *batch, row, column, k = index
            left, right = [*batch, row, k], [*batch, first + k, column]
            return part.at(left[-a.dim() :]), b.value.at(right[-b.dim() :])

        return stage(sum_of_products(shape, length, factors))

    total, *others = map(of_part, parts, itertools.accumulate(depths, initial=0), depths)
    for other in others:
        total = RULES["add"](total, other)
    return total


@lowers("mm", "bmm")
def mm(a: Staged, b: Staged) -> Staged:
    if a.dim() != b.dim() or [n == 1 for n in a.dims[:-2]] != [n == 1 for n in b.dims[:-2]]:
        raise builder.Invalid("the operands of a product differ in their first axes")
    return creation.to_dtype(_product(a, b), a.dtype)


@lowers("addmm", "baddbmm")
def addmm(bias: Staged, a: Staged, b: Staged, beta: Any = 1, alpha: Any = 1) -> Staged:
    if bias.dtype != a.dtype:
        raise builder.Invalid("a bias differs in type from its product")
    total = _product(a, b)
    tensors.check_stretches(bias, total.dims)
    total = total if alpha == 1 else RULES["mul"](total, alpha)
    total = total if beta == 0 else RULES["add"](total, stage(bias.value), beta)
    return creation.to_dtype(total, a.dtype)


@lowers("mv")
def mv(a: Staged, b: Staged) -> Staged:
    return views.squeeze(mm(a, views.unsqueeze(b, 1)), 1)


@lowers("dot")
def dot(a: Staged, b: Staged) -> Staged:
    return views.squeeze(mv(views.unsqueeze(a, 0), b), 0)


@shortcut(torch.matmul, Tensor.matmul, Tensor.__matmul__)
def matmul(a: Staged, b: Staged) -> Staged | None:
    return creation.to_dtype(_product(a, b), a.dtype) if min(a.dim(), b.dim()) >= 2 else None


@shortcut(functional.linear)
def linear(x: Staged, weight: Staged, bias: Staged | None = None) -> Staged | None:
    if x.dim() < 2 or weight.dim() != 2:
        return None
    weight = views.transpose(weight)
    return matmul(x, weight) if bias is None else addmm(bias, x, weight)
