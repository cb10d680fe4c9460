"""What every stage does with an onnx_ir graph."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

# The domain of the nodes that our own stages add.
INTERNAL = "onnx_fx"
MICROSOFT = "com.microsoft"
CONTROL_FLOW = frozenset({"If", "Loop", "Scan", "SequenceMap"})


def bodies(node: ir.Node) -> Iterator[tuple[str, ir.Graph]]:
    """The graphs that a node holds, by attribute name."""
    for name, attribute in node.attributes.data.items():
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            yield name, attribute.value


def is_gradient(node: ir.Node) -> bool:
    """Whether this is a Gradient node, to which reading has given what it differentiates."""
    return (node.domain, node.op_type) == (INTERNAL, "Gradient") and "body" in node.attributes


def all_graphs(graph: ir.Graph) -> list[ir.Graph]:
    """The graph and every body in it, outer ones first."""
    found = [graph]
    for current in found:
        holders = (node for node in current if node.attributes.data)
        found.extend(body for node in holders for _, body in bodies(node))
    return found


def all_nodes(graph: ir.Graph) -> list[ir.Node]:
    """A snapshot of the nodes of a graph and of its bodies, so that a caller may edit them."""
    return [node for current in all_graphs(graph) for node in current]


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def constant(value: ir.Value | None) -> np.ndarray | None:
    """The array of an initializer. Reading has turned Constant nodes into initializers."""
    if value is None or value.const_value is None:
        return None
    return value.const_value.numpy()


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def expected_shape(value: ir.Value) -> ir.Shape | None:
    """The shape that the file leads one to expect. Unlike `value.shape`, it may be wrong."""
    expected = value.meta.get("expected_shape")
    return value.shape if expected is None else expected


def label(node: ir.Node) -> str:
    name = node.name or next((output.name for output in node.outputs if output.name), "")
    return f"{node.op_type} {name!r}"


def place(node: ir.Node) -> str:
    """Where the node is in the file: `Loop 'decode' > body > Add 'sum'`."""
    return node.meta.get("place") or label(node)


def drop_dead_nodes(graph: ir.Graph) -> None:
    dead = []
    for node in reversed(graph):
        if any(map(is_used, node.outputs)):
            for _, body in bodies(node):
                drop_dead_nodes(body)
            continue
        for _, body in bodies(node):
            body.outputs.clear()
            drop_dead_nodes(body)
        node.resize_inputs(0)
        dead.append(node)
    graph.remove(dead)  # at once, since each call goes through all the graph's outputs
    for name, value in list(graph.initializers.items()):
        if not is_used(value):
            del graph.initializers[name]
