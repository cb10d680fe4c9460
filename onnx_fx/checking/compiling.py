"""`torch.compile`, after a check of what it needs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from onnx_fx._torch.dynamo import lacks_cpp_compiler
from onnx_fx.errors import UnsupportedError


def require_compiler() -> None:
    if lacks_cpp_compiler():
        raise UnsupportedError(
            "torch.compile needs a C++ compiler: install g++ (Debian and Ubuntu: apt install g++; "
            "macOS: xcode-select --install), or set CXX to the one that you have"
        )


def compile_module(module: nn.Module) -> Callable[..., Any]:
    require_compiler()
    return torch.compile(module)
