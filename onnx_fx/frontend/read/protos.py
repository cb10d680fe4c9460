"""Between protobuf and onnx_ir, which neither validates a model nor takes every valid one."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import AttributeProto, numpy_helper

from onnx_fx.common.graphs import INTERNAL
from onnx_fx.errors import ModelError, UnsupportedError
from onnx_fx.frontend.read import tensors
from onnx_fx.frontend.read.limits import MAX_DENSE_BYTES, MAX_NESTING
from onnx_fx.frontend.read.maps import hide_map, restore_map

# Each level of bodies is a graph, a node and an attribute; types nest a little at the bottom.
_MAX_MESSAGE_DEPTH = 3 * MAX_NESTING + 16
TOO_DEEP = f"bodies are nested more than {MAX_NESTING} deep, which is the limit"
_ATTRIBUTE_FIELDS = {
    "f": AttributeProto.FLOAT,
    "i": AttributeProto.INT,
    "s": AttributeProto.STRING,
    "t": AttributeProto.TENSOR,
    "g": AttributeProto.GRAPH,
    "floats": AttributeProto.FLOATS,
    "ints": AttributeProto.INTS,
    "strings": AttributeProto.STRINGS,
}


@functools.cache
def _fields(message_type: Any, kind: str) -> list[tuple[str, bool]]:
    """The names of the fields of one kind, and whether each is repeated."""
    fields = [f for f in message_type.DESCRIPTOR.fields if f.type == getattr(f, f"TYPE_{kind}")]
    return [(f.name, hasattr(getattr(message_type(), f.name), "extend")) for f in fields]


def messages(root: Any) -> Iterator[Any]:
    """Every message, each before its parts are looked up, so that the caller may change them."""
    pending = [(root, 0)]
    while pending:
        message, depth = pending.pop()
        if depth > _MAX_MESSAGE_DEPTH:
            raise UnsupportedError(TOO_DEEP)
        yield message
        for name, repeated in _fields(message.__class__, "MESSAGE"):
            if repeated:
                pending += [(part, depth + 1) for part in getattr(message, name)]
            elif message.HasField(name):
                pending.append((getattr(message, name), depth + 1))


def _decode_text(message: Any) -> None:
    """Protobuf gives bytes for text that is not UTF-8, such as names in a local encoding."""
    for name, repeated in _fields(message.__class__, "STRING"):
        text = getattr(message, name)
        if isinstance(text, bytes):
            setattr(message, name, text.decode(errors="backslashreplace"))
        elif repeated:
            for index, item in enumerate(text):
                if isinstance(item, bytes):
                    text[index] = item.decode(errors="backslashreplace")


def _refuse_repeats(what: str, names: Iterable[Any]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ModelError(f"{what} {name!r} is defined {count} times")


def _refuse_redefinitions(given: Iterable[str], nodes: Iterable[onnx.NodeProto]) -> None:
    produced = (name for node in nodes for name in node.output if name)
    _refuse_repeats("the value", [*given, *produced])


def _definition(tensor: onnx.TensorProto) -> Any:
    """Equal for tensors of the same contents, in whichever field they are stored."""
    tensors.check_tensor(tensor)
    if tensor.data_location == tensor.EXTERNAL:
        contents: Any = sorted((entry.key, entry.value) for entry in tensor.external_data)
    elif tensor.data_type == tensor.STRING:
        contents = list(tensor.string_data)
    else:
        contents = ir.serde.TensorProtoTensor(tensor).tobytes()
    return tensor.data_type, list(tensor.dims), contents


def _constant_of(node: onnx.NodeProto) -> onnx.TensorProto | None:
    is_constant = node.op_type == "Constant" and node.domain in ("", "ai.onnx")
    is_whole = len(node.output) == len(node.attribute) == 1
    return (
        node.attribute[0].t
        if is_constant and is_whole and node.attribute[0].HasField("t")
        else None
    )


def _drop_repeated_definitions(graph: onnx.GraphProto) -> None:
    """Keep the first of equal declarations of an input, and of equal stored values.

    Exporters repeat a weight for each layer that shares it.
    """
    declared: dict[str, onnx.ValueInfoProto] = {}
    repeats = [
        (graph.input, index)
        for index, value in enumerate(graph.input)
        if (first := declared.setdefault(value.name, value)) is not value and first == value
    ]
    listed = [(graph.initializer, i, t.name, t) for i, t in enumerate(graph.initializer)]
    for index, node in enumerate(graph.node):
        if (tensor := _constant_of(node)) is not None:
            listed.append((graph.node, index, node.output[0], tensor))
    stored: dict[str, onnx.TensorProto] = {}
    for field, index, name, tensor in listed:
        if name in stored and _definition(stored[name]) == _definition(tensor):
            repeats.append((field, index))
        else:
            stored[name] = tensor
    for field, index in reversed(repeats):
        del field[index]


class _Preparer:
    """Has a method for each type of message that needs a check or a change."""

    def __init__(self) -> None:
        self._dense_bytes = 0

    def _dense(self, sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        _decode_text(sparse.values)
        self._dense_bytes += tensors.dense_bytes(sparse)
        if self._dense_bytes > MAX_DENSE_BYTES:
            raise UnsupportedError(
                f"with {sparse.values.name!r}, the sparse tensors take {self._dense_bytes} bytes "
                f"when dense; the limit is {MAX_DENSE_BYTES}"
            )
        return tensors.dense(sparse)

    def model(self, model: onnx.ModelProto) -> None:
        _refuse_repeats("the function", ((f.domain, f.name, f.overload) for f in model.functions))
        if not model.graph.output:
            raise ModelError("the graph has no outputs")

    def function(self, function: onnx.FunctionProto) -> None:
        _refuse_redefinitions(function.input, function.node)

    def graph(self, graph: onnx.GraphProto) -> None:
        graph.initializer.extend(map(self._dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
        _drop_repeated_definitions(graph)
        inputs = {value.name: value for value in graph.input}
        weights = {tensor.name for tensor in graph.initializer} - inputs.keys()
        _refuse_redefinitions([*(value.name for value in graph.input), *weights], graph.node)
        for output in graph.output:
            # onnx_ir keeps the last declaration of a value.
            if output.name in inputs and inputs[output.name].HasField("type"):
                output.type.CopyFrom(inputs[output.name].type)

    def node(self, node: onnx.NodeProto) -> None:
        if node.domain == INTERNAL:
            raise ModelError(f"the node {node.name!r} is in the reserved domain {INTERNAL!r}")
        if len(node.attribute) > 1:
            _refuse_repeats(f"in {node.op_type}, the attribute", (a.name for a in node.attribute))
        if node.op_type != "Constant" or node.domain not in ("", "ai.onnx"):
            return
        # Whatever may be a weight becomes a tensor, so that `save` has a place to write it.
        for attribute in node.attribute:
            if attribute.name == "value_floats" and not attribute.ref_attr_name:
                tensor = numpy_helper.from_array(np.array(attribute.floats, np.float32))
                attribute.CopyFrom(onnx.helper.make_attribute("value", tensor))
            elif attribute.name == "sparse_value":
                attribute.name = "value"

    def attribute(self, attribute: AttributeProto) -> None:
        if attribute.type == AttributeProto.SPARSE_TENSOR:
            attribute.type = AttributeProto.TENSOR
            if not attribute.ref_attr_name:
                attribute.t.CopyFrom(self._dense(attribute.sparse_tensor))
                attribute.ClearField("sparse_tensor")
        if attribute.ref_attr_name:
            return
        if attribute.type == AttributeProto.UNDEFINED:
            # The first files did not record an attribute's type.
            given = [f.name for f, _ in attribute.ListFields() if f.name in _ATTRIBUTE_FIELDS]
            if len(given) != 1:
                raise ModelError(f"the attribute {attribute.name!r} has no type")
            attribute.type = _ATTRIBUTE_FIELDS[given[0]]
        if attribute.type == AttributeProto.TENSOR and not attribute.HasField("t"):
            raise ModelError(f"the attribute {attribute.name!r} has no tensor")
        if attribute.type in (AttributeProto.GRAPHS, AttributeProto.TENSORS):
            raise UnsupportedError(f"the attribute {attribute.name!r} lists graphs or tensors")

    def type(self, proto: onnx.TypeProto) -> None:
        kind = proto.WhichOneof("value")
        if proto.opaque_type.domain == INTERNAL:
            raise ModelError(f"a type is in the reserved domain {INTERNAL!r}")
        if kind == "map_type":
            hide_map(proto)
        elif kind in ("sequence_type", "optional_type"):
            element = getattr(proto, kind).elem_type
            # onnx_ir needs an element type, if only an undefined one.
            if element.WhichOneof("value") in (None, "tensor_type"):
                element.tensor_type.elem_type = element.tensor_type.elem_type


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__cause__) if error.__cause__ else error


def to_ir(proto: onnx.ModelProto) -> ir.Model:
    """The checked model. This changes `proto`, and the tensors stay part of it."""
    preparer = _Preparer()
    steps: dict[type, Any] = {
        onnx.ModelProto: preparer.model,
        onnx.FunctionProto: preparer.function,
        onnx.GraphProto: preparer.graph,
        onnx.NodeProto: preparer.node,
        onnx.AttributeProto: preparer.attribute,
        onnx.TypeProto: preparer.type,
        onnx.TensorProto: tensors.check_tensor,
    }
    for message in messages(proto):
        _decode_text(message)
        if step := steps.get(type(message)):
            step(message)
    try:
        model = ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, ValueError) as error:
        raise ModelError(f"the file is damaged: {str(_root_cause(error))[:300]}") from error
    model.graph.meta["training_info"] = list(proto.training_info)  # which onnx_ir drops
    return model


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The way back. Unlike onnx_ir's own function, it restores map types and `training_info`."""
    proto = ir.serde.serialize_model(model)
    proto.training_info.extend(model.graph.meta.get("training_info", ()))
    for message in messages(proto):
        if isinstance(message, onnx.TypeProto):
            restore_map(message)
    return proto
