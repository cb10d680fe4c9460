"""Write QOperator nodes as QDQ: dequantise the operands, compute in floats, quantise the result.

That is how the operators are defined. Later stages then know one form of static quantisation, in
which they find layers, train weights and pass gradients.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from onnx_fx.common import graphs
from onnx_fx.frontend.rewrite.editing import Writer, replace, source
from onnx_fx.frontend.rewrite.fake_quantisation import is_built_in, only_moves

# The positions of the levels of each operand, which its scale and its zero point follow, and then
# that of the result's scale.
_FORMS = {
    "QGemm": ("Gemm", (0, 3), 7),
    "QLinearAdd": ("Add", (0, 3), 6),
    "QLinearAveragePool": ("AveragePool", (0,), 3),
    "QLinearConcat": ("Concat", (2,), 0),
    "QLinearConv": ("Conv", (0, 3), 6),
    "QLinearGlobalAveragePool": ("GlobalAveragePool", (0,), 3),
    "QLinearLeakyRelu": ("LeakyRelu", (0,), 3),
    "QLinearMatMul": ("MatMul", (0, 3), 6),
    "QLinearMul": ("Mul", (0, 3), 6),
    "QLinearSigmoid": ("Sigmoid", (0,), 3),
    "QLinearSoftmax": ("Softmax", (0,), 3),
    "QLinearWhere": ("Where", (1, 4), 7),
}
_BIASES = {"QGemm": 6, "QLinearConv": 8}


def _constant(value: ir.Value | None) -> np.ndarray | None:
    return None if value is None else graphs.constant(source(value))


def _is_vector(value: ir.Value | None) -> bool:
    """Whether a scale or a zero point varies along its last axis at most, as far as is known."""
    return value is None or all(size == 1 for size in list(value.shape or ())[:-1])


def _operands(node: ir.Node) -> list[list[ir.Value | None]]:
    """The levels, the scale and the zero point of each operand."""
    starts = _FORMS[node.op_type][1]
    if node.op_type == "QLinearConcat":
        starts = tuple(range(2, len(node.inputs), 3))
    return [[graphs.input_at(node, start + offset) for offset in range(3)] for start in starts]


def _axes(node: ir.Node) -> list[int]:
    """For each operand, the axis along which its scale may vary."""
    if node.op_type == "QLinearConv":
        return [0, 0]
    is_turned = node.attributes.get_int("transB", 0)
    return [-2, 0 if is_turned else -1] if node.op_type in ("QGemm", "QLinearMatMul") else []


def _can_expand(node: ir.Node) -> bool:
    """A node that no other is joined to gains nothing, and keeps its exact sums."""
    if node.op_type not in _FORMS or not is_built_in(node, node.op_type):
        return False
    operands, scale = _operands(node), graphs.input_at(node, _FORMS[node.op_type][2])
    if not operands or any(None in operand[:2] for operand in operands):
        return False
    if not all(_is_vector(value) for operand in operands for value in operand[1:]):
        return False
    if node.op_type == "QLinearSoftmax" and _constant(scale) is None:
        return False
    if node.op_type == "QGemm" and (bias := graphs.input_at(node, 6)) is not None:
        scales = _constant(operands[1][1])
        if scales is None or scales.size not in (1, *list(bias.shape or ())[-1:]):
            return False
    zero = graphs.input_at(node, _FORMS[node.op_type][2] + 1)
    is_whole = node.op_type == "QGemm" if scale is None else bool(zero or node.outputs[0].dtype)
    is_joined = node.outputs[0].uses() or any(x and x.producer() for x, *_ in operands)
    return is_whole and bool(is_joined)


def _dequantised(reader: ir.Node, operand: list[ir.Value | None], axis: int) -> ir.Value:
    """The operand's values, made beside its levels so that blocks hand on values."""
    levels, *grid = operand
    assert levels is not None
    maker = levels.producer()
    is_near = maker is not None and maker.graph is reader.graph
    is_stored = all(value is None or value.const_value is not None for value in grid)
    writer = Writer.after(maker) if maker and is_near and is_stored else Writer.before(reader)
    values = writer.value("DequantizeLinear", operand, DataType.FLOAT, axis=axis)
    values.name, values.shape = f"{levels.name}_values", levels.shape
    return values


