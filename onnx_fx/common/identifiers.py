"""Names from a model file as Python identifiers.

fx pastes names into source unescaped, so nothing from a file reaches it except through here.
"""

import builtins
import keyword
import re
from collections.abc import Iterable

# What generated code refers to, beside keywords and builtins.
_RESERVED = frozenset(
    [*keyword.kwlist, *dir(builtins), "self", "torch", "operator", "math", "typing", "numpy"]
    + ["inf", "nan", "device", "pytree", "fx_pytree"]
)
_MAX_LENGTH = 64


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def name_of_member(path: str) -> str:
    """A name for the attribute at a dotted path, or for its result: `fc1`, `blocks_0`."""
    *parents, name = path.split(".")
    return f"{parents[-1] if parents else 'layer'}_{name}" if name.isdigit() else name


def _last_words(text: str) -> str:
    tail = text[-_MAX_LENGTH:]
    return text if tail == text else tail.partition("_")[2] or tail


class Identifiers:
    """Hands out lower-case ASCII identifiers, each once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(_RESERVED).union(taken)
        self._last_suffix: dict[str, int] = {}

    def new(self, name: str | None) -> str:
        text = snake_case((name or "").removesuffix("_output_0")[-2 * _MAX_LENGTH :])
        base = _last_words(re.sub(r"[^a-z0-9]+", "_", text)).strip("_") or "value"
        if base[0].isdigit() or base.startswith("onnx_fx"):
            base = f"v_{base}"
        candidate = base
        while candidate in self._taken:
            self._last_suffix[base] = self._last_suffix.get(base, 0) + 1
            candidate = f"{base}_{self._last_suffix[base]}"
        self._taken.add(candidate)
        return candidate
