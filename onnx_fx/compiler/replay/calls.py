"""What a recording is made of: calls, on views of buffers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, fx

from onnx_fx.library.library import Launch
from onnx_fx.library.series import Address


class Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype


def layout_of(x: Tensor) -> Layout:
    return Layout(x.shape, x.stride(), int(x.storage_offset()), x.dtype)


@dataclass(eq=False)
class Buffer:
    """A storage. Kernels write into the arena, or into a new tensor if that is returned."""

    kind: Literal["input", "weight", "constant", "arena", "returned", "torch"]
    layout: Layout  # of the tensor that came with it
    held: Tensor | None = None  # that tensor, if it is the same in each call
    base: int = 0  # or else which of a call's tensors it lies in, of which the first is the arena
    start: int = 0  # and where, in elements


@dataclass
class View:
    buffer: Buffer
    layout: Layout

    def __post_init__(self) -> None:
        self.is_whole = self.layout == self.buffer.layout
        self._shift = self.layout.offset - self.buffer.layout.offset

    def address(self) -> Address:
        buffer, size = self.buffer, self.layout.dtype.itemsize
        if buffer.held is not None:
            return Address(buffer.held.data_ptr() + self._shift * size)
        return Address((buffer.start + self._shift) * size, buffer.base)

    def among(self, tensors: Sequence[Any]) -> Tensor:
        buffer = self.buffer
        base: Tensor = tensors[buffer.base] if buffer.held is None else buffer.held
        if self.is_whole and buffer.kind != "arena":
            return base
        offset = base.storage_offset() + buffer.start + self._shift
        return base.as_strided(self.layout.shape, self.layout.strides, offset)


def views_in(values: Any) -> list[View]:
    found: list[Any] = []
    fx.node.map_aggregate(values, found.append)
    return [x for x in found if isinstance(x, View)]


class Call(NamedTuple):
    """Of a kernel, or of one of torch's operators. Views stand for the tensors."""

    target: Launch | Callable[..., Any]
    results: list[View]
    args: Sequence[Any]
    kwargs: dict[str, Any] = {}
    is_part: bool = False  # whether it only copies into a concatenation

    @property
    def operands(self) -> list[View]:
        return views_in((self.args, self.kwargs))
