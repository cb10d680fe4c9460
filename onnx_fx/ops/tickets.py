"""Keep what an operator's forward pass leaves for its backward pass.

A compiled graph must know the shape of all that an operator returns, and cannot know these. So the
operator returns a ticket instead, and what it stands for lives no longer than that.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from onnx_fx._torch.modes import ordinary_dispatch

Gradients = list[Tensor | None]
# From the operator's tensors and the gradients of its results, to those of the tensors.
PullBack = Callable[[list[Tensor], Any], Gradients]

_KEPT: dict[int, PullBack] = {}
_NUMBERS = itertools.count()


def blank() -> Tensor:
    return torch.empty([], dtype=torch.int64, device="cpu")


def issue(pull_back: PullBack) -> Tensor:
    ticket = blank().fill_(number := next(_NUMBERS))
    _KEPT[number] = pull_back
    weakref.finalize(ticket.untyped_storage(), _KEPT.pop, number, None)
    return ticket


def redeem(ticket: Tensor) -> PullBack | None:
    """None from the second time on. The forward pass must then run again."""
    return _KEPT.pop(int(ticket), None)


def pulled_back(ends: Any, seeds: Gradients, leaves: list[Tensor], keeps_graph: bool) -> Gradients:
    """The gradient of each leaf, or None where it wants none or nothing depends on it."""
    pairs = [
        (y, g) for y, g in zip(ends, seeds) if g is not None and y is not None and y.requires_grad
    ]
    wanted = [x for x in leaves if x.requires_grad]
    if not pairs:
        return [None] * len(leaves)
    results, grads = zip(*pairs)
    found = iter(
        torch.autograd.grad(results, wanted, grads, create_graph=keeps_graph, allow_unused=True)
    )
    return [next(found) if x.requires_grad else None for x in leaves]


def by_autograd(ends: Sequence[Tensor], leaves: list[Tensor]) -> tuple[list[Tensor], PullBack]:
    """An operator's results, and its backward pass. Inductor may write into what autograd saved."""

    def pull_back(_: Any, seeds: Gradients) -> Gradients:
        with ordinary_dispatch():  # type: ignore[union-attr]
            return pulled_back(ends, seeds, leaves, False)

    return [x.detach().clone(memory_format=torch.contiguous_format) for x in ends], pull_back
