"""`torch.compile`, after a check of what it needs, and the time of its nodes."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from onnx_fx._torch.dynamo import lacks_cpp_compiler
from onnx_fx.engine.targets import cpu
from onnx_fx.errors import UnsupportedError

_PROFILED_CALLS = 10


def require_compiler() -> None:
    if lacks_cpp_compiler():
        raise UnsupportedError(
            "torch.compile needs a C++ compiler: install g++ (Debian and Ubuntu: apt install g++; "
            "macOS: xcode-select --install), or set CXX to the one that you have"
        )


def compile_module(module: nn.Module) -> Callable[..., Any]:
    require_compiler()
    return torch.compile(module)


def seconds_by_node(module: nn.Module, inputs: Sequence[Any]) -> dict[tuple[str, ...], float]:
    """What a compiled call spends on each group of fused ONNX nodes, the longest first."""
    compiled, total = compile_module(module), Counter[tuple[str, ...]]()
    torch.compiler.reset()
    programs: list[cpu.Executable] = []
    cpu.PROFILED = programs
    try:
        for is_warm in False, *[True] * _PROFILED_CALLS:
            compiled(*inputs)
            for program in programs:
                spent = program.take_profile()
                total.update(spent if is_warm else {})
    finally:
        cpu.PROFILED = None
        torch.compiler.reset()
    return {places: seconds / _PROFILED_CALLS for places, seconds in total.most_common()}
