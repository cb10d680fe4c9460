"""Match a node's attributes to an operator's signature, before anything is converted."""

import functools
import inspect
import keyword
import types
import typing
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnx_fx.common import dtypes, graphs
from onnx_fx.common.identifiers import snake_case
from onnx_fx.errors import ModelError, UnsupportedError
from onnx_fx.ops import registry

# An in-place hint of opsets 1 to 5, which never changed a result.
_LEGACY_HINT = "consumed_inputs"


@dataclass(frozen=True)
class Parameter:
    name: str
    wants: Any  # the annotation, without `| None`
    required: bool
    nullable: bool
    kind: Any


@dataclass(frozen=True)
class Signature:
    parameters: dict[str, Parameter]
    returns: Any
    takes_any_attribute: bool


@functools.cache
def signature_of(function: registry.Function) -> Signature | None:
    """None for torch's own functions, which take the node's inputs and no attributes."""
    if inspect.isbuiltin(function):
        return None
    signature = inspect.signature(function, eval_str=True)
    parameters = {}
    for name, parameter in signature.parameters.items():
        wants, nullable = parameter.annotation, False
        if typing.get_origin(wants) in (typing.Union, types.UnionType):
            options = [option for option in typing.get_args(wants) if option is not type(None)]
            wants, nullable = options[0], type(None) in typing.get_args(wants)
        if typing.get_origin(wants) is list:
            wants = list[typing.get_args(wants)[0]]  # type: ignore[misc]
        required = parameter.default is parameter.empty
        if parameter.kind != parameter.VAR_KEYWORD:
            parameters[name] = Parameter(name, wants, required, nullable, parameter.kind)
    takes_any = len(parameters) < len(signature.parameters)
    return Signature(parameters, signature.return_annotation, takes_any)


@functools.cache
def schema_of(domain: str, name: str, version: int) -> onnx.defs.OpSchema | None:
    known = onnx.defs.has(name, version, domain)
    return onnx.defs.get_schema(name, version, domain) if known else None


def definition(node: ir.Node) -> registry.Function | None:
    function = registry.find(node.domain, node.op_type, node.version or 1)
    if function is None or any(map(graphs.is_used, node.outputs[1:])):
        return function
    return registry.TRAITS[function].first_output or function


def plain_value(attribute: ir.Attr) -> Any:
    """Numbers, strings and lists of them as they are; a tensor as an array."""
    value = attribute.value
    if attribute.type == ir.AttributeType.TENSOR:
        array = attribute.as_tensor().numpy()
        return dtypes.from_numpy(array) if array.dtype.kind in "OSU" else array
    return list(value) if isinstance(value, tuple | list) else value


def _match(
    given: dict[str, Any], signature: Signature | None, ignored: Collection[str]
) -> dict[str, Any]:
    matched = {}
    for name, value in given.items():
        known = signature.parameters if signature else {}
        spellings = (name, snake_case(name), f"{name}_")
        parameter = next((spelling for spelling in spellings if spelling in known), None)
        # The key of a keyword argument is pasted into source.
        is_safe = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        if parameter is None and signature and signature.takes_any_attribute and is_safe:
            parameter = name
        if parameter is not None:
            matched[parameter] = value
        elif name not in ignored and name != _LEGACY_HINT:
            raise UnsupportedError(f"the attribute {name!r} is not known")
    return matched


def read_attributes(node: ir.Node) -> dict[str, Any]:
    """The node's attributes by parameter name. Raises if one has no reader or a refused value."""
    function = definition(node)
    assert function is not None
    registered = registry.find(node.domain, node.op_type, node.version or 1)
    traits = registry.TRAITS[registered or function]
    values = {name: plain_value(attribute) for name, attribute in node.attributes.items()}
    for name, allowed in traits.choices.items():
        for value in np.ravel(values.get(name, [])).tolist():
            if value not in allowed:
                listed = ", ".join(map(str, allowed))
                raise UnsupportedError(f"{name}={value!r} is not one of {listed}")
    if traits.check:
        traits.check(node)
    if traits.prepare:
        arguments = _match(values, signature_of(traits.prepare), traits.ignored)
        try:
            values = traits.prepare(**arguments)
        except (TypeError, ValueError, IndexError, KeyError) as error:
            raise ModelError(f"the attributes are not valid: {error}") from error
    ignored = traits.ignored
    if function is not registered and (full := signature_of(registered or function)):
        # What only the other outputs depend on.
        ignored += tuple(name for name in values if snake_case(name) in full.parameters)
    return _match(values, signature_of(function), ignored)
