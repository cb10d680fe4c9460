"""Reading an image between its pixels: GridSample, its AffineGrid, and DeformConv."""

import torch
from torch import Tensor
from torch.nn import functional

from onnx_fx.ops import sliding, widening
from onnx_fx.ops.convolution import kernel_of, weigh_windows
from onnx_fx.ops.precision import at_least_float32
from onnx_fx.ops.registry import choices, op
from onnx_fx.ops.resize import filter_weights
from onnx_fx.ops.sizes import product
from onnx_fx.ops.sliding import per_axis


def _reflect(position: Tensor, size: int, align_corners: bool) -> Tensor:
    """Mirror at the centres of the outer pixels, or at their far edges."""
    low, span = (0.0, max(size - 1, 1)) if align_corners else (-0.5, size)
    folded = (position - low).remainder(2 * span)
    return low + span - (folded - span).abs()


def _taps(
    position: Tensor, size: int, mode: str, padding_mode: str, align_corners: bool
) -> list[tuple[Tensor, Tensor]]:
    """The indices that contribute along one axis, each with its weight."""
    taps: list[tuple[Tensor, Tensor]] = []
    if mode == "nearest" and padding_mode == "reflection":
        position = _reflect(position, size, align_corners)
    offsets = [0] if mode == "nearest" else [-1, 0, 1, 2] if mode == "cubic" else [0, 1]
    for offset in offsets:
        if mode == "nearest":
            index, weight = position.round(), torch.ones_like(position)
        else:
            index = position.floor() + offset
            weight = filter_weights((index - position).abs(), mode == "cubic", -0.75)
        if padding_mode == "zeros":
            weight = weight.masked_fill((index < 0) | (index > size - 1), 0)
        elif padding_mode == "reflection":
            index = _reflect(index, size, align_corners)
        taps.append((index.nan_to_num().clamp(0, size - 1).long(), weight))
    return taps


def _sample(
    x: Tensor, positions: list[Tensor], mode: str, padding_mode: str, align_corners: bool
) -> Tensor:
    """`[batch, channels, points]`, given the pixel positions `[batch, points]` along each axis."""
    first = positions[0]
    corners = [(torch.zeros_like(first, dtype=torch.long), torch.ones_like(first))]
    for axis, position in enumerate(positions):
        size = x.size(axis + 2)
        grown: list[tuple[Tensor, Tensor]] = []
        for index, weight in _taps(position, size, mode, padding_mode, align_corners):
            grown += [(corner[0] * size + index, corner[1] * weight) for corner in corners]
        corners = grown
    pixels = x.flatten(2)
    total = x.new_zeros([])
    for index, weight in corners:
        values = pixels.gather(2, index.unsqueeze(1).expand([-1, x.size(1), -1]))
        weight = weight.unsqueeze(1)
        values = torch.where(weight == 0, x.new_zeros([]), values) if mode == "nearest" else values
        total = values if mode == "nearest" else total + values * weight
    return total


@op("GridSample", since=16)
@choices(
    mode=("linear", "nearest", "cubic", "bilinear", "bicubic"),
    padding_mode=("zeros", "border", "reflection"),
)
def grid_sample(
    x: Tensor,
    grid: Tensor,
    align_corners: bool = False,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    rank = x.dim() - 2
    if grid.dim() != x.dim() or grid.size(-1) != rank:
        raise ValueError(f"a grid of shape {grid.shape} does not fit an input of rank {x.dim()}")
    mode = mode[2:] if mode.startswith("bi") else mode
    if x.is_floating_point() and (rank == 2 or (rank == 3 and mode != "cubic")):
        wide = x.double() if grid.dtype == torch.float64 else at_least_float32(x)
        name = mode if mode == "nearest" else "bi" + mode
        y = functional.grid_sample(wide, grid.to(wide.dtype), name, padding_mode, align_corners)
        return y.to(x.dtype)
    unit = (at_least_float32(grid).flatten(1, -2) + 1) / 2
    positions: list[Tensor] = []
    for axis in range(rank):
        size, along = x.size(axis + 2), unit[..., rank - 1 - axis]
        positions.append(along * (size - 1) if align_corners else along * size - 0.5)
    values = widening.widened(x) if mode == "nearest" or x.is_complex() else widening.precise(x)
    y = _sample(values, positions, mode, padding_mode, align_corners)
    return y.unflatten(2, grid.shape[1:-1]).to(x.dtype)


@op("AffineGrid", since=20)
def affine_grid(theta: Tensor, size: list[int], align_corners: bool = False) -> Tensor:
    return torch.affine_grid_generator(at_least_float32(theta), size, align_corners).to(theta.dtype)


@op("DeformConv", since=19)
def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    b: Tensor | None = None,
    mask: Tensor | None = None,
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    offset_group: int = 1,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    rank, kernel = x.dim() - 2, kernel_of(w, kernel_shape)
    steps, gaps = per_axis(strides, rank, 1), per_axis(dilations, rank, 1)
    padding = per_axis(pads, 2 * rank, 0)
    padded = [x.size(axis + 2) + padding[axis] + padding[rank + axis] for axis in range(rank)]
    # Each offset group is sampled as an image of its own.
    shifts = at_least_float32(offset).unflatten(1, [offset_group, product(kernel), rank])
    shifts = shifts.flatten(0, 1).movedim(1, -1)  # [images, rank, *positions, elements]
    positions: list[Tensor] = []
    for axis in range(rank):
        along = torch.arange(padded[axis], device=x.device) - padding[axis]
        along = along.reshape([-1] + per_axis(None, rank - 1 - axis, 1)).expand([1, 1] + padded)
        regular = sliding.windows(along, kernel, steps, gaps)[0]
        positions.append((regular + shifts[:, axis]).flatten(1))
    images = at_least_float32(x).unflatten(1, [offset_group, -1]).flatten(0, 1)
    windows = _sample(images, positions, "linear", "zeros", False).unflatten(2, shifts.shape[2:])
    if mask is not None:
        windows = windows * mask.unflatten(1, [offset_group, 1, -1]).flatten(0, 1).movedim(2, -1)
    windows = windows.unflatten(0, [x.size(0), offset_group]).flatten(1, 2)
    return weigh_windows(windows.to(x.dtype), w, b, group)
