"""Losses and optimisers."""

import numpy as np
import pytest

from tests.neural.support import at_opset, floats, normal, versions
from tests.support.models import check_node, run_onnxruntime, run_reference

TRAINING = "ai.onnx.preview.training"


@pytest.mark.parametrize("ignored", [{}, {"ignore_index": 1}, {"ignore_index": -7}])
@pytest.mark.parametrize("weight", [None, floats(1, 2, 0.5)])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize(
    ("op_type", "opset"), versions("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
)
def test_losses(op_type, opset, reduction, weight, ignored):
    labels = np.array([[0, 1, 2, 2], [ignored.get("ignore_index", 0), 0, 1, 2]], np.int32)
    options = {"reduction": reduction, "oracle": at_opset(run_onnxruntime, 13), **ignored}
    check_node(op_type, [normal(2, 3, 4), labels, weight], opset, **options)


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize(
    ("op_type", "states", "attributes"),
    [
        ("Adagrad", 1, {"decay_factor": 0.1, "epsilon": 0.01}),
        ("Adam", 2, {"alpha": 0.8, "beta": 0.9, "epsilon": 0.01, "norm_coefficient_post": 0.1}),
        ("Momentum", 1, {"alpha": 0.8, "beta": 0.3, "mode": "standard"}),
        ("Momentum", 1, {"alpha": 0.8, "beta": 0.3, "mode": "nesterov"}),
    ],
)
def test_optimisers(op_type, states, attributes, steps):
    tensors = [abs(normal(size, seed=kind)) for kind in range(2 + states) for size in (2, 3)]
    inputs = [np.array(0.1, np.float32), np.array(steps), *tensors]

    def oracle(model, feeds):
        return [result.astype(np.float32) for result in run_reference(model, feeds)]

    options = {"domain": TRAINING, "outputs": 2 + 2 * states, "oracle": oracle}
    check_node(op_type, inputs, 1, norm_coefficient=0.05, **options, **attributes)
