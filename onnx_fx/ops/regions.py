"""Boxes in images: pooling over them, and choosing among those that overlap."""

import math

import numpy as np
import torch
from torch import Tensor

from onnx_fx.ops.precision import at_least_float32
from onnx_fx.ops.registry import choices, op
from onnx_fx.ops.sizes import read_int


def _bin_taps(
    start: Tensor, length: Tensor, bins: int, size: int, sampling_ratio: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Along one axis, the pixels that each bin of each box interpolates between.

    Returns their indices and weights, both `[taps, boxes, bins]`, whether each tap belongs to a
    sample of that box, and each box's number of samples in a bin.
    """
    step = (length / bins).unsqueeze(1)
    most = sampling_ratio
    if sampling_ratio > 0:
        counts = torch.full_like(step, sampling_ratio)
    else:
        counts = step.detach().ceil()
        most = read_int(torch.cat([counts.flatten(), counts.new_ones([1])]).max())
    sample = torch.arange(most, device=start.device).reshape([-1, 1, 1])
    edges = start.unsqueeze(1) + torch.arange(bins, device=start.device) * step
    position = edges + (sample + 0.5) * step / counts.clamp(min=1)
    taken = sample < counts
    inside = taken & (position >= -1) & (position <= size)
    position = position.clamp(0, size - 1)
    low = position.floor()
    indices = torch.cat([low, (low + 1).clamp(max=size - 1)]).long()
    weights = torch.cat([(low + 1 - position) * inside, (position - low) * inside])
    return indices, weights, torch.cat([taken, taken]), counts.clamp(min=1)


def _pixels(channels_last: Tensor, images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`[boxes, height, width, channels]`, given `[boxes, height]` and `[boxes, width]`."""
    return channels_last[images.reshape([-1, 1, 1]), rows.unsqueeze(2), columns.unsqueeze(1)]


def _outer(rows: Tensor, columns: Tensor) -> Tensor:
    return (rows.unsqueeze(2) * columns.unsqueeze(1)).unsqueeze(3)


@op("RoiAlign", since=16)
@choices(coordinate_transformation_mode=("half_pixel", "output_half_pixel"), mode=("avg", "max"))
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    centred = coordinate_transformation_mode == "half_pixel"
    corners = at_least_float32(rois) * spatial_scale - (0.5 if centred else 0.0)
    lengths = corners[:, 2:] - corners[:, :2]
    lengths = lengths if centred else lengths.clamp(min=1)
    rows, row_weights, row_taken, row_counts = _bin_taps(
        corners[:, 1], lengths[:, 1], output_height, x.size(2), sampling_ratio
    )
    columns, column_weights, column_taken, column_counts = _bin_taps(
        corners[:, 0], lengths[:, 0], output_width, x.size(3), sampling_ratio
    )
    image = at_least_float32(x).permute([0, 2, 3, 1]).contiguous()
    shape = [rois.size(0), output_height, output_width, x.size(1)]
    y = image.new_full(shape, 0.0 if mode == "avg" else -math.inf)
    # One tap at a time, so that memory does not grow with the size of the boxes.
    for i in range(rows.size(0)):
        for j in range(columns.size(0)):
            term = _pixels(image, batch_indices, rows[i], columns[j])
            term = term * _outer(row_weights[i], column_weights[j])
            if mode == "avg":
                y = y + term
            else:  # of the weighted pixels, not of the interpolated samples: so ONNX defines it
                y = torch.where(_outer(row_taken[i], column_taken[j]), torch.maximum(y, term), y)
    if mode == "avg":
        y = y / _outer(row_counts, column_counts)
    else:
        y = y.masked_fill(~_outer(row_taken[0], column_taken[0]), 0)
    return y.permute([0, 3, 1, 2]).to(x.dtype)


@op("RoiAlign", since=10)
@choices(mode=("avg", "max"))
def old_roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    return roi_align(
        x,
        rois,
        batch_indices,
        "output_half_pixel",
        mode,
        output_height,
        output_width,
        sampling_ratio,
        spatial_scale,
    )


def _bin_pixels(first: Tensor, last: Tensor, bins: int, size: int) -> tuple[Tensor, Tensor]:
    """Along one axis, each bin's pixels as `[pixels, boxes, bins]`, and whether it has any.

    A bin with fewer pixels than the largest repeats its last one.
    """
    step = ((last - first + 1).clamp(min=1) / bins).unsqueeze(1)
    edges = torch.arange(bins + 1, device=first.device) * step
    starts = (edges[:, :-1].floor() + first.unsqueeze(1)).clamp(0, size).long()
    ends = (edges[:, 1:].ceil() + first.unsqueeze(1)).clamp(0, size).long()
    most = read_int(torch.cat([(ends - starts).flatten(), ends.new_ones([1])]).max())
    pixels = starts + torch.arange(most, device=first.device).reshape([-1, 1, 1])
    return torch.minimum(pixels, ends - 1).clamp(min=0), ends > starts


@op("MaxRoiPool")
def max_roi_pool(
    x: Tensor, rois: Tensor, pooled_shape: list[int], spatial_scale: float = 1.0
) -> Tensor:
    scaled = at_least_float32(rois[:, 1:]) * spatial_scale
    corners = (scaled.abs() + 0.5).floor() * scaled.sign()  # halves round away from zero
    rows, has_rows = _bin_pixels(corners[:, 1], corners[:, 3], pooled_shape[0], x.size(2))
    columns, has_columns = _bin_pixels(corners[:, 0], corners[:, 2], pooled_shape[1], x.size(3))
    image, images = x.permute([0, 2, 3, 1]).contiguous(), rois[:, 0].long()
    y = x.new_full([rois.size(0)] + pooled_shape + [x.size(1)], -math.inf)
    for row in rows.unbind(0):
        for column in columns.unbind(0):
            pixels = _pixels(image, images, row, column)
            y = torch.where((pixels > y) | pixels.isnan(), pixels, y)
    return y.masked_fill(~_outer(has_rows, has_columns), 0).permute([0, 3, 1, 2])


def _choose_boxes(
    corners: np.ndarray, candidates: np.ndarray, limit: int, threshold: np.floating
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
@torch.library.custom_op("onnx_fx::suppress_boxes", mutates_args=())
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
