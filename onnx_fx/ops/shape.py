"""Operators that read or rearrange a tensor's axes."""

import torch
from torch import Tensor

from onnx_fx.ops.guards import from_first, guard_or_false
from onnx_fx.ops.registry import op
from onnx_fx.ops.sizes import product, vector_tensor


@op("Shape")
def shape(data: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    dims = list(data.shape)
    return vector_tensor(dims[start : len(dims) if end is None else end], torch.int64, data.device)


@op("Size")
def size(data: Tensor) -> Tensor:
    return torch.full([], data.numel(), dtype=torch.int64, device=data.device)


def _product_of_positives(sizes: list[int]) -> int:
    return product([max(size, 1) for size in sizes])


@op("Reshape")
def reshape(data: Tensor, shape: list[int], allowzero: bool = False) -> Tensor:
    if not allowzero:
        shape = [data.size(axis) if guard_or_false(n == 0) else n for axis, n in enumerate(shape)]
    if guard_or_false(data.numel() == 0) and guard_or_false(product(shape) == 0):
        # Beside a 0, any size would do for -1. It gets the one that it has in a batch with rows.
        rest = _product_of_positives(list(data.shape)) // _product_of_positives(shape)
        shape = [rest if n == -1 else n for n in shape]
    return data.reshape(shape)


@op("Flatten")
def flatten(input: Tensor, axis: int = 1) -> Tensor:
    dims = list(input.shape)
    if axis != len(dims):
        axis = from_first(axis, len(dims))
    return input.reshape([product(dims[:axis]), product(dims[axis:])])


@op("Unsqueeze")
def unsqueeze(data: Tensor, axes: list[int]) -> Tensor:
    rank = data.dim() + len(axes)
    for axis in sorted([from_first(a, rank) for a in axes]):
        data = data.unsqueeze(axis)
    return data


@op("Squeeze")
def squeeze(data: Tensor, axes: list[int] | None = None) -> Tensor:
    # The specification leaves empty axes open; onnxruntime squeezes everything.
    if axes is None or len(axes) == 0:
        return data.squeeze()
    for axis in axes:
        if guard_or_false(data.size(axis) != 1):
            raise ValueError(f"cannot squeeze axis {axis}, which has size {data.size(axis)}")
    # Unlike `squeeze`, this cannot leave in place an axis whose size a trace does not know.
    dropped = [from_first(axis, data.dim()) for axis in axes]
    kept: list[int] = []
    for axis in range(data.dim()):
        if axis not in dropped:
            kept.append(data.size(axis))
    return data.reshape(kept)


@op("Transpose")
def transpose(data: Tensor, perm: list[int] | None = None) -> Tensor:
    return data.permute(list(range(data.dim() - 1, -1, -1)) if perm is None else perm)


def _lines_up(x: Tensor, model: Tensor, axis: int) -> bool:
    """Whether the two have the same sizes, but for `axis`."""
    same = x.dim() == model.dim()
    for index in range(x.dim()):
        if same and index != from_first(axis, x.dim()):
            same = not guard_or_false(x.size(index) != model.size(index))
    return same


@op("Concat")
def concat(inputs: list[Tensor], axis: int = 1) -> Tensor:
    """As in onnxruntime, an input without elements need not have the others' sizes off the axis."""
    is_empty = [guard_or_false(x.numel() == 0) for x in inputs]
    if not any(is_empty):
        return torch.cat(inputs, axis)
    model = inputs[0]
    for index in range(len(inputs) - 1, -1, -1):
        if not is_empty[index]:
            model = inputs[index]
    parts: list[Tensor] = []
    for x, empty in zip(inputs, is_empty):
        if empty and not _lines_up(x, model, axis):
            sizes = list(model.shape)
            sizes[axis] = x.size(axis) if -x.dim() <= axis < x.dim() else 0
            # Otherwise it claims room that it cannot fill, which `cat` reports.
            x = x.new_empty(sizes) if guard_or_false(product(sizes) == 0) else x
        # Inductor would give the result the strides of a lone part. A cache that starts empty
        # would then change its layout at the second token, and compile again.
        parts.append(x.contiguous())
    return torch.cat(parts, axis)


@op("Expand")
def expand(input: Tensor, shape: list[int]) -> Tensor:
    # ONNX broadcasts both ways: a 1 in `shape` keeps the input's size.
    sizes = [1 for _ in range(input.dim() - len(shape))] + shape
    new_axes = len(sizes) - input.dim()
    for axis in range(input.dim()):
        if guard_or_false(sizes[new_axes + axis] == 1):
            sizes[new_axes + axis] = input.size(axis)
    return input.expand(sizes)


@op("ConstantOfShape", since=9)
def constant_of_shape(
    input: list[int], output_dtype: torch.dtype, device: torch.device, value: Tensor | None = None
) -> Tensor:
    if value is None:
        return torch.zeros(input, dtype=output_dtype, device=device)
    return value.reshape([]).expand(input).clone()
