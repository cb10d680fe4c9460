"""Constants, types and operators as TorchScript spells them."""

import inspect
import math
import operator
import typing
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from onnx_fx.errors import UnsupportedError
from onnx_fx.ops import sequence

NO_STRINGS = (
    "TorchScript cannot work on tensors of strings or on maps; load(..., outputs=[...]) can cut "
    "off the part of a model that makes them"
)
# Calls that have a syntax of their own.
SYNTAX: dict[Any, str] = {
    **{
        f: fx.graph.magic_methods[name]
        for name, f in vars(operator).items()
        if name in fx.graph.magic_methods
    },
    operator.is_: "{} is {}",
    operator.is_not: "{} is not {}",
    operator.not_: "not {}",
    # Scan passes it a tensor, which TorchScript would take for a list of one.
    sequence.length: "len({})",
    torch.sym_float: "float({})",
    torch.sym_int: "int({})",
    torch.sym_ite: "{1} if {0} else {2}",
    torch.sym_max: "max({}, {})",
    torch.sym_min: "min({}, {})",
    torch.sym_not: "not {}",
}
_SIMPLE_TYPES = {Tensor: "torch.Tensor", int: "int", float: "float", bool: "bool", str: "str"}


def literal(value: Any) -> str:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str):
        # TorchScript looks for type comments in the source's text, also inside strings.
        return ascii(value).replace("#", r"\x23")
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if isinstance(value, int) and value == -(2**63):
        return f"({value + 1} - 1)"
    if isinstance(value, int | float):
        return f"({value})" if value < 0 else str(value)
    if isinstance(value, torch.device):
        return f"torch.device('{value}')"
    if value is None or isinstance(value, torch.dtype | torch.memory_format | torch.layout):
        return str(value)
    if value is Ellipsis:
        return "..."
    raise UnsupportedError(f"TorchScript has no constants of the type {type(value).__name__}")


def may_be_none(holds: Any) -> bool:
    return holds is type(None) or type(None) in typing.get_args(holds)


def present(holds: Any) -> Any:
    """The type of an optional's element."""
    if not may_be_none(holds):
        return holds
    return next((part for part in typing.get_args(holds) if part is not type(None)), Tensor)


def annotation(holds: Any) -> str:
    if may_be_none(holds):
        return f"{annotation(present(holds))} | None"
    if typing.get_origin(holds) is list:
        return f"list[{annotation(typing.get_args(holds)[0])}]"
    if holds not in _SIMPLE_TYPES:
        raise UnsupportedError(NO_STRINGS)
    return _SIMPLE_TYPES[holds]


def parameter_types(function: Callable[..., Any]) -> dict[int | str, Any]:
    """The annotations of a function's parameters, by position and by name."""
    if not inspect.isfunction(function):
        return {}
    hints = typing.get_type_hints(function)
    names = inspect.signature(function).parameters
    return {key: hints[name] for i, name in enumerate(names) if name in hints for key in (i, name)}
