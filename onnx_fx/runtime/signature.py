"""A model's inputs and outputs, and the checks of a call against them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from onnx_fx.errors import InputError
from onnx_fx.runtime.frames import eager_frame


@dataclass(frozen=True)
class Port:
    """An input or output of the graph."""

    name: str
    identifier: str  # its name in the generated code
    kind: str  # tensor, sequence or map
    optional: bool
    dtype: str | None  # the ONNX name of the element type: FLOAT, INT64, STRING
    shape: tuple[int | str | None, ...] | None


def _kind_of(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.dtype.kind in "OUS":
        return "string"
    if not isinstance(value, Tensor):
        return type(value).__name__
    if value.dtype.is_floating_point:
        return "float"
    if value.dtype.is_complex:
        return "complex"
    return "bool" if str(value.dtype) == "torch.bool" else "integer"


def _expected_kind(dtype: str) -> str:
    if "INT" in dtype:
        return "integer"
    return {"BOOL": "bool", "STRING": "string"}.get(
        dtype, "complex" if "COMPLEX" in dtype else "float"
    )


def _check(port: Port, value: Any) -> None:
    if (value is None and port.optional) or port.kind == "map" or port.dtype is None:
        return
    if port.kind == "sequence" and not isinstance(value, list | tuple):
        raise InputError(f"input {port.name!r} must be a list, not {type(value).__name__}")
    for tensor in value if port.kind == "sequence" else [value]:
        if _kind_of(tensor) != _expected_kind(port.dtype):
            expected = _expected_kind(port.dtype)
            raise InputError(
                f"input {port.name!r} must be a {expected} tensor, not {_kind_of(tensor)}"
            )
    if port.kind == "tensor" and port.shape is not None and value.ndim != len(port.shape):
        raise InputError(f"input {port.name!r} must have rank {len(port.shape)}, not {value.ndim}")


@eager_frame
def bind(ports: tuple[Port, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The checked arguments, in the graph's order."""
    names = [port.name for port in ports]
    if len(args) > len(ports):
        raise InputError(f"the model takes {len(ports)} inputs {names}, but got {len(args)}")
    for name in kwargs:
        if name not in names[len(args) :]:
            raise InputError(f"input {name!r} is unknown or given twice; the inputs are {names}")
    values = list(args)
    for port in ports[len(args) :]:
        if port.name not in kwargs and not port.optional:
            raise InputError(f"input {port.name!r} is missing; the inputs are {names}")
        values.append(kwargs.get(port.name))
    for port, value in zip(ports, values):
        _check(port, value)
    return values
