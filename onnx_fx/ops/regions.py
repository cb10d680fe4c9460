"""Pooling over boxes in images. How much work a box takes depends on its size."""

import json
import math
from typing import Any

import torch
from torch import Tensor
from torch.onnx.ops import symbolic

from onnx_fx.ops import opaque
from onnx_fx.ops.precision import at_least_float32
from onnx_fx.ops.registry import choices, op
from onnx_fx.ops.sizes import read_int

_ALIGN_ATTRIBUTES = (
    "coordinate_transformation_mode",
    "mode",
    "output_height",
    "output_width",
    "sampling_ratio",
    "spatial_scale",
)


def _pooled_shape(x: Tensor, rois: Tensor, bins: list[int]) -> list[int]:
    return [rois.size(0), x.size(1)] + bins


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


def _align(
    x: Tensor, rois: Tensor, batch_indices: Tensor, options: tuple[str, str, int, int, int, float]
) -> Tensor:
    transformation, mode, output_height, output_width, sampling_ratio, spatial_scale = options
    if x.size(2) * x.size(3) == 0:
        return x.new_zeros(_pooled_shape(x, rois, [output_height, output_width]))
    centred = transformation == "half_pixel"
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


_align_opaquely = opaque.define(
    "roi_align",
    lambda options, tensors, images: [_align(tensors[0], tensors[1], images, json.loads(options))],
    lambda options, tensors: [_pooled_shape(tensors[0], tensors[1], json.loads(options)[2:4])],
)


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
    transformation = coordinate_transformation_mode
    options = (transformation, mode, output_height, output_width, sampling_ratio, spatial_scale)
    if not torch.jit.is_scripting():
        if opaque.is_writing_onnx():
            attributes: dict[str, Any] = dict(zip(_ALIGN_ATTRIBUTES, options))
            shape = _pooled_shape(x, rois, [output_height, output_width])
            inputs = [x, rois.to(x.dtype), batch_indices]
            return symbolic("RoiAlign", inputs, attributes, dtype=x.dtype, shape=shape)
        if opaque.is_needed():
            return _align_opaquely(opaque.encode(*options), [x, rois], batch_indices)[0]
    return _align(x, rois, batch_indices, options)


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


def _pool(x: Tensor, rois: Tensor, pooled_shape: list[int], spatial_scale: float) -> Tensor:
    if x.size(2) * x.size(3) == 0:
        return x.new_zeros(_pooled_shape(x, rois, pooled_shape))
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


_pool_opaquely = opaque.define(
    "max_roi_pool",
    lambda options, tensors, _: [_pool(tensors[0], tensors[1], *json.loads(options))],
    lambda options, tensors: [_pooled_shape(tensors[0], tensors[1], json.loads(options)[0])],
)


@op("MaxRoiPool")
def max_roi_pool(
    x: Tensor, rois: Tensor, pooled_shape: list[int], spatial_scale: float = 1.0
) -> Tensor:
    if not torch.jit.is_scripting():
        if opaque.is_writing_onnx():
            attributes: dict[str, Any] = {
                "pooled_shape": pooled_shape,
                "spatial_scale": spatial_scale,
            }
            shape = _pooled_shape(x, rois, pooled_shape)
            return symbolic("MaxRoiPool", [x, rois], attributes, dtype=x.dtype, shape=shape)
        if opaque.is_needed():
            return _pool_opaquely(opaque.encode(pooled_shape, spatial_scale), [x, rois], None)[0]
    return _pool(x, rois, pooled_shape, spatial_scale)
