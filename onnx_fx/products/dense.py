"""`x @ weight.T` and its epilogue, on the tensors `[x, weight, *operands]`."""

import json
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from onnx_fx.products import epilogue, library
from onnx_fx.products.epilogue import Run, Step
from onnx_fx.products.library import ROWS, SLACK, evened, named, parts, pitch_of

# Up to this many rows, dot products are faster than staging the weight.
_FEW_ROWS = 6
# A staged block of the weight, with the next one and the sums, fits a second-level cache of 512 KB.
_BLOCK_DEPTH, _BLOCK_SIZE, _BLOCK_ROWS = 512, 2**15, 768


def _launch(
    x: Tensor,
    weights: Tensor,
    shape: Sequence[int],
    steps: bytes,
    of_bytes: dict[str, int] | None = None,
    dtype: torch.dtype = torch.float32,
) -> Run:
    """Plan `x @ weights.mT` for a matrix whose rows are contiguous, and a batch of matrices."""
    rows, (batch, columns, depth) = x.size(0), weights.shape
    threads, is_integer = parts(torch.get_num_threads(), batch), x.dtype == torch.int32
    has_few_rows = rows <= _FEW_ROWS and batch == weights.stride(2) == 1 and not is_integer
    block_depth = 0 if has_few_rows else evened(depth, _BLOCK_DEPTH, 8)
    most = min(_BLOCK_SIZE // max(block_depth, 64), parts(columns, threads))
    block_columns = max(64, most // 64 * 64)
    across = parts(columns, block_columns)
    share = rows if has_few_rows else parts(rows, parts(threads, across))
    block_rows = evened(rows, min(_BLOCK_ROWS, share), ROWS)
    pitch = pitch_of(block_columns)
    staged_at = (block_rows if block_depth < depth else ROWS) * pitch + SLACK
    plan = {
        **named("rows columns depth row_stride", rows, columns, depth, x.stride(0)),
        **named("batch_stride column_stride depth_stride", *weights.stride()),
        **named("block_rows block_columns block_depth", block_rows, block_columns, block_depth),
        "pitch": pitch,
        "staged_at": staged_at,
        "scratch": staged_at + (block_depth + 1) * block_columns,
        "tasks": batch * parts(rows, block_rows) * across,
        **(of_bytes or {}),
    }
    kernels = library.build("linear.c", tuple(plan), is_integer, bool(of_bytes))
    return library.Launch(
        kernels.few_rows if has_few_rows else kernels.linear, plan, shape, steps, dtype=dtype
    )


def pointwise(pixels: Tensor, weight: Tensor, shape: Sequence[int], steps: bytes) -> Run:
    """Plan a convolution with a kernel of 1, whose input lies like `[batch, pixels, channels]`."""
    launch = _launch(weight.flatten(1), pixels, shape, steps)
    return lambda given: launch([given[1], given[0], *given[2:]])


def on_levels(
    rows: torch.Size, levels: Tensor, zeros: Tensor, steps: bytes, dtype: torch.dtype
) -> Run:
    """Plan a product on `[pairs, levels, zeros, *operands]`, for contiguous levels by columns."""
    (depth, columns), half = levels.shape, parts(levels.size(0), 2)
    of_bytes = {
        "paired_rows": depth // 2,
        "is_signed": levels.dtype == torch.int8,
        "zero_stride": zeros.numel() > 1,
    }
    x = torch.empty([rows.numel(), half], dtype=torch.int32, device="cpu")
    return _launch(x, levels[:half].t()[None], (*rows, columns), steps, of_bytes, dtype)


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
    return epilogue.followed_by(_launch(rows, weight[None], shape, packed), rest, 2 + taken)


def parsed(options: str) -> list[Step]:
    return [Step(*step) for step in json.loads(options)]


def _shape(options: str, tensors: Sequence[Tensor]) -> Sequence[int]:
    x, weight, *operands = tensors
    return epilogue.shape_after([*x.shape[:-1], weight.size(0)], parsed(options), operands)


linear = library.define("linear", lambda options, tensors: plan(parsed(options), tensors), _shape)
