"""Cut a program into pieces that run one after the other, and hand on their values as tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from onnx_fx.engine.language import builder, graph, indices, scalars
from onnx_fx.engine.language.graph import Block, Formula, Node, Program, Value
from onnx_fx.engine.language.scalars import Expr

# What a tensor between two pieces holds: a value, a size that only a run tells, or a result.
Name = Value | Expr | graph.Output


class Piece(NamedTuple):
    block: Block
    inputs: dict[Name, tuple[Value, torch.dtype]]  # by their names in the whole program
    results: list[Name]  # those of the whole program come first


def storage_of(name: Name) -> torch.dtype:
    """The type of the tensor's elements."""
    if isinstance(name, graph.Output):
        return name.storage
    return scalars.I32 if name.dtype == scalars.BOOL else name.dtype


class _Borrower:
    """Gives a piece its own copy of each value from outside it, since passes change values."""

    def __init__(self, outside: set[Any], storages: dict[Value, torch.dtype]) -> None:
        self._outside, self._storages = outside, storages
        self._copies: dict[Any, Any] = {}
        self.inputs: dict[Name, tuple[Value, torch.dtype]] = {}
        self.first_nodes = Block()

    def _add(self, node: Node) -> None:
        with builder.writing(self.first_nodes):
            builder.add(node)

    def symbols(self, names: Any) -> None:
        symbols = [x for x in names if isinstance(x, Expr) and x in self._outside]
        for symbol in sorted(set(symbols) - {*self._copies}, key=lambda x: x.serial):
            self._copies[symbol] = source = Value((), scalars.I64)
            self.inputs[symbol] = source, scalars.I64
            self._add(graph.Let(formulas=[source.whole()], symbol=symbol))

    def _copy(self, value: Value) -> Value:
        """A view is made again. A map stands for an input, whose sizes pruning would not see."""
        self.symbols(sizes := scalars.symbols_of(*value.shape))
        copy = Value(value.shape, value.dtype, storage=self._storages.get(value))
        if value.node is not None and builder.is_view(value) and not value.is_copy:
            self.symbols(value.node.formula.expr.symbols)
            formula = Formula(value.shape, self.expr(value.node.formula.expr))
        else:
            self.inputs[value] = copy, self._storages.get(value, storage_of(value))
            if self._outside.isdisjoint(sizes):
                return copy
            formula, copy = copy.whole(), Value(value.shape, value.dtype)
        self._add(graph.Map(formulas=[formula], outputs=[copy]))
        return copy

    def value(self, value: Value) -> Value:
        if value in self._outside and value not in self._copies:
            self._copies[value] = self._copy(value)
        return self._copies.get(value, value)

    def expr(self, expr: Expr) -> Expr:
        def change(x: Expr) -> Expr | None:
            return scalars.make("load", x.dtype, x.args, self.value(x.data)) if x.loads else None

        return indices.transform(expr, change)


def _output(name: Any) -> graph.Output:
    formula = name.whole() if isinstance(name, Value) else Formula((), name)
    return graph.Output(formulas=[formula], storage=storage_of(name))


def cut(program: Program, groups: Sequence[list[Node]]) -> list[Piece]:
    """A piece for each group of the program's outermost nodes. The program is used up."""
    storages = dict(program.inputs)
    defined = [{x for node in nodes for x in graph.defined_by(node)} for nodes in groups]
    pieces: list[Piece] = []
    wanted: dict[Name, None] = {}
    for position in reversed(range(len(groups))):
        handed_on = [name for name in wanted if name in defined[position]]
        results = [node for node in groups[position] if isinstance(node, graph.Output)]
        block = Block([*groups[position], *map(_output, handed_on)])
        borrower = _Borrower(set(storages).union(*defined[:position]), storages)
        for node in block.nodes:
            borrower.symbols(graph.used_by(node))
        for node in graph.nodes_in(block):
            node.formulas = [Formula(x.shape, borrower.expr(x.expr)) for x in node.formulas]
            node.operands = list(map(borrower.value, node.operands))
            for inner in node.blocks:
                inner.results = list(map(borrower.value, inner.results))
        block.nodes[:0] = borrower.first_nodes.nodes
        wanted |= dict.fromkeys(borrower.inputs)
        pieces.insert(0, Piece(block, borrower.inputs, [*results, *handed_on]))
    return pieces
