"""Write into a carried buffer in place, where each step would otherwise copy all of it."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from onnx_fx.ops import indexing, scattering, sizes

_VIEWS = (torch.select, operator.getitem, indexing.slice_)
# Their results share no memory with the buffer, and their gradients do not read it.
_SAFE_READERS = (indexing.gather, indexing.gather_nd, sizes.shape, "size")


def write_rows(data: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    return data.index_put_(list(indices.unbind(-1)), updates, reduction == "add")


def _is_write(node: Any) -> bool:
    if not isinstance(node, fx.Node) or node.target is not scattering.scatter_nd:
        return False
    return node.kwargs.get("reduction", "none") in ("none", "add")


def _is_read_early(user: fx.Node, source: fx.Node, write: fx.Node) -> bool:
    is_reader = user.target in (*_VIEWS, *_SAFE_READERS) and user.args[0] is source
    return is_reader and user < write


def _last_views(reader: fx.Node, write: fx.Node) -> list[fx.Node]:
    """The narrowest views through which the buffer could be seen after the write."""
    if reader.target not in _VIEWS:
        return []
    if not all(_is_read_early(user, reader, write) for user in reader.users):
        return [reader]
    return [view for user in reader.users for view in _last_views(user, write)]


def _views_to_copy(state: fx.Node, update: fx.Node) -> list[fx.Node] | None:
    """None unless writes alone make `update` of the buffer, and all else reads it before them."""
    views: list[fx.Node] = []
    version: Any = update
    write = state.graph.output_node()
    while version is state or _is_write(version):
        for user in version.users:
            uses: list[fx.Node] = []
            fx.map_arg((user.args, user.kwargs), uses.append)
            if uses.count(version) > 1 or not (
                user is write or _is_read_early(user, version, write)
            ):
                return None
            views += _last_views(user, write)
        if version is state:
            return views
        version, write = version.args[0], version
    return None


def write_in_place(core: fx.GraphModule, state_count: int) -> list[int]:
    """Edits the core, and returns the positions of the states that the loop must now own."""
    graph = core.graph
    updates: Any = graph.output_node().args[0]
    owned = []
    for position, state in enumerate(graph.find_nodes(op="placeholder")[1 : 1 + state_count]):
        update = updates[1 + position]
        views = _views_to_copy(state, update) if _is_write(update) else None
        if views is None:
            continue
        owned.append(position)
        while update is not state:
            update.target, update = write_rows, update.args[0]
        for view in views:
            with graph.inserting_after(view):
                copy = graph.call_method("clone", (view,))
            view.replace_all_uses_with(copy)
            copy.args = (view,)
    core.recompile()
    return owned