def _bias(writer: Writer, node: ir.Node) -> ir.Value | None:
    """Its levels are steps of the product of the operands' scales."""
    if (levels := graphs.input_at(node, _BIASES[node.op_type])) is None:
        return None
    scales = [operand[1] for operand in _operands(node)]
    first, second = map(_constant, scales)
    if first is None or second is None:
        scale = writer.value("Mul", scales, DataType.FLOAT)
    else:
        scale = writer.constant((first * second).squeeze(), DataType.FLOAT)
    return _dequantised(node, [levels, scale], -1)


def _computed(node: ir.Node, op_type: str, inputs: list[ir.Value | None]) -> ir.Value:
    """The result of the float operator that takes the node's attributes, name and scope."""
    writer = Writer.before(node)
    attributes: dict[str, Any] = {name: item.value for name, item in node.attributes.items()}
    is_last = attributes.pop("channels_last", 0) or node.op_type == "NhwcMaxPool"
    version = attributes.pop("opset", node.version if op_type == node.op_type else None)
    if op_type == "Gemm":
        attributes["beta"] = attributes.get("alpha", 1.0)
    if op_type == "Softmax":
        attributes.setdefault("axis", -1)
    if is_last:
        inputs[0] = writer.value("onnx_fx::MoveAxis", inputs[:1], DataType.FLOAT, start=-1, end=1)
    new = writer.node(op_type, inputs, **attributes)
    new.name, new.version = node.name, version or new.version
    new.metadata_props.update(node.metadata_props)
    (result,) = new.outputs
    result.type = ir.TensorType(DataType.FLOAT)
    if is_last:
        result = writer.value("onnx_fx::MoveAxis", [result], DataType.FLOAT, start=1, end=-1)
    result.name, result.shape = f"{node.outputs[0].name}_unrounded", node.outputs[0].shape
    return result


def _finish(node: ir.Node, result: ir.Value, scale: ir.Value | None, zero: ir.Value | None) -> None:
    """Put the result, quantised if it has a scale, in the place of the node's output."""
    (old,), writer = node.outputs, Writer.before(node)
    if scale is not None:
        zero = zero or writer.constant(0, old.dtype or DataType.UINT8)
        result = writer.value("QuantizeLinear", [result, scale, zero], old.type)
    result.name, result.shape = old.name, old.shape
    replace(old, result)


def _expand(node: ir.Node) -> None:
    op_type, _, position = _FORMS[node.op_type]
    operands, writer = _operands(node), Writer.before(node)
    inputs: list[ir.Value | None] = [
        _dequantised(node, operand, axis)
        for operand, axis in zip(operands, _axes(node) or [0] * len(operands))
    ]
    if op_type == "Where":
        inputs.insert(0, node.inputs[0])
    if node.op_type in _BIASES:
        inputs.append(_bias(writer, node))
    scale, zero = graphs.input_at(node, position), graphs.input_at(node, position + 1)
    if op_type == "Softmax" and (step := _constant(scale)) is not None:
        # onnxruntime's kernel counts the whole steps in 1.
        scale = writer.constant(1 / np.floor(1 / step), DataType.FLOAT)
    _finish(node, _computed(node, op_type, inputs), scale, zero)


def _expand_mover(node: ir.Node) -> None:
    """Move values and not levels, where a reader says what the levels stand for."""
    is_pool = is_built_in(node, "NhwcMaxPool")
    if not (is_pool or only_moves(node)) or node.op_type == "Relu" or len(node.outputs) != 1:
        return
    for reader, index in node.outputs[0].uses():
        if index or not is_built_in(reader, "DequantizeLinear"):
            continue
        grid = [graphs.input_at(reader, 1), graphs.input_at(reader, 2)]
        step, dtype = graphs.constant(grid[0]), (grid[1] or node.outputs[0]).dtype
        is_near = all(v is None or (v.is_initializer() and v.graph is node.graph) for v in grid)
        is_exact = dtype is not None and dtype.is_integer() and dtype.bitwidth <= 8
        if is_near and is_exact and step is not None and step.size == 1 and step.item() > 0:
            inputs = [_dequantised(node, [node.inputs[0], *grid], 0), *node.inputs[1:]]
            _finish(node, _computed(node, "MaxPool" if is_pool else node.op_type, inputs), *grid)
            return


def expand_qoperators(graph: ir.Graph) -> None:
    nodes = graphs.all_nodes(graph)
    expanded = set(filter(_can_expand, nodes))
    # From the back, so that each node's readers have been expanded before it.
    for node in reversed(nodes) if expanded else ():
        (_expand if node in expanded else _expand_mover)(node)
