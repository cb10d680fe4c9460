"""Which nodes may be moved, repeated or traced without anyone noticing."""

from functools import cache
from typing import Any

import torch
from torch import fx, nn

from onnx_fx.loops.interpreting import is_branch, is_loop
from onnx_fx.ops import random
from onnx_fx.ops.registry import TRAITS

_PURE_PACKAGES = ("onnx_fx", "torch", "_operator", "builtins", "math")
# Kernels can draw their masks, and draw them again in a backward pass.
_DROPOUTS = (random.dropout, random.dropout_with_mask, random.old_dropout)


def _module_of(target: Any) -> str:
    return getattr(target, "__module__", None) or ""


@cache
def _is_random(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


def is_pure(node: fx.Node) -> bool:
    """Nobody knows that of a user's operator."""
    if node.op == "get_attr":
        return False
    if node.op == "call_method":
        return node.target == "__call__" or not str(node.target).endswith("_")
    if node.op != "call_function":
        return True
    traits = TRAITS.get(node.target)  # type: ignore[arg-type]
    if _module_of(node.target).startswith("torch") and _is_random(
        getattr(node.target, "__name__", "")
    ):
        return False
    return _module_of(node.target).partition(".")[0] in _PURE_PACKAGES and not (
        traits and traits.random
    )


def graphs_in(module: nn.Module) -> list[Any]:
    return [child for child in module.modules() if isinstance(child, fx.GraphModule)]


def calls_in(body: nn.Module) -> list[Any]:
    """What the body and those inside it call."""
    nodes = [node for inner in graphs_in(body) for node in inner.graph.nodes]
    return [node.target for node in nodes if node.op.startswith("call")]


def is_dropout(target: Any) -> bool:
    return target in _DROPOUTS


def drops_out(module: nn.Module) -> bool:
    return any(map(is_dropout, calls_in(module)))


def why_node_is_impure(node: fx.Node, allows_dropout: bool) -> str | None:
    has_seed = random.STREAM in node.kwargs
    if is_pure(node) or (allows_dropout and node.target in _DROPOUTS and not has_seed):
        return None
    return f"{node.meta.get('onnx_node', node.name)} is random, or a supplied operator"


def why_impure(module: nn.Module, allows_dropout: bool = False) -> str | None:
    """The reason to run every body in the module just as it is written."""
    for child in module.modules():
        if not (isinstance(child, fx.GraphModule) or is_loop(child) or is_branch(child)):
            return "the body works on strings or maps, or was given a module of its own"
    for body in graphs_in(module):
        for node in body.graph.nodes:
            if reason := why_node_is_impure(node, allows_dropout):
                return reason
    if any(True for _ in module.parameters()) or any(True for _ in module.buffers()):
        return "a body was given weights of its own"
    return None
