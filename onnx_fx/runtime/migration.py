"""Keep the `state_dict`s and the paths of release 0.1.0 working where keys have changed since."""

import functools
from typing import NamedTuple

from torch import Tensor, nn

from onnx_fx.errors import InputError
from onnx_fx.pickles import pickled_as

_ALIASES = "_former_names"


@pickled_as("KeyChanges")
class KeyChanges(NamedTuple):
    # The present path of a layer or a tensor, by its former one.
    moved: dict[str, str]
    # The keys of parameters that were constants.
    added: tuple[str, ...]

    def present(self, path: str) -> str:
        """The path or key as it is now, given as it is now or as it was."""
        parts = path.split(".")
        for end in range(len(parts), 0, -1):
            if (former := ".".join(parts[:end])) in self.moved:
                return self.moved[former] + path.removeprefix(former)
        return path

    def migrate(self, module: nn.Module, state: dict[str, Tensor], prefix: str) -> None:
        """Bring the entries for `module`, whose keys start with `prefix`, up to date."""
        keys = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
        stale = [key for key in keys if self.present(key) != key]
        if stale and not module.state_dict().keys() >= set(keys):
            state.update({prefix + self.present(key): state.pop(prefix + key) for key in stale})
        # A checkpoint that has none of them was made while they had the file's values.
        if keys and set(keys).isdisjoint(self.added):
            own = module.state_dict() if self.added else {}
            state.update({prefix + key: own[key] for key in self.added if key in own})

    def keep_attributes(self, root: nn.Module) -> None:
        """Make `q_proj.merged_0` give `q_proj`, without a second entry in `named_modules`."""
        for former, path in self.moved.items():
            *parents, name = former.split(".")
            owner = functools.reduce(lambda m, part: getattr(m, part, None), parents, root)  # type: ignore[arg-type, return-value]
            member = functools.reduce(getattr, path.split("."), root)
            # `.to()` replaces a buffer, so a second reference to one would go stale.
            is_stable = isinstance(member, nn.Module | nn.Parameter)
            if is_stable and isinstance(owner, nn.Module) and not hasattr(owner, name):
                vars(owner)[name] = member
                vars(owner).setdefault(_ALIASES, {})[name] = path


def _refuse_assignment(owner: nn.Module, name: str, _: nn.Module) -> None:
    if name in vars(owner).get(_ALIASES, ()):
        path = vars(owner)[_ALIASES][name]
        raise InputError(f"{name!r} is a former name, and nothing would call it; replace {path!r}")


# The layers are torch's own classes, so only a global hook sees an assignment to one of them.
nn.modules.module.register_module_module_registration_hook(_refuse_assignment)
