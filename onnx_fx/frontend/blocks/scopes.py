"""The blocks that each node is in, outermost first, by their paths in the module tree."""

import functools
import re
from collections import Counter, defaultdict
from typing import NamedTuple

import onnx_ir as ir
from torch import Tensor, fx, nn

from onnx_fx.common import graphs
from onnx_fx.frontend.conversion.axes import declared_axes
from onnx_fx.frontend.layers import naming
from onnx_fx.frontend.layers.naming import Path
from onnx_fx.runtime.containers import Container

Scope = tuple[Path, ...]
Scopes = dict[fx.Node, Scope]

# The TorchScript exporter calls the second call of `relu` this.
_REPEAT = re.compile(r"(.+)_\d+")
_ROUNDING = ("QuantizeLinear", "DequantizeLinear")


class Recorded(NamedTuple):
    """What the file says, noted before any rewrite."""

    # By the node's place. A node of which the file says nothing is missing.
    scopes: dict[str, Scope]
    # The scopes whose last part may have the number of a repeated call.
    numbered: set[Path]
    # By the value's name: the names of its axes, where an exporter has proved them.
    axes: dict[str, tuple[str | None, ...]]


def record(graph: ir.Graph) -> Recorded:
    found = Recorded({}, set(), {value.name or "": declared_axes(value) for value in graph.inputs})
    for node in graphs.all_nodes(graph):
        if (scope := naming.enclosing_modules(node)) is not None:
            found.scopes[graphs.place(node)] = scope
            found.numbered.update(scope[-1:] if (node.name or "").startswith("/") else ())
        elif node.op_type in _ROUNDING:
            # A block's result is rounded in it, since a quantiser folds its last Relu into that.
            maker = x.producer() if (x := node.inputs[0]) else None
            if maker and (scope := found.scopes.get(graphs.place(maker))) is not None:
                found.scopes[graphs.place(node)] = scope
        # Other tools' names cannot be trusted: scripts relabel every first axis as the batch.
        if naming.has_dynamo_scope(node) and node.graph is graph:
            found.axes.update({value.name or "": declared_axes(value) for value in node.outputs})
    return found


def shared_depth(a: Scope, b: Scope) -> int:
    """How many blocks enclose both."""
    return next((i for i, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))


def _shared(scopes: list[Scope]) -> Scope:
    """The blocks that enclose all of them."""
    return scopes[0][: min(shared_depth(scopes[0], scope) for scope in scopes)]


def _positions(scope: Path, path: Path) -> list[int] | None:
    """Where the scope's parts lie in the path, which may have more of them."""
    if path[: len(scope)] == scope:
        return list(range(len(scope)))
    found, end = [], len(path)
    for part in reversed(scope):
        end = next((i for i in reversed(range(end)) if path[i] == part), -1)
        if end < 0:
            return None
        found.append(end)
    return found[::-1]


class _Tree:
    """Finds scopes in the module tree.

    A scope names only the modules that were called. So after `self.model.decoder(x)` it is
    `decoder`, while the weights are below `model.decoder`.
    """

    def __init__(self, root: nn.Module, graph: fx.Graph, recorded: Recorded) -> None:
        self._root, self._numbered = root, recorded.numbered
        self._known = {path for scope in recorded.scopes.values() for path in scope}
        self._votes: dict[Path, Counter[Path]] = defaultdict(Counter)
        self._found: dict[Scope, Scope] = {}
        for node in graph.nodes:
            scope = recorded.scopes.get(node.meta.get("onnx_node", ""))
            members = [n for n in node.all_input_nodes if n.op == "get_attr"]
            for member in [*members, *[node] * (node.op == "call_module")] if scope else ():
                self._vote(scope or (), tuple(str(member.target).split(".")))

    def _vote(self, scope: Scope, member: Path) -> None:
        positions = _positions(scope[-1], member)
        for path in scope if positions else ():
            if positions and path == scope[-1][: len(path)]:
                self._votes[path][member[: positions[len(path) - 1] + 1]] += 1

    def is_free(self, path: Path) -> bool:
        """Whether the tree has no layer or tensor at the path, or below it."""
        return functools.reduce(lambda m, part: getattr(m, part, None), path, self._root) is None  # type: ignore[arg-type, return-value]

    def _can_be_block(self, path: Path) -> bool:
        """Whether the path is free or has a container, and lies below no layer or tensor."""
        module: nn.Module | None = self._root
        for part in path:
            if not hasattr(module, part):
                return True
            module = getattr(module, part)
            if not isinstance(module, Container):
                return False
        return True

    def _first_call(self, path: Path) -> Path:
        repeat = _REPEAT.fullmatch(path[-1])
        if repeat is None or path not in self._numbered or path in self._votes:
            return path
        first = (*path[:-1], repeat[1])
        return first if first in self._known else path

    def blocks(self, scope: Scope) -> Scope:
        if scope not in self._found:
            paths: list[Path] = []
            outer: tuple[Path, Path] = (), ()
            for named in map(self._first_call, scope):
                if named in self._votes:
                    path = self._votes[named].most_common(1)[0][0]
                else:
                    is_inside = named[: len(outer[0])] == outer[0]
                    path = (*outer[1], *named[len(outer[0]) :]) if is_inside else named
                # One activation may serve a whole model. Each block gets one of its own.
                if path[: len(outer[1])] != outer[1] and self.is_free(path):
                    path = (*outer[1], path[-1])
                outer = named, path
                paths.append(path)
            self._found[scope] = tuple(filter(self._can_be_block, dict.fromkeys(paths)))
        return self._found[scope]


def _fill_in(graph: fx.Graph, scopes: Scopes, blocks: set[Path]) -> None:
    """Put a node that an optimiser made into the innermost block around its neighbours."""
    unknown = [node for node in graph.nodes if node not in scopes and node.op != "get_attr"]
    before: Scopes = {}
    for node in unknown:
        sources = [n for n in node.all_input_nodes if n in scopes or n in before]
        if sources:
            latest = max(sources)
            before[node] = scopes[latest] if latest in scopes else before[latest]
    for node in reversed(unknown):
        path = tuple(str(node.target).split(".")) if node.op == "call_module" else ()
        around = [scopes[user] for user in node.users] + ([before[node]] if node in before else [])
        owners = tuple(path[:end] for end in range(len(path)) if path[:end] in blocks)
        scopes[node] = owners or _shared(around or [()])


def assign_scopes(root: nn.Module, graph: fx.Graph, recorded: Recorded) -> Scopes:
    """The scope of each node but for reads of attributes, which belong wherever they are needed."""
    tree = _Tree(root, graph, recorded)
    scopes: Scopes = {}
    for node in graph.nodes:
        named = recorded.scopes.get(node.meta.get("onnx_node", ""))
        if node.op in ("placeholder", "output") or node.meta.get("is_result"):
            scopes[node] = ()
        elif node.op != "get_attr" and named is not None:
            scope = scopes[node] = tree.blocks(named)
            # A convolution into which a norm was merged has that norm's scope.
            owner = (*str(node.target).split(".")[:-1],) if node.op == "call_module" else None
            if scope and scope[-1][:-1] == owner and tree.is_free(scope[-1]):
                scopes[node] = scope[:-1] if node.meta["python_type"] is Tensor else scope
    _fill_in(graph, scopes, {path for scope in scopes.values() for path in scope})
    return scopes
