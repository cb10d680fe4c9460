"""A module that shows a loaded graph's layers as its own, under their authors' keys."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from onnx_fx.pretrained.sharing import Link
from onnx_fx.runtime.block import Block
from onnx_fx.runtime.constants import Change
from onnx_fx.runtime.module import OnnxModule

OUTSIDE_THE_GRAPH = "the cache is kept in Python, and only the ONNX graph is compiled"


class Host(nn.Module):
    """The graphs are not its children. Before each call they follow what has been replaced."""

    _graphs: list[OnnxModule]
    _links: list[Link]
    # Takes a function and its arguments, as `torch.utils.checkpoint.checkpoint` does.
    _checkpoint: Callable[..., Any] | None = None
    _every_n_layers = 1

    def _adopt(self, graphs: list[OnnxModule], links: list[Link]) -> None:
        """The first graph owns all weights, and `links` lead the others to them."""
        owner = graphs[0]
        names = [name for name in owner._modules if not name.startswith("_")]
        self._modules.update({name: owner._modules[name] for name in names})
        for store in "_parameters", "_buffers", "_non_persistent_buffers_set":
            vars(self)[store] = vars(owner)[store]
        self._graphs = graphs
        self._links = [Link(owner._modules, name, self._modules, name) for name in names] + links
        self._follow()

    def __getstate__(self) -> dict[str, Any]:
        """The graphs come first, since a graph can be rebuilt only from blocks that are whole."""
        return {"_graphs": self._graphs} | super().__getstate__()

    def _follow(self) -> None:
        for link in self._links:
            link.follow()

    def _apply(self, fn: Change, recurse: bool = True) -> Self:
        self._follow()
        for graph in self._graphs:
            graph._apply(fn, recurse)
        for name, child in self.named_children():
            if recurse and name not in self._graphs[0]._modules:
                child._apply(fn)
        self._follow()
        return self

    def train(self, mode: bool = True) -> Self:
        for graph in self._graphs:
            graph.train(mode)
        return super().train(mode)

    def _layer_blocks(self) -> list[Block]:
        """The outermost blocks that have a number, as the layers of a transformer do."""
        found: dict[str, Block] = {}
        for path, block in self._graphs[0].named_modules():
            is_inner = path.startswith(tuple(f"{outer}." for outer in found))
            if isinstance(block, Block) and path.rpartition(".")[2].isdigit() and not is_inner:
                found[path] = block
        return list(found.values())

    def _is_checkpointing(self) -> bool:
        return self._checkpoint is not None and self.training and torch.is_grad_enabled()

    @contextmanager
    def _ready(self) -> Iterator[None]:
        """The state for a call. Blocks are checkpointed only meanwhile, so `save` sees no hook."""
        self._follow()
        blocks = self._layer_blocks()[:: self._every_n_layers] if self._is_checkpointing() else []
        replaced = {block: vars(block).get("forward") for block in blocks}
        for block in blocks:
            vars(block)["forward"] = partial(self._checkpoint, block.forward, use_reentrant=False)  # type: ignore[arg-type, misc]
        try:
            yield
        finally:
            for block, forward in replaced.items():
                del vars(block)["forward"]
                vars(block).update({} if forward is None else {"forward": forward})
