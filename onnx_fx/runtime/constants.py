"""Holders of the tensors that a model needs but does not train or store in its `state_dict`."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from onnx_fx.ops.precision import narrowed
from onnx_fx.ops.widening import is_float8
from onnx_fx.pickles import pickled_as

Change = Callable[[Tensor], Tensor]
_ANCHORS = {torch.float16: "like_float16", torch.bfloat16: "like_bfloat16"}


def changed_buffer(change: Change, tensor: Tensor, keeps_dtype: bool) -> Tensor:
    """What `.to()` or `.half()` makes of a tensor that does not train."""
    changed = change(tensor)
    if changed.dtype == tensor.dtype:
        return changed
    tensor = tensor.to(changed.device)
    if keeps_dtype or is_float8(tensor):
        return tensor
    are_floats = tensor.is_floating_point() and changed.is_floating_point()
    return narrowed(tensor, changed.dtype) if are_floats else changed


def _changed_pinned(change: Change, tensor: Tensor, exact: nn.Module | None) -> Tensor:
    """Pinned floats keep their type, but those of 16 bits become float32 if the model widens.

    The code must then widen too, which it does where `exact` has a buffer to tell it the type.
    """
    kept = changed_buffer(change, tensor, True)
    may_widen = hasattr(exact, _ANCHORS.get(tensor.dtype, ""))
    return kept.float() if may_widen and change(tensor.new_empty(0)).element_size() > 2 else kept


def for_model(model: nn.Module, fn: Change) -> Change:
    """What `.to()` or `.half()` makes of each of a model's tensors."""
    fixed = set(getattr(model, "_fixed_buffers", ()))
    keeps_dtype = {buffer: key in fixed for key, buffer in model.named_buffers()}

    def change(tensor: Tensor) -> Tensor:
        if tensor not in keeps_dtype:
            return fn(tensor)
        if keeps_dtype[tensor]:
            return _changed_pinned(fn, tensor, model._modules.get("_exact"))
        return changed_buffer(fn, tensor, False)

    return change


@pickled_as("Constants")
class Constants(nn.Module):
    """Its floats follow the module's dtype."""


@pickled_as("ExactConstants")
class ExactConstants(nn.Module):
    """Its floats keep the file's dtype, because sizes and counters are computed from them."""

    def _apply(self, fn: Change, recurse: bool = True) -> Self:
        return super()._apply(lambda tensor: _changed_pinned(fn, tensor, self), recurse)
