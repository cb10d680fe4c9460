"""Split a body into what runs once, what runs for many steps at once, and the core that remains."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from onnx_fx.compiler.hoisting.kinds import Kind, Kinds, holds_tensor
from onnx_fx.compiler.hoisting.parts import Part, ancestors, cut
from onnx_fx.compiler.hoisting.recurrences import recognise
from onnx_fx.compiler.hoisting.row_writes import write_in_place
from onnx_fx.ops import linear_algebra

_PRODUCTS = (torch.matmul, linear_algebra.matmul, linear_algebra.gemm, linear_algebra.einsum)


class Signature(NamedTuple):
    """How a body's parameters divide up."""

    states: int
    scanned: int
    counted: bool  # there is a trip count


class Solved(NamedTuple):
    """A state that needs no loop."""

    state: fx.Node
    update: fx.Node
    form: Callable[..., Tensor]
    operands: Part


def _is_product(node: fx.Node) -> bool:
    return node.target in _PRODUCTS or node.target == "__call__"


def _is_value(node: fx.Node) -> bool:
    """Containers of tensors are rebuilt where they are used, since a list may then be changed."""
    return node.op == "placeholder" or node.meta.get("python_type") not in (list[Tensor], tuple)


class Schedule:
    """With `only_products`, cheap work on rows stays in the core, for a compiler to fuse."""

    def __init__(
        self, body: fx.GraphModule, signature: Signature, solve: bool, only_products: bool
    ) -> None:
        self._body = body
        self.step, *inputs = body.graph.find_nodes(op="placeholder")
        outputs: Any = body.graph.output_node().args[0]
        go_on, *results = outputs
        count = signature.states
        self.states, inputs = inputs[:count], inputs[count:]
        self.scanned, self.captured = inputs[: signature.scanned], inputs[signature.scanned :]
        self.rows: list[Any] = results[count:]
        self.batches = signature.counted and go_on is True
        given = dict.fromkeys([self.step, *self.states], Kind.STATE)
        given |= dict.fromkeys(self.scanned, Kind.ROW)
        given |= dict.fromkeys(self.captured, Kind.INVARIANT)
        self._kinds = kinds = Kinds(body.graph, given, self.batches)
        self._invariants = {n for n in body.graph.nodes if not kinds[n] and _is_value(n)}
        self._batched = {*self.scanned, *kinds.reads}
        self._wanted: set[fx.Node] = set()

        updates = dict(zip(self.states, results))
        self.solved: list[Solved] = []
        while solve and self.batches and self._solve_one(updates):
            kinds.update()
        self.open_states = list(updates)

        hoisted = {n for n in body.graph.nodes if kinds[n] is Kind.ROW and holds_tensor(n)}
        if only_products:
            hoisted &= ancestors([node for node in hoisted if _is_product(node)], self._batched)
        hoisted |= self._batched
        self.open_rows = [i for i, row in enumerate(self.rows) if row not in hoisted]
        self.core: Part | None = None
        if updates or self.open_rows or not self.batches:
            ends = [go_on, *updates.values(), *(self.rows[i] for i in self.open_rows)]
            self.core = self._cut([self.step, *updates], hoisted, ends)
            self.owned = write_in_place(self.core.module, len(updates))

        wanted = [*(self.core.inputs if self.core else []), *self.rows]
        wanted = [node for node in wanted if node in hoisted]
        wanted = [*wanted, *(solved.update for solved in self.solved)]
        ends = [node for node in dict.fromkeys(wanted) if node not in self._batched]
        self.batch = self._cut([], self._batched, ends)
        sized = ancestors(
            [*ends, *(n for s in self.solved for n in s.operands.outputs)], self._invariants
        )
        sized = {node for node in sized if kinds[node] is Kind.ROW and holds_tensor(node)}
        self.probe = self._cut([], self._batched, self._in_order(sized - self._batched))

        self._wanted.update(wanted)
        self.reads = {node: read for node, read in kinds.reads.items() if node in self._wanted}
        once = self._wanted & self._invariants - set(self.captured)
        once.update(node for read in self.reads.values() for node in (read.source, read.index))
        self.prelude = cut(body, [self.step, *self.captured], self._in_order(once))

    def is_batched(self, node: fx.Node) -> bool:
        return self._kinds[node] is Kind.ROW

    def _in_order(self, nodes: set[fx.Node]) -> list[fx.Node]:
        return [node for node in self._body.graph.nodes if node in nodes]

    def _cut(self, first: list[fx.Node], batched: set[fx.Node], outputs: list[Any]) -> Part:
        """A part that takes `first`, then the rows that it needs, then the invariants."""
        needed = ancestors(outputs, batched | self._invariants)
        inputs = self._in_order(needed & batched) + self._in_order(needed & self._invariants)
        self._wanted.update(inputs)
        return cut(self._body, first + inputs, outputs)

    def _solve_one(self, updates: dict[fx.Node, Any]) -> bool:
        for state, update in updates.items():
            if recurrence := recognise(state, update, self._kinds):
                operands = self._cut([], self._batched, recurrence.operands)
                self.solved.append(Solved(state, updates.pop(state), recurrence.form, operands))
                self._kinds.given[state] = Kind.ROW
                self._batched.add(state)
                return True
        return False
