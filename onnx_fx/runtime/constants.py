"""Holders of the tensors that a model needs but does not train or store in its `state_dict`."""

from collections.abc import Callable
from typing import Self

from torch import Tensor, nn

from onnx_fx.pickles import pickled_as


@pickled_as("Constants")
class Constants(nn.Module):
    """Its floats follow the module's dtype."""


@pickled_as("ExactConstants")
class ExactConstants(nn.Module):
    """Its floats keep the file's dtype, because sizes and counters are computed from them."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keep_dtype(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        return super()._apply(keep_dtype, recurse)
