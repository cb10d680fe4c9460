"""How the windows of convolutions and pools slide, and how the library is told."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from onnx_fx.engine.language import builder, graph, indices
from onnx_fx.engine.language.graph import Value
from onnx_fx.engine.language.scalars import F32, Size
from onnx_fx.engine.lowering import joining, library, views
from onnx_fx.engine.lowering.tensors import TRACES, Staged, stage
from onnx_fx.library.kernels import Kernel

# In multiplications, outside loops and inside. Below, a nest is as fast as a hand-written kernel.
_MIN_LIBRARY_WORK = 2**13, 2**18


class Axis(NamedTuple):
    """How a window slides along one axis, as `library/windows.h` has it."""

    kernel: Size
    stride: int
    dilation: int
    before: Size
    after: Size
    result: Size

    @property
    def is_plain(self) -> bool:
        return self[:2] == (1, 1) and self[3:5] == (0, 0)


class Windows(NamedTuple):
    """How a kernel slides over the last axes of a tensor."""

    kernel: Sequence[Size]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    overhang: Sequence[int]  # more padding at the end

    @staticmethod
    def of(rank: int, *options: Any, ceil_mode: bool = False) -> "Windows":
        lists = [[option] if isinstance(option, int) else list(option) for option in options]
        lists = [option * rank if len(option) == 1 else option for option in lists]
        # The last window must start before the padding at the end does.
        ends = [min(pad + step, (n - 1) * gap + 1) - 1 - pad for n, step, pad, gap in zip(*lists)]
        return Windows(*lists, [max(n, 0) if ceil_mode else 0 for n in ends])  # type: ignore[call-arg]

    def padded(self, x: Staged, number: float) -> Value:
        pairs = list(zip(self.padding, self.overhang))[::-1]
        return joining.constant_pad(
            x, [n + i * more for n, more in pairs for i in (0, 1)], number
        ).value

    def axes(self, sizes: Sequence[Size], pads: Sequence[tuple[Size, Size]] = ()) -> list[Axis]:
        """For an input of these sizes that is first given `pads`, and then its own padding."""
        found = []
        for size, pair, *own in zip(sizes, pads or itertools.repeat((0, 0)), *self):
            length, stride, padding, dilation, overhang = own
            before, after = pair[0] + padding, pair[1] + padding + overhang
            room = size + before + after - dilation * (length - 1) - 1
            builder.assume(indices.at_most(0, room), "no window is larger than its input")
            count = indices.as_one_factor(indices.floor_divide(room + stride, stride))
            found.append(Axis(length, stride, dilation, before, after, count))
        return found

    def counts(self, x: Staged) -> list[Size]:
        return [axis.result for axis in self.axes(x.dims[-len(self.kernel) :])]

    def place(self, window: Sequence[Size], offset: Sequence[Size]) -> list[Size]:
        steps = zip(window, self.stride, offset, self.dilation)
        return [i * stride + k * dilation for i, stride, k, dilation in steps]


def over_images(x: Staged, windows: Windows, fill: float) -> tuple[Value, Axis, Axis]:
    """The input as NCHW with rows that are as long as can be, less any padding with `fill`."""
    source, pads = joining.without_padding(x.value, fill, 2)
    axes = [Axis(1, 1, 1, 0, 0, 1), *windows.axes(source.shape[2:], pads)][-2:]
    sizes = [1, *source.shape[2:]][-2:]
    if axes[1].is_plain and sizes[1] == 1:
        axes, sizes = axes[::-1], sizes[::-1]
    return views.reshaped(source, [*x.dims[:2], *sizes]), *axes  # type: ignore[return-value]


def slide(kernel: Kernel, operands: Any, down: Axis, across: Axis, shape: Sequence[Size]) -> Staged:
    blocked = (*shape[:2], indices.product(shape[2:]))
    result = Value(tuple(shape), operands[0][0].dtype)
    return stage(builder.library(kernel, operands, result, (*down, *across), blocked))


def suits_library(x: Staged, counts: Sequence[Size], work_of_a_pixel: Size) -> bool:
    """Sizes that vary may become much larger than they are now."""
    if not (TRACES[-1].has_windows and x.value.dtype == F32 and x.dim() - 2 == len(counts) <= 3):
        return False
    sizes = [n if isinstance(n, int) else max(indices.typical(n), 32) for n in counts]
    work = graph.typical_count([x.dims[0], work_of_a_pixel, *sizes])
    return work >= _MIN_LIBRARY_WORK[builder.is_nested()] and library.has_elements(x)
