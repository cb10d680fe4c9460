"""Give each block its own copy of what an exporter computed once for several.

Exporters merge equal nodes, so the first of 30 layers computes the batch size and unsqueezes the
rotary table for all. Cut as it is, that layer would return both, and the others would take them.
"""

import operator
from collections import defaultdict

from torch import Tensor, fx

from onnx_fx.frontend.blocks.dataflow import Dataflow, is_ambient, is_host, measured
from onnx_fx.frontend.blocks.scopes import Recorded, Scope, Scopes, shared_depth
from onnx_fx.frontend.conversion.scope import python_type
from onnx_fx.frontend.layers.naming import Path
from onnx_fx.ops import sizes


def _multiple(axis: str | None, name: str) -> int | None:
    """How many times the named size an axis such as `16*batch` has."""
    factor, _, rest = (axis or "").partition("*")
    return 1 if axis == name else int(factor) if rest == name and factor.isdecimal() else None


class _Unsharer:
    def __init__(self, graph: fx.Graph, scopes: Scopes, flow: Dataflow, recorded: Recorded) -> None:
        self._graph, self._scopes, self._flow = graph, scopes, flow
        self._nodes = [node for node in graph.nodes if not is_ambient(node)]
        self._members: dict[Path, list[fx.Node]] = defaultdict(list)
        for node in self._nodes:
            for path in scopes[node]:
                self._members[path].append(node)
        values = {node.meta.get("onnx_value"): node for node in self._nodes}
        self._axes = {
            node: recorded.axes[name] for name, node in values.items() if name in recorded.axes
        }
        self._trusted: set[str] = set()

    def _is_merged(self, node: fx.Node, reader: Scope) -> bool:
        """Whether a value that leaves its block for another one is no result of the authors'."""
        scope, flow = self._scopes[node], self._flow
        depth = shared_depth(scope, reader)
        if depth in (len(scope), len(reader)) or flow.heavy_depth[node] > depth:
            return False
        stays = any(shared_depth(scope, self._scopes[user]) > depth for user in node.users)
        return stays or (node not in flow.active and scope[depth] in flow.heavy_blocks)

    def _sees(self, scope: Scope, tensor: fx.Node) -> bool:
        """Whether the tensor is a variable of that block's `forward`, whatever sizes are read."""
        ends = [self._scopes[n] for n in (tensor, *tensor.users) if measured(n) is None]
        depth = len(scope)
        inner = {end[: depth + 1] for end in ends if end[:depth] == scope}
        is_passed = any(end[:depth] != scope for end in ends)
        return scope in inner or len(inner) + is_passed > 1

    def _copy(self, node: fx.Node, scope: Scope, before: fx.Node) -> fx.Node:
        with self._graph.inserting_before(before):
            copy = self._graph.node_copy(node)
        node.meta["copy_of"] = copy.meta["copy_of"] = node.name
        self._scopes[copy] = scope
        self._flow.copied(node, copy)
        return copy

    def _stand_in(self, size: fx.Node, scope: Scope, reader: fx.Node) -> fx.Node | None:
        """The size, read from a tensor that the block has and whose axis has the same name."""
        axes, axis = self._axes.get(size.all_input_nodes[0], ()), size.args[-1]
        name = axes[axis] if isinstance(axis, int) and -len(axes) <= axis < len(axes) else None
        if not name or not scope:
            return None
        read = (tensor for node in self._members[scope[-1]] for tensor in node.all_input_nodes)
        for tensor in (tensor for tensor in read if tensor < reader):
            for index, other in enumerate(self._axes.get(tensor, ())):
                if (factor := _multiple(other, name)) and self._sees(scope, tensor):
                    self._trusted.add(name)
                    found = self._copy(size, scope, reader)
                    found.args = tensor, index
                    if factor > 1:
                        whole, found = found, self._copy(size, scope, reader)
                        found.op, found.target = "call_function", operator.floordiv
                        found.args = whole, factor
                    return found
        return None

    def _size_for(self, size: fx.Node, tensor: fx.Node, reader: fx.Node) -> fx.Node:
        """Read a size in the innermost of the reader's blocks that can."""
        inner = self._scopes[reader]
        for scope in (inner[:end] for end in reversed(range(len(inner) + 1))):
            if (size, scope) in self._sizes:
                return self._sizes[size, scope]
            is_seen = self._sees(scope, tensor)
            found = (
                self._copy(size, scope, reader) if is_seen else self._stand_in(size, scope, reader)
            )
            if found is not None:
                return self._sizes.setdefault((size, scope), found)
        return size

    def _unshare(self, node: fx.Node) -> None:
        tensor, readers = measured(node), sorted(node.users)
        is_arithmetic = is_host(node) and all(map(is_host, node.all_input_nodes))
        copies: dict[Scope, fx.Node] = {}
        for reader in readers:
            scope = self._scopes[reader]
            if scope in copies:
                pass
            elif tensor is not None and not is_ambient(tensor):
                copies[scope] = self._size_for(node, tensor, reader)
            elif is_arithmetic or tensor is not None or self._is_merged(node, scope):
                copies[scope] = self._copy(node, scope, reader)
            else:
                copies[scope] = node
        for reader in readers:
            if (copy := copies[self._scopes[reader]]) is not node:
                reader.replace_input_with(node, copy)
        if readers and not node.users:
            self._graph.erase_node(node)

    def _check_inputs(self, name: str) -> None:
        """One size has stood in for another of this name, so the inputs must agree on it."""
        inputs = [x for x in self._graph.find_nodes(op="placeholder") if python_type(x) is Tensor]
        axes = [
            (x, i) for x in inputs for i, axis in enumerate(self._axes.get(x, ())) if axis == name
        ]
        if len(axes) < 2:
            return
        with self._graph.inserting_before(
            next(n for n in self._graph.nodes if n.op != "placeholder")
        ):
            read = [self._graph.call_method("size", pair) for pair in axes]
            check = self._graph.call_function(sizes.common_size, (read, name))
        for node in (*read, check):
            node.meta["python_type"], self._scopes[node] = int, ()

    def run(self) -> None:
        self._sizes: dict[tuple[fx.Node, Scope], fx.Node] = {}
        for node in reversed(self._nodes):
            if node.op.startswith("call"):
                self._unshare(node)
        for name in sorted(self._trusted):
            self._check_inputs(name)


def _move_to_first_use(graph: fx.Graph) -> None:
    """Put each copy just before what first needs it, so that equal blocks get equal graphs."""
    order: dict[fx.Node, None] = {}
    for node in [n for n in graph.nodes if not (n.users and (is_host(n) or "copy_of" in n.meta))]:
        pending = [node]
        while pending:
            missing = [source for source in pending[-1].all_input_nodes if source not in order]
            if missing:
                pending += reversed(missing)
            else:
                order.setdefault(pending.pop())
    *nodes, output = order
    for node in nodes:
        output.prepend(node)


def unshare(graph: fx.Graph, scopes: Scopes, flow: Dataflow, recorded: Recorded) -> None:
    """Edit the graph, and note the new nodes in `scopes` and `flow`."""
    _Unsharer(graph, scopes, flow, recorded).run()
    _move_to_first_use(graph)
