"""Hooks and wrappers of modules, and the code that fx generates."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import fx, nn

from onnx_fx._torch.lookup import constant_result, has, if_missing, skipped

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


@constant_result
@if_missing(False)
@cache
def _can_see_hooks() -> bool:
    for name in _HOOKS:
        getattr(nn.Module(), name)
        getattr(nn.modules.module, f"_global{name}")
    return True


@skipped
def has_hooks(module: nn.Module) -> bool:
    """Whether a call of the module may do more than its class's `forward`."""
    return not _can_see_hooks() or bool(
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


@if_missing([])
def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """The dicts that fill when the module is given a hook."""
    return [getattr(module, name) for name in _HOOKS]


@if_missing([])
def global_hook_tables() -> list[dict[int, Any]]:
    return [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]


@if_missing((object(),))
def forward_hooks(module: nn.Module) -> tuple[Any, ...]:
    """The module's own hooks around `forward`, and its replacement for `forward`.

    Where hooks cannot be seen, one unknown object stands for them.
    """
    replaced = [vars(module)["forward"]] if "forward" in vars(module) else []
    return (*module._forward_pre_hooks.values(), *module._forward_hooks.values(), *replaced)


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that `torch.compile` has wrapped, or else the module itself."""
    return getattr(module, "_orig_mod", module)


def unwrapped_child(module: nn.Module) -> nn.Module:
    """The module inside the wrappers of `torch.compile` and of activation checkpointing."""
    module = uncompiled(module)
    inner = module._modules.get("_checkpoint_wrapped_module")
    return module if inner is None or forward_hooks(module) else unwrapped_child(inner)


def node_at_line(module: fx.GraphModule, line: int) -> fx.Node | None:
    """The node behind a line of the generated `forward`, counted from its first."""
    index = (getattr(module, "_lineno_map", None) or {}).get(line, -1)
    return dict(enumerate(module.graph.nodes)).get(index)


def function_of(graph: fx.Graph) -> Callable[..., Any]:
    """The graph's code as a plain function. Without fx's help, tracebacks lack its lines."""
    code = graph.python_code("self")
    if has("torch.fx.graph_module:_forward_from_src"):
        return fx.graph_module._forward_from_src(code.src, code.globals)
    names = dict(code.globals)
    exec(code.src, names)
    return names.pop("forward")


def qualified_name(function: Callable[..., Any]) -> str:
    """A dotted path to the function, which starts with `torch.` only for one of torch's."""
    if has("torch.fx.node:_get_qualified_name"):
        return fx.node._get_qualified_name(function)
    name = function.__name__
    if getattr(torch.Tensor, name, None) is function:
        return f"torch.Tensor.{name}"
    return f"{function.__module__}.{name}".replace("torch._ops.", "torch.ops.")
