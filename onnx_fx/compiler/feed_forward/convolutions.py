"""Two-dimensional convolutions that the libraries run badly, as ones that they run well.

No form multiplies by zeros of its own, which would spread infinities and NaN.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_scalar

from onnx_fx._torch.lookup import constant_result
from onnx_fx.compiler import products
from onnx_fx.compiler.feed_forward import dense
from onnx_fx.ops.guards import statically_known_true
from onnx_fx.ops.sliding import spans

# With AVX-512, oneDNN computes this many output channels in the time of one.
_LANES = 16
_MIN_FOLDED_MULTIPLICATIONS = 2**17

# The length of the parts of a kernel along one axis, and where each starts.
Parts = tuple[int, tuple[int, ...]]


def _fixed(sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple([int(guard_scalar(size)) for size in sizes])  # noqa: C409 (dynamo traces this)


def _ways_to_part(size: int, stride: int, dilation: int) -> list[Parts]:
    """The last part may overlap its neighbour. Each starts a whole number of strides in."""
    ways = []
    for length in range(size, -(-size // _LANES) - 1, -1):
        starts = (*range(0, size - length, length), size - length)
        if all(start * dilation % stride == 0 for start in starts):
            ways.append((length, starts))
    return ways


@constant_result
def _parts(
    channels: int, kernel: tuple[int, ...], stride: tuple[int, ...], dilation: tuple[int, ...]
) -> tuple[Parts, Parts] | None:
    """The smallest parts that fit the lanes together, if they save a third of the work or more."""
    down, across = map(_ways_to_part, kernel, stride, dilation)
    pairs = [(a, b) for a in down for b in across if channels * len(a[1]) * len(b[1]) <= _LANES]
    best = min(pairs, key=lambda pair: pair[0][0] * pair[1][0], default=None)
    return best if best and 3 * best[0][0] * best[1][0] <= 2 * kernel[0] * kernel[1] else None


def _parted(weight: Tensor, axis: int, parts: Parts) -> Tensor:
    """The parts as further output channels. Two that overlap each take half of what they share."""
    length, starts = parts
    if len(starts) > 1 and starts[-2] + length > starts[-1]:
        taps = torch.arange(weight.size(axis), device=weight.device)
        shared = (taps >= starts[-1]) & (taps < starts[-2] + length)
        weight = torch.where(shared.reshape([-1] + [1] * (3 - axis)), weight / 2, weight)
    return torch.cat([weight.narrow(axis, start, length) for start in starts])


def _summed(y: Tensor, axis: int, parts: Parts, stride: int, dilation: int) -> Tensor:
    """Undo `_parted` on the results."""
    shifts = [start * dilation // stride for start in parts[1]]
    length = y.size(axis) - shifts[-1]
    terms = [z.narrow(axis, shift, length) for z, shift in zip(y.chunk(len(shifts), 1), shifts)]
    return sum(terms[1:], terms[0])


def with_parts_as_channels(layer: nn.Conv2d, x: Tensor) -> Tensor | None:
    """With few output channels, parts of the kernel fill the lanes that would stand idle."""
    weight, stride, dilation = layer.weight, layer.stride, layer.dilation
    shape, stride, dilation = [_fixed(sizes) for sizes in (weight.shape, stride, dilation)]
    parts = _parts(shape[0], shape[2:], stride, dilation)
    reach = spans(list(shape[2:]), list(dilation))
    padding = _fixed(layer.padding)  # type: ignore[arg-type]
    # An image that is smaller than the kernel is for torch to report.
    if (
        parts is None
        or x.size(2) + 2 * padding[0] < reach[0]
        or x.size(3) + 2 * padding[1] < reach[1]
    ):
        return None
    filters = _parted(_parted(weight, 2, parts[0]), 3, parts[1])
    y = torch.conv2d(x, filters, None, stride, padding, dilation)
    y = _summed(y, 3, parts[1], stride[1], dilation[1])
    y = _summed(y, 2, parts[0], stride[0], dilation[0])
    return y if layer.bias is None else y + layer.bias[:, None, None]


def conv(layer: nn.Conv2d, x: Tensor) -> Tensor | None:
    weight = layer.weight
    if x.dim() != 4 or layer.groups != 1 or layer.padding_mode != "zeros":
        return None
    if weight.shape[2:] == layer.stride == (1, 1) and layer.padding == (0, 0):
        y = dense.linear(x.permute(0, 2, 3, 1), weight.flatten(1), layer.bias)
        return None if y is None else y.permute(0, 3, 1, 2)
    work = x.size(0) * x.size(2) * x.size(3) * weight.numel()
    if isinstance(layer.padding, str) or not products.HAS_AVX512:
        return None
    if statically_known_true(work < _MIN_FOLDED_MULTIPLICATIONS):
        return None
    return with_parts_as_channels(layer, x)


def conv_transpose(layer: nn.ConvTranspose2d, x: Tensor) -> Tensor | None:
    """Where the windows tile the result, each is a product with one position of the input."""
    weight = layer.weight
    if x.dim() != 4 or layer.groups != 1 or weight.shape[2:] != layer.stride:
        return None
    if layer.dilation != (1, 1) or layer.padding != (0, 0) or layer.output_padding != (0, 0):
        return None
    positions, filters = x.permute(0, 2, 3, 1), weight.permute(2, 3, 1, 0).flatten(0, 2)
    tiles = dense.linear(positions, filters, None)
    if tiles is None:
        tiles = nn.functional.linear(positions.contiguous(), filters)
    tiles = dense.with_bias(tiles.unflatten(3, [*layer.stride, weight.size(1)]), layer.bias)
    return tiles.transpose(2, 3).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
