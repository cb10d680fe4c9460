"""Do without the sequence that SplitToSequence makes, where it is only read by position."""

import onnx_ir as ir
from onnx_ir import DataType

from onnx_fx.common import graphs
from onnx_fx.frontend.rewrite.editing import Writer, readers, replace, scalar
from onnx_fx.ops.registry import is_standard


def _is_read_in_full(users: list[ir.Node]) -> bool:
    """Whether constant positions name each of several parts, whose number is then no variable."""
    positions = {scalar(graphs.input_at(user, 1)) for user in users}
    return len(positions) > 1 and positions == set(range(len(positions)))


def _slice_as_needed(node: ir.Node, user: ir.Node, size: int) -> ir.Value:
    writer, axis = Writer.before(user), node.attributes.get_int("axis", 0)
    keepdims = node.attributes.get_int("keepdims", 1)
    data, holds = node.inputs[0], user.outputs[0].type
    if user.op_type == "SequenceLength":
        dims = writer.value("Shape", [data], DataType.INT64)
        length = writer.value("Gather", [dims, writer.constant(axis)], DataType.INT64)
        rounded_up = writer.value("Add", [length, writer.constant(size - 1)], DataType.INT64)
        return writer.value("Div", [rounded_up, writer.constant(size)], DataType.INT64)
    if size > 1 or keepdims:
        return writer.value("onnx_fx::Chunk", [data, user.inputs[1]], holds, size=size, axis=axis)
    position = writer.value("Reshape", [user.inputs[1], writer.constant([])], DataType.INT64)
    return writer.value("Gather", [data, position], holds, axis=axis)


def simplify_splits(graph: ir.Graph) -> None:
    """Parts that are all read become a single split. Others are sliced where they are read, so
    that their number can vary from call to call.
    """
    for node in graphs.all_nodes(graph):
        if not is_standard(node, "SplitToSequence") or node.inputs[0] is None:
            continue
        split, readings = graphs.input_at(node, 1), readers(node.outputs[0])
        users = [r for r in readings if r and is_standard(r, "SequenceAt", "SequenceLength")]
        size = graphs.constant(split) if split else None
        if split and (size is None or size.ndim or size < 1):
            continue
        if len(users) < len(readings) or node.inputs[0].dtype == DataType.STRING:
            continue
        if _is_read_in_full(users):
            node.meta["fixed_positions"] = True
            continue
        for user in users:
            replace(user.outputs[0], _slice_as_needed(node, user, 1 if size is None else int(size)))
