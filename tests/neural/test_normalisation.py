import numpy as np
import pytest

import onnx_fx
from tests.neural.support import at_opset, normal, versions
from tests.support.cases import assert_same
from tests.support.models import (
    check_node,
    node_model,
    run_module,
    run_onnxruntime,
    run_reference,
)

SHAPES = [(4, 3), (2, 3, 5), (2, 3, 4, 5), (2, 3, 2, 3, 4)]
WEIGHTS = [(), (1, 2, 3, 4)]


def _batch_norm_inputs(shape, weight_shape=(3,)):
    scale, bias, mean, var = (normal(*weight_shape, seed=seed) for seed in range(4))
    return [normal(*shape), scale, bias, mean, var**2 + np.float32(0.1)]


def _run(op_type, inputs, opset, **options):
    model, feeds = node_model(op_type, inputs, opset, **options)
    return run_module(onnx_fx.load(model), feeds)


@pytest.mark.parametrize("constant", WEIGHTS)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("op_type", "opset"), versions("BatchNormalization"))
def test_batch_norm(op_type, opset, shape, constant):
    inputs, shared = _batch_norm_inputs(shape), {"epsilon": 0.01, "momentum": 0.7}
    old = {1: {"is_test": 1, "consumed_inputs": [0, 0, 0, 1, 1]}, 6: {"is_test": 1}}
    expected = run_onnxruntime(*node_model(op_type, inputs, max(opset, 7), **shared))
    actual = _run(op_type, inputs, opset, constant=constant, **shared, **old.get(opset, {}))
    assert_same(actual, expected)


@pytest.mark.parametrize("constant", WEIGHTS)
def test_batch_norm_of_every_activation(constant):
    inputs = _batch_norm_inputs((2, 3, 4), (3, 4))
    check_node("BatchNormalization", inputs, 7, spatial=0, constant=constant)


@pytest.mark.parametrize("constant", WEIGHTS)
@pytest.mark.parametrize("opset", [9, 14, 15])
def test_batch_norm_in_training(opset, constant):
    inputs = _batch_norm_inputs((2, 3, 4))
    training = {"outputs": 3, "training_mode": 1}
    expected = run_reference(
        *node_model("BatchNormalization", inputs, 15, momentum=0.7, **training)
    )
    options = {"outputs": 5} if opset < 14 else training
    actual = _run("BatchNormalization", inputs, opset, momentum=0.7, constant=constant, **options)
    assert_same(actual[:3], expected)


def test_batch_norm_with_wider_statistics():
    x, *weights = _batch_norm_inputs((2, 3, 4))
    x = x.astype(np.float16)
    (expected,) = run_onnxruntime(*node_model("BatchNormalization", [x.astype("f"), *weights], 15))
    assert_same(_run("BatchNormalization", [x, *weights], 15), [expected.astype(np.float16)])


@pytest.mark.parametrize("constant", WEIGHTS)
@pytest.mark.parametrize("shape", [*SHAPES[1:], (1, 3, 1)])
@pytest.mark.parametrize(("op_type", "opset"), versions("InstanceNormalization"))
def test_instance_norm(op_type, opset, shape, constant):
    inputs, oracle = _batch_norm_inputs(shape)[:3], at_opset(run_onnxruntime, 6)
    check_node(op_type, inputs, opset, epsilon=0.01, constant=constant, oracle=oracle)


@pytest.mark.parametrize("constant", WEIGHTS)
def test_group_norm_scales_groups_and_later_channels(constant):
    x, scale, bias = normal(2, 6, 4), normal(3), normal(3, seed=1)
    by_channel = [x, scale.repeat(2), bias.repeat(2)]
    expected = run_onnxruntime(*node_model("GroupNormalization", by_channel, 21, num_groups=3))
    options = {"num_groups": 3, "constant": constant}
    assert_same(_run("GroupNormalization", by_channel, 21, **options), expected)
    assert_same(_run("GroupNormalization", [x, scale, bias], 18, **options), expected)


@pytest.mark.parametrize("constant", WEIGHTS)
@pytest.mark.parametrize("weight_shape", [(3, 4), (4,), (1, 3, 1), (2, 3, 4)])
def test_layer_and_rms_norm_broadcast_their_weights(weight_shape, constant):
    inputs = [normal(2, 3, 4), normal(*weight_shape), normal(*weight_shape, seed=1)]
    options = {"axis": 1, "constant": constant, "oracle": run_reference}
    check_node("LayerNormalization", inputs, 17, **options)
    check_node("LayerNormalization", inputs[:2], 17, outputs=3, **options)
    check_node("RMSNormalization", inputs[:2], 23, **options)


def test_rms_norm_does_not_overflow_in_float16():
    x = np.full((1, 4), 1000, np.float16)
    assert_same(_run("RMSNormalization", [x, x[0]], 23), [x])


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize(("op_type", "opset"), versions("LpNormalization"))
def test_lp_norm(op_type, opset, p):
    x = normal(3, 4, 2)
    x[0] = 0
    check_node(op_type, [x], opset, p=p, axis=1, oracle=at_opset(run_onnxruntime, 1))


@pytest.mark.parametrize("axes", [{}, {"axes": [1, 3]}])
@pytest.mark.parametrize(("op_type", "opset"), versions("MeanVarianceNormalization"))
def test_mean_variance_norm(op_type, opset, axes):
    oracle = at_opset(run_onnxruntime, min(opset, 13))
    check_node(op_type, [normal(2, 3, 4, 5)], opset, oracle=oracle, **axes)


@pytest.mark.parametrize(("op_type", "opset"), versions("LRN"))
def test_local_response_norm(op_type, opset):
    check_node(op_type, [normal(2, 6, 3, 4)], opset, size=3, alpha=0.5, beta=0.6, bias=2.0)


def test_local_response_norm_of_even_size_reaches_further_up():
    x = normal(2, 5, 3)
    squares = np.stack([(x[:, max(c - 1, 0) : c + 3] ** 2).sum(1) for c in range(5)], 1)
    assert_same(_run("LRN", [x], 13, size=4, alpha=0.5), [x / (1 + 0.5 / 4 * squares) ** 0.75])
