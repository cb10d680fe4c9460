"""Write a graph for each call of each block."""

import operator
from collections import defaultdict
from typing import Any

from torch import Tensor, fx

from onnx_fx.common.identifiers import Identifiers, name_of_member
from onnx_fx.frontend.blocks import calls
from onnx_fx.frontend.blocks.assembly import Members, install
from onnx_fx.frontend.blocks.dataflow import Dataflow, is_ambient, is_host, stem
from onnx_fx.frontend.blocks.scopes import Scopes
from onnx_fx.frontend.conversion.scope import python_type
from onnx_fx.frontend.layers.naming import Path
from onnx_fx.frontend.origin.structure import fingerprint
from onnx_fx.runtime.module import OnnxModule


def _main_input(nodes: list[fx.Node], arguments: list[fx.Node], flow: Dataflow) -> list[fx.Node]:
    """The tensor that the block's first layer works on, if there is one."""
    inside, pending = set(nodes), [node for node in nodes if node in flow.heavy][:1]
    reached: set[fx.Node] = set()
    while pending:
        sources = {n for n in pending.pop().all_input_nodes if not is_host(n)} - reached
        reached |= sources
        pending += sources & inside
    tensors = [node for node in arguments if python_type(node) is Tensor]
    return sorted(tensors, key=lambda node: (node not in reached, node not in flow.active))[:1]


def _arguments(nodes: list[fx.Node], flow: Dataflow) -> list[fx.Node]:
    """What the nodes read from outside: first the main input, then other tensors, then sizes."""
    inside = set(nodes)
    read = dict.fromkeys(n for node in sorted(nodes, key=is_host) for n in node.all_input_nodes)
    found = sorted((n for n in read if n not in inside and not is_ambient(n)), key=is_host)
    return list(dict.fromkeys([*_main_input(nodes, found, flow), *found]))


def _results(nodes: list[fx.Node]) -> list[fx.Node]:
    """What others read of the nodes, with the main result before caches and sizes."""
    inside = set(nodes)

    def rank(node: fx.Node) -> tuple[bool, ...]:
        is_only_returned = all(user.op == "output" or user in inside for user in node.users)
        return python_type(node) is not Tensor, not inside.isdisjoint(node.users), is_only_returned

    return sorted((node for node in nodes if not inside.issuperset(node.users)), key=rank)


class _Writer:
    """Writes the graph of one call of the block at `path`."""

    def __init__(self, members: Members, flow: Dataflow, path: Path) -> None:
        self._flow = flow
        self.graph, self._members, self._path = fx.Graph(), members, path
        self._names = Identifiers()
        self._copies: dict[fx.Node, fx.Node] = {}

    def _add(
        self,
        like: fx.Node | None,
        name: str,
        op: str,
        target: Any,
        args: Any = (),
        kwargs: Any = None,
    ) -> fx.Node:
        node = self.graph.create_node(op, target, args, kwargs, self._names.new(name))
        node.meta.update({"python_type": tuple} if like is None else like.meta)
        return node

    def parameter(self, outer: fx.Node, name: str) -> None:
        node = self._copies[outer] = self._add(outer, name, "placeholder", "")
        node.target, node.type = node.name, python_type(outer)
        node.meta.pop("copy_of", None)
        node.meta.pop("is_named", None)

    def local(self, node: fx.Node) -> fx.Node:
        if node not in self._copies:
            self.copy(node)
        return self._copies[node]

    def copy(self, node: fx.Node) -> None:
        target, name = node.target, stem(node.name)
        if node.op in ("get_attr", "call_module"):
            target = self._members.reach(self._path, str(target))
            name = name_of_member(target)
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.local)
        self._copies[node] = self._add(node, name, node.op, target, args, kwargs)

    def call(
        self, child: Path, form: int, arguments: list[fx.Node], results: list[fx.Node]
    ) -> None:
        target = self._members.relative(self._path, child)
        args, kwargs = tuple(map(self.local, arguments)), {"form": form} if form else {}
        like = results[0] if len(results) == 1 else None
        call = self._add(like, name_of_member(target), "call_module", target, args, kwargs)
        call.meta = {"python_type": call.meta["python_type"]}
        for index, result in enumerate(results):
            self._copies[result] = call
            if like is None:
                item = self._add(
                    None, self._flow.name(result), "call_function", operator.getitem, (call, index)
                )
                item.meta["python_type"], self._copies[result] = python_type(result), item


class Outliner:
    """Collects the forms of the blocks, from the root's graph and from its branches."""

    _scopes: Scopes
    _flow: Dataflow

    def __init__(self, module: OnnxModule) -> None:
        self._module, self._members = module, Members(module)
        self._forms: dict[Path, dict[str, fx.Graph]] = defaultdict(dict)

    def _write(self, writer: _Writer, nodes: list[fx.Node], depth: int) -> None:
        for child, inner in calls.steps(nodes, self._scopes, depth):
            if child is None:
                writer.copy(inner[0])
            else:
                arguments, results = _arguments(inner, self._flow), _results(inner)
                form = self._form(child, inner, arguments, results, depth + 1)
                writer.call(child, form, arguments, results)

    def _form(
        self,
        path: Path,
        nodes: list[fx.Node],
        arguments: list[fx.Node],
        results: list[fx.Node],
        depth: int,
    ) -> int:
        """Write a call's graph, and return which of the block's forms it is."""
        forms, writer = self._forms[path], _Writer(self._members, self._flow, path)
        for index, node in enumerate(arguments):
            is_main = index == 0 and python_type(node) is Tensor and node.op != "placeholder"
            writer.parameter(node, "x" if is_main else self._flow.name(node))
        self._write(writer, nodes, depth)
        returned = tuple(map(writer.local, results))
        writer.graph.output(returned[0] if len(returned) == 1 else returned)
        forms.setdefault(key := fingerprint(writer.graph), writer.graph)
        return list(forms).index(key)

    def cut(self, graph: fx.Graph, scopes: Scopes, flow: Dataflow) -> fx.Graph:
        """The graph with calls in place of its blocks' nodes. Its targets are the root's."""
        self._scopes, self._flow, writer = scopes, flow, _Writer(self._members, flow, ())
        for node in graph.find_nodes(op="placeholder"):
            writer.parameter(node, node.name)
        nodes = [
            node for node in graph.nodes if node.op.startswith("call") and not is_ambient(node)
        ]
        self._write(writer, nodes, 0)
        writer.graph.output(fx.map_arg(graph.output_node().args[0], writer.local))
        return writer.graph

    def install(self, graph: fx.Graph) -> None:
        """Make the blocks, and give the root this graph."""
        graphs = {path: list(forms.values()) for path, forms in self._forms.items()}
        install(self._module, graphs, self._members)
        self._module._set_first_graph(graph)
