"""Plan a convolution as a product with blocks of its unfolded image."""

from collections.abc import Sequence

import torch
from torch import Tensor

from onnx_fx.library import dense, library
from onnx_fx.library.epilogue import Run
from onnx_fx.library.library import named, parts, pitch_of
from onnx_fx.library.windows import Axis

# Each pixel is copied once for each tap, which only many filters repay, or half as many if it is
# strided. The list of those copies is made for each block, which only many channels repay.
_MIN_FILTERS, _MIN_CHANNELS, _MAX_TAPS = 96, 16, 64
# The floats that a `Move` of the C takes at most.
_MOVE = 24


def is_faster(weight: Tensor, across: Axis) -> bool:
    """Whether it beats shifted patches. It takes no groups."""
    filters, channels, *kernel = weight.shape
    is_large = filters * across.stride >= _MIN_FILTERS and channels >= _MIN_CHANNELS
    fits = across.input_stride == 1 and across.stride <= 2 and across.size < 2**30
    return is_large and fits and torch.Size(kernel).numel() <= _MAX_TAPS


def launch(
    x: Tensor, weight: Tensor, down: Axis, across: Axis, shape: Sequence[int], steps: bytes
) -> Run:
    rows, columns, taps = weight.size(0), down.result * across.result, down.kernel * across.kernel
    depth, threads = weight.size(1) * taps, parts(torch.get_num_threads(), x.size(0))
    blocks = dense.for_staged_columns(rows, columns, depth, threads, taps)
    lines = parts(blocks.block_columns, across.result) + 1
    moves = taps * (parts(blocks.block_columns, library.lanes()) + lines)
    moves_at = pitch_of(blocks.scratch + library.lanes() * (blocks.block_depth + library.lanes()))
    plan = {
        **named("rows columns depth row_stride", rows, columns, depth, depth),
        **blocks._asdict(),
        **named("batch_stride channel_stride line_stride", *x.stride()[:2], down.input_stride),
        **named("height kernel_height stride_y dilation_y pad_y", down.size, *down[2:6]),
        **named("width kernel_width stride_x dilation_x pad_x", across.size, *across[2:6]),
        **named("result_width moves_at", across.result, moves_at),
        "scratch": moves_at + pitch_of(moves * _MOVE),
        "tasks": x.size(0) * parts(rows, blocks.block_rows) * parts(columns, blocks.block_columns),
    }
    kernel = library.build("blocks.h unfolded.c", tuple(plan), x.dtype == torch.int32).unfolded
    return library.Launch(kernel, plan, shape, steps)
