"""The operands of exact products and convolutions in QDQ models.

The levels, less their zero points, are widened to 16 bits and multiplied in pairs, which cannot
saturate. `pairs.c` says how they are paired.
"""

import json
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from onnx_fx.library import library
from onnx_fx.library.epilogue import Run
from onnx_fx.library.library import named, parts

_BLOCK_COLUMNS = 2**14


def _pairing(x: Tensor, axis: int, scaled_axis: int | None, is_signed: bool) -> dict[str, int]:
    """Plan the pairs along an axis of a contiguous tensor, whose scales may lie along another."""
    outer, depth, inner = x.shape[:axis].numel(), x.size(axis), x.shape[axis + 1 :].numel()
    half, by_column = parts(depth, 2), scaled_axis is not None and scaled_axis > axis
    sizes = outer, half * inner, outer, depth // 2 * inner, depth * inner
    if by_column:
        sizes = half, inner, depth // 2, inner, inner
    return {
        **named("rows columns paired_rows paired_columns row_stride", *sizes),
        **named("by_row by_column", scaled_axis is not None and not by_column, by_column),
        **named("half is_float is_signed", half * inner, x.is_floating_point(), is_signed),
        "block_columns": _BLOCK_COLUMNS,
        "scratch": 1,
        "tasks": sizes[0] * parts(sizes[1], _BLOCK_COLUMNS),
    }


def _paired_shape(options: str, tensors: Sequence[Tensor]) -> list[int]:
    axis = json.loads(options)[0]
    return [(n + 1) // 2 if i == axis else n for i, n in enumerate(tensors[0].shape)]


def _plan_pairs(options: str, tensors: Sequence[Tensor]) -> Run:
    """The tensors are `[x, scale, zero_point, subtracted]`. Levels are not rounded again.

    The options are the summed axis, and that of the scales if there are several. This is the first
    axis, or the second of a matrix.
    """
    (axis, scaled_axis), (x, _, zero, _), shape = (
        json.loads(options),
        tensors,
        _paired_shape(options, tensors),
    )
    if not x.numel():
        return lambda _: torch.zeros(shape, dtype=torch.int32, device="cpu")
    if not all(part.is_contiguous() for part in tensors):
        return library.after_copying(range(4), partial(_plan_pairs, options), tensors)
    count = 1 if scaled_axis is None else x.size(scaled_axis)
    if any(part.numel() != count for part in tensors[1:]):
        raise ValueError(f"a tensor of shape {list(x.shape)} needs {count} scales and zero points")
    plan = _pairing(x, axis, scaled_axis, zero.dtype == torch.int8)
    kernel = library.build("pairs.c", tuple(plan), True).pair
    return library.Launch(kernel, plan, shape, dtype=torch.int32)


pairs = library.define("pairs", _plan_pairs, _paired_shape, torch.int32)
