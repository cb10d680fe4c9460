"""A model's inputs and outputs, and the checks of a call against them."""

import difflib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from onnx_fx._torch.operators import assert_async
from onnx_fx.common import dtypes
from onnx_fx.common.frames import eager_frame
from onnx_fx.errors import InputError
from onnx_fx.pickles import pickled_as
from onnx_fx.runtime.strings import Strings

HELD_AS = {dtype.name: dtypes.torch_dtype(dtype) for dtype in dtypes.HELD}
# The empty buffers from which one learns what `.half()` or `.double()` made of each float type.
ANCHORS = {dtype.name: f"like_{dtype.name.lower()}" for dtype in dtypes.FLOATS}
_MAX_LISTED = 8
# For each axis: the size that it must have, `ROWS` for the batch of all inputs, or None for any.
RequiredSizes = tuple[int | None, ...]
ROWS = -1


@pickled_as("Port")
@dataclass(frozen=True)
class Port:
    """An input or output of the graph."""

    name: str
    identifier: str  # its name in the generated code
    kind: str  # tensor, sequence, map or opaque
    optional: bool
    dtype: str | None  # the ONNX name of the element type: FLOAT, INT64, STRING; None for maps
    shape: tuple[int | str | None, ...] | None  # as the file declares it
    exact: bool = False  # a float input that only gives sizes or limits, and ignores `.half()`
    required: RequiredSizes | None = None  # what `dynamic_batch` relies on; for all inputs or none


@eager_frame
def has_strings(ports: tuple[Port, ...]) -> bool:
    return "STRING" in [port.dtype for port in ports]


def _kind(dtype: torch.dtype) -> str:
    if dtype.is_floating_point:
        return "float"
    if dtype.is_complex:
        return "complex"
    return "bool" if dtype == torch.bool else "integer"


def _refusal(port: Port, expected: str, value: Any) -> InputError:
    found = type(value).__name__
    if isinstance(value, Tensor):
        found = f"a tensor of {value.dtype}"
    elif isinstance(value, np.ndarray):
        advice = "" if port.dtype == "STRING" else "; torch.from_numpy makes a tensor of it"
        found = f"a NumPy array of {value.dtype}{advice}"
    verb = "hold" if port.kind == "sequence" and expected != "a list" else "be"
    return InputError(f"input {port.name!r} must {verb} {expected}, not {found}")


def _strings(port: Port, value: Any) -> Any:
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "OSUT":
        raise _refusal(port, "a NumPy array of strings", value)
    try:
        text = dtypes.from_numpy(value.astype(object, copy=False))
    except UnicodeDecodeError as error:
        raise InputError(f"input {port.name!r} holds bytes that are not UTF-8") from error
    for item in text.ravel().tolist():
        if not isinstance(item, str):
            raise InputError(f"input {port.name!r} must hold strings only, but has {item!r}")
    return np.asarray(text).view(Strings)


def _integers(port: Port, value: Tensor, dtype: torch.dtype) -> Tensor:
    converted = value.to(dtype)
    source, target = torch.iinfo(value.dtype), torch.iinfo(dtype)
    if target.min <= source.min and source.max <= target.max:
        return converted
    same = value.long() == converted.long()
    if torch.uint64 in (value.dtype, dtype):
        same = same & (value.long() >= 0)
    message = f"input {port.name!r} has values that do not fit {dtype}, which the model takes"
    if torch.compiler.is_compiling() or value.is_meta:
        # Inductor pastes the message into source, so here it cannot have the name.
        assert_async(same.all(), "an integer input has values that do not fit its type")
    elif not same.all():
        raise InputError(message)
    return converted


def _tensor(module: nn.Module, port: Port, value: Any) -> Any:
    """The value in the type that the module computes with."""
    if port.dtype == "STRING":
        return _strings(port, value)
    if port.dtype is None:
        return value
    dtype = HELD_AS[port.dtype]
    follows_module = port.dtype in ANCHORS and not port.exact
    if follows_module:
        dtype = module._modules["_constants"]._buffers[ANCHORS[port.dtype]].dtype  # type: ignore[union-attr]
    if isinstance(value, Tensor) and value.dtype == dtype:
        return value
    kind = _kind(dtype)
    if not isinstance(value, Tensor) or _kind(value.dtype) != kind:
        raise _refusal(port, f"{'an' if kind == 'integer' else 'a'} {kind} tensor ({dtype})", value)
    if kind == "integer":
        return _integers(port, value, dtype)
    # functional_call and mixed-precision wrappers cast the weights without telling the module.
    if follows_module and any(weight.dtype == value.dtype for weight in module.parameters()):
        return value
    return value.to(dtype)


