"""Blocks that differ only in their layers' sizes share a class, which takes those as arguments."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from onnx_fx.cli.codegen import Code
from onnx_fx.common.identifiers import Identifiers

Size = int | tuple[int, ...]

_TAKEN = ("Model", "None", "True", "False")


class Slot(NamedTuple):
    """A size in a constructor, with the name of the argument that it is."""

    name: str
    size: Size


def is_size(value: object) -> bool:
    return all(type(n) is int for n in (value if isinstance(value, tuple) else [value]))


def parameters(instances: Sequence[Sequence[Slot]]) -> tuple[list[Size | Code], list[list[Slot]]]:
    """What the shared class has in each slot, and the arguments that make each instance.

    Slots that have equal sizes in every instance are one parameter.
    """
    names, taken = dict[tuple[Size, ...], Code](), Identifiers(["nn", "np", "ops", "rt"])
    filled: list[Size | Code] = []
    for slots in zip(*instances):
        sizes = tuple(slot.size for slot in slots)
        if len(set(sizes)) > 1 and sizes not in names:
            names[sizes] = Code(taken.new(slots[0].name))
        filled.append(names.get(sizes, sizes[0]))
    arguments = [[Slot(n, sizes[i]) for sizes, n in names.items()] for i in range(len(instances))]
    return filled, arguments


def height(module: nn.Module) -> int:
    return 1 + max(map(height, module.children()), default=0)


def title(path: str) -> str:
    """A class's name, from the path of its first instance: `layers.0` is a Layer."""
    *_, parent, name = ["", *path.split(".")]
    if name.isdigit():
        stem = parent.rstrip("0123456789")
        name = stem[:-1] if stem.endswith("s") else f"{stem}_block"
    text = name.title().replace("_", "")
    return text if text[:1].isalpha() and text not in _TAKEN else f"Inner{text}"
