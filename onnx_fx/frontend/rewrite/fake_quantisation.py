"""Let gradients through levels.

An integer tensor cannot carry a gradient. So the levels get a twin that holds the same numbers as
floats, and whatever turns levels into values reads the twin. Integers that nothing else reads
become dead.
"""

from collections.abc import Hashable, Iterable

import onnx_ir as ir

from onnx_fx.common import dtypes, graphs
from onnx_fx.frontend.rewrite.editing import Writer, replace
from onnx_fx.ops.registry import is_standard, is_supplied

Twins = dict[ir.Value | None, ir.Value]

# Operators that only pick and move elements of their first input.
_MOVING = (
    *("DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity"),
    *("MaxPool", "Relu", "Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile"),
    *("Transpose", "Unsqueeze"),
)
# Operators that pick elements from several inputs, and the positions of those.
_PICKING = {
    **dict.fromkeys(("Clip", "Concat", "Max", "Min"), slice(None)),
    **dict.fromkeys(("Compress", "ReduceMax", "ReduceMin", "NhwcMaxPool"), slice(1)),
    "Pad": slice(0, 3, 2),
    "Where": slice(1, 3),
}
# Operators that make floats of levels, and take them as floats too, at these positions.
_READING = {"DequantizeLinear": (0,), "MatMulIntegerToFloat": (0, 1), "QAttention": (0,)}
# Their twins are rounded, as a Cast to float32 would round them.
_WIDE = (ir.DataType.INT32, ir.DataType.INT64)
_FLOAT = ir.TensorType(ir.DataType.FLOAT)


def pass_gradients(graph: ir.Graph) -> None:
    twins: Twins = {}
    for node in graphs.all_nodes(graph):
        if is_built_in(node, "QuantizeLinear"):
            twins[node.outputs[0]] = _float_levels(node, list(node.inputs), Writer.before(node))
        elif is_standard(node, "DynamicQuantizeLinear") and len(node.outputs) == 3:
            inputs = [node.inputs[0], *node.outputs[1:]]
            twins[node.outputs[0]] = _float_levels(node, inputs, Writer.after(node))
        elif any(value in twins for value in node.inputs):
            _follow(node, twins)
    for twin in twins.values():
        _dequantise_once(twin)


def _follow(node: ir.Node, twins: Twins) -> None:
    """Have a reader of levels read their twin, or give its result a twin."""
    first, result = node.inputs[0], node.outputs[0]
    if node.op_type in _READING and is_built_in(node, node.op_type):
        _read_twins(node, _READING[node.op_type], twins)
    elif (node.domain, node.op_type) == (graphs.INTERNAL, "Rescale"):
        _read_twins(node, (0,), twins)
    elif is_standard(node, "MatMulInteger", "ConvInteger"):
        twins[result] = _copy(node, [twins.get(value, value) for value in node.inputs]).outputs[0]
    elif node.op_type in _PICKING and is_built_in(node, node.op_type):
        positions = range(len(node.inputs))[_PICKING[node.op_type]]
        if any(node.inputs[index] in twins for index in positions):
            twins[result] = _copy(node, _as_floats(node, positions, twins)).outputs[0]
    elif is_standard(node, "Add", "Mul", "Sub") and "broadcast" not in node.attributes:
        _add_gradient(node, _as_floats(node, range(2), twins), twins)
    elif first is None or first not in twins:
        return
    elif is_standard(node, "Cast") and result.dtype in dtypes.FLOATS:
        if first.dtype not in _WIDE or result.dtype != ir.DataType.DOUBLE:
            _read_twins(node, (0,), twins)
    elif is_standard(node, "Cast") and _holds(result, first):
        twins[result] = twins[first]
    elif only_moves(node):
        copy = _copy(node, [twins[first], *node.inputs[1:]])
        twins.update(zip(node.outputs if node.op_type == "Split" else [result], copy.outputs))
    elif is_standard(node, "Resize"):
        _add_gradient(node, [twins[first], *node.inputs[1:]], twins)


