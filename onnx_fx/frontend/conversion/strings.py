"""Nodes that work on strings or maps, which torch has no tensors for.

Each becomes a call of a child module that runs outside compiled graphs:

- An operator for tensors runs on integers that stand for the strings.
- An operator with a vocabulary runs on positions in it, with a look-up before or after.
- An operator that is written for arrays or dicts, and any that a user supplied, gets them.
"""

import functools
import typing
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType
from torch import Tensor, fx

from onnx_fx.errors import UnsupportedError
from onnx_fx.frontend.conversion import binder, shapes
from onnx_fx.frontend.conversion.attributes import definition, plain_value, signature_of
from onnx_fx.frontend.conversion.scope import Scope, python_type
from onnx_fx.frontend.conversion.symbols import Constant, Symbol
from onnx_fx.frontend.conversion.types import python_type_of
from onnx_fx.ops import text_codes
from onnx_fx.ops.registry import is_standard, is_supplied
from onnx_fx.runtime.strings import OnCodes, OnHost

# What operators for tensors do with the elements. With any other, strings have no meaning.
_MOVES = {
    *("ArrayFeatureExtractor", "CenterCropPad", "Chunk", "Compress", "Concat"),
    *("ConcatFromSequence", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements"),
    *("GatherND", "OneHot", "Pad", "PadRows", "Reshape", "Resize", "ReverseSequence", "Scatter"),
    *("ScatterElements", "ScatterND", "Slice", "SpaceToDepth", "Split", "SplitToSequence"),
    *("Squeeze", "TensorScatter", "Tile", "Transpose", "Trilu", "Unsqueeze", "Upsample", "Where"),
}
_COMPARES = {"Equal", "NonZero", "Unique"}
_READS_SHAPE = ("Shape", "Size", "RandomNormalLike", "RandomUniformLike")
_CASTS = ("Cast", "CastLike")


def _holds_strings(value: ir.Value | None, symbol: Symbol) -> bool:
    if isinstance(symbol, Constant):
        return symbol.dtype == DataType.STRING
    if isinstance(symbol, fx.Node) and python_type(symbol) is np.ndarray:
        return True
    return value is not None and value.dtype == DataType.STRING


def _declare_strings(value: ir.Value, holds: Any) -> None:
    """Give the type that inference could not, as it stops at operators without a schema."""
    if value.dtype in (None, DataType.UNDEFINED):
        tensor = ir.TensorType(DataType.STRING)
        value.type = ir.SequenceType(tensor) if typing.get_origin(holds) is list else tensor


def _mentions(annotation: Any, *kinds: type) -> bool:
    return (typing.get_origin(annotation) or annotation) in kinds or any(
        _mentions(part, *kinds) for part in typing.get_args(annotation)
    )


@functools.cache
def _needs_host(function: Callable[..., Any]) -> bool:
    signature = signature_of(function)
    return signature is not None and (
        _mentions(signature.returns, np.ndarray, dict)
        or any(_mentions(parameter.wants, dict) for parameter in signature.parameters.values())
    )


def _call(scope: Scope, name: str, module: OnHost, args: list[Any], returns: Any) -> fx.Node:
    result = scope.call_child(name, module, *args)
    result.meta["python_type"] = returns
    return result


def _helper(scope: Scope, function: Callable[..., Any], *args: Any, **attributes: Any) -> fx.Node:
    module = OnHost(function, (), attributes)
    return _call(scope, function.__name__, module, list(args), function.__annotations__["return"])


def _operator(
    scope: Scope, node: ir.Node, inputs: list[Symbol], are_strings: list[bool] | None = None
) -> list[Symbol]:
    """Call the node's function on the host: on codes if `are_strings` is given."""
    function = definition(node)
    assert function is not None
    signature = signature_of(function)
    args, kwargs = binder.bind(scope, node, inputs, signature)
    computed: dict[str, Any] = {}
    for name, value in kwargs.items():
        if any(isinstance(item, fx.Node) for item in (value if type(value) is list else [value])):
            computed[name] = value
    fixed = {name: value for name, value in kwargs.items() if name not in computed}
    args, parts = [*args, *computed.values()], (function, list(computed), fixed)
    several = binder.returns_several(node, function)
    returns = signature.returns if signature else Tensor
    if are_strings is None:
        module = OnHost(*parts)
        kinds = typing.get_args(returns) if typing.get_origin(returns) is tuple else [returns]
        are_strings = [_mentions(kind, np.ndarray) for kind in kinds]
    else:
        module = OnCodes(*parts, compares=node.op_type in _COMPARES, are_strings=are_strings)
        args.insert(0, scope.device())
    for output, is_strings in zip(node.outputs, are_strings):
        if is_strings:
            _declare_strings(output, None if several else returns)
    holds = python_type_of(node.outputs[0])
    result = _call(scope, node.name or node.op_type, module, args, tuple if several else holds)
    return scope.unpack(result, node.outputs) if several else [result]


def _on_codes(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> list[Symbol]:
    if node.op_type not in _MOVES | _COMPARES:
        raise UnsupportedError(f"{node.op_type} is not defined on strings")
    for name, plain in (("reduction", "none"), ("mode", "nearest")):
        blends = name == "reduction" or node.op_type in ("Resize", "Upsample")
        if blends and (found := node.attributes.get_string(name, plain)) != plain:
            raise UnsupportedError(f"{name}={found!r} is not defined on strings")
    are_strings = [node.op_type in _MOVES] * len(node.outputs)
    are_strings[0] |= node.op_type == "Unique"
    return _operator(scope, node, inputs, are_strings)


def reorder(scope: Scope, function: Callable[..., Tensor], x: Any, *args: Any) -> fx.Node:
    """Call a torch function that only moves elements, which may be strings."""
    if python_type(x) is not np.ndarray:
        return scope.call(function, x, *args)
    module = OnCodes(function, (), {}, compares=False, are_strings=[True])
    return _call(scope, function.__name__, module, [scope.device(), x, *args], np.ndarray)


def _with_vocabulary(
    scope: Scope,
    node: ir.Node,
    inputs: list[Symbol],
    from_strings: bool,
    vocabularies: text_codes.Vocabularies,
) -> list[Symbol]:
    attributes = {
        name: plain_value(attribute)
        for name, attribute in node.attributes.items()
        if "string" in name or name.endswith("_tensor")
    }
    keys, strings = vocabularies(attributes, from_strings)
    if from_strings:
        table, x = text_codes.code_table(keys), scope.tensor(inputs[0])
        inputs = [_helper(scope, text_codes.encode, x, scope.device(), table=table), *inputs[1:]]
    results = binder.call_operator(scope, node, inputs)
    if len(strings) and isinstance(codes := results[0], fx.Node):
        codes.meta["python_type"], scope.hint = Tensor, node.outputs[0].name
        results[0] = _helper(scope, text_codes.decode, codes, strings=np.array(strings, object))
        _declare_strings(node.outputs[0], np.ndarray)
    return results


def _cast(
    scope: Scope, node: ir.Node, inputs: list[Symbol], are_strings: list[bool]
) -> list[Symbol] | None:
    to = node.attributes["to"].value if node.op_type == "Cast" else None
    if to in (DataType.STRING, "STRING") or any(are_strings[1:]):
        _declare_strings(node.outputs[0], np.ndarray)
        if are_strings[0]:
            return inputs[:1]
        return [_helper(scope, text_codes.spell_numbers, scope.tensor(inputs[0]))]
    if not are_strings[0]:
        return None
    dtype = node.outputs[0].dtype or (DataType(to) if isinstance(to, int) else DataType.FLOAT)
    x, whole = scope.tensor(inputs[0]), dtype.is_integer()
    numbers = _helper(scope, text_codes.parse_numbers, x, scope.device(), whole=whole)
    return binder.call_operator(scope, node, [numbers, *inputs[1:]])


def _on_lists(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> list[Symbol]:
    """Sequence operators never look into the elements."""
    if node.op_type != "SequenceLength":
        _declare_strings(node.outputs[0], None if node.op_type == "SequenceAt" else list[Tensor])
    return shapes.track(scope, node, inputs) or binder.call_operator(scope, node, inputs)


def call_on_strings(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> list[Symbol] | None:
    function = definition(node)
    assert function is not None
    are_strings = list(map(_holds_strings, node.inputs, inputs))
    for value, symbol, is_strings in zip(node.inputs, inputs, are_strings):
        if is_strings and value is not None and isinstance(symbol, fx.Node):
            _declare_strings(value, python_type(symbol))
    if vocabularies := text_codes.VOCABULARIES.get(function):
        return _with_vocabulary(scope, node, inputs, are_strings[0], vocabularies)
    if _needs_host(function):
        return _operator(scope, node, inputs)
    if is_standard(node, *_CASTS):
        return _cast(scope, node, inputs, are_strings)
    if is_supplied(node):
        returns_strings = any(value.dtype == DataType.STRING for value in node.outputs)
        return _operator(scope, node, inputs) if returns_strings or any(are_strings) else None
    if not any(are_strings):
        return None
    if node.op_type.startswith("Sequence"):
        return _on_lists(scope, node, inputs)
    if node.op_type in _READS_SHAPE:
        inputs = [_helper(scope, text_codes.like, scope.tensor(inputs[0]), scope.device())]
        return shapes.track(scope, node, inputs) or binder.call_operator(scope, node, inputs)
    signature = signature_of(function)
    if signature and any(each.wants is np.ndarray for each in signature.parameters.values()):
        return _operator(scope, node, inputs)
    return _on_codes(scope, node, inputs)
