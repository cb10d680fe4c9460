"""Pooling over windows and over whole images, and its inverse."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from onnx_fx.ops import sliding
from onnx_fx.ops.guards import guard_or_false
from onnx_fx.ops.precision import at_least_float32
from onnx_fx.ops.registry import choices, first_output_by, op
from onnx_fx.ops.sizes import product
from onnx_fx.ops.sliding import per_axis


def geometry(
    x: Tensor,
    kernel: list[int],
    auto_pad: str,
    ceil_mode: bool,
    dilations: list[int] | None,
    pads: list[int] | None,
    strides: list[int] | None,
) -> tuple[list[int], list[int], list[int], list[int], list[int]]:
    """Strides, dilations, pads, the pads with any overhang, and how short each axis is.

    Windows hang over the end under `ceil_mode`, and where an axis is shorter than one window.
    """
    rank = len(kernel)
    if x.dim() != rank + 2:
        raise ValueError(f"the kernel {kernel} does not fit an input of rank {x.dim()}")
    steps, gaps = per_axis(strides, rank, 1), per_axis(dilations, rank, 1)
    reach = sliding.spans(kernel, gaps)
    padding = sliding.resolve_pads(x, reach, steps, pads, auto_pad)
    outer = list(padding)
    if ceil_mode and not sliding.is_same(auto_pad):
        for axis in range(rank):
            # The last window must start before the padding at the end does.
            end = padding[rank + axis]
            outer[rank + axis] = max(end, min(end + steps[axis], reach[axis]) - 1)
    shortfalls = per_axis(None, rank, 0)
    for axis in range(rank):
        shortfall = reach[axis] - x.size(axis + 2) - padding[axis] - padding[rank + axis]
        if guard_or_false(shortfall > 0):
            if shortfall >= 2 * steps[axis]:
                raise ValueError(f"the kernel {kernel} is too large for the input {x.shape}")
            shortfalls[axis], outer[rank + axis] = shortfall, padding[rank + axis] + shortfall
    return steps, gaps, padding, outer, shortfalls


def _without_far_windows(y: Tensor, shortfalls: list[int], steps: list[int]) -> Tensor:
    """onnxruntime rounds the count of windows toward zero.

    So an axis that is short by less than a stride has one window, and a shorter one has none.
    """
    for axis, shortfall in enumerate(shortfalls):
        if shortfall >= steps[axis]:
            y = y.narrow(axis + 2, 0, 0)
    return y


def _torch_can_pad(kernel: list[int], steps: list[int], pads: list[int], auto_pad: str) -> bool:
    fits = len(kernel) <= 3 and sliding.is_symmetric(pads, steps, auto_pad)
    for axis, size in enumerate(kernel):
        fits = fits and pads[axis] <= size // 2
    return fits


def max_pool(
    x: Tensor,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    kernel, rank = kernel_shape, len(kernel_shape)
    steps, gaps, padding, outer, shortfalls = geometry(
        x, kernel, auto_pad, ceil_mode, dilations, pads, strides
    )
    y = x if x.is_floating_point() else x.float()
    if max(shortfalls) == 0 and _torch_can_pad(kernel, steps, padding, auto_pad):
        padding = padding[:rank]
    else:
        y, padding, ceil_mode = sliding.pad(y, outer, -math.inf), per_axis(None, rank, 0), False
    if rank == 1:  # torch's 1-D pools fix symbolic sizes
        y = y.unsqueeze(2)
        y = torch.max_pool2d(y, [1] + kernel, [1] + steps, [0] + padding, [1] + gaps, ceil_mode)
        y = y.squeeze(2)
    elif rank == 2:
        y = torch.max_pool2d(y, kernel, steps, padding, gaps, ceil_mode)
    elif rank == 3:
        y = torch.max_pool3d(y, kernel, steps, padding, gaps, ceil_mode)
    else:
        y = sliding.windows(y, kernel, steps, gaps).amax(-1)
    return _without_far_windows(y, shortfalls, steps).to(x.dtype)


@op("MaxPool")
@choices(auto_pad=sliding.AUTO_PADS, storage_order=(0, 1))
@first_output_by(max_pool)
def max_pool_with_indices(
    x: Tensor,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    storage_order: int = 0,
    strides: list[int] | None = None,
) -> tuple[Tensor, Tensor]:
    steps, gaps, _, outer, shortfalls = geometry(
        x, kernel_shape, auto_pad, ceil_mode, dilations, pads, strides
    )
    places = torch.arange(x.numel(), device=x.device)
    if storage_order == 0:
        places = places.reshape(x.shape)
    else:
        order = [0, 1] + list(range(x.dim() - 1, 1, -1))
        places = places.reshape([x.size(axis) for axis in order]).permute(order)
    places = sliding.windows(sliding.pad(places + 1, outer) - 1, kernel_shape, steps, gaps)
    padded = sliding.pad(at_least_float32(x), outer, -math.inf)
    values = sliding.windows(padded, kernel_shape, steps, gaps)
    # The padding must not win a tie with an element that is -inf.
    is_best = ((values == values.amax(-1, keepdim=True)) | values.isnan()) & (places >= 0)
    best = is_best.to(torch.uint8).argmax(-1, keepdim=True)
    y, indices = values.gather(-1, best).squeeze(-1), places.gather(-1, best).squeeze(-1)
    y = _without_far_windows(y, shortfalls, steps).to(x.dtype)
    return y, _without_far_windows(indices, shortfalls, steps)


@op("AveragePool")
@choices(auto_pad=sliding.AUTO_PADS)
def average_pool(
    x: Tensor,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
    opset: int = 19,
) -> Tensor:
    kernel, rank = kernel_shape, len(kernel_shape)
    steps, gaps, padding, outer, shortfalls = geometry(
        x, kernel, auto_pad, ceil_mode, dilations, pads, strides
    )
    is_short = max(shortfalls) > 0
    if max(gaps) == 1 and not is_short and _torch_can_pad(kernel, steps, padding, auto_pad):
        half = padding[:rank]
        if rank == 1:
            y = functional.avg_pool2d(
                x.unsqueeze(2), [1] + kernel, [1] + steps, [0] + half, ceil_mode, count_include_pad
            )
            return y.squeeze(2)
        if rank == 2:
            return functional.avg_pool2d(x, kernel, steps, half, ceil_mode, count_include_pad)
        # In 3-D torch wants the kernel to fit the unpadded input, and has no 16-bit floats.
        if max(half) == 0 and not ceil_mode:
            return functional.avg_pool3d(at_least_float32(x), kernel, steps).to(x.dtype)
    wide = at_least_float32(x)
    counted = sliding.pad(
        wide.new_ones([1, 1] + list(x.shape[2:])), padding, 1.0 if count_include_pad else 0.0
    )
    # Whether the overhang of `ceil_mode` counts as padding is not specified. onnxruntime and torch
    # leave it out, but ONNX's conformance tests count it in a dilated window, which torch lacks.
    # That of a window larger than the input counted in onnxruntime until opset 19.
    counts_overhang = max(gaps) > 1 if ceil_mode else opset < 19
    overhang = 1.0 if count_include_pad and counts_overhang else 0.0
    counted = sliding.pad(counted, [a - b for a, b in zip(outer, padding)], overhang)
    sums = sliding.windows(sliding.pad(wide, outer), kernel, steps, gaps).sum(-1)
    means = sums / sliding.windows(counted, kernel, steps, gaps).sum(-1).clamp(min=1)
    return _without_far_windows(means, shortfalls, steps).to(x.dtype)


@op("LpPool")
@choices(auto_pad=sliding.AUTO_PADS)
def lp_pool(
    x: Tensor,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
    dilations: list[int] | None = None,
    p: float = 2.0,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    steps, gaps, _, outer, shortfalls = geometry(
        x, kernel_shape, auto_pad, ceil_mode, dilations, pads, strides
    )
    elements = sliding.windows(sliding.pad(x, outer), kernel_shape, steps, gaps)
    return _without_far_windows(torch.linalg.vector_norm(elements, p, [-1]), shortfalls, steps)


@op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.dim())), keepdim=True) if x.dim() > 2 else x


@op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.dim())), keepdim=True) if x.dim() > 2 else x


@op("GlobalLpPool")
def global_lp_pool(x: Tensor, p: float = 2.0) -> Tensor:
    if x.dim() <= 2:
        return x.abs()
    return torch.linalg.vector_norm(x, p, list(range(2, x.dim())), keepdim=True)


@op("MaxUnpool", since=9)
def max_unpool(
    x: Tensor,
    i: Tensor,
    output_shape: list[int] | None,
    kernel_shape: list[int],
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    rank = len(kernel_shape)
    steps, padding = per_axis(strides, rank, 1), per_axis(pads, 2 * rank, 0)
    sizes = list(x.shape)
    for axis, size in enumerate(kernel_shape):
        cropped = padding[axis] + padding[rank + axis]
        sizes[axis + 2] = (sizes[axis + 2] - 1) * steps[axis] + size - cropped
    if output_shape is not None:
        sizes = output_shape
    return x.new_zeros([product(sizes)]).scatter(0, i.reshape(-1), x.reshape(-1)).reshape(sizes)
