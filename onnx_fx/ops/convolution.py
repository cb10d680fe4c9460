"""Convolutions, and Col2Im, which is the second half of a transposed one."""

import torch
from torch import Tensor

from onnx_fx.ops import sliding
from onnx_fx.ops.guards import guard_or_false
from onnx_fx.ops.registry import choices, op
from onnx_fx.ops.sizes import product
from onnx_fx.ops.sliding import per_axis


def kernel_of(w: Tensor, kernel_shape: list[int] | None) -> list[int]:
    kernel = list(w.shape[2:])
    if kernel_shape is None or len(kernel_shape) == 0:
        return kernel
    if kernel != kernel_shape:
        raise ValueError(f"kernel_shape is {kernel_shape}, but the weight's is {kernel}")
    return kernel_shape


def add_channel_bias(y: Tensor, b: Tensor | None) -> Tensor:
    return y if b is None else y + b.reshape([b.numel()] + [1 for _ in range(y.dim() - 2)])


def weigh_windows(windows: Tensor, w: Tensor, b: Tensor | None, group: int) -> Tensor:
    """A convolution, given `[batch, channels, *positions, elements]`."""
    patches = windows.flatten(2, -2).unflatten(1, [group, -1])
    filters = w.flatten(2).unflatten(0, [group, -1])
    y = torch.einsum("ngcpk,gmck->ngmp", [patches, filters]).flatten(1, 2)
    return add_channel_bias(y.unflatten(2, windows.shape[2:-1]), b)


def _has_no_terms(x: Tensor, w: Tensor) -> bool:
    """torch refuses an empty weight or image, or else drops the result's channels."""
    return guard_or_false(w.numel() == 0) or guard_or_false(product(list(x.shape[1:])) == 0)


@op("Conv")
@choices(auto_pad=sliding.AUTO_PADS)
def conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    rank = x.dim() - 2
    kernel = kernel_of(w, kernel_shape)
    steps, gaps = per_axis(strides, rank, 1), per_axis(dilations, rank, 1)
    padding = sliding.resolve_pads(x, sliding.spans(kernel, gaps), steps, pads, auto_pad)
    if _has_no_terms(x, w):
        shape = [x.size(0), w.size(0)]
        for axis, reach in enumerate(sliding.spans(kernel, gaps)):
            padded = x.size(axis + 2) + padding[axis] + padding[rank + axis]
            shape.append((padded - reach) // steps[axis] + 1)
        return add_channel_bias(x.new_zeros(shape), b)
    if rank <= 3 and sliding.is_symmetric(padding, steps, auto_pad):
        padding = padding[:rank]
    else:
        x, padding = sliding.pad(x, padding), per_axis(None, rank, 0)
    if rank == 1:
        return torch.conv1d(x, w, b, steps, padding, gaps, group)
    if rank == 2:
        return torch.conv2d(x, w, b, steps, padding, gaps, group)
    if rank == 3:
        return torch.conv3d(x, w, b, steps, padding, gaps, group)
    return weigh_windows(sliding.windows(x, kernel, steps, gaps), w, b, group)


def _overlap_add(
    blocks: Tensor, kernel: list[int], strides: list[int], dilations: list[int], sizes: list[int]
) -> Tensor:
    """Sum `[batch, channels, elements, positions]` into an image of `sizes`."""
    places = torch.arange(product(sizes), device=blocks.device).reshape([1, 1] + sizes)
    index = sliding.windows(places, kernel, strides, dilations).flatten(0, -2).t().reshape(-1)
    image = blocks.new_zeros([blocks.size(0), blocks.size(1), product(sizes)])
    return image.index_add(2, index, blocks.flatten(2)).unflatten(2, sizes)


def _transposed(
    x: Tensor,
    w: Tensor,
    b: Tensor | None,
    strides: list[int],
    padding: list[int],
    extra: list[int],
    group: int,
    dilations: list[int],
) -> Tensor:
    if x.dim() == 3:
        return torch.conv_transpose1d(x, w, b, strides, padding, extra, group, dilations)
    if x.dim() == 4:
        return torch.conv_transpose2d(x, w, b, strides, padding, extra, group, dilations)
    return torch.conv_transpose3d(x, w, b, strides, padding, extra, group, dilations)


@op("ConvTranspose")
@choices(auto_pad=sliding.AUTO_PADS)
def conv_transpose(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    rank = x.dim() - 2
    kernel = kernel_of(w, kernel_shape)
    steps, gaps = per_axis(strides, rank, 1), per_axis(dilations, rank, 1)
    extra, reach = per_axis(output_padding, rank, 0), sliding.spans(kernel, gaps)
    full = [(x.size(axis + 2) - 1) * steps[axis] + reach[axis] for axis in range(rank)]
    crop = per_axis(None if auto_pad == "VALID" else pads, 2 * rank, 0)
    if output_shape is not None and len(output_shape) > 0:
        wanted = output_shape[-rank:]  # some exporters include the batch and the channels
        excess = [full[axis] + extra[axis] - wanted[axis] for axis in range(rank)]
        crop = sliding.split_pads([max(total, 0) for total in excess], auto_pad)
        extra = [extra[axis] + max(-excess[axis], 0) for axis in range(rank)]
    elif sliding.is_same(auto_pad):
        excess = [max(reach[axis] + extra[axis] - steps[axis], 0) for axis in range(rank)]
        crop = sliding.split_pads(excess, auto_pad)

    if _has_no_terms(x, w):
        sizes = [full[axis] + extra[axis] - crop[axis] - crop[rank + axis] for axis in range(rank)]
        return add_channel_bias(x.new_zeros([x.size(0), w.size(1) * group] + sizes), b)
    fused = rank <= 3 and output_shape is None and crop[:rank] == crop[rank:]
    for axis in range(rank):
        fused = fused and extra[axis] < steps[axis]
    if fused:
        return _transposed(x, w, b, steps, crop[:rank], extra, group, gaps)
    if rank <= 3:
        zeros = per_axis(None, rank, 0)
        y = _transposed(x, w, None, steps, zeros, zeros, group, gaps)
    else:
        inputs, filters = x.flatten(2).unflatten(1, [group, -1]), w.flatten(2)
        blocks = torch.einsum("ngcp,gcmk->ngmkp", [inputs, filters.unflatten(0, [group, -1])])
        y = _overlap_add(blocks.flatten(1, 2), kernel, steps, gaps, full)
    y = sliding.pad(y, per_axis(None, rank, 0) + extra)
    return add_channel_bias(sliding.pad(y, [-amount for amount in crop]), b)


@op("Col2Im", since=18)
def col2im(
    input: Tensor,
    image_shape: list[int],
    block_shape: list[int],
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    rank = len(image_shape)
    padding = per_axis(pads, 2 * rank, 0)
    padded = [size + padding[axis] + padding[rank + axis] for axis, size in enumerate(image_shape)]
    blocks = input.unflatten(1, [-1, product(block_shape)])
    steps, gaps = per_axis(strides, rank, 1), per_axis(dilations, rank, 1)
    image = _overlap_add(blocks, block_shape, steps, gaps, padded)
    return sliding.pad(image, [-amount for amount in padding])
