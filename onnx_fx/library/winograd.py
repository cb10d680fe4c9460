"""Plan a 3x3 convolution by Winograd's method."""

from collections.abc import Sequence

import torch
from torch import Tensor

from onnx_fx.library import library
from onnx_fx.library.epilogue import Run
from onnx_fx.library.library import ROWS, SLACK, evened, named, parts, pitch_of

# With fewer channels, filters or tiles, the transforms cost what the products save.
_MIN_CHANNELS, _MIN_TILES = 16, 16
# A task's inputs fit a cache of 512 KB if they can. But it transforms all filters again, which
# costs more than to stream its panels from the next cache.
_STAGED_SIZE, _BLOCK_TILES = 2**16, (112, 192)


def is_faster(channels: int, shape: Sequence[int]) -> bool:
    """Whether it beats the direct form, for a result of this shape."""
    down, across = parts(shape[2], 2), parts(shape[3], 2)
    is_large = down * across >= _MIN_TILES and min(down, across) >= 2
    return is_large and min(channels, shape[1]) >= _MIN_CHANNELS


def launch(x: Tensor, pads: Sequence[int], shape: Sequence[int], steps: bytes, direct: Run) -> Run:
    """`direct` takes the inputs that make a result infinite or NaN."""
    (batch, filters, *sizes), channels = shape, x.size(1)
    down, across = (parts(size, 2) for size in sizes)
    tiles = min(max(_STAGED_SIZE // (16 * channels), _BLOCK_TILES[0]), _BLOCK_TILES[1])
    block_across = evened(across, 2 * tiles)
    block_down = evened(down, parts(tiles, block_across))
    tasks = batch * parts(down, block_down) * parts(across, block_across)
    block_filters = evened(filters, filters // parts(torch.get_num_threads(), tasks), ROWS)
    pitch, filter_pitch = pitch_of(block_down * block_across), pitch_of(channels)
    plane, lanes = pitch_of((block_down + 1) * block_across + library.lanes()), library.lanes()
    sums_pitch = pitch_of(pitch + 4 * library.lanes())
    heights = (
        (channels + lanes) * (pitch + library.panel() + lanes),
        ROWS * filter_pitch,
        ROWS * sums_pitch,
    )
    matrices = [pitch_of(size) for size in heights]
    inputs_at = pitch_of(max(8 * plane, 9 * lanes) + SLACK)
    filters_at = inputs_at + 16 * matrices[0]
    sums_at = filters_at + 16 * matrices[1]
    # Blocks are counted in tiles. A matrix is the distance between two of the 16.
    plan = {
        **named("batch_stride channel_stride row_stride", *x.stride()[:3]),
        **named("channels height width pad_y pad_x", *x.shape[1:], *pads[:2]),
        **named("filters result_height result_width", filters, *sizes),
        **named("block_down block_across block_filters", block_down, block_across, block_filters),
        **named("plane filter_pitch sums_pitch", plane, filter_pitch, sums_pitch),
        **named("input_matrix filter_matrix sums_matrix", *matrices),
        **named("inputs_at filters_at sums_at", inputs_at, filters_at, sums_at),
        "scratch": sums_at + 16 * matrices[2] + SLACK,
        "tasks": tasks * parts(filters, block_filters),
    }
    kernel = library.build("winograd.c", tuple(plan), False).winograd
    return library.Launch(kernel, plan, shape, steps, otherwise=direct)
