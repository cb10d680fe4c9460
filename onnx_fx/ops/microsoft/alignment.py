"""Operators that align two sequences: Whisper's words with its frames, and a text with a source."""

import torch
from torch import Tensor

from onnx_fx.common.graphs import MICROSOFT
from onnx_fx.ops.precision import at_least_float32
from onnx_fx.ops.registry import op
from onnx_fx.ops.traits import MAY_WAIT


@op("UnfoldTensor", MICROSOFT)
def unfold_tensor(input: Tensor, size: int, dim: int = -1, step: int = 1) -> Tensor:
    return input.unfold(dim, size, step)


def _comes_from(diagonal: Tensor, above: Tensor, left: Tensor) -> tuple[Tensor, Tensor]:
    """Where the path comes by the diagonal, and where from above. Any tie goes to the left."""
    return diagonal < torch.minimum(above, left), above < torch.minimum(diagonal, left)


def _cheapest_totals(costs: Tensor) -> Tensor:
    """The cost of reaching each cell, behind a first row and column that no path may use."""
    rows, columns = costs.shape
    flat = torch.constant_pad_nd(costs, [1, 0, 1, 0], float("inf")).flatten()
    flat[0] = 0
    # The cells of an antidiagonal do not depend on each other, and lie `columns` apart.
    for line in range(2, rows + columns + 1 if costs.numel() > 0 else 2):
        first, last = max(1, line - columns) * columns + line, min(rows, line - 1) * columns + line
        diagonal, above, left, cells = [
            flat[first - back : last - back + 1 : columns]
            for back in [columns + 2, columns + 1, 1, 0]
        ]
        is_diagonal, is_above = _comes_from(diagonal, above, left)
        cells.add_(torch.where(is_diagonal, diagonal, torch.where(is_above, above, left)))
    return flat.reshape([rows + 1, columns + 1])


def _cheapest_path(costs: Tensor) -> Tensor:
    """Each cell depends on the ones before, so this runs on the host."""
    totals = _cheapest_totals(costs.cpu())
    is_diagonal, is_above = _comes_from(totals[:-1, :-1], totals[:-1, 1:], totals[1:, :-1])
    row, column = costs.size(0) - 1, costs.size(1) - 1
    path: list[int] = []
    while row >= 0 and column >= 0:
        path += [row, column]
        up = int(is_above[row, column])
        row, column = row - up - int(is_diagonal[row, column]), column - 1 + up
    cells = torch.tensor(path, dtype=torch.int32, device=costs.device).reshape([-1, 2])
    return cells.flip(0).t().contiguous()


# Tracers would unroll its loops.
_warp = torch.library.custom_op(
    "onnx_fx::warp_time", _cheapest_path, mutates_args=(), tags=MAY_WAIT
)


@_warp.register_fake
def _warped_shape(costs: Tensor) -> Tensor:
    return costs.new_empty([2, torch.library.get_ctx().new_dynamic_size()], dtype=torch.int32)


@op("DynamicTimeWarping", MICROSOFT)
def dynamic_time_warping(input: Tensor) -> Tensor:
    costs = input.squeeze(0) if input.dim() == 3 else input
    if costs.dim() != 2:
        raise ValueError(f"the costs must be one matrix, but have the shape {input.shape}")
    costs = at_least_float32(costs.detach())
    if not torch.jit.is_scripting():
        return _warp(costs)
    return _cheapest_path(costs)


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