def is_built_in(node: ir.Node, op_type: str) -> bool:
    """Whether the node is this operator of ONNX, or onnxruntime's of the same name."""
    in_domain = node.domain in ("", graphs.MICROSOFT)
    return node.op_type == op_type and in_domain and not is_supplied(node)


def is_quantiser(node: ir.Node | None) -> bool:
    """Whether the node makes levels that are floats."""
    name = graphs.INTERNAL, "StraightThroughQuantize"
    return node is not None and (node.domain, node.op_type) == name


def only_moves(node: ir.Node) -> bool:
    if is_standard(node, "Resize"):
        attributes = node.attributes
        crops = attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize"
        return attributes.get_string("mode", "nearest") == "nearest" and not crops
    return is_standard(node, *_MOVING)


def _read_twins(node: ir.Node, positions: Iterable[int], twins: Twins) -> None:
    for index in positions:
        node.replace_input_with(index, twins.get(node.inputs[index], node.inputs[index]))


def _float_levels(node: ir.Node, inputs: list[ir.Value | None], writer: Writer) -> ir.Value:
    levels = writer.value("onnx_fx::StraightThroughQuantize", inputs, _FLOAT, straight_through=1)
    levels.name, levels.shape = node.outputs[0].name, node.outputs[0].shape
    producer = levels.producer()
    assert producer is not None
    producer.version = node.version
    producer.attributes.update(node.attributes)
    return levels


def _copy(node: ir.Node, inputs: list[ir.Value | None]) -> ir.Node:
    op_type = f"{node.domain}::{node.op_type}"
    copy = Writer.before(node).node(op_type, inputs, len(node.outputs))
    copy.name, copy.version = node.name, node.version
    copy.attributes.update(node.attributes)
    copy.metadata_props.update(node.metadata_props)
    for new, old in zip(copy.outputs, node.outputs):
        new.name, new.type, new.shape = old.name, _FLOAT, old.shape
    return copy


def _holds(result: ir.Value, levels: ir.Value) -> bool:
    """Whether the result's type has every value of the levels' type."""
    is_narrow = (
        levels.dtype is not None and levels.dtype.is_integer() and levels.dtype.bitwidth < 32
    )
    return result.dtype == levels.dtype or (is_narrow and result.dtype in _WIDE)


def _as_floats(node: ir.Node, positions: range, twins: Twins) -> list[ir.Value | None]:
    """The node's inputs, with floats at these positions, of which one has a twin."""
    inputs, writer = list(node.inputs), Writer.before(node)
    like = next(twins[inputs[index]] for index in positions if inputs[index] in twins)
    for index in positions:
        if (value := inputs[index]) is not None:
            inputs[index] = twins.get(value) or writer.value("CastLike", [value, like], _FLOAT)
    return inputs


def _add_gradient(node: ir.Node, floats: list[ir.Value | None], twins: Twins) -> None:
    """Where floats would give other numbers than integers do, they give only the gradient."""
    inputs = [node.outputs[0], _copy(node, floats).outputs[0]]
    twins[node.outputs[0]] = Writer.after(node).value("onnx_fx::WithGradient", inputs, _FLOAT)


def _dequantise_once(levels: ir.Value) -> None:
    """Quantisers repeat a DequantizeLinear for each reader of its result. Keep the first."""
    alike: dict[Hashable, list[ir.Node]] = {}
    for node, index in levels.uses():
        if index == 0 and is_built_in(node, "DequantizeLinear") and node.graph is levels.graph:
            scale = graphs.constant(node.inputs[1])
            if scale is not None and scale.size == 1:
                key = *node.inputs, node.outputs[0].dtype
                alike.setdefault(key, []).append(node)
    for first, *others in alike.values():
        maker, zero = levels.producer(), graphs.input_at(first, 2)
        if others and maker and maker.graph and (zero is None or zero.is_initializer()):
            maker.graph.insert_after(maker, first)
            for node in others:
                replace(node.outputs[0], first.outputs[0])
