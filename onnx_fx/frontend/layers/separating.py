"""Make separate parameters of duplicates, and note how checkpoints from before then carry over."""

import re
from typing import NamedTuple

import onnx_ir as ir
from torch import Tensor

from onnx_fx.frontend.layers import Tree
from onnx_fx.frontend.layers.duplicates import find_duplicates, separate
from onnx_fx.frontend.layers.layout import Layout
from onnx_fx.runtime.migration import KeyChanges
from onnx_fx.runtime.separation import Separation, Source

_OF_A_LAYER = re.compile(r"[._](weight|bias|running_mean|running_var)$")


class Merged(NamedTuple):
    """What a tree was like while duplicates were one tensor, as up to release 0.2.1."""

    key_changes: KeyChanges
    shapes: dict[str, tuple[int, ...]]
    # By the ids of the file's tensors, and of their copies.
    layouts: dict[int, Layout]


def separate_duplicates(original: ir.Model, tree: Tree) -> Merged | None:
    """Edit the file's model, of which `tree` was made. None if it has nothing to separate."""
    if not (duplicates := find_duplicates(original)):
        return None
    layouts = {id(tensor): layout for tensor, layout in tree.held}
    parameters = dict(tree.root.named_parameters())
    trained = {number for number, layout in layouts.items() if layout.keys[0] in parameters}
    # Tables that never change, such as each block's rotary frequencies, may as well stay one.
    duplicates = [
        found
        for found in duplicates
        if id(found.stored.const_value) in trained or _OF_A_LAYER.search(found.name)
    ]
    if not duplicates:
        return None
    for number, tensor in separate(original, duplicates).items():
        layouts |= {number: layouts[id(tensor)]} if id(tensor) in layouts else {}
    shapes = {key: tuple(tensor.shape) for key, tensor in tree.root.state_dict().items()}
    return Merged(tree.key_changes, shapes, layouts)


def separation(merged: Merged, tree: Tree) -> Separation:
    """The way from the keys of the merged tree to those of this one."""
    sources: dict[str, Source | Tensor | None] = {}
    for tensor, new in tree.held:
        if (old := merged.layouts.get(id(tensor))) is None:
            continue
        shape = tuple(tensor.shape.numpy())[:: -1 if old.transposed else 1]
        turned = shape if old.transposed != new.transposed else None
        for index, key in enumerate(new.keys):
            is_alike = (old.gates, len(old.keys)) == (new.gates, len(new.keys))
            sources[key] = (old.keys[index], turned) if is_alike else None
    for key, value in tree.root.state_dict().items():
        if key not in sources:  # a counter of batches, or what was a constant
            sources[key] = (key, None) if key in merged.shapes else value.clone()
    known = {key: source for key, source in sources.items() if source is not None}
    return Separation(merged.key_changes, merged.shapes, known)
