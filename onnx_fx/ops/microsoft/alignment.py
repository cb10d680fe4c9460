"""Operators that align two sequences: Whisper's words with its frames, and a text with a source."""

import numpy as np
import torch
from torch import Tensor

from onnx_fx.common.graphs import MICROSOFT
from onnx_fx.ops.precision import at_least_float32
from onnx_fx.ops.registry import op
from onnx_fx.ops.traits import MAY_WAIT


@op("UnfoldTensor", MICROSOFT)
def unfold_tensor(input: Tensor, size: int, dim: int = -1, step: int = 1) -> Tensor:
    return input.unfold(dim, size, step)


def _steps_back(diagonal: np.ndarray, above: np.ndarray, left: np.ndarray) -> list[np.ndarray]:
    """Where the path comes by the diagonal, and where from above. Any tie goes to the left."""
    return [(diagonal < above) & (diagonal < left), (above < diagonal) & (above < left)]


def _cheapest_totals(costs: np.ndarray) -> np.ndarray:
    """The cost of reaching each cell, behind a first row and column that no path may use."""
    rows, columns = costs.shape
    totals = np.pad(costs, [(1, 0), (1, 0)], constant_values=np.inf)
    totals[0, 0] = 0
    flat = totals.reshape(-1)
    # The cells of an antidiagonal do not depend on each other, and lie `columns` apart.
    for line in range(2, rows + columns + 1 if costs.size else 0):
        first, last = max(1, line - columns) * columns + line, min(rows, line - 1) * columns + line
        diagonal, above, left, cells = (
            flat[first - back : last - back + 1 : columns]
            for back in (columns + 2, columns + 1, 1, 0)
        )
        is_diagonal, is_above = _steps_back(diagonal, above, left)
        cells += np.where(is_diagonal, diagonal, np.where(is_above, above, left))
    return totals


# Each cell depends on the ones before, so this runs on the host, where tracers do not follow.
@torch.library.custom_op("onnx_fx::warp_time", mutates_args=(), tags=MAY_WAIT)
def _warp(costs: Tensor) -> Tensor:
    with np.errstate(all="ignore"):
        totals = _cheapest_totals(costs.numpy(force=True))
    row, column = costs.shape
    path = []
    while row and column:
        path.append((row - 1, column - 1))
        before = totals[row - 1, column - 1], totals[row - 1, column], totals[row, column - 1]
        is_diagonal, is_above = _steps_back(*before)
        row, column = row - int(is_diagonal or is_above), column - int(not is_above)
    return torch.from_numpy(np.array(path[::-1], np.int32).reshape(-1, 2).T.copy()).to(costs.device)


@_warp.register_fake
def _warped_shape(costs: Tensor) -> Tensor:
    return costs.new_empty([2, torch.library.get_ctx().new_dynamic_size()], dtype=torch.int32)


@op("DynamicTimeWarping", MICROSOFT)
def dynamic_time_warping(input: Tensor) -> Tensor:
    costs = input.squeeze(0) if input.dim() == 3 else input
    if costs.dim() != 2:
        raise ValueError(f"the costs must be one matrix, but have the shape {input.shape}")
    return torch.ops.onnx_fx.warp_time(at_least_float32(costs.detach()))


@op("BifurcationDetector", MICROSOFT)
def bifurcation_detector(
    src_tokens: Tensor,
    cur_tokens: Tensor,
    prev_suffix_match_idx: Tensor,
    pred_tokens: Tensor | None,
    min_ngram_size: int = 1,
    max_ngram_size: int = 3,
) -> tuple[Tensor, Tensor]:
    """The tokens with the predictions that agree with the source and one more, and where the
    source goes on after their last n-gram, or -1 unless it has that n-gram just once."""
    tokens, length = cur_tokens, src_tokens.size(0)
    if pred_tokens is not None:
        rest = src_tokens[int(prev_suffix_match_idx) :]
        if pred_tokens.size(0) != rest.size(0) + 1:
            raise ValueError(f"expected {rest.size(0) + 1} predictions, not {pred_tokens.size(0)}")
        agreed = int((pred_tokens[:-1] == rest).cumprod(0).sum())
        tokens = torch.cat([tokens, pred_tokens[: agreed + 1]])
    found = -1
    for size in range(min_ngram_size, min([max_ngram_size, tokens.size(0), length]) + 1):
        starts = (src_tokens.unfold(0, size, 1) == tokens[-size:]).all(1).nonzero()
        if starts.size(0) == 0:
            break
        found = int(starts[0]) + size if starts.size(0) == 1 else -1
        if found == length:
            break
    return tokens, torch.full_like(prev_suffix_match_idx, found)
