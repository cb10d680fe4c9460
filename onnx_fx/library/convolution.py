"""A convolution over one or two axes and its epilogue, on the tensors `[x, weight, *operands]`."""

import itertools
import json
import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from onnx_fx.library import dense, depthwise, epilogue, library, unfolded, winograd
from onnx_fx.library.epilogue import Run, Step
from onnx_fx.library.library import ROWS, SLACK, evened, named, parts, pitch_of
from onnx_fx.library.windows import Axis

# In floats: a patch takes half of a second-level cache of 512 KB, and its sums 12 KB of the first.
_PATCH_SIZE, _STRIP_SIZE = 2**16, 3072
# With fewer pixels than this, a patch would spend its time on reading the filters.
_MIN_PIXELS = 64
# The heights of the tiles for a single filter, and how many of its taps share their loads.
_TILE_ROWS, _MAX_TAPS = (8, 7, 6, 4), 5
# From here on, results that do not fill a vector repay a copy of their windows.
_MIN_IMAGES, _MIN_FILTERS = 8, 128
# To leave out the padding, each tap's weights are copied and get a call. These are in products.
_COPY_COST, _CALL_COST = 100, 3e6


class Geometry(NamedTuple):
    """As ONNX has it: `pads` lists all starts and then all ends."""

    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[int]
    groups: int


def _axes(geometry: Geometry, x: Tensor, weight: Tensor) -> list[Axis]:
    rank, (strides, dilations, pads, _) = x.dim() - 2, geometry
    lists = x.shape[2:], x.stride()[2:], weight.shape[2:], strides, dilations, pads, pads[rank:]
    return [Axis(*numbers) for numbers in zip(*lists)]


def _as_two(axes: list[Axis]) -> tuple[Axis, Axis]:
    """Return the same convolution over two axes, with rows that are as long as can be."""
    down, across = [Axis(), *axes][-2:]
    is_plain = [axis[2:4] == (1, 1) and axis[5:] == (0, 0) for axis in (down, across)]
    if is_plain[0] and down.size == 1:
        return Axis(), across
    if is_plain[1] and across.size == 1:
        return Axis(), down
    if all(is_plain) and down.input_stride == across.size * across.input_stride:
        return Axis(), across._replace(size=down.size * across.size)
    return down, across


