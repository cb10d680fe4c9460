"""A node that is restated in a later opset computes what it did."""

import numpy as np
import onnx_ir as ir
import pytest

import onnx_fx
from onnx_fx.deploy.exporting.opsets import upgrade
from tests.support.cases import assert_same
from tests.support.models import node_model, run_onnxruntime
from tests.support.weights import normal

X = normal(2, 3, 4, 5)
SCALES = np.array([1, 1, 1.5, 2.6], np.float32)
NOTHING = np.zeros(0, np.float32)
BOXES = [np.array([[0.5, 0.5, 3, 2.5]], np.float32), np.array([1])]
NODES = [
    ("Not", [X > 0], 1, {}),
    ("Erf", [X], 11, {}),
    ("ThresholdedRelu", [X], 8, {"alpha": 0.5}),
    ("Softmax", [X], 11, {}),
    ("LogSoftmax", [X], 9, {"axis": 2}),
    ("Hardmax", [X], 11, {"axis": -2}),
    ("Clip", [X], 9, {"min": -0.5}),
    ("Pad", [X.astype(np.float64)], 9, {"pads": [0, 0, 1, 2, 0, 1, 0, 0], "value": 1.5}),
    ("Slice", [X], 9, {"starts": [1], "ends": [3], "axes": [2]}),
    ("TopK", [X], 9, {"k": 2, "outputs": 2}),
    ("Split", [X], 11, {"axis": 2, "outputs": 2}),
    ("Split", [X], 11, {"axis": 1, "split": [1, 2], "outputs": 2}),
    ("Unsqueeze", [X], 11, {"axes": [0, -1]}),
    ("ReduceMean", [X], 13, {"axes": [1], "keepdims": 0}),
    ("ReduceSum", [X], 11, {}),
    ("Dropout", [X], 10, {"ratio": 0.3}),
    ("Upsample", [X], 7, {"scales": SCALES.tolist()}),
    ("Upsample", [X, SCALES], 9, {"mode": "linear"}),
    ("Resize", [X, SCALES], 10, {"constant": [1]}),
    ("Resize", [X, SCALES / np.float32([1, 1, 3, 3])], 10, {"mode": "linear"}),
    ("Resize", [X, NOTHING, NOTHING, np.array([2, 3, 7, 3])], 11, {"constant": [1, 2]}),
    ("Scatter", [X, np.zeros((1, 3, 4, 5), np.int64), X[1:]], 9, {}),
    ("BatchNormalization", [X, *[np.abs(normal(3))] * 4], 7, {"spatial": 1}),
    ("RoiAlign", [X, *BOXES], 10, {"output_height": 2, "output_width": 2}),
    ("GridSample", [X, normal(2, 2, 2, 2)], 16, {"mode": "bicubic"}),
    ("DFT", [X[..., :1]], 17, {}),
]


def upgraded(model, opset):
    model = ir.from_proto(model)
    upgrade(model, {"": opset})
    return ir.to_proto(model)


@pytest.mark.parametrize("target", [18, 21])
@pytest.mark.parametrize(("op_type", "inputs", "opset", "options"), NODES)
def test_meaning_is_kept(op_type, inputs, opset, options, target):
    model, feeds = node_model(op_type, inputs, opset, **options)
    expected, later = run_onnxruntime(model, feeds), upgraded(model, target)
    assert later.opset_import[0].version == target
    assert_same(run_onnxruntime(later, feeds), expected)


@pytest.mark.parametrize(
    ("op_type", "inputs", "opset", "options"),
    [
        ("Add", [X, X], 6, {}),
        ("Resize", [X, SCALES], 10, {}),
        ("GroupNormalization", [X, normal(3), normal(3)], 18, {"num_groups": 3}),
    ],
)
def test_other_meaning_is_refused(op_type, inputs, opset, options):
    with pytest.raises(onnx_fx.UnsupportedError, match="no equal in later opsets"):
        upgraded(node_model(op_type, inputs, opset, **options)[0], 21)
