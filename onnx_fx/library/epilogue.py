"""The elementwise steps that a product or a convolution applies to its sums."""

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Run = Callable[[Sequence[Tensor]], Tensor]


class Step(NamedTuple):
    kind: str
    a: float = 0.0
    b: float = 0.0

    @property
    def has_operands(self) -> bool:
        return self.kind in _OPERAND_COUNTS


def _by_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape([-1] + [1] * (x.dim() - 2))


def _requantise(x: Tensor, _: Step, *grids: Tensor) -> Tensor:
    before, zero, after, centre = (part.reshape([]) for part in grids)
    limits = torch.iinfo(zero.dtype)
    return (((x / before).round() + zero).clamp(limits.min, limits.max) - centre) * after


# What each kind of step means, given the sums, the step and its operands.
_MEANINGS: dict[str, Callable[..., Tensor]] = {
    "add": lambda x, _, y: x + y,
    "sub": lambda x, _, y: x - y,
    "mul": lambda x, _, y: x * y,
    "div": lambda x, _, y: x / y,
    "shift": lambda x, step: x + step.a,
    "scale": lambda x, step: x * step.a,
    "clamp": lambda x, step: x.clamp(step.a, step.b),
    "leaky_relu": lambda x, step: functional.leaky_relu(x, step.a),
    "hard_swish": lambda x, _: functional.hardswish(x),
    "sigmoid": lambda x, _: x.sigmoid(),
    "swish": lambda x, step: x * (x * step.a).sigmoid(),
    "gelu": lambda x, _: functional.gelu(x),
    "gelu_by_tanh": lambda x, _: functional.gelu(x, approximate="tanh"),
    "batch_norm": lambda x, step, mean, variance, weight, bias: functional.batch_norm(
        x, mean, variance, weight, bias, eps=step.a
    ),
    "requantise": _requantise,
    "from_integers": lambda x, _: x.float(),
    # These take a vector, with an element for each channel of a convolution.
    "add_by_channel": lambda x, _, y: x + _by_channel(y, x),
    "mul_by_channel": lambda x, _, y: x * _by_channel(y, x),
}
_BROADCASTING = ("add", "sub", "mul", "div")
_OPERAND_COUNTS = dict.fromkeys((*_BROADCASTING, "add_by_channel", "mul_by_channel"), 1)
_OPERAND_COUNTS |= {"batch_norm": 4, "requantise": 4}
BYTES = (torch.int8, torch.uint8)

# The enumeration and the structure `Step` of the C.
KINDS = (*_MEANINGS, "end")
STEP = struct.Struct("iff3q")


def with_operands(
    steps: Sequence[Step], operands: Sequence[Tensor]
) -> Iterator[tuple[Step, list[Tensor]]]:
    remaining = iter(operands)
    for step in steps:
        yield step, [next(remaining) for _ in range(_OPERAND_COUNTS.get(step.kind, 0))]


def apply(y: Tensor, steps: Sequence[Step], operands: Sequence[Tensor]) -> Tensor:
    """Take the steps with torch's operators."""
    for step, own in with_operands(steps, operands):
        y = _MEANINGS[step.kind](y, step, *own)
    return y.contiguous()


def followed_by(run: Run, steps: Sequence[Step], first_operand: int) -> Run:
    return (lambda given: apply(run(given), steps, given[first_operand:])) if steps else run


def shape_after(
    shape: Sequence[int], steps: Sequence[Step], operands: Sequence[Tensor]
) -> Sequence[int]:
    pairs = with_operands(steps, operands)
    others = [own[0].shape for step, own in pairs if step.kind in _BROADCASTING]
    return torch.broadcast_shapes(tuple(shape), *others) if others else shape


def merged_stride(sizes: Sequence[int], strides: Sequence[int]) -> int | None:
    """Return the one stride that walks all these axes in order, if there is one."""
    axes = [(size, stride) for size, stride in zip(sizes, strides) if size != 1]
    is_even = all(outer[1] == math.prod(inner) for outer, inner in zip(axes, axes[1:]))
    return None if not is_even else axes[-1][1] if axes else 0


def _strides(
    step: Step, own: list[Tensor], shape: Sequence[int], cuts: tuple[int, int]
) -> list[int | None]:
    """Return the operand's strides along the batch, rows and columns. None marks a misfit."""
    if not own or step.kind == "requantise":
        return [0, 0, 0]
    if step.kind not in _BROADCASTING:
        fits = all(x.shape == shape[1:2] and x.is_contiguous() for x in own)
        if fits and cuts == (0, 1) and math.prod(shape[2:]) == 1 and step.kind != "batch_norm":
            return [0, 0, 1]
        return [0, 1, 0] if fits and cuts == (1, 2) else [None]
    if own[0].dim() > len(shape) or torch.broadcast_shapes(own[0].shape, shape) != shape:
        return [None]
    strides = own[0].expand(shape).stride()
    axes = slice(cuts[0]), slice(*cuts), slice(cuts[1], None)
    merged = [merged_stride(shape[axis], strides[axis]) for axis in axes]
    return merged if merged[2] in (0, 1) else [None]


def split(
    steps: Sequence[Step], operands: Sequence[Tensor], shape: Sequence[int], cuts: tuple[int, int]
) -> tuple[bytes, Sequence[Step], int]:
    """Return the first steps as a kernel reads them, those that it cannot take, and how many
    operands it takes. It sees the axes of the result, cut in two places, as three.
    """
    packed, taken = b"", 0
    for index, (step, own) in enumerate(with_operands(steps, operands)):
        strides = _strides(step, own, tuple(shape), cuts)
        if step.kind == "requantise":
            step = step._replace(a=torch.iinfo(own[1].dtype).min)
        elif None in strides or any(x.dtype != torch.float32 for x in own):
            return packed, steps[index:], taken
        kind = KINDS.index(step.kind.removesuffix("_by_channel"))
        packed, taken = packed + STEP.pack(kind, step.a, step.b, *strides), taken + len(own)
    return packed, (), taken
