"""Arguments as flat lists of tensors and integers, which is what operators and kernels take.

The rest, such as a layer's class and settings, goes into a layout that can be hashed and printed.
Dynamo traces `pack`, and so guards on all that the layout holds.
"""

import importlib
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_scalar

from onnx_fx.compiler.purity import is_stock

Layout = tuple[Any, ...]


def _fixed(setting: Any) -> Any:
    """With `dynamic=True`, dynamo makes a layer's floats symbolic."""
    if isinstance(setting, tuple):
        return tuple([_fixed(item) for item in setting])  # noqa: C409 (dynamo traces this)
    return guard_scalar(setting) if isinstance(setting, float) else setting


class Packed:
    def __init__(self, values: Any) -> None:
        self.tensors: list[Tensor] = []
        self.numbers: list[int] = []
        self.is_whole = True  # nothing was met that cannot be packed
        self.layout = self._pack(values)

    def _pack(self, value: Any) -> Layout:
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return ("tensor",)
        if isinstance(value, (bool, torch.SymBool)):
            return ("constant", True if value else False)  # noqa: SIM210 (dynamo keeps bool symbolic)
        if isinstance(value, (int, torch.SymInt)):
            self.numbers.append(value)  # type: ignore[arg-type]
            return ("number",)
        if value is None or isinstance(value, (float, torch.dtype, torch.device)):
            return ("constant", value)
        if isinstance(value, (list, tuple)):
            return ("list" if isinstance(value, list) else "tuple", *map(self._pack, value))
        if isinstance(value, nn.Module) and is_stock(value):
            return self._pack_layer(value)
        self.is_whole = False
        return ("constant", None)

    def _pack_layer(self, layer: Any) -> Layout:
        kind = type(layer)
        constants = getattr(kind, "__constants__", ())
        settings = [(name, _fixed(getattr(layer, name))) for name in constants]
        names = [*layer._parameters, *layer._buffers]
        tensors = [(name, self._pack(getattr(layer, name))) for name in names]
        return ("layer", kind.__module__, kind.__name__, tuple(settings), tuple(tensors))


@cache
def _blank_layer(module: str, name: str) -> tuple[Any, dict[str, Any]]:
    return getattr(importlib.import_module(module), name), vars(nn.Module().eval())


def _unpack(layout: Layout, tensors: Iterator[Any], numbers: Iterator[Any]) -> Any:
    tag, *parts = layout
    if tag == "constant":
        return parts[0]
    if tag in ("tensor", "number"):
        return next(tensors if tag == "tensor" else numbers)
    if tag != "layer":
        items = [_unpack(part, tensors, numbers) for part in parts]
        return items if tag == "list" else tuple(items)
    kind, blank = _blank_layer(*parts[:2])
    layer = kind.__new__(kind)
    vars(layer).update(blank)
    vars(layer).update(parts[2])
    layer._buffers = {name: _unpack(part, tensors, numbers) for name, part in parts[3]}
    layer._parameters = {}
    return layer


def unpack(layout: Layout, tensors: Any, numbers: Any) -> Any:
    return _unpack(layout, iter(tensors), iter(numbers))
