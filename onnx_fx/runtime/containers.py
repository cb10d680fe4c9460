"""Modules that only hold others, and say so to whoever expects them to be called."""

import warnings
from typing import Any, NoReturn

from torch import nn

from onnx_fx.common.hooks import returns_nothing
from onnx_fx.errors import InputError
from onnx_fx.pickles import pickled_as
from onnx_fx.runtime.printing import folded

_ADVICE = "onnx_fx.load(..., blocks=True) makes the authors' blocks modules that are called"


def _warn(consequence: str, depth: int = 3) -> None:
    message = f"this module only holds layers and is never called, so {consequence}; {_ADVICE}"
    warnings.warn(message, stacklevel=depth)


def _check_hook(hook: Any) -> None:
    """Tools put hooks that only look on every module, so those are accepted."""
    if not returns_nothing(hook):
        raise InputError(
            "this module only holds layers and is never called, so a hook that may change its "
            f"values would have no effect; {_ADVICE}"
        )
    _warn("the hook will not fire", depth=4)


@pickled_as("Container")
class Container(nn.Module):
    """A part of the authors' paths, such as `encoder` in `encoder.fc`."""

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(f"this module only holds layers, and cannot be called; {_ADVICE}")

    def __repr__(self) -> str:
        return folded(self)

    def __setattr__(self, name: str, value: Any) -> None:
        check_replacement(self, name, value)
        super().__setattr__(name, value)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        check_replacement(self, name, module)
        super().add_module(name, module)

    def register_forward_hook(self, hook: Any, *args: Any, **kwargs: Any) -> Any:
        _check_hook(hook)
        return super().register_forward_hook(hook, *args, **kwargs)

    def register_forward_pre_hook(self, hook: Any, *args: Any, **kwargs: Any) -> Any:
        _check_hook(hook)
        return super().register_forward_pre_hook(hook, *args, **kwargs)

    def register_full_backward_hook(self, *args: Any, **kwargs: Any) -> Any:
        _warn("the hook will not fire")
        return super().register_full_backward_hook(*args, **kwargs)

    def register_full_backward_pre_hook(self, *args: Any, **kwargs: Any) -> Any:
        _warn("the hook will not fire")
        return super().register_full_backward_pre_hook(*args, **kwargs)

    def register_backward_hook(self, *args: Any, **kwargs: Any) -> Any:
        _warn("the hook will not fire")
        return super().register_backward_hook(*args, **kwargs)


@pickled_as("ContainerList")
class ContainerList(Container, nn.ModuleList):
    """A container whose children are named 0, 1, 2 and so on."""


def check_replacement(owner: nn.Module, name: str, new: object) -> None:
    """Object to a module that takes a container's place, since nothing would call it."""
    old = vars(owner).get("_modules", {}).get(name)
    if not isinstance(old, Container) or not isinstance(new, nn.Module):
        return
    if isinstance(new, Container) or type(new) in (nn.Module, nn.ModuleList):
        return
    if old not in new.modules():
        raise InputError(
            f"{name!r} only holds layers and is never called, so the `forward` of a "
            f"{type(new).__name__} in its place would not run; {_ADVICE}"
        )
    # Tools such as peft wrap it, and pass the layers through.
    _warn(f"the `forward` of what wraps {name!r} will not run", depth=4)
