"""Operators that order elements."""

import torch
from torch import Tensor

from onnx_fx.ops.guards import guard_or_false, statically_known_true
from onnx_fx.ops.indexing import gather
from onnx_fx.ops.opaque import is_writing_onnx
from onnx_fx.ops.registry import ignores, op
from onnx_fx.ops.widening import ordered, unordered


def _choose(keys: Tensor, k: int, largest: bool) -> Tensor:
    """The positions of the best on the last axis, without sorting it. Equals keep their order."""
    last = keys.topk(k, -1, largest)[0][..., -1:]
    tied = (keys == last) | (keys.isnan() & last.isnan())
    better = (keys > last) | keys.isnan() if largest else (keys < last) | last.isnan()
    size = keys.size(-1)
    earliness = torch.arange(size, 0, -1, device=keys.device)
    return torch.where(tied, earliness, better * (earliness + size)).topk(k, -1)[1]


@op("TopK")
@ignores("sorted")  # which only permits another order
def top_k(x: Tensor, k: int, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    keys = ordered(x)
    if guard_or_false(k == 1):
        values, indices = keys.max(axis, True) if largest else keys.min(axis, True)
        return unordered(values, x), indices
    # Ties go to the lower index, which `torch.topk` does not promise, but its translation does.
    if not torch.jit.is_scripting() and is_writing_onnx():
        values, indices = keys.topk(k, axis, largest)
        return unordered(values, x), indices
    if statically_known_true(k > 1) and statically_known_true(64 * k <= x.size(axis)):
        chosen = _choose(keys.detach().movedim(axis, -1), k, largest).movedim(-1, axis)
        values, order = keys.gather(axis, chosen).sort(dim=axis, descending=largest, stable=True)
        return unordered(values, x), chosen.gather(axis, order)
    values, indices = torch.sort(keys, dim=axis, descending=largest, stable=True)
    return unordered(values.narrow(axis, 0, k), x), indices.narrow(axis, 0, k)


def _ranks(x: Tensor) -> Tensor:
    """Integers in the order of the elements. All NaNs are equal, and come last."""
    if not x.is_floating_point():
        return ordered(x).long()
    missing = x.isnan()
    _, ranks = torch.unique(x.detach().masked_fill(missing, 0.0), return_inverse=True)
    return ranks.masked_fill(missing, x.numel())


@op("Unique", since=11)
def unique(
    x: Tensor, axis: int | None = None, sorted: bool = True
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if axis is None:
        x, axis = x.flatten(), 0
    ranks = _ranks(x).movedim(axis, 0)
    if x.dim() == 1:
        _, inverse, counts = torch.unique(ranks, return_inverse=True, return_counts=True)
    else:
        # The leading zeros keep torch from refusing slices without elements.
        slices = torch.constant_pad_nd(ranks.flatten(1), [1, 0])
        _, inverse, counts = torch.unique(slices, return_inverse=True, return_counts=True, dim=0)
    positions = torch.arange(x.size(axis), device=x.device)
    first = torch.full_like(counts, x.size(axis)).scatter_reduce(0, inverse, positions, "amin")
    if not sorted:
        first, order = first.sort()
        inverse, counts = order.argsort()[inverse], counts[order]
    return gather(x, first, axis), first, inverse, counts
