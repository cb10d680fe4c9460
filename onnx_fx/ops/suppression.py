"""Choosing among boxes that overlap."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.onnx.ops import symbolic

from onnx_fx.ops import opaque
from onnx_fx.ops.precision import at_least_float32
from onnx_fx.ops.registry import choices, op
from onnx_fx.ops.traits import MAY_WAIT


def _choose_boxes(
    corners: np.ndarray, candidates: np.ndarray, limit: int, threshold: np.ndarray
) -> list[int]:
    """Keep the best candidate and drop those that overlap it, until none is left."""
    chosen: list[int] = []
    while len(candidates) and len(chosen) < limit:
        chosen.append(candidates[0])
        low, high = np.split(corners[candidates], 2, axis=1)
        areas = (high - low).prod(1)
        shared = (np.minimum(high[0], high[1:]) - np.maximum(low[0], low[1:])).clip(0).prod(1)
        with np.errstate(invalid="ignore", divide="ignore"):
            overlaps = shared / (areas[0] + areas[1:] - shared) > threshold
        candidates = candidates[1:][~overlaps]
    return chosen


# Each choice depends on the one before, so this runs on the host, where tracers do not follow.
@torch.library.custom_op("onnx_fx::suppress_boxes", mutates_args=(), tags=MAY_WAIT)
def _suppress(
    corners: Tensor, scores: Tensor, eligible: Tensor, limit: Tensor, iou_threshold: Tensor
) -> Tensor:
    boxes, values, allowed = (x.numpy(force=True) for x in (corners, scores, eligible))
    most, threshold = int(limit), iou_threshold.numpy(force=True).reshape(())
    rows = []
    for image, label in np.argwhere(allowed.any(2)):
        (candidates,) = allowed[image, label].nonzero()
        candidates = candidates[np.argsort(-values[image, label, candidates], kind="stable")]
        chosen = _choose_boxes(boxes[image], candidates, most, threshold)
        rows += [(image, label, box) for box in chosen]
    return torch.from_numpy(np.array(rows, np.int64).reshape(-1, 3)).to(scores.device)


@_suppress.register_fake
def _suppressed_shape(
    corners: Tensor, scores: Tensor, eligible: Tensor, limit: Tensor, iou_threshold: Tensor
) -> Tensor:
    return scores.new_empty([torch.library.get_ctx().new_dynamic_size(), 3], dtype=torch.long)


@op("NonMaxSuppression", since=10)
@choices(center_point_box=(0, 1))
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    center_point_box: int = 0,
) -> Tensor:
    if boxes.size(0) != scores.size(0) or boxes.size(1) != scores.size(2) or boxes.size(2) != 4:
        raise ValueError(f"boxes of shape {boxes.shape} do not fit scores of shape {scores.shape}")
    if max_output_boxes_per_class is None or max_output_boxes_per_class.numel() == 0:
        return scores.new_empty([0, 3], dtype=torch.long)
    if not torch.jit.is_scripting():  # noqa: SIM102
        if opaque.is_writing_onnx():
            inputs = [boxes, scores, max_output_boxes_per_class, iou_threshold, score_threshold]
            attributes: dict[str, Any] = {"center_point_box": center_point_box}
            shape = [opaque.unknown_size(scores), 3]
            return symbolic("NonMaxSuppression", inputs, attributes, dtype=torch.long, shape=shape)
    a, b = at_least_float32(boxes.detach()).chunk(2, 2)
    if center_point_box == 1:
        corners = torch.cat([a - b / 2, a + b / 2], 2)
    else:
        corners = torch.cat([torch.minimum(a, b), torch.maximum(a, b)], 2)
    scores = at_least_float32(scores.detach())
    eligible = torch.ones_like(scores, dtype=torch.bool)
    if score_threshold is not None and score_threshold.numel() > 0:
        eligible = scores > score_threshold.reshape([])
    if iou_threshold is None or iou_threshold.numel() == 0:
        iou_threshold = corners.new_zeros([])
    return torch.ops.onnx_fx.suppress_boxes(
        corners, scores, eligible, max_output_boxes_per_class, iou_threshold.detach().to(a.dtype)
    )
