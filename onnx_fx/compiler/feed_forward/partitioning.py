"""Partition a graph into short functions, and one that calls them in turn.

At each graph break dynamo rewrites the whole function that it is in, so one long function with many
breaks takes quadratic time. Without breaks it inlines the partitions, and they leave no trace.
"""

import itertools
import operator
from collections.abc import Iterator

import torch
from torch import fx

from onnx_fx.common.frames import eager_frame
from onnx_fx.common.subgraphs import Copier, Function, inputs_of, outputs_of
from onnx_fx.compiler.feed_forward import calls
from onnx_fx.compiler.feed_forward.functions import BREAKS
from onnx_fx.ops import convolution, linear_algebra

MAX_PARTITION_NODES = 200

_HEAVY = {
    *("__call__", calls.attend, calls.conv_transpose, calls.linear_of_one_hot, torch.matmul),
    *(linear_algebra.gemm, linear_algebra.gemm_of_any_rank),
    *(linear_algebra.einsum, convolution.conv, convolution.conv_transpose),
}


def _is_heavy(node: fx.Node) -> bool:
    return node.target in _HEAVY or "chain" in node.meta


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


def partitioned(graph: fx.Graph) -> Function:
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
