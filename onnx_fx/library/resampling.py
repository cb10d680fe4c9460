"""Bilinear resizing, on the tensors `[x, like]`. The result has the last two sizes of `like`."""

import json
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from onnx_fx.library import library
from onnx_fx.library.epilogue import Run
from onnx_fx.library.library import named, pitch_of


def _neighbours(size: int, count: int, aligns_corners: bool) -> list[int]:
    """Return a `Between` of the C for each result, from positions that are rounded as torch's."""
    targets = np.arange(count, dtype=np.float32)
    if aligns_corners:
        positions = targets * (np.float32(size - 1) / np.float32(max(count - 1, 1)))
    else:
        positions = np.maximum((targets + 0.5) * (np.float32(size) / np.float32(count)) - 0.5, 0)
    low = np.minimum(positions.astype(np.int32), size - 1)
    of_high = np.clip(positions - low.astype(np.float32), 0, 1)
    fields = low, np.minimum(low + 1, size - 1), 1 - of_high, of_high
    return list(np.stack([field.view(np.int32) for field in fields], 1).flat)


def _shape(_: str, tensors: Sequence[Tensor]) -> Sequence[int]:
    return *tensors[0].shape[:2], *tensors[1].shape[-2:]


def _plan(options: str, tensors: Sequence[Tensor]) -> Run:
    x, shape, (aligns_corners,) = tensors[0], _shape(options, tensors), json.loads(options)
    plan = {
        **named("batch_stride channel_stride row_stride column_stride", *x.stride()),
        **named("channels result_height result_width pitch", *shape[1:], pitch_of(shape[3])),
        "scratch": 2 * pitch_of(shape[3]),
        "tasks": shape[0] * shape[1],
    }
    table = [n for a in (2, 3) for n in _neighbours(x.size(a), shape[a], aligns_corners)]
    kernel = library.build("resampling.c", tuple(plan), False).bilinear
    return library.Launch(kernel, plan, shape, offsets=table)


bilinear = library.define("bilinear", _plan, _shape)
