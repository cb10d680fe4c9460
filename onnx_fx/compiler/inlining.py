"""A model of blocks as the one graph that it would be without them."""

import operator
from typing import Any

from torch import fx, nn

from onnx_fx._torch.modules import has_hooks
from onnx_fx.loops.interpreting import fetching_from

# For the path of each block that is called, what `identity_of` said of it.
Blocks = dict[str, str | None]


def runs_its_graph(module: Any) -> bool:
    """Whether a call of a module that fx generated does just what its graph says."""
    kind = type(module)
    return kind.forward is getattr(kind, "_generated_forward", None) and not has_hooks(module)


def identity_of(block: Any) -> str | None:
    """None for what must be called as it is."""
    return block._digest if runs_its_graph(block) and hasattr(block, "_forms") else None


class _Inliner:
    def __init__(self, root: nn.Module) -> None:
        self.fetch, self.graph = fetching_from(root), fx.Graph()
        self.blocks: Blocks = {}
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
        target = f"{prefix}{node.target}" if node.op in ("call_module", "get_attr") else node.target
        if node.op == "call_module" and (graph := self._graph_of(str(target), args, kwargs)):
            return self.write(graph, f"{target}.", args)
        key = (
            repr((node.meta["copy_of"], node.target, args, kwargs))
            if "copy_of" in node.meta
            else ""
        )
        if key in self._repeated:
            return self._repeated[key]
        copy = self.graph.create_node(
            node.op, target, args, kwargs, f"value_{len(self.graph.nodes)}"
        )
        copy.meta = node.meta
        if key:
            self._repeated[key] = copy
        return copy

    def _graph_of(self, path: str, args: Any, kwargs: Any) -> fx.Graph | None:
        if not hasattr(type(block := self.fetch(path)), "_forms"):
            return None
        self.blocks[path] = identity_of(block)
        if self.blocks[path] is None or not set(kwargs) <= {"form"}:
            return None
        graph: fx.Graph = block._forms()[kwargs.get("form", 0)].graph
        return graph if len(graph.find_nodes(op="placeholder")) == len(args) else None


def inlined(root: fx.GraphModule) -> tuple[fx.Graph, Blocks]:
    """A copy of the model's graph without calls of blocks. It keeps no module alive."""
    inliner = _Inliner(root)
    inliner.graph.output(inliner.write(root.graph, "", ()))
    return inliner.graph, inliner.blocks
