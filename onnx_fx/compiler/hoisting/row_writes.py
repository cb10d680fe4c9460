"""Write into a carried buffer in place, where each step would otherwise copy all of it."""

from typing import Any

import torch
from torch import Tensor, fx

from onnx_fx.ops import indexing, scattering, sizes

_VIEWS = (torch.select, torch.ops.aten.slice.Tensor, indexing.slice_)
# Their results share no memory with the buffer, and their gradients do not read it.
_SAFE_READERS = (indexing.gather, indexing.gather_nd, sizes.shape, "size")


def write_rows(data: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    return data.index_put_(list(indices.unbind(-1)), updates, reduction == "add")


def _is_write(node: Any) -> bool:
    if not isinstance(node, fx.Node) or node.target is not scattering.scatter_nd:
        return False
    return node.kwargs.get("reduction", "none") in ("none", "add")


def _readers(state: fx.Node, update: Any) -> list[fx.Node] | None:
    """Who reads the buffer, if writes alone make `update` of it, and none could be seen early."""
    readers: list[fx.Node] = []
    version, write = update, next(iter(reversed(state.graph.nodes)))
    while version is state or _is_write(version):
        for user in version.users:
            uses: list[fx.Node] = []
            fx.map_arg((user.args, user.kwargs), uses.append)
            if uses.count(version) > 1 or user > write:
                return None
            if user is not write:
                if user.target not in (*_VIEWS, *_SAFE_READERS) or user.args[0] is not version:
                    return None
                readers.append(user)
        if version is state:
            return readers
        version, write = version.args[0], version
    return None


def write_in_place(core: fx.GraphModule, state_count: int) -> list[int]:
    """Edits the core, and returns the positions of the states that the loop must now own."""
    graph = core.graph
    updates: Any = graph.output_node().args[0]
    owned = []
    for position, state in enumerate(graph.find_nodes(op="placeholder")[1 : 1 + state_count]):
        update = updates[1 + position]
        readers = _readers(state, update) if _is_write(update) else None
        if readers is None:
            continue
        owned.append(position)
        while update is not state:
            update.target, update = write_rows, update.args[0]
        for view in (reader for reader in readers if reader.target in _VIEWS):
            with graph.inserting_after(view):
                copy = graph.call_method("clone", (view,))
            view.replace_all_uses_with(copy)
            copy.args = (view,)
    core.recompile()
    return owned
