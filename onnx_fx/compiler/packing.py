"""Arguments as flat lists of tensors and integers, which is what operators and kernels take.

The rest, such as a layer's class and settings, goes into a layout that can be hashed and printed.
Dynamo traces `pack`, and so guards on all that the layout holds.
"""

import importlib
from collections.abc import Iterator
from functools import cached_property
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


class FlatLayer:
    """An unpacked layer. A kernel needs only its tensors, so it is built at its first call."""

    def __init__(self, layout: Layout, tensors: list[Tensor]) -> None:
        self.layout, self.tensors = layout, tensors

    @cached_property
    def module(self) -> nn.Module:
        _, module, name, settings, slots = self.layout
        kind, given = getattr(importlib.import_module(module), name), iter(self.tensors)
        layer = kind.__new__(kind)
        nn.Module.__init__(layer)
        vars(layer).update(settings, training=False)
        vars(layer).update((slot, next(given) if is_there else None) for slot, is_there in slots)
        return layer

    def __call__(self, *args: Any) -> Any:
        return self.module.forward(*args)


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
        if isinstance(value, FlatLayer):
            self.tensors.extend(value.tensors)
            return value.layout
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
        held = [*layer._parameters.items(), *layer._buffers.items()]
        self.tensors.extend([tensor for _, tensor in held if tensor is not None])
        slots = [(name, tensor is not None) for name, tensor in held]
        return ("layer", kind.__module__, kind.__name__, tuple(settings), tuple(slots))


def flat(layer: nn.Module) -> FlatLayer:
    """For a stock layer."""
    packed = Packed(layer)
    return FlatLayer(packed.layout, packed.tensors)


def _unpack(layout: Layout, tensors: Iterator[Any], numbers: Iterator[Any]) -> Any:
    tag = layout[0]
    if tag == "tensor":
        return next(tensors)
    if tag == "layer":
        return FlatLayer(layout, [next(tensors) for _, is_there in layout[-1] if is_there])
    if tag in ("constant", "number"):
        return next(numbers) if tag == "number" else layout[1]
    items = [_unpack(part, tensors, numbers) for part in layout[1:]]
    return items if tag == "list" else tuple(items)


def unpack(layout: Layout, tensors: Any, numbers: Any) -> Any:
    return _unpack(layout, iter(tensors), iter(numbers))
