"""Modules that only hold others, and say so to whoever expects them to be called."""

import warnings
from typing import Any, NoReturn

from torch import nn

from onnx_fx.errors import InputError
from onnx_fx.pickles import pickled_as
from onnx_fx.runtime.printing import folded

_ADVICE = "onnx_fx.load(..., blocks=True) makes the authors' blocks modules that are called"


def _warn(consequence: str) -> None:
    message = f"this module only holds layers and is never called, so {consequence}; {_ADVICE}"
    warnings.warn(message, stacklevel=3)


@pickled_as("Container")
class Container(nn.Module):
    """A part of the authors' paths, such as `encoder` in `encoder.fc`."""

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(f"this module only holds layers, and cannot be called; {_ADVICE}")

    def __repr__(self) -> str:
        return folded(self)

    def register_forward_hook(self, *args: Any, **kwargs: Any) -> Any:
        _warn("the hook will not fire")
        return super().register_forward_hook(*args, **kwargs)

    def register_forward_pre_hook(self, *args: Any, **kwargs: Any) -> Any:
        _warn("the hook will not fire")
        return super().register_forward_pre_hook(*args, **kwargs)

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


def _warn_of_replacement(owner: nn.Module, name: str, new: nn.Module | None) -> None:
    is_lost = isinstance(owner._modules.get(name), Container) and not isinstance(new, Container)
    if is_lost and type(new) not in (nn.Module, nn.ModuleList):
        _warn(f"the `forward` of what replaces {name!r} will not run")


# The owner may be any module, so only a global hook sees every assignment.
nn.modules.module.register_module_module_registration_hook(_warn_of_replacement)
