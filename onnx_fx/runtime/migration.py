"""Load the `state_dict`s of earlier releases where keys have changed since."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from onnx_fx.ops.quantisation.linear import dequantize_linear
from onnx_fx.pickles import pickled_as


@pickled_as("KeyChanges")
class KeyChanges(NamedTuple):
    # The present path of a layer or a tensor, by its path in any earlier release.
    moved: dict[str, str]
    # The keys that 0.2.0 added.
    added: tuple[str, ...]
    # The keys that 0.3.0 added.
    added_later: tuple[str, ...] = ()
    # What an added key had before: the file's value, or that of the key whose tensor it shared.
    # Pickles of 0.2 lack this, so they report such a key as missing.
    sources: dict[str, Tensor | str] = {}  # noqa: RUF012
    # The keys of a quantised model that 0.2.1 held as the file does: its shape there, whether the
    # module now has it transposed, and the fields of its `Grid` if the file has integers.
    converted: dict[str, tuple[Any, ...]] = {}  # noqa: RUF012
    # Small tensors of a quantised model. Before 0.3.0, those that no gradient reached had no key.
    optional: tuple[str, ...] = ()
    # The former keys of scales that are constants now.
    dropped: tuple[str, ...] = ()

    def present(self, path: str) -> str:
        """The path or key as it is now, given as it is now or as it was."""
        parts = path.split(".")
        for end in range(len(parts), 0, -1):
            if (former := ".".join(parts[:end])) in self.moved:
                return self.moved[former] + path.removeprefix(former)
        return path

    def then(self, moved: dict[str, str]) -> "KeyChanges":
        """These changes, followed by more moves."""
        moved = {former: key for former, key in moved.items() if former != key}
        return self._replace(
            moved={former: moved.get(path, path) for former, path in self.moved.items()} | moved,
            added=tuple(moved.get(key, key) for key in self.added),
        )

    def _converted(self, key: str, value: Tensor, own: Tensor, is_stale: bool) -> Tensor:
        """The value as the module holds it, if it is in the file's form."""
        shape, transposed, grid = self.converted[key]
        are_levels = bool(grid) and not value.is_floating_point()
        if value.shape != shape or not (are_levels or is_stale or value.shape != own.shape):
            return value
        if are_levels:
            scale, zero_point = (torch.tensor(items, device=value.device) for items in grid[:2])
            value = dequantize_linear(value, scale, zero_point, torch.float32, grid[2])
        value = value.t() if transposed else value
        return value.reshape(own.shape).contiguous() if value.numel() == own.numel() else value

    def migrate(self, module: nn.Module, state: dict[str, Tensor], prefix: str) -> None:
        """Bring the entries for `module`, whose keys start with `prefix`, up to date."""
        if not any(self):
            return
        own = module.state_dict()
        keys = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
        stale = {}
        if not own.keys() >= set(keys):
            stale = {self.present(key): key for key in keys if self.present(key) != key}
            stale = {key: old for key, old in stale.items() if key in own or key in self.dropped}
            state.update({prefix + key: state.pop(prefix + old) for key, old in stale.items()})
        for key in self.dropped:
            state.pop(prefix + key, None)
        for key in filter(own.__contains__, self.converted):
            if (value := state.get(prefix + key)) is not None:
                state[prefix + key] = self._converted(key, value, own[key], key in stale)
        # Only a whole checkpoint is completed. A part, such as an adapter, leaves the rest alone.
        missing = {key for key in own if prefix + key not in state}
        missing = {key for key in missing if not key.endswith((".residual", ".bias_residual"))}
        is_recent = not (self.converted.keys() & self.moved.values()).isdisjoint(keys)
        open_keys = set() if is_recent else set(self.optional)
        lacked = {*self.added, *self.added_later} - open_keys, {*self.added_later} - open_keys
        if keys and missing - open_keys in lacked:
            for key, source in self.sources.items():
                if key in missing:
                    value = state[prefix + source] if isinstance(source, str) else source
                    state[prefix + key] = value.clone()  # `assign=True` takes the tensor itself
