"""Exact products and convolutions of 8-bit levels.

The levels, less their zero points, are widened to 16 bits and multiplied in pairs, which cannot
saturate. `levels.c` says how they are paired.
"""

import json
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from onnx_fx.products import dense, epilogue, library
from onnx_fx.products.epilogue import BYTES, Run, Step
from onnx_fx.products.library import named, parts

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
    kernel = library.build("levels.c", tuple(plan), True).pair
    return library.Launch(kernel, plan, shape, dtype=torch.int32)


pairs = library.define("pairs", _plan_pairs, _paired_shape, torch.int32)


def _zero_points(zero: Tensor | None, levels: Tensor) -> Tensor:
    return levels.new_zeros([]) if zero is None else zero


def takes(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> bool:
    """Whether `level_matmul` takes these: a has one zero point, and b one or a vector."""
    a_zero, b_zero = _zero_points(a_zero, a), _zero_points(b_zero, b)
    has_types = a.dtype == a_zero.dtype in BYTES and b.dtype == b_zero.dtype in BYTES
    has_zeros = a_zero.numel() == 1 and b_zero.shape in ((), (1,), b.shape[1:])
    return has_types and has_zeros and a.size(-1) == b.size(0) and a.numel() * b.numel() > 0


def _plan_level_matmul(options: str, tensors: Sequence[Tensor]) -> Run:
    a, b, a_zero, b_zero = tensors
    if not b.is_contiguous() or not b_zero.is_contiguous():
        return library.after_copying([1, 3], partial(_plan_level_matmul, options), tensors)
    unit = torch.ones(1, dtype=torch.float32, device="cpu")
    pair = _plan_pairs(json.dumps([a.dim() - 1, None]), [a, unit, a_zero, a_zero])
    multiply = dense.on_levels(a.shape[:-1], b, b_zero, b"", torch.int32)
    return lambda x: multiply([pair([x[0], unit, x[2], x[2]]), x[1], x[3]])


_level_matmul = library.planned(_plan_level_matmul)


def level_matmul(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    """Return `(a - a_zero) @ (b - b_zero)` as int32, for real tensors that `takes` accepts."""
    return _level_matmul("", [a, b, _zero_points(a_zero, a), _zero_points(b_zero, b)])


def _plan_dynamic(options: str, tensors: Sequence[Tensor]) -> Run:
    """The tensors are `[x, levels, zero_points, *operands]`, and the first step scales the sums."""
    (x, levels, zeros, *operands), steps = tensors, dense.parsed(options)
    shape = (*x.shape[:-1], levels.size(1))
    if not x.numel() or not levels.numel():
        return lambda given: epilogue.apply(given[0].new_zeros(shape), steps, given[3:])
    if not all(part.is_contiguous() for part in tensors[:3]):
        return library.after_copying(range(3), partial(_plan_dynamic, options), tensors)
    plan = _pairing(x, x.dim() - 1, None, False)
    kernel, count = (
        library.build("levels.c", tuple(plan), True).pair_to_range,
        plan["rows"] * plan["columns"],
    )
    pair = library.Launch(kernel, plan, [count + 1], dtype=torch.int32)
    scaling = [Step("from_integers"), Step("mul"), *steps]
    packed, rest, taken = epilogue.split(
        scaling, [x.new_ones([]), *operands], shape, (0, x.dim() - 1)
    )
    multiply = dense.on_levels(x.shape[:-1], levels, zeros, packed, torch.float32)

    def run(given: Sequence[Tensor]) -> Tensor:
        rows = pair(given[:1])
        return multiply([rows, given[1], given[2], rows[count:], *given[3:]])

    return epilogue.followed_by(run, rest, 2 + taken)


def _dynamic_shape(options: str, tensors: Sequence[Tensor]) -> Sequence[int]:
    x, levels, _, *operands = tensors
    return epilogue.shape_after([*x.shape[:-1], levels.size(1)], dense.parsed(options), operands)


dynamic_linear = library.define("dynamic_linear", _plan_dynamic, _dynamic_shape)
