"""Widen a quantised layer when it is given a weight that its levels cannot hold."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from onnx_fx.errors import InputError
from onnx_fx.ops.precision import at_least_float32

# The share of a step within which a value is its level. Adding an adapter and taking it off again
# leaves 1e-5 of a step of 8 bits.
NOISE = 1e-4


def nearest_exact(
    values: Tensor, scale: Tensor, zero_point: Tensor | None, lowest: int, highest: int
) -> tuple[Tensor, Tensor]:
    """The nearest levels, as floats, and where to store them: everywhere, or else for zeros.

    An adapter's change that lands on a level by chance must stay with the rest of it, since what
    the levels compute may be rounded and clamped.
    """
    steps = values / scale.float() + (0 if zero_point is None else zero_point.float())
    levels = steps.round().clamp(lowest, highest)
    is_exact = (levels - steps).abs() <= NOISE
    return levels, is_exact & (is_exact.all() | (values == 0))


def wanted_values(given: Tensor, before: Tensor) -> Tensor:
    """What a write means, in the type of `before`. To be rounded to 16 bits is no change."""
    if given.shape != before.shape or not given.isfinite().all():
        raise InputError(f"a quantised weight takes finite values of shape {[*before.shape]}")
    given = given.to(before.device)
    wanted = before + (given.to(before.dtype) - before.to(given.dtype))
    return torch.where(given == 0, 0.0, wanted if given.element_size() < 4 else given)


class Widenable(nn.Module):
    """A layer that keeps in `residual`, as floats, what its quantised weight cannot hold.

    The levels go on computing what they did, and the product with the residual is added to that. So
    a merged adapter gives the same results as before, also where activations are rounded.
    """

    # The buffers that are copies of the file's tensors, so that `save` cannot write them back.
    copies: tuple[str, ...] = ()
    # The buffers that are None until the layer is widened.
    residuals: tuple[str, ...] = ("residual",)

    def _residual_shape(self, name: str) -> Sequence[int]:
        return cast(Tensor, self.weight).shape

    def _stored_weight(self) -> Tensor:
        """The weight without the residual."""
        raise NotImplementedError

    def _take(self, weight: Tensor) -> Tensor:
        """Store what `nearest_exact` chooses. Returns the steps, shaped to broadcast."""
        raise NotImplementedError

    def _whole_weight(self) -> Tensor:
        """In at least float32, and with memory of its own."""
        weight, residual = at_least_float32(self._stored_weight()), self._buffers["residual"]
        return (weight + (0 if residual is None else residual)).contiguous()

    @torch.no_grad()
    def _store(self, weight: Tensor) -> None:
        wanted = wanted_values(weight, self._whole_weight())
        steps = self._take(wanted)
        self._keep("residual", wanted - self._stored_weight(), NOISE * steps.abs())

    def _keep(self, name: str, residual: Tensor, noise: Tensor) -> None:
        dtype, is_needed = cast(Tensor, self.weight).dtype, (residual.abs() > noise).any()
        with torch.inference_mode(False):
            kept = residual.to(dtype, copy=True).reshape(self._residual_shape(name)).contiguous()
            setattr(self, name, kept if is_needed else None)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:  # type: ignore[override]
        """The layer becomes as wide as the checkpoint's was."""
        for name in self.residuals:
            owners = ("weight", "levels") if name == "residual" else ("bias",)
            if prefix + name in state_dict:
                like, shape = cast(Tensor, self.weight), self._residual_shape(name)
                setattr(self, name, torch.zeros(shape, dtype=like.dtype, device=like.device))
            elif any(prefix + owner in state_dict for owner in owners):
                setattr(self, name, None)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in self.residuals:
            self._buffers.setdefault(name, None)  # which earlier pickles lack
