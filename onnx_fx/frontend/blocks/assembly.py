"""Put the blocks into the module tree, each with the constants and the bodies that it uses."""

import functools
import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, fx, nn

from onnx_fx.common.identifiers import Identifiers
from onnx_fx.frontend.blocks.activations import as_activation
from onnx_fx.frontend.layers.naming import Path
from onnx_fx.runtime.block import ROOT, Block, BlockList
from onnx_fx.runtime.constants import Constants, ExactConstants
from onnx_fx.runtime.containers import Container, ContainerList
from onnx_fx.runtime.control import If, Loop
from onnx_fx.runtime.module import OnnxModule
from onnx_fx.runtime.signature import ANCHORS

_HOLDERS = {"_constants": Constants, "_exact": ExactConstants}


def _are_equal(a: Any, b: Any) -> bool:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)) or a.dtype != b.dtype:
        return a is b
    return a.shape == b.shape and a.reshape(-1).view(torch.uint8).equal(
        b.reshape(-1).view(torch.uint8)
    )


class Members:
    """Says how a block reaches each attribute of the flat module.

    Weights and layers stay where their keys put them. Constants and control flow have no keys, so
    they move to the block that uses them.
    """

    def __init__(self, root: OnnxModule) -> None:
        self._root = root
        self.constants: dict[tuple[Path, str], dict[str, Any]] = defaultdict(dict)
        self.control: dict[Path, dict[str, str]] = defaultdict(dict)
        self.need_root: set[Path] = set()
        self.used_by_root: set[str] = set()

    def relative(self, block: Path, path: Path) -> str:
        if path[: len(block)] == block and path != block:
            return ".".join(path[len(block) :])
        self.need_root.add(block)
        return ".".join((ROOT, *path))

    def reach(self, block: Path, target: str) -> str:
        """The target, as the graph of the block at this path spells it."""
        path = tuple(target.split("."))
        if not block:
            self.used_by_root.add(target)
            return target
        member = functools.reduce(getattr, path, self._root)
        if path[0] in _HOLDERS:
            held = self.constants[block, path[0]]
            stem = re.sub(r"_\d+$", "", path[1])
            same = (
                n for n, value in held.items() if n.startswith(stem) and _are_equal(value, member)
            )
            name = next(same, None) or Identifiers([*held, *dir(nn.Module)]).new(stem)
            held.setdefault(name, member)
            return f"{path[0]}.{name}"
        if isinstance(member, If | Loop):
            moved, kind = self.control[block], "branch" if isinstance(member, If) else "loop"
            siblings = dir(_descend(self._root, block))
            name = Identifiers([*moved, *siblings]).new(f"onnx_{kind}")
            moved[name] = target
            return name
        return self.relative(block, path)


def _descend(root: nn.Module, path: Path) -> nn.Module:
    """The module at the path. Containers are made for what is missing."""
    module = root
    for part in path:
        if part not in module._modules:
            module._modules[part] = Container()
        module = module._modules[part]  # type: ignore[assignment]
    return module


def _sort_children(module: nn.Module, called: list[str]) -> None:
    """Put children without keys where they are called. The others keep the keys' order."""
    rank = {name: index for index, name in enumerate(dict.fromkeys(called))}
    names = [name for name, child in module._modules.items() if child and child.state_dict()]
    for name in sorted(module._modules.keys() - names, key=lambda n: (rank.get(n, len(rank)), n)):
        earlier = [
            i for i, other in enumerate(names) if rank.get(other, 0) <= rank.get(name, len(rank))
        ]
        names.insert(earlier[-1] + 1 if earlier else 0, name)
    module._modules = {name: module._modules[name] for name in names}


def _called(graphs: list[fx.Graph]) -> list[Path]:
    nodes = [node for graph in graphs for node in graph.nodes if node.op == "call_module"]
    return [tuple(str(node.target).split(".")) for node in nodes]


def _make_lists(module: nn.Module) -> None:
    """Make a list of each container below the module whose children are now 0, 1, 2 and so on."""
    for child in module.children():
        if isinstance(child, Container):
            numbers = [str(number) for number in range(len(child._modules))]
            is_list = set(numbers) == set(child._modules) and not (
                child._parameters or child._buffers
            )
            child.__class__ = ContainerList if is_list else Container
            child._modules = (
                {name: child._modules[name] for name in numbers} if is_list else child._modules
            )
            _make_lists(child)


def _block(root: OnnxModule, path: Path, graphs: list[fx.Graph], members: Members) -> nn.Module:
    owned = _descend(root, path)
    for name, kind in _HOLDERS.items():
        for key, value in members.constants.get((path, name), {}).items():
            holder = owned._modules.setdefault(name, kind())
            assert holder is not None
            if isinstance(value, Tensor):
                holder.register_buffer(key, value.clone(), persistent=False)
            else:
                setattr(holder, key, value)
    for name, target in members.control.get(path, {}).items():
        owned._modules[name] = root._modules.pop(target)
    is_empty = not (owned._modules or owned._parameters or owned._buffers)
    if is_empty and len(graphs) == 1 and (activation := as_activation(graphs[0])) is not None:
        return activation
    _sort_children(owned, [called[0] for called in _called(graphs)])
    _make_lists(owned)
    block = (BlockList if any(map(str.isdigit, owned._modules)) else Block)(graphs, owned)
    prefix = ".".join((*path, ""))
    fixed = [key.removeprefix(prefix) for key in root._fixed_buffers if key.startswith(prefix)]
    vars(block).update({"_fixed_buffers": tuple(fixed)} if fixed else {})
    vars(block).update({ROOT: root} if path in members.need_root else {})
    return block


def install(root: OnnxModule, graphs: dict[Path, list[fx.Graph]], members: Members) -> None:
    """`graphs` has the forms of each block, in the order of their first calls."""
    for path in graphs:
        _descend(root, path)
    for path in sorted(graphs, key=len, reverse=True):
        _descend(root, path[:-1])._modules[path[-1]] = _block(root, path, graphs[path], members)
    _make_lists(root)
    # The checks of a call read the module's dtypes from the root's anchors.
    kept = members.used_by_root | {f"_constants.{name}" for name in ANCHORS.values()}
    for holder in filter(root._modules.__contains__, _HOLDERS):
        for name in list(root.get_submodule(holder)._buffers):
            if f"{holder}.{name}" not in kept:
                delattr(root.get_submodule(holder), name)
    root.eval()
