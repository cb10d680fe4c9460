"""What a kernel is given: a table of tensors, and a vector of numbers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onnx_fx.compiler.packing import Layout, Packed

# The numbers start with these. Then come each tensor's sizes, and then the captured integers.
STEP, SLOT, CAPACITY = range(3)
HEAD = 3


class Types(NamedTuple):
    """All that kernels which can replace each other have in common."""

    state_count: int
    scanned_count: int
    layout: Layout  # of the captured values
    tensors: tuple[tuple[torch.dtype, torch.device, int], ...]  # with the rank, less a scanned axis
    threads: int


class Arguments:
    def __init__(self, state: Sequence[Tensor], scanned: Sequence[Tensor], packed: Packed) -> None:
        self.table = [*state, *scanned, *packed.tensors]
        shapes = [x.shape for x in state] + [x.shape[1:] for x in scanned]
        shapes += [x.shape for x in packed.tensors]
        self.sizes = (*(size for shape in shapes for size in shape), *packed.numbers)
        tensors = tuple((x.dtype, x.device, len(shape)) for x, shape in zip(self.table, shapes))
        self.types = Types(
            len(state), len(scanned), packed.layout, tensors, torch.get_num_threads()
        )


def split_numbers(types: Types, numbers: Sequence[Any]) -> tuple[list[list[Any]], list[Any]]:
    """The shape of each tensor in the table, and the captured integers."""
    rest = iter(numbers[HEAD:])
    shapes = [[next(rest) for _ in range(rank)] for _, _, rank in types.tensors]
    for shape in shapes[types.state_count :][: types.scanned_count]:
        shape.insert(0, numbers[CAPACITY])
    return shapes, list(rest)


def steady_growth(history: list[Arguments]) -> tuple[int, ...] | None:
    """How each number changes at a step, if the latest steps agree on that."""
    changes = [
        tuple(new - old for old, new in zip(a.sizes, b.sizes)) if a.types == b.types else None
        for a, b in zip(history, history[1:])
    ]
    if not changes or (last := changes[-1]) is None:
        return None
    return (1, 1, 0, *last) if not any(last) or changes == [last, last] else None
