"""Scan of opset 8, with its batch axis, as a later Scan inside another."""

import onnx_ir as ir
from onnx_ir import DataType

from onnx_fx.common import graphs
from onnx_fx.frontend.rewrite.editing import Writer, replace
from onnx_fx.ops.registry import is_standard


def _unbatch(node: ir.Node) -> None:
    lengths, *batched = node.inputs
    count = node.attributes["num_scan_inputs"].as_int()
    states = len(batched) - count
    body = node.attributes["body"].as_graph()
    items = [
        ir.val(f"item_{i}", type=value.type if value else None) for i, value in enumerate(batched)
    ]
    length = ir.val("length", DataType.INT64)
    per_item = ir.Graph([*items, length] if lengths else items, [], nodes=[], name="batch")
    writer = Writer(per_item, None, node)
    scanned = items[states:]
    if lengths:
        end = writer.value("Unsqueeze", [length, writer.constant([0])], DataType.INT64)
        scanned = [writer.value("Slice", [x, writer.constant([0]), end], x.type) for x in scanned]
    directions = list(node.attributes.get_ints("directions", [0] * count))
    del node.attributes["body"]
    inner = writer.node(
        "Scan",
        items[:states] + scanned,
        len(node.outputs),
        body=body,
        num_scan_inputs=count,
        scan_input_directions=directions,
    )
    inner.name = node.name
    for index, (value, old) in enumerate(zip(inner.outputs, node.outputs)):
        value.type = old.type
        if lengths and index >= states:
            value = writer.value("onnx_fx::PadRows", [value, items[-1]], old.type)
        value.shape = ir.Shape(old.shape[1:]) if old.shape else None
        per_item.outputs.append(value)
    inputs = [*batched, lengths] if lengths else batched
    outer = Writer.before(node).node(
        "Scan", inputs, len(node.outputs), body=per_item, num_scan_inputs=len(inputs)
    )
    for old, new in zip(node.outputs, outer.outputs):
        new.name, new.type = old.name, old.type
        replace(old, new)


def unbatch_scans(graph: ir.Graph) -> None:
    for node in reversed(graphs.all_nodes(graph)):
        if is_standard(node, "Scan") and node.version == 8:
            _unbatch(node)
