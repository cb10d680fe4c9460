"""CropAndResize, which is TensorFlow's way to cut boxes out of images."""

import torch
from torch import Tensor

from onnx_fx.common.graphs import MICROSOFT
from onnx_fx.ops.guards import guard_or_false
from onnx_fx.ops.precision import at_least_float32
from onnx_fx.ops.registry import choices, fixed, op


def _positions(start: Tensor, end: Tensor, count: int, size: int) -> Tensor:
    """Along one axis, where each box is sampled: `[boxes, count]`."""
    start, end = start.unsqueeze(1), end.unsqueeze(1)
    if count == 1:
        return 0.5 * (start + end) * (size - 1)
    steps = torch.arange(count, device=start.device)
    spread = start * (size - 1) + steps * ((end - start) * (size - 1) / (count - 1))
    # Rounding must not push the last sample of a box that ends at 1 out of the image.
    return torch.where(steps == count - 1, end * (size - 1), spread)


def _taps(positions: Tensor, size: int, mode: str) -> list[tuple[Tensor, Tensor]]:
    """The pixels that contribute along one axis, each with its weight."""
    inside = positions.nan_to_num().clamp(0, size - 1)
    if mode == "nearest":
        return [((inside + 0.5).floor().long(), torch.ones_like(inside))]
    low = inside.floor()
    return [(low.long(), low + 1 - inside), (inside.ceil().long(), inside - low)]


@op("CropAndResize", MICROSOFT)
@choices(mode=("bilinear", "nearest"))
@fixed("rois")
def crop_and_resize(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    crop_size: list[int],
    extrapolation_value: float = 0.0,
    mode: str = "bilinear",
) -> Tensor:
    """A box is top, left, bottom and right, as shares of the image."""
    if len(crop_size) != 2:
        raise ValueError(f"crop_size must be a height and a width, not {crop_size}")
    height, width, boxes = x.size(2), x.size(3), at_least_float32(rois)
    if guard_or_false(height * width == 0):
        return x.new_full([rois.size(0), x.size(1)] + crop_size, extrapolation_value)
    rows = _positions(boxes[:, 0], boxes[:, 2], crop_size[0], height)
    columns = _positions(boxes[:, 1], boxes[:, 3], crop_size[1], width)
    # Unlike indexing, `index_select` refuses a negative index.
    images = torch.arange(x.size(0), device=x.device).index_select(0, batch_indices)[:, None, None]
    pixels, y = x.permute([0, 2, 3, 1]), boxes.new_zeros([])
    for row, row_weight in _taps(rows, height, mode):
        for column, column_weight in _taps(columns, width, mode):
            weight = row_weight[:, :, None, None] * column_weight[:, None, :, None]
            y = y + pixels[images, row[:, :, None], column[:, None]] * weight
    outside_rows = (rows < 0) | (rows > height - 1)
    outside = outside_rows[:, :, None] | ((columns < 0) | (columns > width - 1))[:, None]
    return (
        y.masked_fill(outside.unsqueeze(3), extrapolation_value).permute([0, 3, 1, 2]).to(x.dtype)
    )
