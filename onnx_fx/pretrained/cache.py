"""The layers that a decoder keeps in transformers' `DynamicCache`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.cache_utils import Cache, DynamicLayer

from onnx_fx.errors import InputError

_LEAST_ROOM = 64


class BufferedLayer(DynamicLayer):
    """Keys and values as the first `length` rows of buffers, which have room for more.

    A tensor that is assigned has no room, so it is copied before anything is written.
    """

    def __init__(self) -> None:
        self.buffers: list[Any] = [None, None]
        self.lengths = [0, 0]
        super().__init__()

    def _get(self, index: int) -> Tensor | None:
        buffer = self.buffers[index]
        return buffer if buffer is None or buffer.dim() < 4 else buffer[:, :, : self.lengths[index]]

    def _put(self, index: int, rows: Tensor | None) -> None:
        self.buffers[index] = rows
        self.lengths[index] = 0 if rows is None or rows.dim() < 4 else rows.size(2)

    keys = property(lambda self: self._get(0), lambda self, rows: self._put(0, rows))  # type: ignore[assignment]
    values = property(lambda self: self._get(1), lambda self, rows: self._put(1, rows))  # type: ignore[assignment]

    def hold(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values, self.device, self.is_initialized = keys, values, keys.device, True

    def reserve(self, total: int) -> None:
        """Make room for more than `total` rows: a buffer that may be full costs another compile."""
        # Autograd may have saved a buffer, and an inference tensor cannot change outside its mode.
        is_recorded, first = torch.is_grad_enabled(), self.buffers[0]
        is_frozen = first.is_inference() and not torch.is_inference_mode_enabled()
        if first.size(2) <= total or is_recorded or is_frozen or first.requires_grad:
            room = total - self.lengths[0] + (0 if is_recorded else max(_LEAST_ROOM, total // 2))
            padded = [functional.pad(rows, [0, 0, 0, room]) for rows in (self.keys, self.values)]
            self.buffers = [buffer.contiguous() for buffer in padded]

    def get_seq_length(self) -> int:
        return self.lengths[0]

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove >= 0:
            return super().crop(tokens_to_remove)
        self.lengths = [max(0, length + tokens_to_remove) for length in self.lengths]
        return None

    def reorder_cache(self, beam_idx: Tensor) -> None:  # type: ignore[override]
        if self.lengths[0]:
            self.buffers = [x.index_select(0, beam_idx.to(x.device)) for x in self.buffers]


class StateLayer(DynamicLayer):
    """All states of a fixed size, such as those of convolutions and of linear attention."""

    is_croppable = False

    def __init__(self) -> None:
        super().__init__()
        self.states: dict[str, Tensor] = {}
        self.length = 0

    def _change(self, change: Callable[[Tensor], Tensor]) -> None:
        self.states = {name: change(state) for name, state in self.states.items()}

    def get_seq_length(self) -> int:
        return self.length

    def reset(self) -> None:
        self.states, self.length = {}, 0

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise InputError("this model has recurrent states, from which no token can be removed")

    def reorder_cache(self, beam_idx: Tensor) -> None:  # type: ignore[override]
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change(lambda state: state.repeat_interleave(repeats, 0))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._change(lambda state: state[indices.to(state.device)])


def own_layers(cache: Cache, count: int, has_states: bool = False) -> list[Any]:
    """Give the cache `count` buffered layers, and one for states, with what it held in them."""
    layers: list[Any] = cache.layers
    if len(layers) == count + has_states and all(type(x) is BufferedLayer for x in layers[:count]):
        return layers
    own: list[Any] = [BufferedLayer() for _ in range(count)]
    if any(getattr(layer, "keys", None) is not None and layer.get_seq_length() for layer in layers):
        is_whole = all(type(layer) in (DynamicLayer, BufferedLayer) for layer in layers)
        if has_states or len(layers) != count or not is_whole:
            raise InputError(
                f"the cache must be empty, come from this model, or be a DynamicCache of {count} "
                "layers that hold all their tokens"
            )
        for new, old in zip(own, layers):
            new.hold(old.keys, old.values)
    layers[:] = own + [StateLayer()] * has_states
    return layers
