"""Constants as source: short ones in place, and long ones in a file beside it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnx_fx.cli.codegen import Code, CodeGenerator
from onnx_fx.common.identifiers import Identifiers
from onnx_fx.runtime.strings import Strings

_MAX_LITERAL_ITEMS = 4


class Literals:
    """`stored` is what goes into the file."""

    def __init__(self, codegen: CodeGenerator) -> None:
        self.stored: dict[str, Any] = {}
        self._codegen, self._names = codegen, Identifiers()
        self._keys: dict[Any, str] = {}  # by content, so that equal blocks get equal source

    def _stored(self, name: str, value: Any) -> Code:
        content: Any = repr(value)
        if isinstance(value, Tensor):
            content = (
                value.dtype,
                value.shape,
                value.reshape(-1).view(torch.uint8).numpy().tobytes(),
            )
        if content not in self._keys:
            self._keys[content] = self._names.new(name)
            self.stored[self._keys[content]] = value
        return Code(f"CONSTANTS[{self._keys[content]!a}]")

    def of(self, name: str, value: Any) -> Any:
        """The value in a form that the codegen takes."""
        spell = self._codegen.value
        if isinstance(value, Tensor):
            if value.numel() > _MAX_LITERAL_ITEMS or value.is_complex():
                return self._stored(name, value)
            if not value.numel():
                return Code(f"torch.empty({list(value.shape)}, dtype={value.dtype})")
            return Code(f"torch.tensor({spell(value.tolist())}, dtype={value.dtype})")
        if isinstance(value, np.ndarray):
            self._codegen.imports.add("numpy as np")
            items = spell(self.of(name, np.asarray(value).ravel().tolist()))
            text = f"np.array({items}, {value.dtype.str!a}).reshape({list(value.shape)})"
            return Code(f"rt.hidden({text})" if isinstance(value, Strings) else text)
        if isinstance(value, frozenset):
            return Code(f"frozenset({spell(self.of(name, sorted(value)))})")
        if type(value) in (list, tuple, dict):
            parts = [*value, *value.values()] if isinstance(value, dict) else value
            if len(value) > _MAX_LITERAL_ITEMS and set(map(type, parts)) <= {str, int, float}:
                return self._stored(name, value)
            if isinstance(value, dict):
                return {key: self.of(str(key), item) for key, item in value.items()}
            return type(value)(self.of(name, item) for item in value)
        return value
