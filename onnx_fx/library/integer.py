"""Exact products of 8-bit levels with a weight of levels, whose shape is `[depth, columns]`."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from onnx_fx.library import dense, epilogue, library
from onnx_fx.library.epilogue import BYTES, Run
from onnx_fx.library.library import ROWS, SLACK, evened, named, parts, pitch_of

# In lanes of four levels: a block of the weight and one of the rows fit a cache of 512 KB.
_WEIGHT_SIZE, _ROWS_SIZE, _MAX_COLUMNS = 2**15, 2**16, 512


def _launch(tensors: Sequence[Tensor], steps: bytes) -> Run:
    """The tensors are contiguous, and as bytes.c describes them."""
    x, levels, zeros, last = tensors[:4]
    (depth, columns), rows, threads = levels.shape, x.shape[:-1].numel(), torch.get_num_threads()
    quads, panel, is_dynamic = parts(depth, 4), library.panel(), x.is_floating_point()
    block_rows = evened(rows, max(_ROWS_SIZE // quads, 8 * ROWS), ROWS)
    task_columns = evened(columns, parts(columns, parts(threads, parts(rows, block_rows))), 64)
    block_columns = evened(task_columns, min(_WEIGHT_SIZE // quads, _MAX_COLUMNS), 64)
    pitch, left_pitch = pitch_of(block_columns), pitch_of(quads + 2 * library.lanes())
    panel_size = pitch_of((4 + 2 * quads) * panel + quads)
    left_at = ROWS * pitch + SLACK
    terms_at = left_at + block_rows * left_pitch
    staged_at = terms_at + pitch_of(block_rows)
    plan = {
        **named("rows columns depth quads", rows, columns, depth, quads),
        **named("is_dynamic is_signed", is_dynamic, x.dtype == torch.int8),
        "weight_is_signed": levels.dtype == torch.int8,
        **named("zero_stride scale_stride", zeros.numel() > 1, last.numel() > 1),
        **named("block_rows block_columns task_columns", block_rows, block_columns, task_columns),
        **named("pitch left_pitch panel_size", pitch, left_pitch, panel_size),
        **named("left_at terms_at staged_at", left_at, terms_at, staged_at),
        "scratch": staged_at + block_columns // panel * panel_size,
        "tasks": parts(rows, block_rows) * parts(columns, task_columns),
    }
    kernel = library.build("bytes.c", tuple(plan), False, own_operands=2).bytes
    dtype = torch.float32 if is_dynamic else torch.int32
    return library.Launch(kernel, plan, (*x.shape[:-1], columns), steps, dtype=dtype)


def _zero_points(zero: Tensor | None, levels: Tensor) -> Tensor:
    return levels.new_zeros([]) if zero is None else zero


def takes(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> bool:
    """Whether `level_matmul` takes these: a has one zero point, and b one or a vector."""
    a_zero, b_zero = _zero_points(a_zero, a), _zero_points(b_zero, b)
    has_types = a.dtype == a_zero.dtype in BYTES and b.dtype == b_zero.dtype in BYTES
    has_zeros = a_zero.numel() == 1 and b_zero.shape in ((), (1,), b.shape[1:])
    return has_types and has_zeros and a.size(-1) == b.size(0) and a.numel() * b.numel() > 0


def _plan_level_matmul(options: str, tensors: Sequence[Tensor]) -> Run:
    if not all(x.is_contiguous() for x in tensors):
        strided = [i for i, x in enumerate(tensors) if not x.is_contiguous()]
        return library.after_copying(strided, partial(_plan_level_matmul, options), tensors)
    return _launch(tensors, b"")


_level_matmul = library.planned(_plan_level_matmul)


def level_matmul(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    """Return `(a - a_zero) @ (b - b_zero)` as int32, for real tensors that `takes` accepts."""
    return _level_matmul("", [a, b, _zero_points(b_zero, b), _zero_points(a_zero, a)])


def _plan_dynamic(options: str, tensors: Sequence[Tensor]) -> Run:
    """The tensors are `[x, levels, zero_points, scales, *operands]`."""
    (x, levels, zeros, scales, *operands), steps = tensors, dense.parsed(options)
    shape = (*x.shape[:-1], levels.size(1))
    if not x.numel() or not levels.numel():
        return lambda given: epilogue.apply(given[0].new_zeros(shape), steps, given[4:])
    if zeros.dtype != levels.dtype or {zeros.numel(), scales.numel()} - {1, shape[-1]}:
        raise ValueError(f"the scales or zero points do not fit {shape[-1]} columns of levels")
    if strided := [i for i, part in enumerate(tensors[:4]) if not part.is_contiguous()]:
        return library.after_copying(strided, partial(_plan_dynamic, options), tensors)
    packed, rest, taken = epilogue.split(steps, operands, shape, (0, x.dim() - 1))
    return epilogue.followed_by(_launch(tensors, packed), rest, 4 + taken)


def _dynamic_shape(options: str, tensors: Sequence[Tensor]) -> Sequence[int]:
    x, levels, _, _, *operands = tensors
    return epilogue.shape_after([*x.shape[:-1], levels.size(1)], dense.parsed(options), operands)


dynamic_linear = library.define("dynamic_linear", _plan_dynamic, _dynamic_shape)
