"""Values and calls as Python source. Text from a model only ever becomes an escaped literal."""

import keyword
import math
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from onnx_fx.errors import UnsupportedError
from onnx_fx.identifiers import Identifiers
from onnx_fx.pickles import name_of, torch_path
from onnx_fx.runtime.torchscript.syntax import SYNTAX

_LINE_LENGTH = 100


class Code(str):
    """Source that is already spelled."""


def is_name(text: str) -> bool:
    """Whether the text can follow a dot. In a class, Python would mangle `__name`."""
    is_plain = text.isascii() and text.isidentifier() and not keyword.iskeyword(text)
    return is_plain and not text.startswith("__")


def path_to(owner: nn.Module, path: str) -> Code:
    """The expression for an attribute of `self`, which is `owner`."""
    text, holder = "self", owner
    for part in filter(None, path.split(".")):
        if isinstance(holder, nn.ModuleList):
            text = f"{text}[{int(part)}]"
        else:
            text = f"{text}.{part}" if is_name(part) else f"getattr({text}, {part!a})"
        holder = getattr(holder, part)
    return Code(text)


def wrapped(start: str, items: Sequence[str], end: str, indent: str) -> str:
    """A bracketed list on one line if it fits, or else with an item on each."""
    line = f"{indent}{start}{', '.join(items)}{end}"
    if len(line) <= _LINE_LENGTH or not items:
        return line
    return "\n".join([indent + start, *(f"{indent}    {item}," for item in items), indent + end])


class CodeGenerator:
    """Remembers the functions that it has named, for the top of the file."""

    def __init__(self) -> None:
        self.imports: set[str] = set()
        self.operators: dict[str, str] = {}  # from the stable name to the short one
        self._short_names = Identifiers()

    def function(self, function: Any) -> str:
        if stable := name_of(function):
            if stable not in self.operators:
                self.operators[stable] = self._short_names.new(function.__name__)
            return f"ops.{self.operators[stable]}"
        name = getattr(function, "__name__", "")
        if getattr(torch.nn.functional, name, None) is function:
            return f"nn.functional.{name}"
        if path := torch_path(function):
            return path
        home = getattr(function, "__module__", None) or ""
        if home == "__main__" or getattr(sys.modules.get(home), name, None) is not function:
            raise UnsupportedError(
                f"source cannot refer to {name or function!r}; define it at the top of a module"
            )
        if home == "builtins":
            return name
        home = operator.__name__ if home == "_operator" else home
        self.imports.add(home)
        return f"{home}.{name}"

    def value(self, value: Any) -> str:
        if isinstance(value, Code):
            return value
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        if (
            value is None
            or value is ...
            or isinstance(value, int | float | str | bytes | torch.dtype)
        ):
            return ascii(value)
        if isinstance(value, dict):
            items = (f"{self.value(key)}: {self.value(item)}" for key, item in value.items())
            return f"{{{', '.join(items)}}}"
        if isinstance(value, list | tuple):
            text = ", ".join(map(self.value, value))
            return f"[{text}]" if isinstance(value, list) else f"({text}{',' * (len(value) == 1)})"
        if isinstance(value, slice):
            return f"slice{self.value((value.start, value.stop, value.step))}"
        if callable(value):
            return self.function(value)
        raise UnsupportedError(f"a constant of the type {type(value).__name__} has no source")

    def arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
        named = [
            f"{key}={self.value(value)}" if is_name(key) else f"**{self.value({key: value})}"
            for key, value in kwargs.items()
        ]
        return [*map(self.value, args), *named]

    def _index(self, index: Any) -> str:
        if isinstance(index, tuple) and len(index) > 1:
            return ", ".join(map(self._index, index))
        if not isinstance(index, slice):
            return self.value(index)
        parts = ["" if n is None else self.value(n) for n in (index.start, index.stop, index.step)]
        return ":".join(parts if parts[2] else parts[:2])

    def call(
        self, owner: nn.Module, node: fx.Node, refer: Callable[[fx.Node], Code]
    ) -> tuple[str, list[str] | None]:
        """What is called and its arguments, or else the whole expression and None."""
        args, kwargs = fx.map_arg((node.args, node.kwargs), refer)
        if node.op == "call_module":
            return path_to(owner, str(node.target)), self.arguments(args, kwargs)
        if node.op == "call_method":
            method = "" if node.target == "__call__" else f".{node.target}"
            return f"{self.value(args[0])}{method}", self.arguments(args[1:], kwargs)
        if node.target is operator.getitem:
            return f"{self.value(args[0])}[{self._index(args[1])}]", None
        if node.target is getattr and len(args) == 2 and is_name(str(args[1])):
            return f"{self.value(args[0])}.{args[1]}", None
        if node.target in SYNTAX and getattr(node.target, "__module__", "") == "_operator":
            operands = [f"({x})" if x[0] == "-" else x for x in map(self.value, args)]
            return SYNTAX[node.target].format(*operands), None
        return self.function(node.target), self.arguments(args, kwargs)
