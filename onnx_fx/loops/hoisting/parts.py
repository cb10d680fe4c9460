"""Cut parts out of a body's graph."""

from collections.abc import Container, Sequence
from typing import Any

from torch import fx


def ancestors(outputs: Sequence[Any], known: Container[fx.Node]) -> set[fx.Node]:
    """The nodes that the outputs need, back to and including the known ones."""
    found: set[fx.Node] = set()
    pending = [output for output in outputs if isinstance(output, fx.Node)]
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending.extend([] if node in known else node.all_input_nodes)
    return found


def cut(body: fx.GraphModule, inputs: Sequence[fx.Node], outputs: Sequence[Any]) -> fx.GraphModule:
    """A module that computes a tuple of these outputs from these inputs."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    needed = ancestors(outputs, copies)
    for node in body.graph.nodes:
        if node in needed and node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(fx.map_arg(tuple(outputs), copies.__getitem__))
    return fx.GraphModule(body, graph)
