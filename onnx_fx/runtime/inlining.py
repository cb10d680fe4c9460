"""A model of blocks as the one graph that it would be without them, for `torch.compile`.

Faster forms span several nodes, and a graph break inside nested calls splits every caller.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from onnx_fx._torch.modules import has_hooks
from onnx_fx.common.frames import eager_frame
from onnx_fx.common.graphs import INTERNAL
from onnx_fx.ops import registry
from onnx_fx.runtime.block import Block

# For each inlined module: the names that lead to it, and what `_identity` said of it.
Assumptions = tuple[tuple[tuple[str, ...], Any], ...]

# The operator that an activation was made from, with the options that it takes from the module.
_ACTIVATIONS: dict[type, tuple[str, str, tuple[str, ...]]] = {
    nn.GELU: (INTERNAL, "FusedGelu", ("approximate",)),
    nn.Hardswish: ("", "HardSwish", ()),
    nn.LeakyReLU: ("", "LeakyRelu", ("negative_slope",)),
    nn.ReLU: ("", "Relu", ()),
    nn.Sigmoid: ("", "Sigmoid", ()),
    nn.SiLU: (INTERNAL, "FusedSwish", ()),
    nn.Tanh: ("", "Tanh", ()),
}


def _options(activation: nn.Module) -> list[Any]:
    return [getattr(activation, name) for name in _ACTIVATIONS[type(activation)][2]]


def _function(activation: nn.Module | None) -> Callable[..., torch.Tensor] | None:
    domain, op_type, _ = _ACTIVATIONS.get(type(activation), ("", "", ()))
    versions = registry.BUILT_IN.get((domain, op_type))
    return versions[max(versions)] if versions else None


def _identity(module: nn.Module | None) -> Any:
    if isinstance(module, Block):
        return module._digest
    if module is not None and type(module) in _ACTIVATIONS:
        return [type(module).__name__, *_options(module)]
    return None


def _child(root: nn.Module, names: tuple[str, ...]) -> Any:
    """None if it is missing, as it may be while someone edits the module or unpickles it."""
    module: Any = root
    for name in names:
        module = getattr(module, "_modules", {}).get(name)
    return module


@eager_frame
def still_hold(root: nn.Module, assumptions: Assumptions) -> bool:
    """Whether nothing that was inlined has since been replaced, edited or given a hook."""
    for names, identity in assumptions:
        module = _child(root, names)
        if _identity(module) != identity or has_hooks(module):
            return False
    return True


class _Inliner:
    def __init__(self, root: nn.Module) -> None:
        self.root, self.graph = root, fx.Graph()
        self.assumptions: dict[tuple[str, ...], Any] = {}
        # The nodes that blocks repeat so as to share nothing, by `meta["copy_of"]` and arguments.
        self._repeated: dict[str, fx.Node] = {}

    def write(self, graph: fx.Graph, prefix: str, args: Any) -> Any:
        """Copy the graph of the module at `prefix`, and return its results."""
        copies: dict[fx.Node, Any] = dict(zip(graph.find_nodes(op="placeholder"), args))
        for node in graph.nodes:
            if node.op == "output":
                return fx.map_arg(node.args[0], copies.__getitem__)
            if node not in copies:
                copies[node] = self._node(node, prefix, copies)
        return None

    def _node(self, node: fx.Node, prefix: str, copies: dict[fx.Node, Any]) -> Any:
        args: Any
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        if node.target is operator.getitem and isinstance(args[0], tuple):
            return args[0][args[1]]
        if node.op == "call_module":
            results = self._call(f"{prefix}{node.target}", args, kwargs)
            if results is not None:
                return results
        key = (
            repr((node.meta["copy_of"], node.target, args, kwargs))
            if "copy_of" in node.meta
            else ""
        )
        if key in self._repeated:
            return self._repeated[key]
        copy = self.graph.node_copy(node, copies.__getitem__)
        if node.op in ("call_module", "get_attr"):
            copy.target = f"{prefix}{node.target}"
        if key:
            self._repeated[key] = copy
        return copy

    def _call(self, path: str, args: Any, kwargs: Any) -> Any:
        names = tuple(path.split("."))
        module = _child(self.root, names)
        if isinstance(module, Block) and "_digest" in vars(module) and set(kwargs) <= {"form"}:
            graph = module._forms()[kwargs.get("form", 0)].graph
            if len(graph.find_nodes(op="placeholder")) != len(args):
                return None
            self.assumptions[names] = _identity(module)
            return self.write(graph, f"{path}.", args)
        if (function := _function(module)) and len(args) == 1 and not kwargs:
            self.assumptions[names] = _identity(module)
            return self.graph.call_function(function, (*args, *_options(module)))
        return None


def inlined(root: fx.GraphModule) -> tuple[fx.Graph, Assumptions]:
    """The model's graph without calls of blocks, and what must hold for it to be right."""
    called = [
        _child(root, (*str(n.target).split("."),))
        for n in root.graph.nodes
        if n.op == "call_module"
    ]
    if not any(isinstance(module, Block) for module in called):
        return root.graph, ()
    inliner = _Inliner(root)
    inliner.graph.output(inliner.write(root.graph, "", ()))
    return inliner.graph, tuple(inliner.assumptions.items())
