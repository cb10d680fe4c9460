"""The result types of onnxruntime's own operators, for which ONNX has no schemas."""

from typing import Any

import onnx_ir as ir
from onnx_ir import DataType

from onnx_fx.common import graphs
from onnx_fx.ops.registry import find, is_supplied

# The inputs whose type the first output has: the first of them that is given. Most follow input 0.
_FOLLOWED = {
    "DequantizeLinear": (1,),
    "EmbedLayerNormalization": (2,),
    "GatherBlockQuantized": (2,),
    "LayerNormalization": (1,),
    "MatMulIntegerToFloat": (2,),
    "NGramRepeatBlock": (1,),
    "QAttention": (2,),
    "QEmbedLayerNormalization": (8,),
    "QGemm": (8, 1),
    "QLinearConcat": (1,),
    "QLinearConv": (7,),
    "QLinearWhere": (1,),
    "QuantizeLinear": (2,),
    "SimplifiedLayerNormalization": (1,),
    "WordConvEmbedding": (1,),
}
# Further outputs have the type of the first, except these.
_FIXED = {
    "DynamicTimeWarping": {0: DataType.INT32},
    "EmbedLayerNormalization": {1: DataType.INT32},
    "GatedDeltaNet": {1: DataType.FLOAT, 2: DataType.FLOAT},
    "LayerNormalization": {1: DataType.FLOAT, 2: DataType.FLOAT},
    "MatMulInteger16": {0: DataType.INT32},
    "MoEGroupRouter": {1: DataType.FLOAT, 2: DataType.FLOAT},
    "QEmbedLayerNormalization": {1: DataType.INT32},
    "SimplifiedLayerNormalization": {1: DataType.FLOAT},
    "SkipLayerNormalization": {1: DataType.FLOAT, 2: DataType.FLOAT},
    "SkipSimplifiedLayerNormalization": {1: DataType.FLOAT, 2: DataType.FLOAT},
    "Tokenizer": {0: DataType.STRING},
    "Unique": {1: DataType.INT64, 2: DataType.INT64},
    "VarlenNGramHashMapping": {2: DataType.INT32},
}
# Operators whose first output has the rank of their first input.
_SAME_RANK = (
    *("Attention", "BiasGelu", "DequantizeLinear", "FastGelu", "FusedConv", "Gelu", "QuickGelu"),
    *("LayerNormalization", "MatMulNBits", "QuantizeLinear", "SimplifiedLayerNormalization"),
    *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
    *("Affine", "Crop", "DynamicSlice", "ImageScaler", "ParametricSoftplus", "Scale", "ScaledTanh"),
    *("BiasAdd", "BiasSplitGelu", "CDist", "CropAndResize", "GroupNorm", "Inverse", "MurmurHash3"),
    *("NhwcConv", "SkipGroupNorm"),
)


def is_mixed_layer_norm(node: ir.Node, inputs: list[tuple[Any, Any]]) -> bool:
    """Before opset 17 the operator is onnxruntime's, whose scale may have another float type."""
    is_early = node.op_type == "LayerNormalization" and (node.version or 1) < 17
    return is_early and None not in (types := {t for t, _ in inputs[:2]}) and len(types) > 1


def infer_foreign(node: ir.Node, inputs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """The type and sizes of each output, given those of the inputs. Empty if they are not known."""
    if node.domain == graphs.INTERNAL:  # whoever wrote the node gave its results their types
        ranks = [value.meta.get("rank") for value in node.outputs]
        return [(None, None if rank is None else (None,) * rank) for rank in ranks]
    is_built_in = find(node.domain, node.op_type, node.version or 1) and not is_supplied(node)
    if node.domain not in ("", graphs.MICROSOFT) or not is_built_in or not inputs:
        return []
    given = [i for i in _FOLLOWED.get(node.op_type, (0,)) if graphs.input_at(node, i) is not None]
    first = inputs[given[0]][0] if given else ir.TensorType(DataType.UINT8)
    fixed = {i: ir.TensorType(dtype) for i, dtype in _FIXED.get(node.op_type, {}).items()}
    if node.op_type == "MurmurHash3":
        is_positive = node.attributes.get_int("positive", 1)
        first = ir.TensorType(DataType.UINT32 if is_positive else DataType.INT32)
    keeps_rank = node.op_type in _SAME_RANK
    sizes = (None,) * len(inputs[0][1]) if keeps_rank and inputs[0][1] is not None else None
    return [(fixed.get(i, first), None if i else sizes) for i in range(len(node.outputs))]
