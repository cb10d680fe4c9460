"""Blocks inside the branches of an If, such as those of a merged decoder.

A branch owns nothing and is handed what it uses. To be cut it is opened, so that it reads the
root's attributes itself. Then it is closed again, and is handed its blocks.
"""

from collections.abc import Callable
from typing import Any

from torch import fx, nn

from onnx_fx.common.identifiers import Identifiers, name_of_member
from onnx_fx.frontend.conversion.scope import python_type
from onnx_fx.runtime.control import If
from onnx_fx.runtime.generated import Body

# Returns the graph with calls of blocks.
Cut = Callable[[fx.Graph], fx.Graph]


def _opened(
    body: Body, captured: tuple[fx.Node, ...], root: nn.Module, moved: list[str]
) -> fx.Graph:
    """The body's own control flow is lent to the root, under names that are added to `moved`."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    pairs = list(zip(body.graph.find_nodes(op="placeholder"), captured))
    for parameter, outer in sorted(pairs, key=lambda pair: pair[1].op == "get_attr"):
        copies[parameter] = graph.node_copy(outer if outer.op == "get_attr" else parameter)
    for node in (node for node in body.graph.nodes if node not in copies):
        copy = copies[node] = graph.node_copy(node, copies.__getitem__)
        if node.op == "call_module":
            copy.target = Identifiers(dir(root)).new(str(node.target))
            root._modules[copy.target] = body.get_submodule(str(node.target))
            moved.append(copy.target)
        elif node.target == "__call__" and copy.all_input_nodes[0].op == "get_attr":
            layer = copy.all_input_nodes[0]
            copy.op, copy.target, copy.args = "call_module", layer.target, copy.args[1:]
    return graph


def _members(graph: fx.Graph, moved: list[str]) -> dict[str, Any]:
    """The type of each attribute that the graph reads or calls, by its path."""
    return {
        str(node.target): nn.Module if node.op == "call_module" else python_type(node)
        for node in graph.nodes
        if node.op in ("get_attr", "call_module") and node.target not in moved
    }


def _closed(opened: fx.Graph, members: dict[str, Any], root: nn.Module) -> Body:
    graph, owned = fx.Graph(), nn.Module()
    copies = {node: graph.node_copy(node) for node in opened.find_nodes(op="placeholder")}
    names, handed = Identifiers([node.name for node in opened.nodes]), {}
    for path, holds in members.items():
        handed[path] = graph.placeholder(names.new(name_of_member(path)), holds)
        handed[path].meta["python_type"] = holds
    for node in (node for node in opened.nodes if node not in copies):
        if node.op == "get_attr":
            copies[node] = handed[str(node.target)]
            continue
        copy = copies[node] = graph.node_copy(node, copies.__getitem__)
        if node.op == "call_module" and node.target in handed:
            copy.args = handed[str(node.target)], *copy.args
            copy.op, copy.target = "call_method", "__call__"
        elif node.op == "call_module":
            owned._modules[str(node.target)] = root._modules.pop(str(node.target))
    return Body(graph, owned, "Body")


def cut_branches(root: fx.GraphModule, call: fx.Node, cut: Cut) -> None:
    """Give the branches of the If that this node of the root calls their blocks."""
    control, moved = root.get_submodule(str(call.target)), list[str]()
    assert isinstance(control, If)
    captured: Any = call.args[1]
    opened = [
        _opened(body, captured, root, moved) for body in (control.then_branch, control.else_branch)
    ]
    graphs = list(map(cut, opened))
    members = _members(graphs[0], moved) | _members(graphs[1], moved)
    control.then_branch, control.else_branch = (_closed(graph, members, root) for graph in graphs)
    handed = []
    for path, holds in members.items():
        with root.graph.inserting_before(call):
            handed.append(root.graph.create_node("get_attr", path))
        handed[-1].meta["python_type"] = holds
    call.update_arg(1, (*(node for node in captured if node.op != "get_attr"), *handed))
