"""Sort a body's nodes by what they depend on."""

import operator
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from onnx_fx.ops import sequence
from onnx_fx.ops.traits import works_on_many_steps


class Kind(IntEnum):
    INVARIANT = 0  # the same at every step
    ROW = 1  # can be computed for many steps at once
    STATE = 2  # must wait for the step before


class Read(NamedTuple):
    """`source.select(axis, position)`, where the position advances by `stride` at each step."""

    source: fx.Node
    axis: int
    position: fx.Node
    stride: int


def holds_tensor(node: Any) -> bool:
    return isinstance(node, fx.Node) and node.meta.get("python_type") is Tensor


class Kinds:
    """The kind of each node. `batches` says that every step is sure to run."""

    def __init__(self, graph: fx.Graph, given: dict[fx.Node, Kind], batches: bool) -> None:
        self._graph = graph
        self._batches = batches
        self.given = given
        self.reads: dict[fx.Node, Read] = {}
        self._kinds: dict[fx.Node, Kind] = {}
        # Integers that are the step times a constant, plus an invariant.
        self._strides = {next(iter(graph.nodes)): 1}
        self.update()

    def __getitem__(self, value: Any) -> Kind:
        return self._kinds[value] if isinstance(value, fx.Node) else Kind.INVARIANT

    def update(self) -> None:
        for node in self._graph.nodes:
            self._kinds[node] = self.given[node] if node in self.given else self._kind(node)

    def _kind(self, node: fx.Node) -> Kind:
        # The call of a child is a nested loop or branch; a list that is changed is no value.
        if node.op in ("call_module", "output") or node.target is sequence.insert_in_place:
            return Kind.STATE
        if stride := self._stride(node):
            self._strides[node] = stride
        if self._batches and (read := self._read(node)):
            self.reads[node] = read
            return Kind.ROW
        kind = max(map(self.__getitem__, node.all_input_nodes), default=Kind.INVARIANT)
        return Kind.STATE if kind is Kind.ROW and not works_on_many_steps(node.target) else kind

    def _stride(self, node: fx.Node) -> int | None:
        if node.meta.get("python_type") is not int or not node.args:
            return None
        if any(self[arg] and arg not in self._strides for arg in node.all_input_nodes):
            return None
        strides = [self._strides.get(x, 0) if isinstance(x, fx.Node) else 0 for x in node.args]
        if node.target in (operator.add, operator.sub, operator.neg):
            return node.target(*strides)  # type: ignore[operator]
        factors = [arg for arg in node.args if isinstance(arg, int)]
        return sum(strides) * factors[0] if node.target is operator.mul and factors else None

    def _read(self, node: fx.Node) -> Read | None:
        source: Any
        if node.target is torch.select and not node.kwargs:
            source, axis, index = node.args
        elif node.target is sequence.at and not node.kwargs:
            (source, index), axis = node.args, 0
        else:
            return None
        if self[source] or not isinstance(axis, int) or not isinstance(index, fx.Node):
            return None
        return Read(source, axis, index, self._strides[index]) if index in self._strides else None
