"""Widen a quantised layer when it is given a weight that its levels cannot hold."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from onnx_fx.errors import InputError
from onnx_fx.ops.precision import at_least_float32

# The share of a step within which a value is its level. Adding an adapter and taking it off again
# leaves 1e-5 of a step of 8 bits.
_NOISE = 1e-4


def nearest_exact(
    values: Tensor, scale: Tensor, zero_point: Tensor | None, lowest: int, highest: int
) -> tuple[Tensor, Tensor]:
    """The nearest levels, as floats, and where they stand for the values without loss."""
    steps = values / scale.float() + (0 if zero_point is None else zero_point.float())
    levels = steps.round().clamp(lowest, highest)
    return levels, (levels - steps).abs() <= _NOISE


class Widenable(nn.Module):
    """A layer that keeps in `residual`, as floats, what its quantised weight cannot hold.

    The levels go on computing what they did, and the product with the residual is added to that. So
    a merged adapter gives the same results as before, also where activations are rounded.
    """

    # The buffers that are copies of the file's tensors, so that `save` cannot write them back.
    copies: tuple[str, ...] = ()

    def _stored_weight(self) -> Tensor:
        """The weight without the residual."""
        raise NotImplementedError

    def _take(self, weight: Tensor) -> Tensor:
        """Store the values that a level holds exactly. Returns the steps, shaped to broadcast."""
        raise NotImplementedError

    def _whole_weight(self) -> Tensor:
        """In at least float32, and with memory of its own."""
        weight, residual = at_least_float32(self._stored_weight()), self._buffers["residual"]
        return (weight + (0 if residual is None else residual)).contiguous()

    @torch.no_grad()
    def _store(self, weight: Tensor) -> None:
        before, dtype = self._whole_weight(), cast(Tensor, self.weight).dtype
        if weight.shape != before.shape or not weight.isfinite().all():
            raise InputError(f"a quantised weight takes finite values of shape {[*before.shape]}")
        # Reading in 16 bits rounded the weight, and that is no part of the change.
        weight = weight.to(before.device)
        wanted = before + (weight.to(before.dtype) - before.to(weight.dtype))
        wanted = torch.where(weight == 0, 0.0, wanted if weight.element_size() < 4 else weight)
        steps = self._take(wanted)
        residual = wanted - self._stored_weight()
        is_needed = (residual.abs() > _NOISE * steps.abs()).any()
        with torch.inference_mode(False):
            self.residual = residual.to(dtype, copy=True).contiguous() if is_needed else None

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:  # type: ignore[override]
        """The layer becomes as wide as the checkpoint's was."""
        if f"{prefix}residual" in state_dict:
            like = cast(Tensor, self.weight)
            self.residual = torch.zeros(like.shape, dtype=like.dtype, device=like.device)
        elif f"{prefix}weight" in state_dict or f"{prefix}levels" in state_dict:
            self.residual = None
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._buffers.setdefault("residual", None)  # which pickles of 0.2 lack
