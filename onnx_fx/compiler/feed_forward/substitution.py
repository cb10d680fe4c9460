"""Copy a graph, with stand-ins in the place of the calls that they may speed up.

In the copy, a layer is read as an attribute and then called, as in a body.
"""

import itertools
import json
import operator
from typing import Any

import torch
from torch import Tensor, fx, nn

from onnx_fx.compiler.feed_forward import calls
from onnx_fx.compiler.feed_forward.epilogues import epilogue_of
from onnx_fx.compiler.feed_forward.functions import (
    Copier,
    Function,
    attribute,
    form_of,
    inputs_of,
    is_layer_call,
)
from onnx_fx.compiler.feed_forward.heads import geometry_of, head_of, stand_in
from onnx_fx.frames import not_a_frame
from onnx_fx.ops import activations, compounds, pooling, shape

_FUNCTIONS: dict[Any, Any] = {
    torch.tanh: calls.tanh,
    activations.gelu: calls.gelu,
    compounds.gelu: calls.gelu,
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


def _pooling_options(node: fx.Node) -> str | None:
    kernel: Any = node.args[1] if len(node.args) == 2 else ()
    geometry = geometry_of(node, len(kernel))
    if geometry is None or node.kwargs.get("ceil_mode") or min(geometry.pads) < 0:
        return None
    is_valid = min(*kernel, *geometry.strides, *geometry.dilations) > 0
    return json.dumps([geometry, kernel]) if is_valid else None


def _substitute(root: nn.Module, node: fx.Node) -> None:
    if is_layer_call(node) and len(node.args) == 2 and not node.kwargs:
        kind = type(attribute(root, node.args[0]))
        if kind is nn.Linear and (positions := _one_hot_positions(root, node.args[1])):
            node.op, node.target = "call_function", calls.linear_of_one_hot
            node.args += (positions,)
        elif kind in calls.TRANSPOSED:
            node.op, node.target = "call_function", calls.conv_transpose
    elif node.target is pooling.max_pool and (options := _pooling_options(node)):
        node.target, node.args = calls.max_pooling, (options, *node.args)
    elif node.target is compounds.attend:
        shared = *_repeated_heads(node.args[1]), *_repeated_heads(node.args[2])
        node.target, node.args = calls.attend, (shared, *node.args)
    elif node.op == "call_function" and node.target in _FUNCTIONS and "out" not in node.kwargs:
        node.target = _FUNCTIONS[node.target]


def may_mutate(node: fx.Node) -> bool:
    """Whether the node's name says that it changes a tensor in place."""
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    return str(name).endswith("_") and not is_layer_call(node) or "out" in node.kwargs


def _fuse(root: nn.Module, nodes: list[fx.Node], known: dict[Any, Function]) -> None:
    """Replace each head among the nodes, with its epilogue, by one call where that ends."""
    free = set(nodes)
    # Of two heads that a sum joins, the later one takes it, and nothing has to wait.
    for node in reversed(nodes):
        if node not in free or (head := head_of(root, node)) is None:
            continue
        after = epilogue_of(root, node, free)
        chain, last = [node, *after.nodes], [node, *after.nodes][-1]
        inputs = inputs_of(chain)
        if not set(inputs).issuperset(head.sources):
            continue
        layers = [type(attribute(root, x)) for x in inputs]
        key = form_of(chain, inputs), repr((head.geometry, head.steps, after.steps, layers))
        if key not in known:
            original = not_a_frame(Copier(inputs).finish(chain, last))
            positions = [inputs.index(x) for x in [*head.sources, *after.operands]]
            known[key] = stand_in(head, after.steps, original, positions)
        last.op, last.target, last.args, last.kwargs = (
            "call_function",
            known[key],
            tuple(inputs),
            {},
        )
        last.meta["chain"] = True
        free -= set(chain)
        for inner in reversed(chain[:-1]):
            node.graph.erase_node(inner)


def with_stand_ins(root: nn.Module, original: fx.Graph) -> fx.Graph:
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in original.nodes:
        if node.op == "call_module":
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            layer = graph.get_attr(str(node.target))
            copies[node] = graph.call_method("__call__", (layer, *args), kwargs)
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    for node in graph.nodes:
        if node.target not in _FUNCTIONS:
            _substitute(root, node)
    known: dict[Any, Function] = {}
    # A head runs where its epilogue ends, so it must not pass a change of what it reads.
    for mutates, run in itertools.groupby(list(graph.nodes), may_mutate):
        if not mutates:
            _fuse(root, list(run), known)
    for node in graph.nodes:
        if node.target in _FUNCTIONS:
            _substitute(root, node)
    return graph
