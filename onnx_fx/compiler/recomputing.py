"""Gradients of a call that recorded none, by running it again."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


@torch.enable_grad()
def recomputed_gradients(
    run: Callable[[list[Tensor]], Sequence[Tensor]],
    tensors: Sequence[Tensor],
    wanted: Sequence[bool],
    seeds: Sequence[Tensor],
) -> list[Tensor]:
    """Those of the wanted tensors. `seeds` are the gradients of the float results."""
    given = [tensor.detach().requires_grad_(want) for tensor, want in zip(tensors, wanted)]
    leaves = [tensor for tensor in given if tensor.requires_grad]
    floats = [result for result in run(given) if result.is_floating_point()]
    pairs = [(result, seed) for result, seed in zip(floats, seeds) if result.requires_grad]
    if not pairs:
        return [leaf.new_zeros(leaf.shape) for leaf in leaves]
    ends, grads = zip(*pairs)
    return [g.detach() for g in torch.autograd.grad(ends, leaves, grads, materialize_grads=True)]
