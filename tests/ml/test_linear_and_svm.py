"""Linear models and support vector machines in the forms that exporters rarely write."""

import numpy as np
import pytest
import torch

import onnx_fx
from onnx_fx.ops.ml.scores import TRANSFORMS
from tests.support.ml import check_ml, check_traced, ml_model

X = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
KERNELS = ["LINEAR", "POLY", "RBF", "SIGMOID"]


def weights(count, seed=1):
    return (np.random.default_rng(seed).normal(size=count) / 4).tolist()


def linear(rows):
    return {"coefficients": weights(3 * rows), "intercepts": [0.5] * rows}


def svr(kernel):
    vectors = {"support_vectors": weights(12), "n_supports": 4, "coefficients": weights(4)}
    return {"kernel_type": kernel, "kernel_params": [0.5, 0.25, 3], "rho": [0.01], **vectors}


def svc(classes, kernel="RBF", calibrated=False):
    counts, pairs = [2, 1, 3, 2][:classes], classes * (classes - 1) // 2
    calibration = {"prob_a": [-9.0] * pairs, "prob_b": weights(pairs)} if calibrated else {}
    return calibration | {
        "kernel_type": kernel,
        "kernel_params": [0.5, 0.25, 3],
        "vectors_per_class": counts,
        "support_vectors": weights(3 * sum(counts)),
        "coefficients": weights((classes - 1) * sum(counts), 2),
        "rho": [weight / 9 for weight in weights(pairs)],
        "classlabels_ints": [7, 5, 3, 1][:classes],
    }


@pytest.mark.parametrize("targets", [1, 2])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_linear_regressor(transform, targets):
    check_ml("LinearRegressor", [X], targets=targets, post_transform=transform, **linear(targets))


@pytest.mark.parametrize("rows", [1, 2, 3])
@pytest.mark.parametrize("transform", TRANSFORMS[:4])
@pytest.mark.parametrize("x", [X, X[0].astype(np.float64), (X * 3).astype(np.int32)])
def test_linear_classifier(x, transform, rows):
    labels = ["a", "b", "c"][: max(rows, 2)]
    options = {"classlabels_strings": labels, "post_transform": transform, "multi_class": 1}
    check_ml("LinearClassifier", [x], **linear(rows), **options)


@pytest.mark.parametrize("one_class", [0, 1])
@pytest.mark.parametrize("kernel", KERNELS)
def test_svm_regressor(kernel, one_class):
    check_ml("SVMRegressor", [X], one_class=one_class, **svr(kernel))


def test_svms_without_support_vectors():
    shared = {"rho": [0.1], "kernel_params": [1.0, 0, 1]}
    check_ml("SVMRegressor", [X], coefficients=weights(3), **shared)
    check_ml("SVMClassifier", [X], coefficients=weights(9), classlabels_ints=[3, 2, 1], **shared)


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize(("kernel", "transform"), list(zip(KERNELS, TRANSFORMS)))
def test_svm_classifier(kernel, transform, classes, calibrated):
    check_ml("SVMClassifier", [X], post_transform=transform, **svc(classes, kernel, calibrated))


def test_the_radial_kernel_is_exact_far_from_the_origin():
    far = svr("RBF") | {"support_vectors": [weight + 1000 for weight in weights(12)]}
    check_ml("SVMRegressor", [np.tile(X, (2, 1)) + 1000], **far)


TRACED = {
    "LinearRegressor": {"targets": 2, "post_transform": "SOFTMAX_ZERO", **linear(2)},
    "LinearClassifier": {"classlabels_ints": [1, 2], "post_transform": "LOGISTIC", **linear(1)},
    "SVMRegressor": svr("POLY"),
    "SVMClassifier": svc(3, calibrated=True),
}


@pytest.mark.parametrize("op_type", TRACED)
def test_traced(op_type):
    check_traced(*ml_model(op_type, [X], **TRACED[op_type]))


@pytest.mark.slow
@pytest.mark.parametrize("op_type", TRACED)
def test_inductor(op_type):
    check_traced(*ml_model(op_type, [X], **TRACED[op_type]), backend="inductor")


def test_probabilities_have_gradients():
    """For two classes they are a sigmoid of the margin, but for libsvm's early stop."""
    gradients = []
    for calibrated in (True, False):
        x = torch.from_numpy(X).requires_grad_()
        model, _ = ml_model("SVMClassifier", [X], **svc(2, calibrated=calibrated))
        scores = onnx_fx.load(model)(x)[1]
        first = scores[:, 0] if calibrated else torch.sigmoid(9 * scores[:, 1] - weights(1)[0])
        gradients.append(torch.autograd.grad(first.sum(), x)[0])
    torch.testing.assert_close(*gradients)
