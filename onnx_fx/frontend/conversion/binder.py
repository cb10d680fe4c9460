"""Call an operator's function for a node.

An input goes to the parameter that has its name in the schema, or else to the one at its position.
An attribute goes to the parameter of its name. The annotation says in which form:

| Annotation | Gets |
|---|---|
| `Tensor`, or none | a tensor; for an attribute, a buffer (without annotation, the plain value) |
| `int`, `float`, `bool`, `list[int]`, `list[float]` | literals, size arithmetic, or else a read |
| `list[Tensor]` | a sequence, or all remaining inputs of a variadic operator |
| `np.ndarray` | a tensor of strings; for an attribute, an array that stays on the host |
| `torch.dtype` | the type that an attribute names, following `.half()` and `.double()` |

Parameters with these names are filled from the node: `device`, `opset`, `output_count`,
`output_dtype` (a `torch.dtype`, or None for strings), and `<input>_type` or `output_type` (ONNX's
number for the element type, 0 if unknown, for the types that torch holds widened).
"""

import inspect
import operator
import typing
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import Tensor, fx

from onnx_fx.common.identifiers import snake_case
from onnx_fx.errors import ModelError
from onnx_fx.frontend.conversion.attributes import (
    Parameter,
    Signature,
    definition,
    read_attributes,
    schema_of,
    signature_of,
)
from onnx_fx.frontend.conversion.scope import Scope, python_type
from onnx_fx.frontend.conversion.symbols import Constant, IntList, Scalars, Symbol
from onnx_fx.frontend.conversion.types import python_type_of
from onnx_fx.ops import sizes
from onnx_fx.ops.registry import Exact, is_fixed, is_supplied

_VARIADIC = onnx.defs.OpSchema.FormalParameterOption.Variadic
_READERS: dict[Any, Any] = {
    int: sizes.read_int,
    float: sizes.read_float,
    bool: sizes.read_bool,
    list[int]: sizes.read_ints,
    list[float]: sizes.read_floats,
}
_FROM_NODE = ("device", "opset", "output_count", "output_dtype", "output_type")


def host_value(scope: Scope, symbol: Symbol, wants: Any) -> Any:
    """The symbol as Python numbers. A tensor is read only when there is no other way."""
    is_list = typing.get_origin(wants) is list
    element = typing.get_args(wants)[0] if is_list else wants
    if isinstance(symbol, IntList) and wants == list[int]:
        return symbol.node
    if isinstance(symbol, Constant):
        items = [element(item) for item in symbol.array.ravel().tolist()]
    elif isinstance(symbol, Scalars) and element in (int, bool):
        items = [_scalar(scope, item, element) for item in symbol.items.flat]
    else:
        return scope.call(_READERS[wants], scope.pin(symbol), returns=wants)
    if not is_list and len(items) != 1:
        raise ModelError(f"expected one number, but found {len(items)}")
    return items if is_list else items[0]


def _scalar(scope: Scope, item: Any, wants: type) -> Any:
    if wants is int:
        return scope.as_int(item)
    if not isinstance(item, fx.Node):
        return bool(item)
    return item if python_type(item) is bool else scope.call(operator.ne, item, 0, returns=bool)


def _input(scope: Scope, symbol: Any, wants: Any) -> Any:
    if isinstance(symbol, list):
        return [scope.value(item) for item in symbol]
    if symbol is not None and wants in _READERS:
        return host_value(scope, symbol, wants)
    return scope.value(symbol)


def _attribute(scope: Scope, name: str, value: Any, wants: Any) -> Any:
    if value is None:
        return None
    if wants is torch.dtype:
        # The first version of Cast names the type.
        return scope.dtype(ir.DataType[value] if isinstance(value, str) else ir.DataType(value))
    if wants is np.ndarray:
        return scope.host_array(name, np.asarray(value))
    if wants is Tensor or (isinstance(value, np.ndarray) and wants not in _READERS):
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray):
            array = array.astype(np.float32)  # which is what float attributes are
        return scope.tensor(Constant(array, name, isinstance(value, Exact)))
    return host_value(scope, Constant(np.asarray(value)), wants) if wants in _READERS else value


