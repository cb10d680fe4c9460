"""Load the `state_dict`s of releases in which equal parameters were one tensor."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from onnx_fx.pickles import pickled_as
from onnx_fx.runtime.migration import KeyChanges

# A key of the merged module, and the shape of a matrix that it held the other way round.
Source = tuple[str, tuple[int, ...] | None]


@pickled_as("Separation")
class Separation(NamedTuple):
    """Takes the place of `KeyChanges` in a module whose duplicates were separated."""

    # These two describe the module as it is with its duplicates merged.
    key_changes: KeyChanges
    shapes: dict[str, tuple[int, ...]]
    # For each present key, where the merged module had its value, or else the file's value.
    sources: dict[str, Source | Tensor]

    def migrate(self, module: nn.Module, state: dict[str, Tensor], prefix: str) -> None:
        """Replace a whole checkpoint of the merged module by one of `module`."""
        own = module.state_dict()
        given = {key.removeprefix(prefix): x for key, x in state.items() if key.startswith(prefix)}
        if given.keys() >= own.keys():
            return
        empties = {key: torch.empty(shape, device="meta") for key, shape in self.shapes.items()}
        merged: Any = SimpleNamespace(state_dict=lambda: empties)
        former = dict(given)
        self.key_changes.migrate(merged, former, "")
        if former.keys() != empties.keys():
            return
        for key in given:
            del state[prefix + key]
        for key, source in self.sources.items():
            if isinstance(source, Tensor):
                state[prefix + key] = source.clone()
            else:
                value = former[source[0]]
                value = value if source[1] is None else value.reshape(source[1]).t()
                fits = key in own and value.numel() == own[key].numel()
                value = value.reshape(own[key].shape) if fits else value
                # `assign=True` takes the tensor itself.
                state[prefix + key] = value.clone(memory_format=torch.contiguous_format)
