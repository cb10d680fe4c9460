"""Let gradients through a QuantizeLinear that a DequantizeLinear undoes.

An integer tensor cannot carry a gradient. So the levels get a twin that holds the same numbers as
floats, and each DequantizeLinear reads the twin. Integers that nothing else reads become dead.
"""

import onnx_ir as ir

from onnx_fx.common import graphs
from onnx_fx.frontend.rewrite.editing import Writer
from onnx_fx.ops.registry import is_standard, is_supplied

# Operators that only pick and move elements of their first input.
_MOVING = (
    *("DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity"),
    *("MaxPool", "Relu", "Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile"),
    *("Transpose", "Unsqueeze"),
)
_FLOAT = ir.TensorType(ir.DataType.FLOAT)


def pass_gradients(graph: ir.Graph) -> None:
    twins: dict[ir.Value | None, ir.Value] = {}
    for node in graphs.all_nodes(graph):
        first = graphs.input_at(node, 0)
        if is_built_in(node, "QuantizeLinear"):
            twins[node.outputs[0]] = _float_levels(node, list(node.inputs), Writer.before(node))
        elif is_standard(node, "DynamicQuantizeLinear") and len(node.outputs) == 3:
            inputs = [first, *node.outputs[1:]]
            twins[node.outputs[0]] = _float_levels(node, inputs, Writer.after(node))
        elif is_standard(node, "Concat") and any(value in twins for value in node.inputs):
            twins[node.outputs[0]] = _joined(node, twins)
        elif first not in twins:
            continue
        elif is_built_in(node, "DequantizeLinear"):
            node.replace_input_with(0, twins[first])
        elif is_standard(node, "Cast") and first and first.dtype == node.attributes.get_int("to"):
            twins[node.outputs[0]] = twins[first]
        elif _only_moves(node):
            copy = _copy(node, [twins[first], *node.inputs[1:]])
            moved = node.outputs if node.op_type == "Split" else node.outputs[:1]
            twins.update(zip(moved, copy.outputs))


def is_built_in(node: ir.Node, op_type: str) -> bool:
    """Whether the node is this operator of ONNX, or onnxruntime's of the same name."""
    in_domain = node.domain in ("", graphs.MICROSOFT)
    return node.op_type == op_type and in_domain and not is_supplied(node)


def _only_moves(node: ir.Node) -> bool:
    if is_standard(node, "Resize"):
        attributes = node.attributes
        crops = attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize"
        return attributes.get_string("mode", "nearest") == "nearest" and not crops
    return is_standard(node, *_MOVING)


def _float_levels(node: ir.Node, inputs: list[ir.Value | None], writer: Writer) -> ir.Value:
    levels = writer.value("onnx_fx::StraightThroughQuantize", inputs, _FLOAT, straight_through=1)
    levels.name, levels.shape = node.outputs[0].name, node.outputs[0].shape
    producer = levels.producer()
    assert producer is not None
    producer.version = node.version
    producer.attributes.update(node.attributes)
    return levels


def _copy(node: ir.Node, inputs: list[ir.Value | None]) -> ir.Node:
    copy = Writer.before(node).node(node.op_type, inputs, len(node.outputs))
    copy.version = node.version
    copy.attributes.update(node.attributes)
    for new, old in zip(copy.outputs, node.outputs):
        new.name, new.type, new.shape = old.name, _FLOAT, old.shape
    return copy


def _joined(node: ir.Node, twins: dict[ir.Value | None, ir.Value]) -> ir.Value:
    like = next(twins[value] for value in node.inputs if value in twins)
    writer = Writer.before(node)
    parts = [
        twins[value] if value in twins else writer.value("CastLike", [value, like], _FLOAT)
        for value in node.inputs
    ]
    return _copy(node, [*parts]).outputs[0]
