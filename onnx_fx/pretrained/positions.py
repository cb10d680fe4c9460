"""What a decoder does with positions: rotary tables that switch, and windows that slide.

Both depend on the whole sequence, of which a graph sees one step. So the caller decides, and tells
the graph through markers.
"""

import sys

import onnx_ir as ir

from onnx_fx.frontend.rewrite.editing import Writer, made_by, replace, scalar, source
from onnx_fx.ops.registry import is_standard
from onnx_fx.pretrained import markers
from onnx_fx.pretrained.markers import is_contrib

_INT64 = ir.DataType.INT64
# Inputs of GroupQueryAttention.
_LENGTHS, _TOTAL, _COS, _SIN, _POSITIONS, _BIAS = 5, 6, 7, 8, 9, 10
_TABLES = {"GroupQueryAttention": (_COS, _SIN), "RotaryEmbedding": (2, 3)}


def _input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def takes_bias(node: ir.Node) -> bool:
    """Whether a GroupQueryAttention is told, by column, what to hide."""
    return _input(node, _BIAS) is not None


def constant_int(value: ir.Value | None) -> int | None:
    node = made_by(value, "Constant")
    stored = None if node is None else node.attributes.get_tensor("value")
    number = stored.numpy().item() if stored is not None and stored.size == 1 else scalar(value)
    return number if type(number) is int else None


def _excess(value: ir.Value | None, is_reduced: bool = False) -> int | None:
    """By how much a value exceeds the sequence's length. None if it does not measure that."""
    if value is not None and is_reduced and source(value).name == "position_ids":
        return -1
    if node := made_by(value, "Cast", "Reshape", "Squeeze", "Unsqueeze", "ReduceMax"):
        return _excess(node.inputs[0], is_reduced or node.op_type == "ReduceMax")
    if node := made_by(value, "Add", "Sub"):
        excess, term = _excess(node.inputs[0], is_reduced), constant_int(node.inputs[1])
        sign = 1 if node.op_type == "Add" else -1
        return None if excess is None or term is None else excess + sign * term
    if (node := made_by(value, "Gather")) and constant_int(node.inputs[1]) in (1, -1):
        node = made_by(node.inputs[0], "Shape")
    else:
        node = made_by(value, "ReduceSum") if is_reduced else None
    mask = None if node is None else node.inputs[0]
    mask = cast.inputs[0] if (cast := made_by(mask, "Cast")) else mask
    return 0 if mask is not None and source(mask).name == "attention_mask" else None


def _is_past(graph: ir.Graph, writer: Writer, switch: int) -> ir.Value:
    reach = markers.count(graph, markers.REACH, writer)
    return writer.value("Greater", [reach, writer.constant(switch)], ir.DataType.BOOL)


def _skip_rows(node: ir.Node, writer: Writer, count: ir.Value) -> None:
    """Have the node read its rotary tables from row `count` on."""
    start = writer.value("Unsqueeze", [count, writer.constant([0])], _INT64)
    for index in _TABLES[node.op_type]:
        if (table := _input(node, index)) is not None:
            operands = [table, start, writer.constant([sys.maxsize]), writer.constant([0])]
            node.replace_input_with(index, writer.value("Slice", operands, table.type))


def take_over_switch(graph: ir.Graph, second_table: int | None) -> int | None:
    """Let a marker choose between LongRoPE's tables. Return the last length of the short one.

    `second_table` is the row at which the long table starts, in files that join the two and leave
    the choice to an execution provider.
    """
    switch = None
    for node in [node for node in graph if is_standard(node, "Greater", "GreaterOrEqual")]:
        excess, bound = _excess(node.inputs[0]), constant_int(node.inputs[1])
        if excess is None or bound is None:
            continue
        last = bound - excess - (node.op_type == "GreaterOrEqual")
        if last > 1 and switch in (None, last):
            writer, switch = Writer.before(node), last
            replace(node.outputs[0], _is_past(graph, writer, last))
    if switch is not None or second_table is None:
        return switch
    for node in [node for node in graph if is_contrib(node, *_TABLES)]:
        writer = Writer.before(node)
        is_past = writer.value("Cast", [_is_past(graph, writer, second_table)], _INT64, to=_INT64)
        start = writer.value("Mul", [is_past, writer.constant(second_table)], _INT64)
        _skip_rows(node, writer, start)
    return second_table


def let_window_slide(graph: ir.Graph, node: ir.Node) -> int | None:
    """Let a GroupQueryAttention's cache lack its first rows. Return its window, if it has one.

    The operator takes a row's index for its position, so the lengths and the tables shift too.
    """
    window = node.attributes.get_int("local_window_size", -1)
    if window <= 0 or takes_bias(node) or not node.attributes.get_int("causal", 1):
        return None
    writer = Writer.before(node)
    count = markers.count(graph, markers.dropped(window), writer)
    count = writer.value("Sub", [count, writer.constant(markers.LEAST_SIZE)], _INT64)
    if _input(node, _POSITIONS) is None:
        _skip_rows(node, writer, count)
    count = writer.value("Cast", [count], ir.DataType.INT32, to=ir.DataType.INT32)
    for index in _LENGTHS, _TOTAL:
        shifted = writer.value("Sub", [node.inputs[index], count], ir.DataType.INT32)
        node.replace_input_with(index, shifted)
    return window
