"""Linear models."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onnx_fx.ops.ml import ml_op, scores
from onnx_fx.ops.registry import choices, ignores, prepared_by
from onnx_fx.ops.text_codes import coded_by


def _regressor(
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> dict[str, Any]:
    return {
        "coefficients": scores.floats(coefficients, scores.checked_width(targets), -1),
        "intercepts": scores.floats(intercepts or [0.0] * targets, targets),
        "post_transform": post_transform,
    }


def _classifier(
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
) -> dict[str, Any]:
    labels = scores.class_labels(classlabels_ints, classlabels_strings)
    rows = len(intercepts) or len(labels)
    if len(labels) != max(rows, 2):
        raise ValueError(f"there are {len(labels)} class labels for {rows} rows of coefficients")
    return _regressor(coefficients, intercepts, rows, post_transform) | {"labels": labels}


def affine(x: Tensor, coefficients: Tensor, intercepts: Tensor) -> Tensor:
    rows = scores.as_rows(x).to(coefficients.dtype)
    return torch.nn.functional.linear(rows, coefficients, intercepts)


@ml_op("LinearRegressor")
@choices(post_transform=scores.TRANSFORMS)
@prepared_by(_regressor)
def linear_regressor(
    x: Tensor, coefficients: Tensor, intercepts: Tensor, post_transform: str
) -> Tensor:
    return scores.transformed_targets(affine(x, coefficients, intercepts), post_transform)


@ml_op("LinearClassifier")
@coded_by(scores.label_strings)
@choices(post_transform=scores.TRANSFORMS)
@ignores("multi_class")  # which says how the model was trained
@prepared_by(_classifier)
def linear_classifier(
    x: Tensor, coefficients: Tensor, intercepts: Tensor, labels: Tensor, post_transform: str
) -> tuple[Tensor, Tensor]:
    raw = affine(x, coefficients, intercepts)
    if coefficients.size(0) == 1:
        return labels[(raw[:, 0] > 0).long()], scores.both_classes(raw, post_transform, False)
    return labels[raw.argmax(1)], scores.transformed(raw, post_transform)
