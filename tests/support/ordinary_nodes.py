"""A few ordinary nodes of each operator: ONNX's node tests, and our own for those that it lacks."""

import functools
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from tests.support.arrays import Draw
from tests.support.node_suite import feeds_of, node_tests

_MAX_ELEMENTS = 20_000
_NEWEST_IN_ONNXRUNTIME = 25


class Node(NamedTuple):
    op_type: str
    domain: str
    opset: int
    inputs: list
    outputs: int
    attributes: list


def _from_node_test(case):
    """None unless it is one node without bodies, on small tensors of NumPy's own types."""
    graph = case.model.graph
    if len(graph.node) != 1 or "_expanded" in case.name:
        return None
    node, feeds = graph.node[0], feeds_of(case)
    arrays = all(isinstance(x, np.ndarray) and x.dtype.kind in "biufO" for x in feeds.values())
    if not arrays or any(a.HasField("g") for a in node.attribute) or not feeds:
        return None
    types = [value.type.tensor_type.elem_type for value in graph.output]
    if max(types) >= onnx.TensorProto.BFLOAT16:  # onnxruntime returns their bits
        return None
    if not all(node.output) or any(x.size > _MAX_ELEMENTS for x in feeds.values()):
        return None
    (opset,) = [each.version for each in case.model.opset_import if each.domain == node.domain]
    if any(attribute.s == b"mean" for attribute in node.attribute) and "Scatter" in node.op_type:
        return None  # a later opset's, which onnxruntime would take for "none"
    if onnx.defs.has(node.op_type, _NEWEST_IN_ONNXRUNTIME, node.domain):
        opset = min(opset, _NEWEST_IN_ONNXRUNTIME)
    opset = onnx.defs.get_schema(node.op_type, opset, node.domain).since_version
    inputs = [feeds.get(name) for name in node.input]
    return Node(node.op_type, node.domain, opset, inputs, len(node.output), list(node.attribute))


