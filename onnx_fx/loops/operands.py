"""Arguments as flat lists of tensors and integers, which is what operators and kernels take.

The rest, such as a layer's class and settings, goes into a layout that can be hashed and printed.
Dynamo traces `Packed`, and so guards on all that the layout holds.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from onnx_fx.loops.layers import parts_of

Layout = tuple[Any, ...]

UNKNOWN_LAYER = "a layer has hooks, is patched or training, or is not one that programs know"


class Stacked(NamedTuple):
    """A sequence whose elements share a shape."""

    rows: Tensor


class Ragged(NamedTuple):
    """A sequence whose elements differ in shape."""

    elements: Tensor  # all of them flattened, in order
    table: Tensor  # a row for each: where it starts, and its sizes
    sizes: tuple[Any, ...]  # those that all share, and None for the others


def _fixed(setting: Any) -> Any:
    """With `dynamic=True`, dynamo makes a layer's numbers symbolic."""
    if isinstance(setting, (tuple, list)):
        return tuple([_fixed(item) for item in setting])  # noqa: C409 (dynamo traces this)
    if isinstance(setting, (int, float)) and torch.compiler.is_dynamo_compiling():
        return torch.fx.experimental.symbolic_shapes.guard_scalar(setting)
    return setting


class FlatLayer:
    """An unpacked layer. A kernel needs only its tensors, so it is built at its first call."""

    def __init__(self, layout: Layout, tensors: list[Tensor]) -> None:
        self.layout, self.tensors = layout, tensors

    @cached_property
    def module(self) -> nn.Module:
        return _built(self.layout, iter(self.tensors))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.forward(*args, **kwargs)


def _built(layout: Layout, tensors: Iterator[Tensor]) -> nn.Module:
    _, _, kind, settings, slots, children = layout
    layer = kind.__new__(kind)
    nn.Module.__init__(layer)
    vars(layer).update({"training": False, **dict(settings)})
    vars(layer).update((slot, next(tensors) if is_there else None) for slot, is_there in slots)
    layer._modules.update((name, _built(child, tensors)) for name, child in children)
    return layer


class Packed:
    def __init__(self, values: Any) -> None:
        self.tensors: list[Tensor] = []
        self.numbers: list[int] = []
        self.obstacle = ""  # why something could not be packed
        self.layout = self._pack(values)

    def _pack(self, value: Any) -> Layout:
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return ("tensor",)
        if isinstance(value, FlatLayer):
            self.tensors.extend(value.tensors)
            return value.layout
        if isinstance(value, (bool, torch.SymBool)):
            return self._pack_condition(value)
        if isinstance(value, (int, torch.SymInt)):
            self.numbers.append(value)  # type: ignore[arg-type]
            return ("number",)
        if value is None or isinstance(value, (float, torch.dtype, torch.device)):
            return ("constant", value)
        if isinstance(value, (Stacked, Ragged)):
            return ("stacked" if isinstance(value, Stacked) else "ragged", *map(self._pack, value))
        if isinstance(value, (list, tuple)):
            return ("list" if isinstance(value, list) else "tuple", *map(self._pack, value))
        if isinstance(value, nn.Module):
            return self._pack_layer(value)
        self.obstacle = "it is given strings or maps"
        return ("constant", None)

    def _pack_condition(self, value: Any) -> Layout:
        return ("constant", True if value else False)  # noqa: SIM210 (dynamo keeps bool symbolic)

    def _pack_layer(self, layer: nn.Module) -> Layout:
        parts = parts_of(layer)
        if parts is None:
            self.obstacle = UNKNOWN_LAYER
            return ("constant", None)
        first = len(self.tensors)
        self.tensors.extend([tensor for _, tensor in parts.tensors if tensor is not None])
        slots = [(name, tensor is not None) for name, tensor in parts.tensors]
        settings = [(name, _fixed(setting)) for name, setting in parts.settings]
        children = [(name, self._pack(child)) for name, child in parts.children]
        count = len(self.tensors) - first
        return ("layer", count, parts.kind, tuple(settings), tuple(slots), tuple(children))


def count_tensors(layout: Layout) -> int:
    if layout[0] in ("tensor", "layer"):
        return 1 if layout[0] == "tensor" else layout[1]  # type: ignore[no-any-return]
    return 0 if layout[0] == "constant" else sum(map(count_tensors, layout[1:]))


def draws(layout: Any) -> bool:
    """Whether it holds a Dropout layer in training mode."""
    return type(layout) is tuple and (layout == ("training", True) or any(map(draws, layout)))


def _unpack(layout: Layout, tensors: Iterator[Any], numbers: Iterator[Any]) -> Any:
    tag = layout[0]
    if tag == "tensor":
        return next(tensors)
    if tag == "layer":
        return FlatLayer(layout, [next(tensors) for _ in range(layout[1])])
    if tag in ("constant", "number"):
        return next(numbers) if tag == "number" else layout[1]
    items = [_unpack(part, tensors, numbers) for part in layout[1:]]
    if tag in ("stacked", "ragged"):
        return Stacked(*items) if tag == "stacked" else Ragged(*items)
    return items if tag == "list" else tuple(items)


def unpack(layout: Layout, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
    return _unpack(layout, iter(tensors), iter(numbers))


def in_tensors(value: Any) -> Any:
    """A list of real tensors in a form whose layout is the same for any length."""
    if not isinstance(value, list) or not all(isinstance(x, Tensor) for x in value):
        return value
    if len({(x.dim(), x.dtype, x.device) for x in value}) != 1:
        return value
    if len({x.shape for x in value}) == 1:
        return Stacked(torch.stack(value))
    starts = itertools.accumulate([x.numel() for x in value], initial=0)
    table = torch.tensor(
        [[start, *x.shape] for start, x in zip(starts, value)], device=value[0].device
    )
    sizes = [sizes[0] if len({*sizes}) == 1 else None for sizes in zip(*(x.shape for x in value))]
    return Ragged(torch.cat([x.flatten() for x in value]), table, tuple(sizes))


def as_list(value: Any) -> Any:
    """A sequence of real tensors as a list of its own elements. Anything else stays as it is."""
    if isinstance(value, Stacked):
        return list(torch.ops.aten.unbind_copy(value.rows))
    if not isinstance(value, Ragged):
        return value
    rows = value.table.tolist()
    parts = torch.ops.aten.split_with_sizes_copy(
        value.elements, [torch.Size(r[1:]).numel() for r in rows]
    )
    return [part if len(row) == 2 else part.view(row[1:]) for part, row in zip(parts, rows)]
