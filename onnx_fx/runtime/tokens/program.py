"""A table of instructions, and the checks and addresses that each call of it needs."""

import operator
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, fx, nn

from onnx_fx.fallbacks import Refused
from onnx_fx.ops import c_kernels
from onnx_fx.runtime.tokens.cutting import Cut
from onnx_fx.runtime.tokens.instructions import Argument, InvalidCall, Writer

_SOURCE = str(Path(__file__).with_suffix(".c"))
_KIND = operator.attrgetter("__class__", "shape", "dtype", "is_cpu")


class Program:
    def __init__(self, parts: Cut, written: Writer, kernel: Any) -> None:
        position = {node: index for index, node in enumerate(parts.inputs)}
        ((seqlens, total, self._in_place),) = written.attention
        self._lengths = position[seqlens], position[total]
        self._pasts = [position[node] for node in written.pasts]
        given = [key for key in written.tensors if isinstance(key, fx.Node)]
        given = [node for node in given if node not in written.pasts]
        self._others = [position[node] for node in given]
        self._kinds = [_KIND(written.values[node]) for node in given]
        _, self._heads, _, self._width = written.values[written.pasts[0]].shape
        computed = [node for node in parts.outputs if written.present_of(node) is None]
        self._shapes = [written.values[node].shape for node in computed]
        # A call lists its tensors in this order, and the last two kinds are new.
        order = [*written.pasts, *given, *(("result", node) for node in computed)]
        order += [("present", index) for index in range(len(written.pasts))]
        self._supplied = [order.index(key) for key in written.tensors]
        keys = [(written.present_of(node), node) for node in parts.outputs]
        self._returned = [
            order.index(("result", n) if i is None else ("present", i)) for i, n in keys
        ]
        width = max(map(len, written.rows))
        rows = np.array(
            [row + [Argument(0)] * (width - len(row)) for row in written.rows], np.int64
        )
        self._table, self._slots = rows[..., 1].copy(), rows[..., 0].astype(np.int32)
        self._addresses = self._table.ctypes.data, self._slots.ctypes.data
        self._kernel, self._scratch_bytes = kernel, written.scratch_bytes
        self._most_tokens = written.table_rows

    @classmethod
    def of(cls, root: nn.Module, parts: Cut, operands: list[Any]) -> Self | None:
        """None if the steps fail on these operands. The usual route then raises the error."""
        try:
            written = Writer(root, parts, operands)
        except InvalidCall:
            return None
        seqlens, total, _ = next(iter(written.attention))
        if len(written.attention) > 1 or not {seqlens, total} <= set(parts.inputs):
            raise Refused("the layers of attention differ in their lengths, or these are fixed")
        shapes = {written.values[node].shape for node in written.pasts}
        if len(shapes) > 1 or len(set(written.pasts)) < len(written.pasts):
            raise Refused("the caches differ in shape, or layers share one")
        if (kernel := c_kernels.kernel(_SOURCE, "run", 5)) is None:
            raise Refused("the program's kernel could not be built")
        return cls(parts, written, kernel)

    def run(self, operands: list[Any]) -> list[Tensor] | None:
        """The results of the steps, or None for a call that the program does not take."""
        seqlens, total = (operands[position] for position in self._lengths)
        pasts = [operands[position] for position in self._pasts]
        tensors = pasts + [operands[position] for position in self._others]
        if seqlens.numel() != 1 or pasts[0].dim() != 4:
            return None
        end, capacity, width = int(seqlens) + 1, pasts[0].size(2), self._width
        has_room = end <= total <= capacity if self._in_place else end == total == capacity + 1
        cache = Tensor, (1, self._heads, capacity, width), torch.float32, True
        fits = [*map(_KIND, tensors)] == [cache] * len(pasts) + self._kinds
        if not (fits and has_room and 0 < end <= self._most_tokens):
            return None
        if not all(map(Tensor.is_contiguous, tensors)):
            return None
        tensors += [pasts[0].new_empty(shape) for shape in self._shapes]
        if not self._in_place:
            tensors += pasts[0].new_empty([len(pasts), 1, self._heads, total, width]).unbind()
        addresses = [*map(Tensor.data_ptr, tensors)]
        scratch, last = np.empty(self._scratch_bytes + 64, np.uint8), np.array([end - 1], np.int32)
        threads = torch.get_num_threads(), c_kernels.threads_for(self._heads * end * width)
        # In the order of `Slot`.
        bases = [
            0,
            (scratch.ctypes.data | 63) + 1,
            *threads,
            max(capacity, total),
            last.ctypes.data,
        ]
        bases += [
            4 * capacity * width,
            4 * total * width,
            *map(addresses.__getitem__, self._supplied),
        ]
        words = np.array(bases, np.int64)
        if self._kernel(*self._addresses, words.ctypes.data, *self._table.shape):
            raise MemoryError("no memory is left for the activations of a token")
        return [tensors[position] for position in self._returned]
