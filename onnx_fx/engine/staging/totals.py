"""Add up the gradient of a captured tensor over the steps of a loop.

A weight's gradient at one step is a thin product. Its factors are collected instead, and multiplied
once, for all steps together.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from onnx_fx.engine.language import builder, graph, scalars
from onnx_fx.engine.language.graph import Formula, Value
from onnx_fx.engine.language.scalars import Expr, Size, apply
from onnx_fx.engine.lowering.tensors import Staged, stage
from onnx_fx.engine.staging import forms


def _as_product(value: Value, index: Sequence[Size], k: Any) -> tuple[Size, Expr] | None:
    """The length of the sum and its term `k(length)`, if the element is a sum of products."""
    if isinstance(value.node, graph.Reduce) and value.node.formula.expr.op == "product":
        length = value.node.formula.shape[-1]
        return length, value.node.formula.at([*index, k(length)])
    expr = value.node.formula.at(index) if isinstance(value.node, graph.Map) else None
    # A product of one term has been spelled out.
    is_single = expr is not None and expr.op == "fma" and expr.args[2].op == "const"
    return (1, apply("product", *expr.args[:2])) if expr is not None and is_single else None


def _summands(element: Expr) -> Iterator[Expr]:
    """The loads that add up to an element. Roundings to 16 bits on the way are dropped."""
    if element.op in ("add", "round_to"):
        for arg in element.args:
            yield from _summands(arg)
        return
    node = element.data.node if element.op == "load" else None
    if isinstance(node, graph.Map) and node.formula.expr.op in ("load", "add", "round_to"):
        yield from _summands(node.formula.at(list(map(scalars.as_size, element.args))))
    else:
        yield element


class Total:
    """The sum of the gradients of one tensor. For a 16-bit tensor it is kept in float32."""

    def __init__(self, like: Any) -> None:
        self._like: Staged = like
        self._serial = scalars.next_serial()
        self._is_reached = False
        self.factors: list[Staged] = []  # two for each product that the latest step left out

    def start(self) -> Staged:
        return stage(builder.full(self._like.dims, 0, self._like.value.dtype))

    def _factors_of(self, summand: Expr) -> list[Staged] | None:
        shape = self._like.dims
        if len(shape) != 2 or summand.op != "load" or 1 in shape:
            return None
        (row, column), k = graph.index_of(shape), lambda length: graph.index_of([*shape, length])[2]
        found = _as_product(summand.data, list(map(scalars.as_size, summand.args)), k)
        if found is None or not forms.is_older(found[0], self._serial):
            return None
        length, term = found
        # Where the factors are larger than their product, that is better added up at once.
        if graph.typical_count([length, sum(shape)]) > graph.typical_count(shape):
            return None
        for left, right in (term.args, term.args[::-1]):
            if column not in left.symbols and row not in right.symbols:
                a, b = Formula((*shape, length), left), Formula((*shape, length), right)
                rows = builder.map_([length, shape[0]], lambda k, i, a=a: a.at([i, 0, k]))
                columns = builder.map_([length, shape[1]], lambda k, j, b=b: b.at([0, j, k]))
                return [stage(rows), stage(columns)]
        return None

    def added(self, total: Staged, grad: Any) -> Tensor:
        """The total after a step with this gradient."""
        self.factors = []
        if grad is None:
            return total
        self._is_reached = True
        grad, rest = stage(grad.expand(total.shape).value), []
        for summand in _summands(grad.value.at(graph.index_of(total.dims))):
            if factors := self._factors_of(summand):
                self.factors += factors
            else:
                rest.append(Formula(total.dims, summand))
        if not self.factors:
            return total + grad
        for formula in rest:
            total = total + stage(builder.map_(total.dims, lambda *i, f=formula: f.at(i)))  # type: ignore[assignment]
        return total

    def finished(self, total: Tensor, collected: Iterator[Tensor]) -> Tensor | None:
        """The gradient, given the last total and the rows of `factors`."""
        for _ in self.factors[::2]:
            rows, columns = (next(collected).flatten(0, 1) for _ in range(2))
            total = torch.addmm(total, rows.t(), columns)
        return total.to(self._like.dtype) if self._is_reached else None
