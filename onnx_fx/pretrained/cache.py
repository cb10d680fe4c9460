"""The layers that a decoder keeps in transformers' `DynamicCache`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional
from transformers.cache_utils import Cache, DynamicLayer

from onnx_fx.errors import InputError

_LEAST_ROOM = 64
# Rows that a window keeps beyond its size, so that a short `crop` needs no notice.
_SPARE_ROWS = 16


@dataclass(frozen=True)
class History:
    """The calls that filled a cache. It may go on past a `crop`."""

    mask: Tensor
    # Kept where the cache may have to be computed again, with another rotary table.
    ids: Tensor | None = None
    positions: Tensor | None = None
    is_long: bool = False

    def changed(self, change: Callable[[Tensor], Tensor]) -> "History":
        ids, positions = (x if x is None else change(x) for x in (self.ids, self.positions))
        return History(change(self.mask), ids, positions, self.is_long)


class BufferedLayer(DynamicLayer):
    """Keys and values as the first `lengths` rows of buffers, which have room for more.

    As in transformers' own layers, a tensor that was read, assigned or shared with a copy never
    changes: the buffers are copied before any such row is written.
    """

    # How many of the buffers' first rows someone else may see.
    shared = 0
    # The first layer's serves for all.
    history: History | None = None
    # With a sliding window: its size, and how many rows have left the front of the buffers.
    window: int | None = None
    dropped = 0
    # transformers sets this while it may take tokens back. Those before `settled` stay.
    record_past = False
    settled = 0

    def __init__(self, window: int | None = None) -> None:
        self.buffers: Sequence[Any] = (None, None)
        self.lengths: Sequence[int] = (0, 0)
        self.window, self.is_sliding = window, window is not None
        super().__init__()

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._put(0, self.keys)
        twin._put(1, self.values)
        return twin

    def _get(self, index: int) -> Tensor | None:
        buffer, self.shared = self.buffers[index], max(self.shared, self.lengths[index])
        return buffer if buffer is None or buffer.dim() < 4 else buffer[:, :, : self.lengths[index]]

    def _put(self, index: int, rows: Tensor | None) -> None:
        length = 0 if rows is None or rows.dim() < 4 else rows.size(2)
        if not length:
            self.history, self.dropped, self.settled = None, 0, 0
        elif self.history and (len(rows), length) != (len(self.history.mask), self.lengths[index]):  # type: ignore[arg-type]
            # Nothing tells which tokens are left, and after padding that is needed.
            self.history = None if self.history.mask.all() else History(self.history.mask[:0])
        self.buffers = [rows if i == index else x for i, x in enumerate(self.buffers)]
        self.lengths = [length if i == index else x for i, x in enumerate(self.lengths)]
        self.shared = max(self.shared, length)

    keys = property(lambda self: self._get(0), lambda self, rows: self._put(0, rows))  # type: ignore[assignment]
    values = property(lambda self: self._get(1), lambda self, rows: self._put(1, rows))  # type: ignore[assignment]

    def hold(self, keys: Tensor, values: Tensor) -> None:
        self.history = None
        self.keys, self.values, self.device, self.is_initialized = keys, values, keys.device, True

    def _move(self, first: int, room: int) -> None:
        """Copy the rows from `first` on into new buffers."""
        rows = [x[:, :, first:length] for x, length in zip(self.buffers, self.lengths)]
        self.buffers = [functional.pad(x, [0, 0, 0, room]).contiguous() for x in rows]
        self.lengths = [length - first for length in self.lengths]
        self.dropped, self.shared = self.dropped + first, 0

    def reserve(self, start: int, total: int) -> None:
        """Prepare to write tokens from `start` to `total`.

        There is then room for more, since a buffer that may be full costs another compile.
        """
        # Autograd may have saved a buffer, and an inference tensor cannot change outside its mode.
        is_recorded, first = torch.is_grad_enabled(), self.buffers[0]
        is_frozen = first.is_inference() and not torch.is_inference_mode_enabled()
        start, total = start - self.dropped, total - self.dropped
        if self.dropped and start < (self.window or 0):
            raise InputError(
                "the cache was cropped to tokens that its sliding window had dropped; call "
                "cache.activate_past_recording() before adding those that you may take back"
            )
        is_free = start >= self.shared and first.size(2) > total
        if not is_free or is_recorded or is_frozen or first.requires_grad:
            spare = max(_LEAST_ROOM, total // 2) if self.window is None else self._stride + 1
            self._move(0, total - self.lengths[0] + (0 if is_recorded else spare))

    @property
    def _stride(self) -> int:
        """How many rows a window drops at least, which keeps the copying to a few rows a token."""
        return max(_SPARE_ROWS, min(self.window or 0, self.lengths[0]) // 2)

    def slide(self, mask: Tensor) -> None:
        """Drop rows that the window has passed in each entry of the batch."""
        if self.window is None or self.lengths[0] < self.window + _SPARE_ROWS + self._stride:
            return
        count = int(mask[:, : self.settled if self.record_past else None].sum(1).min())
        if (passed := count - self.window - _SPARE_ROWS - self.dropped) >= self._stride:
            self._move(passed, self._stride + 1)

    def activate_past_recording(self, **_: Any) -> None:
        if not self.record_past:
            self.record_past, self.settled = True, self.get_seq_length()

    def get_seq_length(self) -> int:
        return self.dropped + self.lengths[0]

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            return super().crop(tokens_to_remove)
        self.settled = max(0, self.get_seq_length() + tokens_to_remove)
        self.dropped = min(self.dropped, self.settled)
        self.lengths = [self.settled - self.dropped] * 2
        return None

    def _change(self, change: Callable[[Tensor], Tensor]) -> None:
        if self.lengths[0]:
            self.buffers = [change(x) for x in self.buffers]
            self.history = self.history and self.history.changed(change)

    def reorder_cache(self, beam_idx: Tensor) -> None:  # type: ignore[override]
        self._change(lambda x: x.index_select(0, beam_idx.to(x.device)))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change(lambda x: x.repeat_interleave(repeats, 0))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._change(lambda x: x[indices].clone())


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


def own_layers(cache: Cache, windows: Sequence[int | None], has_states: bool = False) -> list[Any]:
    """Give the cache a buffered layer for each window, and one for states, with what it held."""
    layers: list[Any] = cache.layers
    count = len(windows)
    if len(layers) == count + has_states and all(
        type(layer) is BufferedLayer and layer.window == window
        for layer, window in zip(layers, windows)
    ):
        return layers
    own: list[Any] = [BufferedLayer(window) for window in windows]
    if any(getattr(layer, "keys", None) is not None and layer.get_seq_length() for layer in layers):
        kinds = DynamicLayer, BufferedLayer
        is_whole = all(type(x) in kinds and not getattr(x, "dropped", 0) for x in layers)
        if has_states or len(layers) != count or not is_whole:
            raise InputError(
                f"the cache must be empty, come from this model, or be a DynamicCache of {count} "
                "layers that hold all their tokens"
            )
        for new, old in zip(own, layers):
            new.hold(old.keys, old.values)
    if any(getattr(layer, "record_past", False) for layer in layers):
        for new in own:
            new.activate_past_recording()
    layers[:] = own + [StateLayer()] * has_states
    return layers
