"""Turn some nodes of an fx graph into a function of their own."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import fx

from onnx_fx._torch.modules import function_of

Function = Callable[..., Any]


def inputs_of(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    inside = set(nodes)
    read = dict.fromkeys(source for node in nodes for source in node.all_input_nodes)
    return [node for node in read if node not in inside]


def outputs_of(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    inside = set(nodes)
    return [node for node in nodes if not inside.issuperset(node.users)]


class Copier:
    """Writes a function. It takes the module first, and reads from it what is not an input."""

    def __init__(self, inputs: Iterable[fx.Node]) -> None:
        self.graph = fx.Graph()
        self.module = self.graph.placeholder("self")
        self.copies = {node: self.graph.placeholder(f"value_{i}") for i, node in enumerate(inputs)}

    def copy(self, node: fx.Node) -> fx.Node:
        if node not in self.copies:
            self.copies[node] = self.graph.node_copy(node, self.copy)
        return self.copies[node]

    def finish(self, nodes: Iterable[fx.Node], returned: Any) -> Function:
        for node in nodes:
            self.copy(node)
        self.graph.output(fx.map_arg(returned, self.copy))
        function = function_of(self.graph)
        function.__module__ = __name__  # fx names a function that it calls after its module
        return function
