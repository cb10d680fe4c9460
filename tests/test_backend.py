"""The parts of ONNX's backend API that the node tests do not use."""

import numpy as np
import pytest
from onnx import helper

import onnx_fx
from onnx_fx import backend
from tests.support.cases import assert_same
from tests.support.models import node_model, parse

X = np.float32([[1, -2], [3, 4]])


def test_inputs_by_name_and_outputs_by_name():
    model, _ = node_model("Sub", [X, X], 21)
    outputs = backend.prepare(model).run({"in1": X, "in0": 3 * X})
    assert_same(outputs["out0"], 2 * X)


def test_one_array_is_one_input():
    assert_same(backend.run_model(node_model("Neg", [X], 21)[0], X), [-X])


@pytest.mark.parametrize("array", [X[::-1], X.T, np.broadcast_to(X[0], (2, 2))])
def test_any_layout_of_an_array(array):
    assert_same(backend.run_model(node_model("Neg", [X], 21)[0], [array]), [-array])


def test_results_do_not_share_memory_with_the_model():
    prepared = backend.prepare(
        parse("""g (int64 i) => (float[2] y) <float[2, 2] w = {1, 2, 3, 4}> {
            first = Constant<value = int64 {0}>()
            y = Gather(w, first)
        }""")
    )
    prepared.run([np.array(0)])[0][:] = 0
    assert_same(prepared.run([np.array(0)]), [np.float32([1, 2])])


def test_run_node_at_the_newest_opset_or_a_given_one():
    node, x = helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 2), np.float32)
    assert_same(backend.run_node(node, [x]), [x + 0.5])
    assert_same(backend.run_node(node, [x], opset_version=11), [x + 0.25])


def test_run_node_with_an_omitted_input():
    node = helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert_same(backend.run_node(node, [X, np.float32(2)]), [np.minimum(X, 2)])


def test_unknown_device_is_refused():
    assert backend.supports_device("CPU") and not backend.supports_device("TPU")
    with pytest.raises(onnx_fx.UnsupportedError, match="TPU"):
        backend.prepare(node_model("Neg", [X], 21)[0], "TPU")
