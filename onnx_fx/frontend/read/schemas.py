"""Check nodes against ONNX's schemas, so that later stages may rely on their form."""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir

from onnx_fx.common import graphs
from onnx_fx.errors import ModelError
from onnx_fx.frontend.read.maps import as_map
from onnx_fx.ops.registry import is_supplied

_Option = onnx.defs.OpSchema.FormalParameterOption
_CONTAINERS = {"seq": "a sequence", "map": "a map"}
_TYPE_ATTRIBUTES = frozenset({"to", "dtype", "output_dtype", "output_datatype"})
_TYPE_NUMBERS = frozenset(ir.DataType)
_ONLY_TYPES = {frozenset([f"tensor({t.name.lower()})"]): ir.TensorType(t) for t in ir.DataType}


@dataclass(frozen=True)
class Formal:
    name: str
    required: bool
    type_name: str | None  # values with the same one have the same type
    only_type: ir.TensorType | None
    kinds: frozenset[str]  # of the types that it allows


@dataclass(frozen=True)
class Schema:
    """A copy of what is read for every node, since each read of the original builds it anew."""

    original: onnx.defs.OpSchema
    inputs: list[Formal]
    outputs: list[Formal]
    attribute_types: dict[str, int]
    required_attributes: list[str]


def _kinds(types: Collection[str]) -> frozenset[str]:
    """Coarser than the types, since most operators work on more types than their schemas list."""
    kinds = set()
    for spelled in types:
        outer, _, inner = spelled.removeprefix("optional(").partition("(")
        if outer != "tensor":
            kinds.add(_CONTAINERS.get(outer, outer))
        elif inner.startswith("string"):
            kinds.add("strings")
        else:
            kinds.update(["integers"] if "int" in inner else ["integers", "floats"])
    return frozenset(kinds)


def kind_of(onnx_type: Any) -> str | None:
    if isinstance(onnx_type, ir.OptionalType):
        return kind_of(onnx_type.elem_type)
    if isinstance(onnx_type, ir.SequenceType):
        return _CONTAINERS["seq"]
    if as_map(onnx_type) is not None:
        return _CONTAINERS["map"]
    if onnx_type is None or not onnx_type.dtype:
        return None
    if onnx_type.dtype.is_string():
        return "strings"
    return "floats" if onnx_type.dtype.is_floating_point() else "integers"


def _formals(parameters: Collection[onnx.defs.OpSchema.FormalParameter]) -> list[Formal]:
    return [
        Formal(
            p.name,
            p.option == _Option.Single or (p.option == _Option.Variadic and p.is_homogeneous),
            p.type_str if p.is_homogeneous and "(" not in p.type_str else None,
            _ONLY_TYPES.get(frozenset(p.types)),
            _kinds(p.types),
        )
        for p in parameters
    ]


def _attribute_types(schema: Any) -> dict[str, int]:
    return {name: int(attribute.type) for name, attribute in schema.attributes.items()}


@functools.lru_cache(maxsize=4096)
def _schema(domain: str, name: str, version: int) -> Schema | None:
    if not onnx.defs.has(name, domain):
        return None
    # Exporters use some operators, such as LayerNormalization, before the opset that added them.
    while not onnx.defs.has(name, version, domain):
        version += 1
    schema = onnx.defs.get_schema(name, version, domain)
    types = _attribute_types(schema)
    required = [name for name, attribute in schema.attributes.items() if attribute.required]
    return Schema(schema, _formals(schema.inputs), _formals(schema.outputs), types, required)


@functools.cache
def _types_at_any_version(domain: str, name: str) -> dict[str, int]:
    """One function may serve all versions of an operator, and so read all their attributes."""
    types: dict[str, int] = {}
    version = onnx.defs.get_schema(name, domain).since_version
    while onnx.defs.has(name, version, domain):
        schema = onnx.defs.get_schema(name, version, domain)
        types = _attribute_types(schema) | types
        version = schema.since_version - 1
    return types


def find_schema(node: ir.Node) -> Schema | None:
    """None also where a user's definition, which may mean anything, replaces ONNX's."""
    return None if is_supplied(node) else _schema(node.domain, node.op_type, node.version or 1)


def formal_at(formals: list[Formal], index: int) -> Formal:
    return formals[min(index, len(formals) - 1)]


def _body_problem(node: ir.Node) -> str | None:
    inputs, outputs = len(node.inputs), len(node.outputs)
    if node.op_type == "If":
        inputs = 0
    elif node.op_type == "Loop":
        inputs, outputs = max(inputs, 2), outputs + 1
        if outputs < inputs - 1:
            return "it has fewer outputs than carried values"
    elif node.op_type == "Scan":
        inputs -= node.version == 8
        scanned = node.attributes["num_scan_inputs"].as_int()
        if not 0 < scanned <= inputs <= outputs + scanned:
            return f"num_scan_inputs={scanned} does not fit its inputs and outputs"
    for name, body in graphs.bodies(node):
        if (len(body.inputs), len(body.outputs)) != (inputs, outputs):
            return (
                f"{name} has {len(body.inputs)} inputs and {len(body.outputs)} outputs, "
                f"but should have {inputs} and {outputs}"
            )
    return None


def _names_a_type(value: Any) -> bool:
    # The first version of Cast spells the type out.
    return value in (ir.DataType.__members__ if isinstance(value, str) else _TYPE_NUMBERS)


def _problem(node: ir.Node, schema: Schema) -> str | None:
    limits = schema.original
    # Exporters leave out a Loop's count and condition altogether, and pad with omitted inputs.
    fewest = 0 if node.op_type == "Loop" else limits.min_input
    given = max((i + 1 for i, value in enumerate(node.inputs) if value is not None), default=0)
    if len(node.inputs) < fewest or given > limits.max_input:
        return f"it cannot have {len(node.inputs)} inputs at opset {node.version}"
    if not limits.min_output <= len(node.outputs) <= limits.max_output:
        return f"it cannot have {len(node.outputs)} outputs at opset {node.version}"
    for index, value in enumerate(node.inputs[: limits.max_input]):
        if value is None and (formal := formal_at(schema.inputs, index)).required:
            return f"the input {formal.name!r} is required"
    for name in schema.required_attributes:
        if name not in node.attributes:
            return f"the attribute {name!r} is required"
    for name, attribute in node.attributes.items():
        elsewhere = _types_at_any_version(node.domain, node.op_type).get(name, attribute.type)
        expected = ir.AttributeType(schema.attribute_types.get(name, elsewhere))
        if attribute.type != expected:
            return f"the attribute {name!r} must be {expected.name}, not {attribute.type.name}"
        if isinstance(attribute.value, bytes):
            return f"the attribute {name!r} is not UTF-8 text"
        if name in _TYPE_ATTRIBUTES and not _names_a_type(attribute.value):
            return f"{name}={attribute.value!r} is not an element type"
    return _body_problem(node) if node.op_type in graphs.CONTROL_FLOW else None


def check_nodes(graph: ir.Graph) -> None:
    """Unknown operators and attributes are left to the audit, which lists them all."""
    for node in graphs.all_nodes(graph):
        if (schema := find_schema(node)) and (problem := _problem(node, schema)):
            raise ModelError(f"{graphs.place(node)}: {problem}")
