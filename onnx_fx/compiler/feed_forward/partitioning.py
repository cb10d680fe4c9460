"""Partition a graph into short functions, and one that calls them in turn.

At each graph break dynamo rewrites the whole function that it is in, so one long function with many
breaks takes quadratic time. Without breaks it inlines the partitions, and they leave no trace.
"""

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from onnx_fx._torch.modules import function_of
from onnx_fx.compiler.feed_forward import calls
from onnx_fx.frames import eager_frame
from onnx_fx.ops import convolution, creation, indexing, linear_algebra, sizes, sorting, suppression

MAX_PARTITION_NODES = 200

# Their results are Python values read from a tensor, or have sizes that depend on values.
_BREAKS = {
    *(sizes.read_bool, sizes.read_float, sizes.read_floats, sizes.read_int, sizes.read_ints),
    *(indexing.non_zero, indexing.compress, creation.range_, sorting.unique),
    suppression.non_max_suppression,
}
_HEAVY = {
    *(calls.call_layer, calls.call_on_one_hot, calls.matmul, torch.matmul),
    *(linear_algebra.gemm, linear_algebra.einsum, convolution.conv, convolution.conv_transpose),
}


def _is_heavy(node: fx.Node) -> bool:
    return node.op == "call_module" or node.target in _HEAVY


def _stretches(nodes: list[fx.Node]) -> Iterator[tuple[list[fx.Node], bool]]:
    """Runs of nodes, and whether each stays out of the compiler unless it may not break the graph.

    Those are the breaks, with any light work between two of them, which would not repay a compile.
    """
    untraced = [node.target in _BREAKS for node in nodes]
    for first, last in itertools.pairwise([i for i, breaks in enumerate(untraced) if breaks]):
        if not any(map(_is_heavy, nodes[first:last])):
            untraced[first:last] = [True] * (last - first)
    for is_untraced, pairs in itertools.groupby(zip(nodes, untraced), key=lambda pair: pair[1]):
        run = [node for node, _ in pairs]
        size = len(run) if is_untraced else MAX_PARTITION_NODES
        yield from ((run[i : i + size], is_untraced) for i in range(0, len(run), size))


def _function(graph: fx.Graph) -> Callable[..., Any]:
    function = function_of(graph)
    function.__module__ = __name__  # fx names a function that it calls after its module
    return function


class _Copier:
    """Writes a function of the module. It reads attributes itself, just before it needs them."""

    def __init__(self, inputs: list[fx.Node]) -> None:
        self.graph = fx.Graph()
        self.module = self.graph.placeholder("self")
        self.copies = {node: self.graph.placeholder(f"value_{i}") for i, node in enumerate(inputs)}

    def copy(self, node: fx.Node) -> fx.Node:
        if node not in self.copies:
            self.copies[node] = self.graph.node_copy(node, self.copy)
        return self.copies[node]


def _partition(nodes: list[fx.Node]) -> tuple[Callable[..., Any], list[fx.Node], list[fx.Node]]:
    """The function, with the nodes that it takes and returns."""
    inside = set(nodes)
    read = dict.fromkeys(source for node in nodes for source in node.all_input_nodes)
    inputs = [node for node in read if node not in inside and node.op != "get_attr"]
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    copier = _Copier(inputs)
    for node in nodes:
        copier.copy(node)
    copier.graph.output(tuple(map(copier.copy, outputs)))
    return _function(copier.graph), inputs, outputs


def partitioned(graph: fx.Graph) -> Callable[..., Any]:
    """A function of the module and of all its inputs."""
    nodes = [node for node in graph.nodes if node.op.startswith("call_")]
    caller = _Copier(graph.find_nodes(op="placeholder"))
    for run, is_untraced in _stretches(nodes):
        function, inputs, outputs = _partition(run)
        args = caller.module, *map(caller.copy, inputs)
        results = caller.graph.call_function(
            eager_frame(function) if is_untraced else function, args
        )
        for position, node in enumerate(outputs):
            caller.copies[node] = caller.graph.call_function(operator.getitem, (results, position))
    returned = next((node.args[0] for node in graph.find_nodes(op="output")), None)
    caller.graph.output(fx.map_arg(returned, caller.copy))
    return _function(caller.graph)
