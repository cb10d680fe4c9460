"""Load the `state_dict`s of earlier releases where keys have changed since."""

from typing import NamedTuple

from torch import Tensor, nn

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

    def present(self, path: str) -> str:
        """The path or key as it is now, given as it is now or as it was."""
        parts = path.split(".")
        for end in range(len(parts), 0, -1):
            if (former := ".".join(parts[:end])) in self.moved:
                return self.moved[former] + path.removeprefix(former)
        return path

    def migrate(self, module: nn.Module, state: dict[str, Tensor], prefix: str) -> None:
        """Bring the entries for `module`, whose keys start with `prefix`, up to date."""
        if not any(self):
            return
        own = module.state_dict().keys()
        keys = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
        if not own >= set(keys):
            stale = [key for key in keys if self.present(key) != key]
            state.update({prefix + self.present(key): state.pop(prefix + key) for key in stale})
        # Only a whole checkpoint is completed. A part, such as an adapter, leaves the rest alone.
        missing = {key for key in own if prefix + key not in state}
        if keys and missing in ({*self.added, *self.added_later}, {*self.added_later}):
            for key, source in self.sources.items():
                if key in missing:
                    value = state[prefix + source] if isinstance(source, str) else source
                    state[prefix + key] = value.clone()  # `assign=True` takes the tensor itself
