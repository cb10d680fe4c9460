"""Cut a decoder's graph into the steps of a program, and the functions before and after it."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from onnx_fx.common.frames import eager_frame
from onnx_fx.common.subgraphs import Copier, inputs_of, outputs_of
from onnx_fx.fallbacks import Refused
from onnx_fx.ops import activations, caching, rearranging, shape
from onnx_fx.ops.microsoft import blocks, grouped_attention, normalisation
from onnx_fx.runtime.quantised import BlockQuantisedLinear

# These are always steps. The others are where they read a step's result.
_HEAVY = (
    blocks.matmul_n_bits,
    grouped_attention.group_query_attention,
    normalisation.simplified_layer_normalization,
    normalisation.skip_simplified_layer_normalization,
)
VIEWS = (operator.getitem, torch.reshape, shape.reshape, rearranging.split_, caching.last_tokens)
# The order is that of the instructions in program.c.
ELEMENTWISE = (operator.add, operator.mul, torch.sigmoid, activations.swish)


class Part(NamedTuple):
    """A function of the module and of the values at `positions`."""

    function: Callable[..., tuple[Any, ...]]
    positions: list[int]

    @eager_frame
    def picked(self, known: list[Any]) -> list[Any]:
        return [known[position] for position in self.positions]


class Cut(NamedTuple):
    """Positions count the graph's inputs, and then the results of each part in turn."""

    before: Part
    steps: list[fx.Node]
    inputs: list[fx.Node]
    operands: list[int]  # the positions of the inputs
    outputs: list[fx.Node]
    after: Part | None
    result: int | list[int]

    @eager_frame
    def returned(self, known: list[Any]) -> Any:
        if isinstance(self.result, int):
            return known[self.result]
        return tuple(map(known.__getitem__, self.result))


def _inputs(nodes: list[fx.Node]) -> list[fx.Node]:
    return [node for node in inputs_of(nodes) if node.op != "get_attr"]


def _part(nodes: list[fx.Node], known: list[fx.Node]) -> Part:
    inputs = _inputs(nodes)
    function = Copier(inputs).finish(nodes, tuple(outputs_of(nodes)))
    return Part(function, [known.index(node) for node in inputs])


def cut(root: nn.Module, graph: fx.Graph) -> Cut:
    before: list[fx.Node] = []
    steps: dict[fx.Node, None] = {}
    after: dict[fx.Node, None] = {}
    for node in (node for node in graph.nodes if node.op.startswith("call_")):
        layer = root.get_submodule(str(node.target)) if node.op == "call_module" else None
        is_heavy = node.target in _HEAVY or type(layer) is BlockQuantisedLinear
        follows = any(source in steps for source in node.all_input_nodes)
        # A product with a constant, such as the scale of an embedding, would have to broadcast.
        is_scaled = node.target is operator.mul and not all(x in steps for x in node.args)
        if any(source in after for source in node.all_input_nodes):
            if is_heavy:
                raise Refused(f"a program has no instruction for {next(iter(after)).name}")
            after[node] = None
        elif is_heavy or (follows and node.target in (*VIEWS, *ELEMENTWISE) and not is_scaled):
            steps[node] = None
        elif follows:
            after[node] = None
        else:
            before.append(node)
    known = graph.find_nodes(op="placeholder")
    first_part = _part(before, known)
    known = [*known, *outputs_of(before)]
    inputs, outputs = _inputs([*steps]), outputs_of([*steps])
    operands = [known.index(node) for node in inputs]
    known += outputs
    last_part = _part([*after], known) if after else None
    known += outputs_of([*after])
    returned = graph.output_node().args[0]
    listed: Any = returned if isinstance(returned, tuple) else [returned]
    if not set(listed) <= set(known):
        raise Refused("the graph returns a constant")
    result = [known.index(node) for node in listed]
    single = result if isinstance(returned, tuple) else result[0]
    return Cut(first_part, [*steps], inputs, operands, outputs, last_part, single)
