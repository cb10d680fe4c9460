"""Which nodes and layers may be moved, repeated or traced without anyone noticing."""

from typing import Any

import torch
from torch import fx, nn

from onnx_fx.ops.registry import TRAITS

_STATELESS = (nn.Linear, nn.PReLU, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.Identity)
_CONVOLUTIONS: tuple[type, ...] = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_CONVOLUTIONS += (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_PURE_IN_EVAL = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.Dropout)
_OUR_LAYERS = ("onnx_fx.runtime.quantised", "onnx_fx.runtime.recurrent")
_PURE_MODULES = ("onnx_fx.", "torch", "_operator", "builtins", "math")


def is_watched(module: nn.Module) -> bool:
    """Whether a call of the module does more than its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or nn.modules.module._global_forward_hooks
        or nn.modules.module._global_forward_pre_hooks
        or nn.modules.module._global_backward_hooks
        or nn.modules.module._global_backward_pre_hooks
        or "forward" in module.__dict__
    )


def is_stock(layer: nn.Module) -> bool:
    """Whether the layer is a pure function, fixed by its class, `__constants__` and tensors."""
    kind = type(layer)
    if is_watched(layer):
        return False
    if kind in _PURE_IN_EVAL:
        return not layer.training
    if kind in _CONVOLUTIONS:
        return layer.padding_mode == "zeros"
    if kind in _INSTANCE_NORMS:
        return not layer.track_running_stats
    if kind is nn.Embedding:
        return layer.max_norm is None and not layer.sparse
    return kind in _STATELESS or kind.__module__ in _OUR_LAYERS


def module_of(target: Any) -> str:
    return getattr(target, "__module__", None) or ""


def is_pure(node: fx.Node) -> bool:
    """Nobody knows that of a user's operator."""
    if node.op == "get_attr":
        return False
    if node.op == "call_method":
        return node.target == "__call__" or not str(node.target).endswith("_")
    if node.op != "call_function":
        return True
    traits = TRAITS.get(node.target)  # type: ignore[arg-type]
    name = getattr(node.target, "__name__", "")
    if module_of(node.target).startswith("torch") and hasattr(torch.ops.aten, name):
        packet = getattr(torch.ops.aten, name)
        overloads = (getattr(packet, overload) for overload in packet.overloads())
        if any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads):
            return False
    return module_of(node.target).startswith(_PURE_MODULES) and not (traits and traits.random)


def graphs_in(module: nn.Module) -> list[Any]:
    return [child for child in module.modules() if isinstance(child, fx.GraphModule)]


def calls_in(body: fx.GraphModule) -> list[Any]:
    """What the body and those inside it call."""
    nodes = [node for inner in graphs_in(body) for node in inner.graph.nodes]
    return [node.target for node in nodes if node.op.startswith("call")]


def why_impure(module: nn.Module) -> str | None:
    """The reason to run every body in the module just as it is written."""
    if any(
        not isinstance(child, fx.GraphModule) and not child._modules for child in module.modules()
    ):
        return "the body works on strings or maps, or was given a module of its own"
    for body in graphs_in(module):
        for node in body.graph.nodes:
            if not is_pure(node):
                return f"{node.meta.get('onnx_node', node.name)} is random, or a supplied operator"
    if any(True for _ in module.parameters()) or any(True for _ in module.buffers()):
        return "a body was given weights of its own"
    return None