def _assign_inputs(
    node: ir.Node, inputs: list[Symbol], signature: Signature, attributes: dict[str, Any]
) -> dict[str, int | slice]:
    """For each parameter that takes inputs, their position."""
    schema = schema_of(node.domain, node.op_type, node.version or 1)
    formal = list(schema.inputs) if schema else []
    free = [
        name for name in signature.parameters if name not in attributes and name not in _FROM_NODE
    ]
    assigned: dict[str, int | slice] = {}
    for index, symbol in enumerate(inputs):
        name = snake_case(formal[index].name) if index < len(formal) else None
        if name not in free:
            name = free[index] if index < len(free) else None
        if name is None or name in assigned:
            if symbol is None:
                continue
            raise ModelError(f"the operator does not take an input at position {index}")
        parameter = signature.parameters[name]
        if index < len(formal):
            several = formal[index].option == _VARIADIC
        else:
            several = not isinstance(symbol, fx.Node) or python_type(symbol) != list[Tensor]
        if parameter.kind == inspect.Parameter.VAR_POSITIONAL or (
            several and parameter.wants == list[Tensor]
        ):
            return assigned | {name: slice(index, None)}
        assigned[name] = index
    return assigned


def _type_number(value: ir.Value | None) -> int:
    return int(value.dtype) if value is not None and value.dtype is not None else 0


def _from_node(scope: Scope, node: ir.Node, name: str) -> Any:
    if name == "device":
        return scope.device()
    if name == "opset":
        return node.version
    if name == "output_count":
        return len(node.outputs)
    if name == "output_type":
        return _type_number(node.outputs[0])
    dtype = node.outputs[0].dtype or ir.DataType.FLOAT
    return None if dtype == ir.DataType.STRING else scope.dtype(dtype)


def _missing(node: ir.Node, parameter: Parameter) -> None:
    if not parameter.nullable:
        raise ModelError(f"{node.op_type} needs {parameter.name!r}, which the node does not give")


def bind(
    scope: Scope, node: ir.Node, inputs: list[Symbol], signature: Signature | None
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments for the node's function."""
    attributes = read_attributes(node)
    if is_supplied(node):
        inputs = list(map(scope.listed, inputs))
    if signature is None:
        return [scope.value(symbol) for symbol in inputs], {}
    assigned = _assign_inputs(node, inputs, signature, attributes)
    args: list[Any] = []
    kwargs = {
        name: _attribute(scope, name, value, None)
        for name, value in attributes.items()
        if name not in signature.parameters
    }
    by_position = True
    for name, parameter in signature.parameters.items():
        typed_input = assigned.get(name.removesuffix("_type"))
        if name in assigned and inputs[assigned[name]] is not None:
            value = _input(scope, inputs[assigned[name]], parameter.wants)
        elif name in attributes:
            value = _attribute(scope, name, attributes[name], parameter.wants)
            by_position = by_position and parameter.required
        elif name in _FROM_NODE:
            value = _from_node(scope, node, name)
        elif name.endswith("_type") and isinstance(typed_input, int):
            value = _type_number(node.inputs[typed_input])
        elif parameter.kind == inspect.Parameter.VAR_POSITIONAL:
            continue
        elif parameter.required:
            _missing(node, parameter)
            value = None
        else:
            by_position = False
            continue
        if parameter.kind == inspect.Parameter.VAR_POSITIONAL:
            args.extend(value)
        elif by_position and parameter.kind != inspect.Parameter.KEYWORD_ONLY:
            args.append(value)
        else:
            kwargs[name] = value
    return args, kwargs


def returns_several(node: ir.Node, function: Any) -> bool:
    """Whether the function's result is to be unpacked into the node's outputs."""
    signature = signature_of(function)
    returns = signature.returns if signature else Tensor
    if typing.get_origin(returns) is tuple:
        return True
    schema = schema_of(node.domain, node.op_type, node.version or 1)
    if schema is not None and schema.outputs[-1].option == _VARIADIC:
        return True
    return len(node.outputs) > 1 and returns not in (Tensor, np.ndarray)


def call_operator(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> list[Symbol]:
    function = definition(node)
    assert function is not None
    signature = signature_of(function)
    inputs = [scope.pin(x) if is_fixed(node, i) else x for i, x in enumerate(inputs)]
    args, kwargs = bind(scope, node, inputs, signature)
    if not returns_several(node, function):
        returns = signature.returns if signature else Tensor
        if returns not in (list[Tensor], np.ndarray):
            returns = python_type_of(node.outputs[0])
        return [scope.emit("call_function", function, args, kwargs, returns)]
    results = scope.emit("call_function", function, args, kwargs, tuple)
    return scope.unpack(results, node.outputs)
