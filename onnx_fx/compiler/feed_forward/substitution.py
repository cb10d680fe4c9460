"""Copy a graph, with stand-ins in the place of the calls that they may speed up.

In the copy, a layer is read as an attribute and then called, as in a body.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn

from onnx_fx.compiler.feed_forward import calls
from onnx_fx.compiler.feed_forward.chains import fuse_chains
from onnx_fx.compiler.feed_forward.conditions import are_plain_values, is_compiled_inference
from onnx_fx.compiler.feed_forward.functions import attribute, is_layer_call
from onnx_fx.compiler.feed_forward.heads import Head, float_head
from onnx_fx.compiler.feed_forward.integer_heads import integer_head
from onnx_fx.ops import activations, compounds, pooling, resize, shape

_FUNCTIONS: dict[Any, Any] = {
    pooling.max_pool: calls.max_pooling,
    torch.tanh: calls.tanh,
    activations.gelu: calls.gelu,
    compounds.gelu: calls.gelu,
    resize.resize: calls.resizing,
}
_EAGER_FUNCTIONS: dict[Any, Any] = {
    pooling.max_pool: calls.eager_max_pooling,
    resize.resize: calls.eager_resizing,
}


def _is_range(root: nn.Module, node: Any) -> bool:
    """Whether the node is a constant that counts from 0 along its last axis, and has no other."""
    value = attribute(root, node)
    if type(value) is not Tensor or "_constants." not in str(node.target):
        return False
    if value.is_meta or value.dtype not in (torch.int32, torch.int64):
        return False
    count = value.numel()
    return value.shape[-1:] == (count,) and value.flatten().tolist() == [*range(count)]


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


def _repeated_heads(x: Any) -> tuple[fx.Node | None, fx.Node | None]:
    """Return the input and the output of `unsqueeze(2).expand(...)`, if `x` reshapes that."""
    if (
        x.target in (shape.reshape, torch.reshape)
        and (repeated := x.args[0]).target is shape.expand
    ):
        raised = repeated.args[0]
        if raised.target is torch.unsqueeze and raised.args[1:] == (2,):
            return raised.args[0], repeated
    return None, None


def _substitute(root: nn.Module, node: fx.Node) -> None:
    if is_layer_call(node) and len(node.args) == 2 and not node.kwargs:
        kind = type(attribute(root, node.args[0]))
        if kind is nn.Linear and (positions := _one_hot_positions(root, node.args[1])):
            node.op, node.target = "call_function", calls.linear_of_one_hot
            node.args += (positions,)
        elif kind in calls.TRANSPOSED:
            node.op, node.target = "call_function", calls.conv_transpose
    elif node.target is compounds.attend:
        shared = *_repeated_heads(node.args[1]), *_repeated_heads(node.args[2])
        node.target, node.args = calls.attend, (shared, *node.args)
    elif node.op == "call_function" and node.target in _FUNCTIONS and "out" not in node.kwargs:
        node.target = _FUNCTIONS[node.target]


def _copied(original: fx.Graph) -> fx.Graph:
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in original.nodes:
        if node.op == "call_module":
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            layer = graph.get_attr(str(node.target))
            copies[node] = graph.call_method("__call__", (layer, *args), kwargs)
            copies[node].meta = node.meta.copy()
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    return graph


def _any_head(root: nn.Module, node: fx.Node) -> Head | None:
    return integer_head(root, node) or float_head(root, node)


def _convolution(root: nn.Module, node: fx.Node) -> Head | None:
    head = float_head(root, node)
    return head if head is not None and head.geometry is not None else None


def with_eager_stand_ins(root: nn.Module, original: fx.Graph) -> fx.Graph:
    """Its caller has to check the modes."""
    graph = _copied(original)
    for node in graph.nodes:
        node.target = _EAGER_FUNCTIONS.get(node.target, node.target)
    fuse_chains(root, graph, _convolution, are_plain_values)
    return graph


def with_stand_ins(root: nn.Module, original: fx.Graph) -> fx.Graph:
    graph = _copied(original)
    for node in graph.nodes:
        if node.target not in _FUNCTIONS:
            _substitute(root, node)
    fuse_chains(root, graph, _any_head, is_compiled_inference)
    for node in graph.nodes:
        if node.target in _FUNCTIONS:
            _substitute(root, node)
    return graph
