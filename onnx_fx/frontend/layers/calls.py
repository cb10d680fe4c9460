"""Where in the file each layer is called, so that `export` can put another layer there.

A call is plain data, because pickles keep it:

- `place`: that of the node that the layer was found at.
- `inputs`, `outputs`: for each of the file's values at the call's edge, its name, element type and
  rank. An omitted input is None, and so is a type or a rank that is not known.
- `nodes`: the Layer node and the steps around it, each as its domain, its operator, its operands,
  its number of outputs and its attributes.
- `results`: the operands that become the outputs.

An operand is a position among the inputs and then the nodes' outputs, a list of integers, the name
of another value of the file, or None.
"""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnx_fx.common import graphs
from onnx_fx.frontend.layers.matching import Match, rank_of

Call = dict[str, Any]


def _edge(value: ir.Value | None) -> tuple[str | None, int | None, int | None] | None:
    if value is None:
        return None
    return value.name, int(value.dtype) if value.dtype else None, rank_of(value)


def describe_call(match: Match, nodes: Sequence[ir.Node], results: Sequence[ir.Value]) -> Call:
    """`nodes` compute `results` in place of the match's outputs."""
    values = [*match.inputs, *(value for node in nodes for value in node.outputs)]

    def operand(value: ir.Value | None) -> int | list[int] | str | None:
        if value is None or value in values:
            return None if value is None else values.index(value)
        stored = value.const_value
        is_list = (
            stored is not None and stored.dtype == ir.DataType.INT64 and len(stored.shape) == 1
        )
        return stored.numpy().tolist() if stored is not None and is_list else value.name

    return {
        "place": graphs.place(match.node),
        "inputs": list(map(_edge, match.inputs)),
        "outputs": list(map(_edge, match.outputs)),
        "nodes": [
            (
                node.domain,
                node.op_type,
                list(map(operand, node.inputs)),
                len(node.outputs),
                {name: attribute.value for name, attribute in node.attributes.items()},
            )
            for node in nodes
        ],
        "results": list(map(operand, results)),
    }


def calls_by_layer(graph: ir.Graph) -> dict[str, list[Call]]:
    """The calls that the graph makes, by the layer's path."""
    found: dict[str, list[Call]] = {}
    for node in graphs.all_nodes(graph):
        if node.domain == graphs.INTERNAL and "call" in node.meta:
            found.setdefault(node.attributes["path"].as_string(), []).append(node.meta["call"])
    return found
