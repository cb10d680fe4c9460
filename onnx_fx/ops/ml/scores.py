"""What the classifiers and regressors share: features in, transformed scores and labels out."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_MAX_WIDTH = 2**26


def as_rows(x: Tensor) -> Tensor:
    """A vector is one row of features."""
    if x.dim() != 1 and x.dim() != 2:
        raise ValueError(f"the features must have rank 1 or 2, not {x.dim()}")
    return x.unsqueeze(0) if x.dim() == 1 else x


def _probit(p: Tensor) -> Tensor:
    # Winitzki's approximation of the inverse error function, which both of ONNX's runtimes use.
    x = 2 * p - 1
    log = torch.log((1 - x) * (1 + x))
    middle = 2 / (math.pi * 0.147) + log / 2
    return x.sign() * torch.sqrt(2 * (torch.sqrt(middle * middle - log / 0.147) - middle))


def transformed(scores: Tensor, post_transform: str) -> Tensor:
    if post_transform == "LOGISTIC":
        return scores.sigmoid()
    if post_transform == "SOFTMAX":
        return scores.softmax(1)
    if post_transform == "SOFTMAX_ZERO":
        is_zero = scores.abs() <= 1e-7
        return scores.masked_fill(is_zero, float("-inf")).softmax(1).masked_fill(is_zero, 0.0)
    return _probit(scores) if post_transform == "PROBIT" else scores


def transformed_targets(scores: Tensor, post_transform: str) -> Tensor:
    """As in onnxruntime, a single column knows no other transform than PROBIT."""
    if scores.size(1) == 1 and post_transform != "PROBIT":
        return scores
    return transformed(scores, post_transform)


def both_classes(score: Tensor, post_transform: str, is_margin: bool) -> Tensor:
    """Two columns from the score of the second class, which is a margin or a probability."""
    if post_transform == "LOGISTIC":
        return torch.cat([-score, score], 1).sigmoid()
    if post_transform == "PROBIT":
        return _probit(torch.cat([1 - score, score], 1))
    return torch.cat([-score if is_margin else 1 - score, score], 1)


def class_labels(integers: Sequence[int], strings: Sequence[str]) -> np.ndarray:
    """The labels, or for strings their codes."""
    if bool(integers) == bool(strings):
        raise ValueError("the class labels must be given either as integers or as strings")
    return np.array(integers or range(len(strings)), np.int64)


def label_strings(attributes: dict[str, Any], from_strings: bool) -> tuple[list[str], list[str]]:
    return [], attributes.get("classlabels_strings", [])


def checked_width(width: int) -> int:
    """A number of columns, which a few bytes of a file could set at any size."""
    if not 0 < width <= _MAX_WIDTH:
        raise ValueError(f"the result has {width} columns, but must have 1 to {_MAX_WIDTH}")
    return width


def floats(values: Sequence[float], *shape: int) -> np.ndarray:
    return np.array(values, np.float32).reshape(shape)
