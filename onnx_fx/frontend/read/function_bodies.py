"""Spell out the operators that we do not define, by the function bodies in ONNX's schemas."""

from typing import Any

import onnx
import onnx_ir as ir

from onnx_fx.common import graphs
from onnx_fx.errors import ModelError
from onnx_fx.frontend.read.inference import infer
from onnx_fx.frontend.read.inlining import inlined
from onnx_fx.frontend.read.schemas import find_schema
from onnx_fx.ops import registry


def _type_bytes(value: ir.Value | None) -> bytes:
    proto = onnx.TypeProto()
    if value is not None and value.type is not None:
        ir.serde.serialize_type_into(proto, value.type)
        if value.shape is not None:
            ir.serde.serialize_shape_into(proto, value.shape)
    return proto.SerializeToString()


def _body_bytes(node: ir.Node, schema: Any) -> bytes:
    """The newest body that the node's opset allows. Empty if there is none for this node."""
    fixed, built = schema.function_opset_versions, schema.context_dependent_function_opset_versions
    version = max((v for v in [*fixed, *built] if v <= (node.version or 1)), default=None)
    if version is None:
        return b""
    if version in fixed:
        return schema.get_function_with_opset_version(version)
    return schema.get_context_dependent_function_with_opset_version(
        version, ir.to_proto(node).SerializeToString(), list(map(_type_bytes, node.inputs))
    )


def _function(node: ir.Node) -> ir.Function | None:
    if registry.find(node.domain, node.op_type, node.version or 1) or any(graphs.bodies(node)):
        return None
    found = find_schema(node)
    # An attribute that the schema lacks is left for the audit to report.
    if found is None or node.attributes.keys() - found.attribute_types.keys():
        return None
    try:
        body = _body_bytes(node, found.original)
    except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
        raise ModelError(f"{graphs.place(node)}: {error}") from error
    if not body:
        return None
    proto = onnx.FunctionProto.FromString(body)
    proto.name, proto.domain = node.op_type, node.domain
    # A body need not compute the outputs that the node omits.
    proto.output[:] = [name for name, value in zip(proto.output, node.outputs) if value.name]
    proto.ClearField("attribute")
    proto.ClearField("attribute_proto")
    for name, attribute in found.original.attributes.items():
        if attribute.default_value.name:
            proto.attribute_proto.append(attribute.default_value)
        else:
            proto.attribute.append(name)
    return ir.serde.deserialize_function(proto)


def _spelled_out(node: ir.Node, function: ir.Function) -> ir.Graph:
    """A graph that computes the node's named outputs from the inputs that it is given."""
    inputs = [None if v is None else ir.Value(name=f"in{i}") for i, v in enumerate(node.inputs)]
    outputs = [ir.Value(name=f"out{i}") for i, v in enumerate(node.outputs) if v.name]
    attributes = node.attributes.values()
    call = ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs, name=node.name)
    graph = ir.Graph(
        [value for value in inputs if value is not None],
        outputs,
        nodes=[call],
        opset_imports={node.domain: node.version or 1},
    )
    return inlined(ir.Model(graph, ir_version=onnx.IR_VERSION, functions=[function])).graph


def _replace(node: ir.Node, body: ir.Graph) -> None:
    graph, results, nodes = node.graph, list(body.outputs), list(body)
    assert graph is not None
    for inner in graphs.all_nodes(body):
        inner.meta["place"] = f"{graphs.place(node)} > {graphs.place(inner).partition(' > ')[2]}"
    for formal, given in zip(body.inputs, [value for value in node.inputs if value is not None]):
        formal.replace_all_uses_with(given)
    body.outputs.clear()
    body.remove(nodes)
    graph.insert_before(node, nodes)
    for old, new in zip([value for value in node.outputs if value.name], results):
        new.name, new.type = old.name, new.type or old.type
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    graph.remove(node, safe=True)
    for name in list(body.initializers):
        constant = body.initializers.pop(name)
        while constant.name in graph.initializers:
            constant.name = f"{constant.name}_{len(graph.initializers)}"
        graph.register_initializer(constant)


def expand_function_bodies(graph: ir.Graph) -> None:
    """The graph must be typed, since a body may depend on the types of the node's inputs."""
    while found := [(n, f) for n in graphs.all_nodes(graph) if (f := _function(n)) is not None]:
        for node, function in found:
            _replace(node, _spelled_out(node, function))
        graphs.drop_dead_nodes(graph)
        infer(graph)
