"""Values and paths as Python source. Text from a model only ever becomes an escaped literal."""

import itertools
import keyword
import math
import operator
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from onnx_fx.common.identifiers import Identifiers
from onnx_fx.errors import UnsupportedError
from onnx_fx.pickles import name_of, torch_path
from onnx_fx.runtime.block import BlockList

LINE_LENGTH = 100


class Code(str):
    """Source that is already spelled."""


class Bracketed(str):
    """The source of a list or a tuple, which a long line may break between its items."""

    items: list[str]


def is_name(text: str) -> bool:
    """Whether the text can follow a dot. In a class, Python would mangle `__name`."""
    is_plain = text.isascii() and text.isidentifier() and not keyword.iskeyword(text)
    return is_plain and not text.startswith("__")


def is_sequential(module: nn.Module) -> bool:
    """Whether the module is a block that does nothing but call its numbered children in turn."""
    if (
        not isinstance(module, BlockList)
        or module._other_forms
        or module._parameters
        or module._buffers
    ):
        return False
    nodes, names = list(module.graph.nodes), list(module._modules)
    is_chain = all(
        node.args == (before,) and not node.kwargs for before, node in itertools.pairwise(nodes)
    )
    is_numbered = all(map(str.isdigit, names)) and names == sorted(names, key=int)
    is_dense = is_numbered and int(names[-1]) < 4 * len(names) + 4
    return is_chain and is_dense and [node.target for node in nodes[1:-1]] == names


def path_to(owner: nn.Module, path: str) -> Code:
    """The expression for an attribute of `self`, which is `owner`."""
    text, holder = "self", owner
    for part in filter(None, path.split(".")):
        if isinstance(holder, nn.ModuleList) or is_sequential(holder):
            text = f"{text}[{int(part)}]"
        else:
            text = f"{text}.{part}" if is_name(part) else f"getattr({text}, {part!a})"
        holder = getattr(holder, part)
    return Code(text)


def wrapped(
    start: str, items: Sequence[str], end: str, indent: str, limit: int = LINE_LENGTH
) -> str:
    """A bracketed list on one line if it is no longer than `limit`, or else filled over several."""
    line = f"{indent}{start}{', '.join(items)}{end}"
    if len(line.rpartition("\n")[2]) <= limit or not items:
        return line
    lines = [indent + start]
    for index, item in enumerate(items):
        if isinstance(item, Bracketed) and len(f"{indent}    {item},") > LINE_LENGTH:
            lines.append(wrapped(item[0], item.items, f"{item[-1]},", f"{indent}    "))
        elif index and len(f"{lines[-1]} {item},") <= LINE_LENGTH:
            lines[-1] += f" {item},"
        else:
            lines.append(f"{indent}    {item},")
    return "\n".join([*lines, indent + end])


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
            text = ", ".join(parts := list(map(self.value, value)))
            whole = Bracketed(
                f"[{text}]" if isinstance(value, list) else f"({text}{',' * (len(value) == 1)})"
            )
            whole.items = parts
            return whole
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
