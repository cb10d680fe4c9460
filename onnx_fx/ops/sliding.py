"""The geometry of a window that slides over the spatial axes of `[batch, channels, ...]`.

Pads are in ONNX's order: all beginnings, then all ends.
"""

import torch
from torch import Tensor

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")


def per_axis(values: list[int] | None, count: int, default: int) -> list[int]:
    if values is None or len(values) == 0:
        return [default for _ in range(count)]
    if len(values) != count:
        raise ValueError(f"expected {count} values for the spatial axes, but found {values}")
    return values


def spans(kernel: list[int], dilations: list[int]) -> list[int]:
    """How far a window reaches along each axis."""
    return [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations)]


def is_same(auto_pad: str) -> bool:
    return auto_pad == "SAME_UPPER" or auto_pad == "SAME_LOWER"  # noqa: SIM109


def split_pads(totals: list[int], auto_pad: str) -> list[int]:
    """Share each total between the two sides. Only SAME_UPPER puts an odd element last."""
    small = [total // 2 for total in totals]
    large = [total - total // 2 for total in totals]
    return small + large if auto_pad == "SAME_UPPER" else large + small


def resolve_pads(
    x: Tensor, reach: list[int], strides: list[int], pads: list[int] | None, auto_pad: str
) -> list[int]:
    if not is_same(auto_pad):
        return per_axis(None if auto_pad == "VALID" else pads, 2 * len(reach), 0)
    totals: list[int] = []
    for axis, stride in enumerate(strides):
        total = reach[axis] - 1
        if stride > 1:
            total = total - (x.size(axis + 2) - 1) % stride
        totals.append(total if reach[axis] >= stride else max(total, 0))
    return split_pads(totals, auto_pad)


def is_symmetric(pads: list[int], strides: list[int], auto_pad: str) -> bool:
    """Whether torch's kernels can do the padding, whatever the input's size."""
    if is_same(auto_pad) and max(strides) > 1:
        return False
    return pads[: len(strides)] == pads[len(strides) :]


def pad(x: Tensor, pads: list[int], value: float = 0.0) -> Tensor:
    """Pad the last axes. Negative amounts crop."""
    rank = len(pads) // 2
    pairs: list[int] = []
    for axis in range(rank - 1, -1, -1):
        pairs += [pads[axis], pads[rank + axis]]
    return torch.constant_pad_nd(x, pairs, value)


def windows(x: Tensor, kernel: list[int], strides: list[int], dilations: list[int]) -> Tensor:
    """Every window's elements: `[batch, channels, *positions, elements]`."""
    for axis, reach in enumerate(spans(kernel, dilations)):
        x = x.unfold(axis + 2, reach, strides[axis])[..., :: dilations[axis]]
    return x.flatten(-len(kernel))
