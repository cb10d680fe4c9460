"""Find the equal blocks of a flat graph, such as the layers of a transformer."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby

import numpy as np
from torch import Tensor, fx

from onnx_fx.common.subgraphs import inputs_of, outputs_of
from onnx_fx.compiler.feed_forward.functions import form_of

Block = list[fx.Node]

# Fewer blocks, or fewer nodes after the first block, compile as quickly in a row.
MIN_BLOCKS, MIN_SAVED_NODES = 3, 48
# How many lengths of a block are tried, and how many places to cut for each.
_PERIODS, _CUTS = 8, 128


def _periodic_runs(kinds: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """Yield the start, end and period of stretches that repeat. Negative kinds never do."""
    last: dict[int, int] = {}
    distances: Counter[int] = Counter()
    for position, kind in enumerate(kinds.tolist()):
        if kind >= 0 and kind in last:
            distances[position - last[kind]] += position - last[kind]
        last[kind] = position
    for period, _ in distances.most_common(_PERIODS):
        repeats = (kinds[period:] == kinds[:-period]) & (kinds[period:] >= 0)
        edges = np.flatnonzero(np.diff(repeats, prepend=False, append=False)).reshape(-1, 2)
        for start, end in edges.tolist():
            if end - start >= max((MIN_BLOCKS - 1) * period, MIN_SAVED_NODES):
                yield start, end + period, period


def _is_tensor(node: fx.Node) -> bool:
    return node.meta.get("python_type") is Tensor


def _cut(nodes: Block, period: int) -> list[Block]:
    """Cut a periodic stretch where the fewest values pass, and all of them are tensors."""

    def cost(offset: int) -> tuple[bool, float]:
        passed = outputs_of(nodes[offset : offset + period])
        return not all(map(_is_tensor, passed)), len(passed) - (len(nodes) - offset) // period / 2

    offsets = sorted(range(period), key=lambda i: len(nodes[i - 1].users) < 2)[:_CUTS]
    starts = range(min(offsets, key=cost), len(nodes) - period + 1, period)
    return [nodes[start : start + period] for start in starts]


def returned_by(blocks: Sequence[Block]) -> list[int]:
    """Return the positions of the nodes that something outside reads, in any of the blocks."""
    return sorted({block.index(node) for block in blocks for node in outputs_of(block)})


def _wiring(block: Block) -> Hashable:
    """Return what is equal for blocks that one function can serve: all share what is no tensor."""
    inputs = inputs_of(block)
    shared = [x for x in inputs if x.op != "get_attr" and not _is_tensor(x)]
    return form_of(block, inputs), *shared


def equal_blocks(nodes: Block, kinds: Sequence[Hashable]) -> Iterator[list[Block]]:
    """Yield groups of blocks that differ only in their tensors and layers.

    Nodes at one place of two blocks have the same kind. No block has a node whose kind is None.
    """
    numbers: dict[Hashable, int] = {None: -1}
    free = np.array([numbers.setdefault(kind, len(numbers)) for kind in kinds], np.int64)
    while runs := list(_periodic_runs(free)):
        start, end, period = max(runs, key=lambda run: run[1] - run[0] - run[2])
        free[start:end] = -1
        for _, group in groupby(_cut(nodes[start:end], period), _wiring):
            blocks = list(group)
            repays = len(blocks) >= MIN_BLOCKS and (len(blocks) - 1) * period >= MIN_SAVED_NODES
            if repays and all(_is_tensor(blocks[0][i]) for i in returned_by(blocks)):
                yield blocks
