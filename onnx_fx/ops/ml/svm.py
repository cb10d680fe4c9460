"""Support vector machines, as libsvm evaluates them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnx_fx.ops.ml import ml_op, scores
from onnx_fx.ops.ml.linear import affine
from onnx_fx.ops.registry import choices, ignores, prepared_by
from onnx_fx.ops.text_codes import coded_by
from onnx_fx.ops.widening import precise

_KERNELS = ("LINEAR", "POLY", "RBF", "SIGMOID")


def _kernel(x: Tensor, vectors: Tensor, kernel_type: str, kernel_params: list[float]) -> Tensor:
    gamma, coef0, degree = kernel_params
    x = scores.as_rows(x).to(vectors.dtype)
    if kernel_type == "RBF":
        # By way of a matrix product, the distance of close points far from the origin is lost.
        distances = torch.cdist(precise(x), precise(vectors), 2.0, "donot_use_mm_for_euclid_dist")
        return torch.exp(-gamma * distances.square()).to(x.dtype)
    products = x @ vectors.t()
    if kernel_type == "POLY":
        return (gamma * products + coef0) ** degree
    return torch.tanh(gamma * products + coef0) if kernel_type == "SIGMOID" else products


def _kernel_attributes(kernel_type: str, kernel_params: Sequence[float]) -> dict[str, Any]:
    gamma, coef0, degree = kernel_params or (0.0, 0.0, 0.0)
    return {"kernel_type": kernel_type, "kernel_params": [gamma, coef0, degree]}


def _regressor(
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    n_supports: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    one_class: int = 0,
) -> dict[str, Any]:
    if not n_supports:  # then the coefficients are those of a linear model
        support_vectors, coefficients, n_supports, kernel_type = coefficients, [1.0], 1, "LINEAR"
    return {
        "vectors": scores.floats(support_vectors, n_supports, -1),
        "coefficients": scores.floats(coefficients, 1, n_supports),
        "rho": scores.floats(rho[:1], 1),
        "one_class": one_class,
        **_kernel_attributes(kernel_type, kernel_params),
    }


@ml_op("SVMRegressor")
@choices(kernel_type=_KERNELS, post_transform=scores.TRANSFORMS)
@ignores("post_transform")  # as onnxruntime does
@prepared_by(_regressor)
def svm_regressor(
    x: Tensor,
    vectors: Tensor,
    coefficients: Tensor,
    rho: Tensor,
    kernel_type: str,
    kernel_params: list[float],
    one_class: bool,
) -> Tensor:
    y = affine(_kernel(x, vectors, kernel_type, kernel_params), coefficients, rho)
    return torch.where(y > 0, 1, -1).to(y.dtype) if one_class else y


def _residuals(q: Tensor, p: Tensor) -> Tensor:
    """Zero in the rows where `p` minimises the quadratic form among vectors that sum to 1."""
    slopes = (q * p.unsqueeze(1)).sum(2)
    return slopes - (p * slopes).sum(1, keepdim=True)


def _unsettled(q: Tensor, p: Tensor) -> Tensor:
    return _residuals(q, p).abs().amax(1, keepdim=True) >= 0.005 / q.size(1)


def _sweep(q: Tensor, p: Tensor) -> Tensor:
    """Improve each probability in turn, in the rows that need it."""
    improved = p
    for i in range(q.size(1)):
        change = -_residuals(q, improved)[:, i : i + 1] / q[:, i, i : i + 1]
        is_current = torch.arange(q.size(1), device=q.device) == i
        improved = (improved + change * is_current) / (1 + change)
    return torch.where(_unsettled(q, p), improved, p)


def _minimise(q: Tensor) -> Tensor:
    p = torch.full_like(q[:, 0], 1 / q.size(1)).contiguous()
    if not torch.jit.is_scripting() and torch.compiler.is_compiling():
        return _minimise_traced(q, p)
    for _ in range(100):
        if not bool(_unsettled(q, p).any()):
            break
        p = _sweep(q, p)
    return p


@torch.jit.unused
def _minimise_traced(q: Tensor, start: Tensor) -> Tensor:
    return torch.while_loop(
        lambda step, p: (step < 100) & _unsettled(q, p).any(),
        lambda step, p: (step + 1, _sweep(q, p)),
        (torch.zeros([], dtype=torch.int64, device=q.device), start),
    )[1]


def _couple(wins: Tensor, first: Tensor, second: Tensor, count: int) -> Tensor:
    """The probability of each class, from those that `first` beats `second` (Wu, Lin and Weng)."""
    wins = precise(wins).clamp(1e-7, 1 - 1e-7)
    places = torch.cat([first * count + second, second * count + first])
    r = wins.new_zeros([wins.size(0), count * count])
    r = r.index_copy(1, places, torch.cat([wins, 1 - wins], 1)).reshape(-1, count, count)
    q = torch.diag_embed(r.square().sum(1)) - r * r.transpose(1, 2)
    # libsvm stops early enough to change the third digit, so its iteration is repeated here.
    p = _minimise(q.detach())
    if q.requires_grad:  # the gradient is that of the exact minimum
        exact = torch.linalg.solve(q + 1, torch.ones_like(p).unsqueeze(2)).squeeze(2)
        exact = exact / exact.sum(1, keepdim=True)
        p = p + (exact - exact.detach())
    return p


def _classifier(
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    post_transform: str = "NONE",
) -> dict[str, Any]:
    labels = scores.class_labels(classlabels_ints, classlabels_strings)
    count, total = len(labels), sum(vectors_per_class)
    shared = {"labels": labels, "post_transform": post_transform}
    shared |= _kernel_attributes(kernel_type, kernel_params)
    if not total:
        weights = scores.floats(coefficients, count, -1)
        return shared | {"coefficients": weights, "rho": scores.floats([rho[0]] * count, count)}
    if len(vectors_per_class) != count or min(vectors_per_class) < 0:
        raise ValueError(f"vectors_per_class must give a number for each of the {count} classes")
    pairs = count * (count - 1) // 2
    if prob_a or prob_b:
        shared["calibration"] = np.stack([scores.floats(p, pairs) for p in (prob_a, prob_b)])
    return shared | {
        "coefficients": scores.floats(coefficients, count - 1, total),
        "rho": scores.floats(rho, pairs),
        "vectors": scores.floats(support_vectors, total, -1),
        "vectors_per_class": list(vectors_per_class),
        "pairs": np.stack(np.triu_indices(count, 1)),
    }


@ml_op("SVMClassifier")
@coded_by(scores.label_strings)
@choices(kernel_type=_KERNELS, post_transform=scores.TRANSFORMS)
@prepared_by(_classifier)
def svm_classifier(
    x: Tensor,
    coefficients: Tensor,
    rho: Tensor,
    labels: Tensor,
    kernel_type: str,
    kernel_params: list[float],
    post_transform: str,
    vectors: Tensor | None = None,
    vectors_per_class: list[int] | None = None,
    pairs: Tensor | None = None,
    calibration: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if vectors is None or vectors_per_class is None or pairs is None:
        raw = affine(x, coefficients, rho)
        return labels[raw.argmax(1)], scores.transformed_targets(raw, post_transform)
    count, first, second = len(vectors_per_class), pairs[0], pairs[1]
    kernels = _kernel(x, vectors, kernel_type, kernel_params).split(vectors_per_class, 1)
    # What the vectors of each class add to its contest with each of the others.
    weights = coefficients.split(vectors_per_class, 1)
    shares = torch.stack([kernels[i] @ weights[i].t() for i in range(count)], 1)
    margins = shares[:, first, second - 1] + shares[:, second, first] + rho
    winners = torch.where(margins > 0, first, second)
    votes = winners.new_zeros([winners.size(0), count])
    label = labels[votes.scatter_add(1, winners, torch.ones_like(winners)).argmax(1)]
    if calibration is not None:
        wins = torch.sigmoid(-(margins * calibration[0] + calibration[1]))
        probabilities = _couple(wins, first, second, count).to(margins.dtype)
        return label, scores.transformed(probabilities, post_transform)
    if count == 2:
        return label, scores.both_classes(margins, post_transform, post_transform == "NONE")
    return label, scores.transformed(margins, post_transform)
