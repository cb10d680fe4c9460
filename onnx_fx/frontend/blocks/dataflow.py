"""What each node of the flat graph is computed from."""

import re
from collections.abc import Set

import torch
from torch import fx, nn

from onnx_fx.frontend.blocks.scopes import Scopes, shared_depth
from onnx_fx.frontend.conversion.scope import HOST_TYPES, python_type
from onnx_fx.frontend.layers.naming import Path
from onnx_fx.loops.purity import is_pure
from onnx_fx.ops import sizes

_WAVES = {torch.cos: "cos", torch.sin: "sin"}


def is_ambient(node: fx.Node) -> bool:
    """Whether the node reads an attribute, or its dtype or device, which any block can do."""
    is_of_attribute = node.target is getattr and getattr(node.args[0], "op", "") == "get_attr"
    return node.op == "get_attr" or is_of_attribute


def is_host(node: fx.Node) -> bool:
    return node.op.startswith("call") and python_type(node) in HOST_TYPES


def measured(node: fx.Node) -> fx.Node | None:
    """The tensor of which the node reads only sizes."""
    reads_sizes = node.target is sizes.shape or (node.op, node.target) == ("call_method", "size")
    return node.all_input_nodes[0] if reads_sizes else None


def stem(name: str) -> str:
    """The name without the numbers that kept it apart from those of other blocks."""
    return re.sub(r"_\d+(?=_|$)", "", name)


def _is_heavy(node: fx.Node, parameters: Set[str]) -> bool:
    """Whether the node calls a module, reads a parameter, or may not be repeated."""
    read = {source.target for source in node.all_input_nodes if source.op == "get_attr"}
    return node.op == "call_module" or not (is_pure(node) and read.isdisjoint(parameters))


class Dataflow:
    """Follows the heavy nodes, and the values that have a well-known role."""

    def __init__(self, root: nn.Module, graph: fx.Graph, scopes: Scopes) -> None:
        self.heavy: set[fx.Node] = set()
        self.heavy_blocks: set[Path] = set()
        # In how many of its blocks, counted from the outside, a node follows from a heavy one.
        self.heavy_depth: dict[fx.Node, int] = {}
        # The tensors that follow from a heavy node anywhere.
        self.active: set[fx.Node] = set()
        self._roles: dict[fx.Node, str] = {}
        parameters = {name for name, _ in root.named_parameters()}
        for node in (node for node in graph.nodes if not is_ambient(node)):
            if _is_heavy(node, parameters):
                self.heavy.add(node)
                self.heavy_blocks.update(scopes[node])
            self._follow(node, scopes)

    def _follow(self, node: fx.Node, scopes: Scopes) -> None:
        scope, sources = scopes[node], [n for n in node.all_input_nodes if not is_ambient(n)]
        depths = [min(self.heavy_depth[n], shared_depth(scope, scopes[n])) for n in sources]
        self.heavy_depth[node] = len(scope) if node in self.heavy else max(depths, default=0)
        if node in self.heavy or not (is_host(node) or self.active.isdisjoint(sources)):
            self.active.add(node)
        elif node.op == "placeholder" and "mask" in node.name:
            self._roles[node] = "mask"
        elif node.target in _WAVES:
            self._roles[node] = _WAVES[node.target]  # type: ignore[index]
        elif not is_host(node):
            roles = {self._roles[source] for source in sources if source in self._roles}
            self._roles.update(dict.fromkeys([node], *roles) if len(roles) == 1 else {})

    def copied(self, node: fx.Node, copy: fx.Node) -> None:
        self.active.update([copy] if node in self.active else [])
        self._roles.update({copy: self._roles[node]} if node in self._roles else {})

    def name(self, node: fx.Node) -> str:
        """A name for the value as an argument or a result of a block."""
        return (
            stem(node.name) if node.op == "placeholder" else self._roles.get(node, stem(node.name))
        )
