"""Run a program as several kernels, with torch's products between them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onnx_fx.engine.language import graph, indices
from onnx_fx.engine.language.graph import Program
from onnx_fx.engine.language.scalars import Expr, Size
from onnx_fx.engine.passes.cutting import Name, Piece, cut, storage_of
from onnx_fx.engine.passes.phases import Product, find_products, phases_of
from onnx_fx.engine.passes.pruning import prune
from onnx_fx.engine.targets.interface import Executable, Launch

Compile = Callable[[Program, list[torch.dtype]], Executable]


def _evaluated(sizes: Any, numbers: dict[Expr, int]) -> Any:
    if isinstance(sizes, Size):
        return indices.evaluate(sizes, numbers.__getitem__)
    return [_evaluated(part, numbers) for part in sizes]


class _Multiplying:
    """One product, and the shape of each tensor that is to hold its result."""

    def __init__(self, product: Product, piece: Piece, numbers: list[Expr]) -> None:
        self._numbers = numbers
        results: list[Any] = piece.results
        shapes = [x.formula.shape if isinstance(x, graph.Output) else x.shape for x in results]
        self._sizes = product.left[1:], product.right[1:], *product[2:], shapes
        self._outputs = sum(isinstance(name, graph.Output) for name in piece.results)

    def bind(self, numbers: Sequence[int]) -> Launch:
        given = _evaluated(self._sizes, dict(zip(self._numbers, numbers)))
        *views, (batch, rows, columns, terms), made, order, shapes = given
        is_in_order, copies = order == sorted(order), range(1, self._outputs)

        def launch(tensors: Sequence[Tensor]) -> list[Tensor]:
            left, right = (
                x.detach().as_strided(shape, strides, x.storage_offset() + offset)
                for x, (shape, strides, offset) in zip(tensors, views)
            )
            left, right = left.reshape(batch, rows, terms), right.reshape(batch, columns, terms)
            # With `out`, autocast leaves the types alone.
            y = torch.bmm(left, right.mT, out=left.new_empty([batch, rows, columns]))
            y = y if is_in_order else y.view(made).permute(order).contiguous()
            return [
                (y.clone() if i in copies else y).view(s).detach() for i, s in enumerate(shapes)
            ]

        return launch


class _Phase(NamedTuple):
    run: Any  # an executable, or its launch
    reads: list[int]
    writes: list[int]


def _launch(phases: list[_Phase], results: range, inputs: Sequence[Tensor]) -> list[Tensor]:
    tensors = dict(enumerate(inputs))
    for run, reads, writes in phases:
        tensors.update(zip(writes, run([tensors[i] for i in reads])))
    return [tensors[i] for i in results]


class _Phased(NamedTuple):
    phases: list[_Phase]
    results: range

    def bind(self, numbers: Sequence[int]) -> Launch:
        bound = [phase._replace(run=phase.run.bind(numbers)) for phase in self.phases]
        return partial(_launch, bound, self.results)


def in_phases(program: Program, dtypes: list[torch.dtype], compile: Compile) -> Executable:
    """`compile` makes one kernel of a program that has been optimised."""
    outputs = [node for node in program.block.nodes if isinstance(node, graph.Output)]
    products = find_products(program)
    if len(groups := phases_of(program, products)) <= 1 and not products:
        return compile(program, dtypes)
    names: list[Name] = [*(value for value, _ in program.inputs), *outputs]
    types: dict[Name, torch.dtype] = dict(zip(outputs, dtypes))
    phases = []
    for group, piece in zip(groups, cut(program, groups)):
        names += [name for name in piece.results if name not in types]
        prune(piece.block)
        if product := products.get(group[0]):
            run: Any = _Multiplying(product, piece, program.numbers)
            reads: list[Name] = [product.left.source, product.right.source]
        elif piece.block.nodes:
            part = Program([*piece.inputs.values()], [*program.numbers], piece.block)
            run = compile(part, [types.get(name) or storage_of(name) for name in piece.results])
            reads = [*piece.inputs]
        else:
            continue
        phases.append(_Phase(run, *([*map(names.index, part)] for part in (reads, piece.results))))
    return _Phased(phases, range(len(program.inputs), len(program.inputs) + len(outputs)))
