"""Partition a graph into short functions, and one that calls them in turn.

At each graph break dynamo rewrites the whole function that it is in, so one long function with many
breaks takes quadratic time. Without breaks it inlines the partitions, and they leave no trace.
"""

import itertools
import operator
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import fx, nn

from onnx_fx._torch.lookup import constant_result
from onnx_fx.common.frames import eager_frame, not_a_frame
from onnx_fx.common.subgraphs import Copier, Function, inputs_of, outputs_of
from onnx_fx.ops import (
    compounds,
    convolution,
    creation,
    indexing,
    linear_algebra,
    sizes,
    sorting,
    suppression,
)

MAX_PARTITION_NODES = 200

# Their results are Python values read from a tensor, or have sizes that depend on values.
BREAKS = {
    *(sizes.read_bool, sizes.read_float, sizes.read_floats, sizes.read_int, sizes.read_ints),
    *(indexing.non_zero, indexing.compress, creation.range_, sorting.unique),
    suppression.non_max_suppression,
}
_HEAVY = {
    *(compounds.attend, torch.matmul, linear_algebra.gemm, linear_algebra.gemm_of_any_rank),
    *(linear_algebra.einsum, convolution.conv, convolution.conv_transpose),
}


def _is_heavy(node: fx.Node) -> bool:
    return node.op == "call_module" or node.target in _HEAVY


def _stretches(nodes: list[fx.Node]) -> Iterator[tuple[list[fx.Node], bool]]:
    """Runs of nodes, and whether each stays out of the compiler unless it may not break the graph.

    Those are the breaks, with any light work between two of them, which would not repay a compile.
    """
    untraced = [node.target in BREAKS for node in nodes]
    for first, last in itertools.pairwise([i for i, breaks in enumerate(untraced) if breaks]):
        if not any(map(_is_heavy, nodes[first:last])):
            untraced[first:last] = [True] * (last - first)
    for is_untraced, pairs in itertools.groupby(zip(nodes, untraced), key=lambda pair: pair[1]):
        run = [node for node, _ in pairs]
        size = len(run) if is_untraced else MAX_PARTITION_NODES
        yield from ((run[i : i + size], is_untraced) for i in range(0, len(run), size))


def _partitioned(graph: fx.Graph) -> Function:
    """Return a function of the module and of all its inputs."""
    nodes = [node for node in graph.nodes if node.op.startswith("call_")]
    caller = Copier(graph.find_nodes(op="placeholder"))
    for run, is_untraced in _stretches(nodes):
        inputs, outputs = [x for x in inputs_of(run) if x.op != "get_attr"], outputs_of(run)
        function = Copier(inputs).finish(run, tuple(outputs))
        args = caller.module, *map(caller.copy, inputs)
        results = caller.graph.call_function(
            eager_frame(function) if is_untraced else function, args
        )
        for position, node in enumerate(outputs):
            caller.copies[node] = caller.graph.call_function(operator.getitem, (results, position))
    return caller.finish([], next((node.args[0] for node in graph.find_nodes(op="output")), None))


def forward_to_compile(graph: fx.Graph) -> Function:
    """The same function, which is derived when dynamo first asks for it."""
    derived = SimpleNamespace(function=None)

    @constant_result
    @eager_frame
    def derive() -> bool:
        derived.function = derived.function or _partitioned(graph)
        return True

    @not_a_frame
    def forward(self: nn.Module, *args: Any) -> Any:
        derive()
        return derived.function(self, *args)

    return forward