def _patch(down: Axis, across: Axis, planes: int, most: int) -> tuple[int, int, int]:
    """Return the height and width of a task's results, and the pitch of its staged rows."""
    pitch = across.result + across.halo
    if across.stride == 1:  # the padding after a row is that before the next
        pitch = max(across.result, across.size + max(across.before, across.after))
    room = _PATCH_SIZE // planes
    height = min(max(room // pitch - down.halo, parts(_MIN_PIXELS, pitch)), most // pitch)
    if height > 1 or (height == 1 and room >= pitch * (1 + down.halo) // 2):
        return evened(down.result, height), across.result, pitch
    width = min(max(room // (1 + down.halo) - across.halo, _MIN_PIXELS), most)
    width = min(evened(across.result, width, 8 * library.lanes() // 4), across.result)
    return 1, width, width + across.halo


def _columns_of_taps(offsets: np.ndarray, pitch: int) -> list[int]:
    """Return the `Taps` of convolution.c, given the offsets by channel, row and column."""
    channels, rows, columns = offsets.shape
    step = next((n for n in range(1, rows) if offsets[0, n, 0] - offsets[0, 0, 0] == pitch), rows)
    listed: list[int] = []
    for channel, column, start in np.ndindex(channels, columns, step):
        below = np.arange(start, rows, step)
        for part in np.array_split(below, parts(len(below), _MAX_TAPS)):
            first = (channel * rows + part[0]) * columns + column
            listed += len(part), offsets.flat[first], first, step * columns
    return [*listed, 0]


def _blocked(
    axes: list[Axis], groups: int, x: Tensor, weight: Tensor
) -> tuple[dict[str, int], np.ndarray]:
    """Return the plan, and the offset of each tap, the two phases of each plane and any `Taps`.

    Its channels and filters are those of one group.
    """
    (down, across), threads = _as_two(axes), torch.get_num_threads()
    (ys, y_phase, y_shift), (xs, x_phase, x_shift) = down.taps(), across.taps()
    channels, filters, phases = weight.size(1), weight.size(0) // groups, len(ys) * len(xs)
    images = x.size(0) * groups
    share = parts(down.result * across.result, parts(threads, images))
    most = min(_STRIP_SIZE // min(filters, ROWS), max(share, _MIN_PIXELS) if threads > 1 else 2**30)
    height, width, pitch = _patch(down, across, channels * phases, most)
    patches = parts(down.result, height) * parts(across.result, width)
    block_groups = evened(groups, groups // parts(threads, x.size(0) * patches))
    tasks = x.size(0) * parts(groups, block_groups) * patches
    block_filters = evened(filters, filters // parts(threads, tasks), ROWS)
    filled = (height + down.halo - 1) * pitch + max(pitch, width + across.halo)
    plane = pitch_of(filled + library.lanes())
    sums_pitch = pitch_of(height * pitch + SLACK)
    planes = np.arange(channels)[:, None, None] * phases + y_phase[:, None] * len(xs) + x_phase
    offsets = planes * plane + y_shift[:, None] * pitch + x_shift
    heights = [n for n in _TILE_ROWS if n <= height and filters == 1]
    tile_rows = min(heights, key=lambda n: parts(height, n) * (n + 1), default=0)
    staged_groups = min(block_groups, max(1, _STRIP_SIZE // (channels * phases * plane)))
    staged_at = max((ROWS + 1) * sums_pitch, staged_groups * plane)
    blocks = {
        **named("batch_stride channel_stride", *x.stride()[:2]),
        **named("height row_stride stride_y pad_y", *down[:2], down.stride, down.before),
        **named("width column_stride stride_x pad_x", *across[:2], across.stride, across.before),
        **named("result_height result_width", down.result, across.result),
        **named("groups channels filters depth", groups, channels, filters, offsets.size),
        **named("block_groups block_filters", block_groups, block_filters),
        **named("block_height block_width staged_rows", height, width, height + down.halo),
        **named("phases pitch plane sums_pitch", phases, pitch, plane, sums_pitch),
        **named("staged_at staged_groups tile_rows", staged_at, staged_groups, tile_rows),
        "scratch": staged_at + staged_groups * channels * phases * plane + 2 * SLACK,
        "tasks": tasks * parts(filters, block_filters),
    }
    table = np.append(4 * offsets, [(y, x) for y in ys for x in xs])
    return blocks, np.append(table, _columns_of_taps(offsets, pitch)) if tile_rows else table


def _padded(x: Tensor, pads: Sequence[int]) -> Tensor:
    rank = len(pads) // 2
    return functional.pad(x, [n for axis in reversed(range(rank)) for n in pads[axis::rank]])


def _over_batch(geometry: Geometry, steps: Sequence[Step], tensors: Sequence[Tensor]) -> Tensor:
    """Multiply the windows of all images at once, as rows."""
    x, weight, *operands = tensors
    x, rank = _padded(x, geometry.pads), x.dim() - 2
    for axis, stride, dilation in zip(range(2, 2 + rank), geometry.strides, geometry.dilations):
        x = x.unfold(axis, (weight.size(axis) - 1) * dilation + 1, stride)[..., ::dilation]
    y = dense.linear("[]", [x.movedim(1, 1 + rank).flatten(1 + rank), weight.flatten(1)])
    return epilogue.apply(y.movedim(-1, 1), steps, operands)


def _is_much_padding(axes: list[Axis], weight: Tensor) -> bool:
    """Whether to leave it out, as with the wide dilations of segmentation networks."""
    if len(axes) != 2 or axes[1].dilation == 1 or min(weight.shape[:2]) < _MIN_FILTERS // 2:
        return False
    pixels = math.prod(axis.result for axis in axes)
    met = math.prod(sum(len(n) for _, n, _ in axis.overlaps()) / axis.kernel for axis in axes)
    return met + _COPY_COST + _CALL_COST / weight.shape[:2].numel() < 0.85 * pixels


def _tap_by_tap(axes: list[Axis], steps: Sequence[Step], tensors: Sequence[Tensor]) -> Tensor:
    """Each tap is a product with just the pixels that it meets."""
    x, weight, *operands = tensors
    y = x.new_zeros(x.size(0), weight.size(0), *(axis.result for axis in axes))
    options = json.dumps([Geometry([1, 1], [1, 1], [0] * 4, 1), []])
    for (i, rows, down), (j, columns, across) in itertools.product(*map(Axis.overlaps, axes)):
        sums = convolution(options, [x[:, :, down, across], weight[:, :, i, j, None, None]])
        y[:, :, rows.start : rows.stop, columns.start : columns.stop].add_(sums)
    return epilogue.apply(y, steps, operands)


def _by_torch(geometry: Geometry, steps: Sequence[Step], tensors: Sequence[Tensor]) -> Tensor:
    x, weight, *operands = tensors
    rank, (strides, dilations, pads, groups) = weight.dim() - 2, geometry
    x, convolve = _padded(x, pads), torch.conv1d if rank == 1 else torch.conv2d
    return epilogue.apply(convolve(x, weight, None, strides, 0, dilations, groups), steps, operands)


def _is_valid(geometry: Geometry, axes: list[Axis], x: Tensor, weight: Tensor) -> bool:
    return (
        x.dim() == weight.dim() == len(axes) + 2
        and x.dtype == weight.dtype in library.ELEMENTS
        and x.size(1) == weight.size(1) * geometry.groups
        and min(x.numel(), weight.numel(), *geometry.strides, *geometry.dilations) > 0
        and weight.size(0) % geometry.groups == 0
        and min(geometry.pads) >= 0
        and min(axis.result for axis in axes) > 0
    )


def _direct(
    axes: list[Axis], groups: int, x: Tensor, weight: Tensor, shape: Sequence[int], steps: bytes
) -> Run | None:
    down, across = _as_two(axes)
    if groups == 1 and unfolded.is_faster(weight, across):
        return unfolded.launch(x, weight, down, across, shape, steps)
    blocks, offsets = _blocked(axes, groups, x, weight)
    if blocks["scratch"] >= 2**29:  # which the offsets could not reach
        return None
    kernels = library.build("convolution.c", tuple(blocks), x.dtype == torch.int32)
    return library.Launch(kernels.convolution, blocks, shape, steps, offsets.tolist())


def plan(geometry: Geometry, steps: Sequence[Step], tensors: Sequence[Tensor]) -> Run:
    """Integer tensors hold the 16-bit levels of two channels in each element."""
    x, weight, *operands = tensors
    axes = _axes(geometry, x, weight)
    if not _is_valid(geometry, axes, x, weight):
        return partial(_by_torch, geometry, steps)
    if not weight.is_contiguous():
        return library.after_copying([1], partial(plan, geometry, steps), tensors)
    shape = (x.size(0), weight.size(0), *(axis.result for axis in axes))
    packed, rest, taken = epilogue.split(steps, operands, shape, (1, 2))
    down, across = _as_two(axes)
    is_pointwise = down == Axis() and across == Axis(*across[:2]) and geometry.groups == 1
    is_one_pixel = is_pointwise and across.size == x.stride(1) == 1  # as in squeeze-and-excitation
    is_tiny = down.result * across.result < library.lanes() and not is_one_pixel
    is_many = shape[0] >= _MIN_IMAGES and shape[1] >= _MIN_FILTERS
    if is_tiny and is_many and geometry.groups == 1 and x.is_floating_point():
        return partial(_over_batch, geometry, steps)
    if geometry.groups == 1 and x.is_floating_point() and _is_much_padding(axes, weight):
        return partial(_tap_by_tap, axes, steps)
    if is_pointwise:
        pixels = x.as_strided(
            (x.size(0), across.size, x.size(1)), (x.stride(0), across.input_stride, x.stride(1))
        )
        if is_one_pixel:
            packed, rest, taken = epilogue.split(steps, operands, shape, (0, 1))
            run = dense.launch(pixels[:, 0], weight.flatten(1)[None], shape, packed)
        else:
            run = dense.launch(weight.flatten(1), pixels, shape, packed, is_convolution=True)
    elif depthwise.takes(x, weight, geometry.strides, geometry.dilations):
        run = depthwise.launch(x, weight, geometry.strides, geometry.pads, shape, packed)
    else:
        is_3x3 = [axis[2:5] for axis in axes] == [(3, 1, 1)] * 2 and geometry.groups == 1
        by_winograd = is_3x3 and x.is_floating_point() and winograd.is_faster(x.size(1), shape)
        if by_winograd and x.stride(3) != 1:
            return library.after_copying([0], partial(plan, geometry, steps), tensors)
        if (direct := _direct(axes, geometry.groups, x, weight, shape, packed)) is None:
            return partial(_by_torch, geometry, steps)
        run = winograd.launch(x, geometry.pads, shape, packed, direct) if by_winograd else direct
    return epilogue.followed_by(run, rest, 2 + taken)


def _parsed(options: str) -> tuple[Geometry, list[Step]]:
    geometry, steps = json.loads(options)
    return Geometry(*geometry), [Step(*step) for step in steps]


def with_padding(options: str, pairs: Sequence[int]) -> str | None:
    """Return the options with more zeros around the image, given as `functional.pad` takes them."""
    geometry, steps = _parsed(options)
    count = len(geometry.pads)
    if min(pairs, default=0) < 0 or any(pairs[count:]):
        return None
    pairs = [*pairs, *[0] * count][:count]
    pads = [a + b for a, b in zip(geometry.pads, [*pairs[-2::-2], *pairs[::-2]])]
    return json.dumps([geometry._replace(pads=pads), steps])


def _shape(options: str, tensors: Sequence[Tensor]) -> Sequence[int]:
    (geometry, steps), (x, weight, *operands) = _parsed(options), tensors
    sizes = [axis.result for axis in _axes(geometry, x, weight)]
    return epilogue.shape_after([x.size(0), weight.size(0), *sizes], steps, operands)


convolution = library.define(
    "convolution", lambda options, tensors: plan(*_parsed(options), tensors), _shape
)


def _pooling(options: str, x: Tensor) -> tuple[Geometry, Tensor, list[Axis]]:
    """Return max pooling as the depthwise convolution that has the same windows."""
    (strides, dilations, pads, _), kernel = json.loads(options)
    geometry = Geometry(strides, dilations, pads, x.size(1))
    weight = x.new_empty([1, 1, *kernel]).expand(x.size(1), 1, *kernel)
    return geometry, weight, _axes(geometry, x, weight)


def _pooled_shape(options: str, tensors: Sequence[Tensor]) -> Sequence[int]:
    return *tensors[0].shape[:2], *(axis.result for axis in _pooling(options, tensors[0])[2])


def _plan_pooling(options: str, tensors: Sequence[Tensor]) -> Run:
    (x,), shape = tensors, _pooled_shape(options, tensors)
    geometry, weight, axes = _pooling(options, x)
    if min(shape[2:]) < 1:
        raise RuntimeError(f"MaxPool's window does not fit an input of shape {list(x.shape)}")
    if not x.numel():
        return lambda _: torch.full(shape, -torch.inf, dtype=torch.float32, device="cpu")
    blocks, offsets = _blocked(axes, geometry.groups, x, weight)
    kernel = library.build("convolution.c", tuple(blocks), False).max_pool
    return library.Launch(kernel, blocks, shape, offsets=offsets.tolist())


max_pool = library.define("max_pool", _plan_pooling, _pooled_shape)
