"""Give types to the results of onnxruntime's operators, and to all that is computed from them.

ONNX's inference has no schemas for those operators, and not every file declares its values.
"""

import onnx
import onnx_ir as ir
from onnx_ir import DataType

from onnx_fx import graphs
from onnx_fx.ops.registry import find, is_standard, is_supplied

# The inputs whose type the first output has: the first of them that is given. Most follow input 0.
_FOLLOWED = {
    "DequantizeLinear": (1,),
    "EmbedLayerNormalization": (2,),
    "GatherBlockQuantized": (2,),
    "MatMulIntegerToFloat": (2,),
    "QAttention": (2,),
    "QEmbedLayerNormalization": (8,),
    "QGemm": (8, 1),
    "QLinearConcat": (1,),
    "QLinearConv": (7,),
    "QLinearWhere": (1,),
    "QuantizeLinear": (2,),
    "SimplifiedLayerNormalization": (1,),
}
# Further outputs have the type of the first, except these.
_FIXED = {
    "EmbedLayerNormalization": {1: DataType.INT32},
    "LayerNormalization": {1: DataType.FLOAT, 2: DataType.FLOAT},
    "QEmbedLayerNormalization": {1: DataType.INT32},
    "SimplifiedLayerNormalization": {1: DataType.FLOAT},
    "SkipLayerNormalization": {1: DataType.FLOAT, 2: DataType.FLOAT},
    "SkipSimplifiedLayerNormalization": {1: DataType.FLOAT, 2: DataType.FLOAT},
    "Tokenizer": {0: DataType.STRING},
}


def infer_types(graph: ir.Graph) -> None:
    if any(map(_is_foreign, graphs.all_nodes(graph))):
        _walk(graph)


def _is_foreign(node: ir.Node) -> bool:
    key = node.domain, node.op_type, node.version or 1
    if node.domain not in ("", graphs.MICROSOFT) or find(*key) is None or is_supplied(node):
        return False
    return not onnx.defs.has(node.op_type, node.version or 1, node.domain)


def _walk(graph: ir.Graph) -> None:
    for node in graph:
        for _, body in graphs.bodies(node):
            _walk(body)
        if all(output.type for output in node.outputs):
            continue
        types = _foreign_types(node) if _is_foreign(node) else _standard_types(node)
        for output, found in zip(node.outputs, types):
            output.type = output.type or found


def _foreign_types(node: ir.Node) -> list[ir.TypeProtocol | None]:
    inputs = [graphs.input_at(node, index) for index in _FOLLOWED.get(node.op_type, (0,))]
    first = next((value.dtype for value in inputs if value is not None), DataType.UINT8)
    found = [_FIXED.get(node.op_type, {}).get(i, first) for i in range(len(node.outputs))]
    return [None if dtype is None else ir.TensorType(dtype) for dtype in found]


def _standard_types(node: ir.Node) -> list[ir.TypeProtocol | None]:
    if is_standard(node, "If", "Loop", "Scan"):
        results = [value for _, body in [*graphs.bodies(node)][:1] for value in body.outputs]
        return [value.type for value in results[-len(node.outputs) :]]
    inputs = [value for value in node.inputs if value is not None]
    key = node.op_type, node.version or 1, node.domain
    if any(graphs.bodies(node)) or not onnx.defs.has(*key) or not all(v.type for v in inputs):
        return []
    given = {value.name or "": ir.serde.serialize_value(value).type for value in inputs}
    try:
        found = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(*key), ir.serde.serialize_node(node), given
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return []  # an invalid node may be in a branch that is never taken
    protos = [found.get(output.name or "", onnx.TypeProto()) for output in node.outputs]
    return [ir.serde.deserialize_type_proto_for_type(proto) for proto in protos]
