"""`x @ weight.T` and its epilogue, on the tensors `[x, weight, *operands]`."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from onnx_fx.library import epilogue, library
from onnx_fx.library.epilogue import Run, Step
from onnx_fx.library.library import ROWS, SLACK, evened, named, parts, pitch_of

# Up to this many rows, dot products are faster than staging.
_FEW_ROWS = 6
# A staged block of the weight, with the next one and the sums, fits a second-level cache of 512 KB.
_BLOCK_DEPTH, _BLOCK_SIZE, _BLOCK_ROWS = 384, 2**15, 768
# So do a staged block of rows and its sums. `_FEATURES` is that of the C, in vectors.
_STAGED_ROWS, _STAGED_DEPTH, _STAGED_SIZE, _FEATURES = 256, 1024, 3 * 2**14, 12
_DOT_COLUMNS = 2048


class _Blocks(NamedTuple):
    """How a kernel of linear.c divides its work, and lays out its scratch memory."""

    block_rows: int
    block_columns: int
    block_depth: int
    pitch: int
    staged_at: int
    scratch: int


def _for_dot_products(rows: int, columns: int, depth: int, threads: int) -> _Blocks:
    block_columns = evened(columns, min(_DOT_COLUMNS, parts(columns, threads)), 16)
    pitch = pitch_of(block_columns)
    return _Blocks(rows, block_columns, depth, pitch, 0, rows * pitch + SLACK)


def _for_staged_rows(rows: int, columns: int, depth: int, threads: int) -> _Blocks:
    features, panel = _FEATURES * library.lanes(), library.panel()
    block_rows = evened(rows, _STAGED_ROWS, panel)
    block_columns = evened(
        columns, parts(columns, parts(threads, parts(rows, block_rows))), features
    )
    block_depth = evened(depth, min(_STAGED_SIZE // block_rows, _STAGED_DEPTH), 16)
    pitch = pitch_of(block_rows)
    staged_at = features * pitch + SLACK
    staged = parts(depth, block_depth) * (block_depth + 1) * (pitch + panel)
    return _Blocks(block_rows, block_columns, block_depth, pitch, staged_at, staged_at + staged)


def for_staged_columns(rows: int, columns: int, depth: int, threads: int, taps: int = 8) -> _Blocks:
    """The depth is cut at multiples of `taps`."""
    block_depth, panel = evened(depth, _BLOCK_DEPTH, taps), library.panel()
    most = min(_BLOCK_SIZE // max(block_depth, 64), parts(columns, threads))
    block_columns = evened(columns, max(most, 64), panel)
    share = parts(rows, parts(threads, parts(columns, block_columns)))
    block_rows, pitch = evened(rows, min(_BLOCK_ROWS, share), ROWS), pitch_of(block_columns)
    staged_at = (block_rows if block_depth < depth else ROWS) * pitch + SLACK
    scratch = staged_at + (block_depth + 1) * (block_columns + 16) + SLACK
    return _Blocks(block_rows, block_columns, block_depth, pitch, staged_at, scratch)


def launch(
    x: Tensor, weights: Tensor, shape: Sequence[int], steps: bytes, is_convolution: bool = False
) -> Run:
    """Plan `x @ weights.mT` for a matrix whose rows are contiguous, and a batch of matrices.

    A convolution is called with its pixels, which are the `weights` here, before its filters.
    """
    rows, (batch, columns, depth) = x.size(0), weights.shape
    threads, is_integer = parts(torch.get_num_threads(), batch), x.dtype == torch.int32
    name = "linear"
    divide: Callable[..., _Blocks] = for_staged_columns
    if batch == weights.stride(2) == 1 and not (is_integer or is_convolution):
        if rows <= _FEW_ROWS:
            name, divide = "few_rows", _for_dot_products
        elif rows * (depth + columns) < depth * columns:  # what each way has to transpose
            name, divide = "transposed", _for_staged_rows
    blocks = divide(rows, columns, depth, threads)
    plan = {
        **named("rows columns depth row_stride", rows, columns, depth, x.stride(0)),
        **named("batch_stride column_stride depth_stride", *weights.stride()),
        **blocks._asdict(),
        "is_convolution": is_convolution,
        "tasks": batch * parts(rows, blocks.block_rows) * parts(columns, blocks.block_columns),
    }
    kernel = getattr(library.build("blocks.h linear.c", tuple(plan), is_integer), name)
    return library.Launch(kernel, plan, shape, steps)


def plan(steps: Sequence[Step], tensors: Sequence[Tensor]) -> Run:
    """Integer tensors hold two levels of 16 bits in each element."""
    x, weight, *operands = tensors
    fits = x.shape[-1:] == weight.shape[1:] and x.dtype == weight.dtype in library.ELEMENTS
    if not (fits and x.numel() and weight.numel()):
        return lambda given: epilogue.apply(functional.linear(*given[:2]), steps, given[2:])
    row_stride = epilogue.merged_stride(x.shape[:-1], x.stride()[:-1])
    if row_stride is None or x.stride(-1) != 1:
        return library.after_copying([0], partial(plan, steps), tensors)
    shape = (*x.shape[:-1], weight.size(0))
    packed, rest, taken = epilogue.split(steps, operands, shape, (0, x.dim() - 1))
    rows = x.as_strided((x.shape[:-1].numel(), x.size(-1)), (row_stride, 1))
    return epilogue.followed_by(launch(rows, weight[None], shape, packed), rest, 2 + taken)


def parsed(options: str) -> list[Step]:
    return [Step(*step) for step in json.loads(options)]


def _shape(options: str, tensors: Sequence[Tensor]) -> Sequence[int]:
    x, weight, *operands = tensors
    return epilogue.shape_after([*x.shape[:-1], weight.size(0)], parsed(options), operands)


linear = library.define("linear", lambda options, tensors: plan(parsed(options), tensors), _shape)
