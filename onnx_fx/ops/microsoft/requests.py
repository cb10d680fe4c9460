"""Requests of different lengths, whose tokens are packed along one axis.

`offsets` has where each request starts, and then the number of all tokens.
"""

import torch
from torch import Tensor

from onnx_fx._torch.operators import assert_async


def owners(offsets: Tensor, count: int) -> Tensor:
    """The request of each of `count` tokens."""
    is_valid = (offsets[0] == 0) & (offsets[-1] == count) & (offsets.diff() >= 0).all()
    assert_async(is_valid, "the requests' offsets must rise from 0 to the number of tokens")
    tokens = torch.arange(count, device=offsets.device, dtype=offsets.dtype)
    return torch.searchsorted(offsets[1:].contiguous(), tokens, right=True)


def with_histories(x: Tensor, histories: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One sequence in which each request's tokens follow its history, `[requests, steps, ...]`.

    Also returns where each token is in it, and where each request's last `steps` rows are.
    """
    requests, steps = histories.size(0), histories.size(1)
    places = torch.arange(x.size(0), device=x.device) + (owners(offsets, x.size(0)) + 1) * steps
    shifts = torch.arange(requests * steps, device=x.device).reshape([requests, steps])
    rows = torch.cat([x, histories.flatten(0, 1)])
    order = torch.cat([places, (offsets[:-1, None] + shifts).flatten()])
    return torch.zeros_like(rows).index_copy(0, order, rows), places, offsets[1:, None] + shifts


def leading(offsets: Tensor, count: int, limits: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The places of each request's first `count` tokens, and which of them it has.

    `limits` cuts each request shorter. A token that is lacking has the place 0.
    """
    steps = torch.arange(count, device=offsets.device)
    lengths = offsets.diff() if limits is None else torch.minimum(offsets.diff(), limits)
    present = steps < lengths.unsqueeze(1)
    return (offsets[:-1, None] + steps) * present, present