def _own():
    draw, nodes = Draw(), []
    f, levels = draw.floats, lambda *shape: draw.levels(np.uint8, *shape) // 2
    scale, zero = np.float32(0.05), np.uint8(7)
    q = [scale, zero]

    def add(name, *inputs, outputs=1, opset=1, domain="com.microsoft", **attributes):
        listed = [helper.make_attribute(*pair) for pair in attributes.items()]
        arrays = [x if x is None else np.asarray(x) for x in inputs]
        nodes.append(Node(name, domain, opset, arrays, outputs, listed))

    def old(name, *inputs, opset=8, **attributes):
        add(name, *inputs, opset=opset, domain="", **attributes)

    def ml(name, *inputs, **attributes):
        add(name, *inputs, domain="ai.onnx.ml", **attributes)

    def ids(*shape):
        return draw.rng.integers(0, 2, shape).astype(np.int32)

    old("Affine", f(2, 3), alpha=2.0, beta=-1.0)
    old("Crop", f(2, 3, 5, 6), border=[1, 0, 2, 1])
    old("Crop", f(2, 3, 5, 6), border=[1, 0, 2, 1], scale=[2, 3])
    old("DynamicSlice", f(4, 5), [1], [-1], [1])
    old("GlobalLpPool", f(2, 3, 4, 5), p=3)
    old("ImageScaler", f(2, 3, 4, 5), scale=0.5, bias=[1.0, 2.0, 3.0])
    old("LayerNormalization", f(2, 3, 4), f(4), f(4))
    old("LpNormalization", f(2, 3), axis=1)
    old("MaxRoiPool", f(2, 3, 5, 6), np.float32([[1, 0, 1, 3, 4]]), pooled_shape=[2, 2])
    old("MeanVarianceNormalization", f(2, 3, 4, 5))
    old("MeanVarianceNormalization", f(2, 3, 4, 5), across_channels=1, normalize_variance=0)
    old("ParametricSoftplus", f(2, 3), alpha=2.0, beta=0.5)
    old("Scale", f(2, 3), scale=0.5)
    old("ScaledTanh", f(2, 3), alpha=2.0, beta=0.5)
    old("SimplifiedLayerNormalization", f(2, 3, 4), f(4))
    old("ThresholdedRelu", f(2, 3), alpha=0.25)
    for name in ("Softmax", "LogSoftmax", "Hardmax"):
        old(name, f(2, 3, 4), opset=11)
    old("Conv", f(2, 4, 5), f(6, 2, 3), f(6), opset=11, group=2, pads=[1, 0])
    old("ConvTranspose", f(2, 4, 5), f(4, 3, 3), f(6), opset=11, group=2, pads=[1, 0])
    old(
        "RoiAlign",
        f(2, 3, 5, 6),
        np.float32([[0, 1, 3, 4]] * 4),
        ids(4).astype(int),
        opset=16,
        sampling_ratio=2,
    )
    for name, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
        weights = [f(1, 5 * gates, 4), f(1, 5 * gates, 5)]
        old(name, f(3, 2, 4), *weights, opset=14, outputs=2, hidden_size=5)
    old("SequenceConstruct", f(2, 3), f(2, 3), opset=11)

    for name in ("Gelu", "QuickGelu", "FastGelu"):
        add(name, f(2, 3, 4))
    for name in ("BiasGelu", "FastGelu"):
        add(name, f(2, 3, 4), f(4))
    add("Attention", f(2, 3, 8), f(8, 24) / 4, f(24), ids(2, 3) | [1, 0, 0] == 1, num_heads=2)
    nodes[-1].inputs[3] = nodes[-1].inputs[3].astype(np.int32)
    add("MultiHeadAttention", f(2, 3, 8), f(2, 5, 8), f(2, 5, 8), num_heads=2)
    add("MultiHeadAttention", f(2, 3, 8), f(2, 5, 8), f(2, 5, 8), f(24), num_heads=2)
    add("QAttention", levels(2, 3, 8), levels(8, 24), f(24), scale / 9, scale / 9, num_heads=2)
    add("CDist", f(3, 2), f(4, 2))
    add("CDist", f(3, 2), f(4, 2), metric="euclidean")
    boxes = np.float32([[0.1, 0.2, 0.9, 0.7], [-0.2, 0.8, 0.7, 0.1], [0, 0, 1, 1]])
    for mode in ("bilinear", "nearest"):
        add("CropAndResize", f(2, 1, 5, 6), boxes, ids(3), np.int32([4, 7]), mode=mode)
    add("DynamicQuantizeMatMul", f(2, 3, 4), levels(4, 5), scale, zero, f(5))
    tables = [f(7, 4), f(6, 4), f(5, 4), f(4), f(4)]
    add("EmbedLayerNormalization", ids(2, 3), ids(2, 3), *tables, outputs=2)
    add("FusedConv", f(2, 3, 5, 6), f(4, 3, 2, 2), f(4), activation="Relu")
    add("FusedGemm", f(2, 3), f(3, 4), f(4), activation="Relu")
    for name in ("FusedMatMul", "TransposeMatMul"):
        add(name, f(2, 3, 4), f(2, 5, 4), alpha=0.125, transB=1)
    add("ExpandDims", f(2, 3), np.int32(-1))
    add("GatherND", f(2, 3), ids(4, 1))
    add("GridSample", f(2, 3, 4, 5), f(2, 6, 7, 2))
    add("Range", np.float32(1), np.float32(4))
    add("Trilu", f(2, 3, 4), 1, upper=0)
    add("Inverse", f(2, 3, 3) + 3 * np.eye(3, dtype=np.float32))
    add("MatMulIntegerToFloat", levels(2, 3, 4), levels(4, 5), scale, draw.scales(5), zero)
    add("MatMulIntegerToFloat", levels(3, 4), levels(2, 4, 5), scale, draw.scales(2, 1, 5))
    sizes = {"K": 32, "N": 4, "bits": 4, "block_size": 16}
    add("MatMulNBits", f(2, 3, 32), levels(4, 2, 8), draw.scales(4, 2), **sizes)
    add("MurmurHash3", ids(2, 3), seed=3)
    add("NhwcMaxPool", levels(2, 4, 5, 3), kernel_shape=[2, 2])
    add("QGemm", levels(2, 3), *q, levels(3, 4), *q)
    for name in ("QLinearAdd", "QLinearMul"):
        add(name, levels(2, 3), *q, levels(2, 3), *q, np.float32(0.31), zero)
    for name in ("QLinearSigmoid", "QLinearLeakyRelu", "QLinearGlobalAveragePool"):
        add(name, levels(2, 3, 5, 5), *q, np.float32(0.031), zero)
    add("QLinearAveragePool", levels(2, 3, 4, 5), *q, *q, kernel_shape=[3, 3])
    add("QLinearConcat", *q, levels(2, 3), *q, levels(4, 3), *q, axis=0)
    add("QLinearSoftmax", levels(2, 3), *q, np.float32(1 / 256), np.uint8(0))
    nodes[-1].attributes.append(helper.make_attribute("opset", 13))
    add("QLinearWhere", ids(2, 3) > 0, levels(2, 3), *q, levels(2, 3), *q, *q)
    add("SkipLayerNormalization", f(2, 3, 8), f(2, 3, 8), f(8), f(8), f(8))
    add("SkipSimplifiedLayerNormalization", f(2, 3, 8), f(2, 3, 8), f(8), f(8))

    weights = f(6).tolist()
    ml("FeatureVectorizer", f(2, 3), f(2, 4), inputdimensions=[3, 4])
    ml("Imputer", f(2, 3), imputed_value_floats=[1.0], replaced_value_float=0.0)
    ml(
        "LinearClassifier",
        f(4, 3),
        outputs=2,
        coefficients=weights,
        intercepts=[0.0, 1.0],
        classlabels_ints=[3, 5],
    )
    ml("LinearRegressor", f(4, 3), coefficients=weights, intercepts=[0.0, 1.0], targets=2)
    ml("Normalizer", f(2, 3), norm="L2")
    ml("OneHotEncoder", ids(2, 3).astype(np.int64), cats_int64s=[0, 1, 2])
    ml("Scaler", f(2, 3), offset=[1.0, 2.0, 3.0], scale=[3.0, 2.0, 1.0])
    kernel = {"kernel_type": "RBF", "kernel_params": [0.5, 0.0, 3.0], "support_vectors": weights}
    kernel |= {"coefficients": [1.0, -1.0], "rho": [0.1]}
    ml("SVMRegressor", f(4, 3), n_supports=2, **kernel)
    ml(
        "SVMClassifier",
        f(4, 3),
        outputs=2,
        vectors_per_class=[1, 1],
        classlabels_ints=[3, 5],
        **kernel,
    )
    stump = {"nodes_treeids": [0] * 3, "nodes_nodeids": [0, 1, 2], "nodes_featureids": [0] * 3}
    stump |= {"nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"], "nodes_values": [0.0] * 3}
    stump |= {"nodes_truenodeids": [1, 0, 0], "nodes_falsenodeids": [2, 0, 0]}
    leaves = {"treeids": [0, 0], "nodeids": [1, 2], "ids": [0, 2], "weights": [1.0, 2.0]}
    targets, classes = (
        {f"{kind}_{k}": v for k, v in leaves.items()} for kind in ("target", "class")
    )
    ml("TreeEnsembleRegressor", f(4, 3), n_targets=3, **stump, **targets)
    ml(
        "TreeEnsembleClassifier",
        f(4, 3),
        outputs=2,
        classlabels_int64s=[3, 5, 6],
        **stump,
        **classes,
    )
    return nodes


@functools.cache
def by_operator(config):
    """`config` is pytest's, whose cache holds the node tests."""
    found = defaultdict(list)
    for node in [*filter(None, map(_from_node_test, node_tests(config).values())), *_own()]:
        is_foreign = node.domain == "com.microsoft"
        found[f"microsoft.{node.op_type}" if is_foreign else node.op_type].append(node)
    return dict(sorted(found.items()))
