"""Copy a graph, with the stand-ins in the place of the calls that they may speed up."""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn

from onnx_fx.compiler.feed_forward import calls

_FUNCTIONS: dict[Any, Any] = {torch.matmul: calls.matmul, torch.tanh: calls.tanh}


def _attribute(root: nn.Module, node: fx.Node) -> Any:
    """None if it is missing, as it may be while someone edits the module."""
    value: Any = root
    for name in str(node.target).split("."):
        value = getattr(value, name, None)
    return value


def _is_range(root: nn.Module, node: Any) -> bool:
    """Whether the node is a constant that counts from 0 along its last axis, and has no other."""
    if not isinstance(node, fx.Node) or "_constants." not in str(node.target):
        return False
    value = _attribute(root, node)
    if type(value) is not Tensor or value.is_meta or value.dtype not in (torch.int32, torch.int64):
        return False
    return value.shape[-1:] == (value.numel(),) and value.flatten().tolist() == [
        *range(value.numel())
    ]


def _one_hot_positions(root: nn.Module, node: Any) -> fx.Node | None:
    """Exporters spell one-hot vectors as a comparison with a range, cast to floats."""
    if not isinstance(node, fx.Node) or node.op != "call_method" or node.target != "to":
        return None
    equal: Any = node.args[0]
    if equal.target is not operator.eq:
        return None
    for positions, classes in (equal.args, equal.args[::-1]):
        if isinstance(positions, fx.Node) and _is_range(root, classes):
            return positions
    return None


def with_stand_ins(root: nn.Module, original: fx.Graph) -> fx.Graph:
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in original.nodes:
        layer = _attribute(root, node) if node.op == "call_module" else None
        if type(layer) in calls.LAYERS and len(node.args) == 1 and not node.kwargs:
            args = [graph.get_attr(str(node.target)), *fx.map_arg(node.args, copies.__getitem__)]
            if positions := _one_hot_positions(root, node.args[0]):
                args.append(copies[positions])
            stand_in = calls.call_on_one_hot if positions else calls.call_layer
            copies[node] = graph.call_function(stand_in, tuple(args))
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if node.op == "call_function" and node.target in _FUNCTIONS and not node.kwargs:
                copies[node].target = _FUNCTIONS[node.target]
    return graph
