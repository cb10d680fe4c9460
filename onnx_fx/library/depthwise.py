"""Plan a 2-D convolution with one filter for each channel, in the forms that are common."""

from collections.abc import Sequence

import torch
from torch import Tensor

from onnx_fx.library import library
from onnx_fx.library.epilogue import Run
from onnx_fx.library.library import SLACK, evened, named, parts, pitch_of

# The filter's height and the two strides of each `FORM` in the C, and the rows of its `TALL`.
_FORMS = {(3, 1, 1), (3, 2, 2), (5, 1, 1), (5, 2, 2), (7, 1, 1)}
_STRIP_ROWS = 7
# So many sums stay in the first-level cache, beside their pixels.
_BLOCK_SIZE = 1024


def takes(x: Tensor, weight: Tensor, strides: Sequence[int], dilations: Sequence[int]) -> bool:
    return (
        x.dim() == 4
        and x.is_floating_point()
        and x.stride(3) == 1
        and weight.shape[:2] == (x.size(1), 1)
        and (weight.size(2), *strides) in _FORMS
        and max(dilations) == 1
    )


def launch(
    x: Tensor,
    weight: Tensor,
    strides: Sequence[int],
    pads: Sequence[int],
    shape: Sequence[int],
    steps: bytes,
) -> Run:
    batch, channels, height, width = shape
    block_height = min(height, max(_BLOCK_SIZE // (_STRIP_ROWS * width), 1) * _STRIP_ROWS)
    block_channels = max(_BLOCK_SIZE // (height * width), 1)
    task_channels = evened(channels, parts(channels, parts(torch.get_num_threads(), batch)))
    pitch, dense_at = pitch_of(block_height * width), pitch_of(x.size(3))
    plan = {
        **named("batch_stride channel_stride row_stride", *x.stride()[:3]),
        **named("channels height width", *x.shape[1:]),
        **named("kernel_height kernel_width", *weight.shape[2:]),
        **named("stride_y stride_x pad_y pad_x", *strides, *pads[:2]),
        **named("result_height result_width", height, width),
        **named("task_channels block_channels", task_channels, block_channels),
        **named("block_height pitch dense_at", block_height, pitch, dense_at),
        "scratch": dense_at + block_channels * pitch + pitch_of(_STRIP_ROWS * width) + SLACK,
        "tasks": batch * parts(channels, task_channels),
    }
    kernel = library.build("depthwise.c", tuple(plan), False).depthwise
    return library.Launch(kernel, plan, shape, steps)