def _checked(module: nn.Module, port: Port, value: Any) -> Any:
    if value is None and port.optional:
        return value
    if port.kind == "tensor":
        value = _tensor(module, port, value)
        if port.shape == () and getattr(value, "ndim", 0) > 0 and math.prod(value.shape) == 1:
            return value.reshape(())  # onnxruntime takes it, so programs pass it
        if port.shape is not None and getattr(value, "ndim", None) != len(port.shape):
            raise InputError(
                f"input {port.name!r} must have rank {len(port.shape)}, as in {list(port.shape)}, "
                f"but has the shape {list(np.shape(value))}"
            )
    elif port.kind == "sequence":
        if not isinstance(value, list | tuple):
            raise _refusal(port, "a list", value)
        return [_tensor(module, port, item) for item in value]
    elif port.kind == "map" and not isinstance(value, dict):
        raise _refusal(port, "a dict", value)
    return value


def _check_sizes(ports: tuple[Port, ...], values: list[Any]) -> None:
    rows = None
    for port, value in zip(ports, values):
        for axis, (wanted, size) in enumerate(zip(port.required or (), value.shape)):
            if wanted == ROWS and rows is None:
                rows = port.name, size
            elif wanted == ROWS and rows is not None and size != rows[1]:
                raise InputError(
                    f"with dynamic_batch=True all inputs need the same number of rows, but "
                    f"{rows[0]!r} has {rows[1]} and {port.name!r} has {size}"
                )
            elif wanted not in (None, ROWS) and size != wanted:
                raise InputError(
                    f"input {port.name!r} has the size {size} on axis {axis}, but the rewrite "
                    f"for dynamic_batch=True relied on the file's {wanted}; declare the axis as "
                    "free in the file"
                )


def _listed(names: list[str], like: str = "") -> str:
    """A few of the names, since a decoder has dozens: the first, or those most like one."""
    if len(names) <= _MAX_LISTED:
        return str(names)
    shown = difflib.get_close_matches(like, names, _MAX_LISTED // 2) or names[: _MAX_LISTED // 2]
    return f"{shown} and {len(names) - len(shown)} more (see `input_names`)"


def no_such_input(name: str, inputs: list[str], initializers: list[str]) -> InputError:
    others = f", and the initializers {_listed(initializers, name)}" if initializers else ""
    return InputError(f"there is no input {name!r}; the inputs are {_listed(inputs, name)}{others}")


@eager_frame
def other_keywords(ports: tuple[Port, ...], kwargs: dict[str, Any]) -> tuple[str, ...]:
    """The keywords that name no port. They may name initializers."""
    names = [port.name for port in ports]
    return tuple(sorted([name for name in kwargs if name not in names]))


@eager_frame
def in_order(ports: tuple[Port, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """One argument for each port."""
    if len(args) == len(ports) and not kwargs:
        return args
    names = [port.name for port in ports]
    if len(args) > len(ports):
        raise InputError(
            f"the model takes {len(ports)} inputs, {_listed(names)}, but got {len(args)}"
        )
    for name in kwargs:
        if name not in names:
            raise no_such_input(name, names, [])
        if name in names[: len(args)]:
            raise InputError(f"input {name!r} is given both by position and by name")
    for port in ports[len(args) :]:
        if port.name not in kwargs and not port.optional:
            raise InputError(f"input {port.name!r} is missing; the inputs are {_listed(names)}")
    return (*args, *[kwargs.get(name) for name in names[len(args) :]])


@eager_frame
def bind(
    module: nn.Module, ports: tuple[Port, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[Any]:
    """The checked arguments, in the graph's order."""
    values = in_order(ports, args, kwargs)
    checked = [_checked(module, port, value) for port, value in zip(ports, values)]
    if ports and ports[0].required is not None:
        _check_sizes(ports, checked)
    return checked
