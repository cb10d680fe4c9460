"""Operators that rearrange a tensor or take a part of it, and their gradients."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from onnx_fx.engine.language import builder, indices
from onnx_fx.engine.language.graph import Value
from onnx_fx.engine.language.scalars import Expr, Size, apply
from onnx_fx.engine.lowering import sizes, tensors
from onnx_fx.engine.lowering.creation import full
from onnx_fx.engine.lowering.sizes import assume_equal, checked_shape, from_torch
from onnx_fx.engine.lowering.tensors import (
    Staged,
    element_of,
    from_first,
    lowers,
    mapped,
    replaced,
    stage,
)
from onnx_fx.fallbacks import Refused

SLICE_IS_INSIDE = "a slice lies inside its axis"


def viewed(x: Staged, shape: Sequence[Size], source: Any) -> Staged:
    return mapped(shape, x.dtype, lambda *index: x.value.at(source(index)))


@lowers("alias", "detach", "clone", "lift_fresh", "lift_fresh_copy", "view_of")
def alias(x: Staged, **_: Any) -> Staged:
    return stage(x.value, x.dtype)


def reshaped(x: Value, shape: Sequence[Size]) -> Value:
    """The shapes have equal numbers of elements."""
    old, new = ([i for i, n in enumerate(s) if n != 1] for s in (x.shape, shape))
    # Runs of axes that hold the same elements on both sides need no division between them.
    groups, first = [], (0, 0)
    for ends in itertools.product(range(1, len(old) + 1), range(1, len(new) + 1)):
        ours, theirs = old[first[0] : ends[0]], new[first[1] : ends[1]]
        counts = [
            indices.product(s[i] for i in axes) for s, axes in ((x.shape, ours), (shape, theirs))
        ]
        if ours and theirs and counts[0] == counts[1]:
            groups.append((ours, theirs))
            first = ends
    groups.append((old[first[0] :], new[first[1] :]))

    def element(*index: Size) -> Expr:
        source: dict[int, Size] = {}
        for ours, theirs in groups:
            strides = indices.contiguous_strides([shape[i] for i in theirs])
            position = indices.linear([index[i] for i in theirs], strides)
            source.update(zip(ours, indices.unravel(position, [x.shape[i] for i in ours])))
        return x.at([source.get(i, 0) for i in range(len(x.shape))])

    return builder.full(shape, 0, x.dtype) if 0 in shape else builder.map_(shape, element)


@lowers("view", "_unsafe_view", "view_copy")
def view(x: Staged, size: Any) -> Staged:
    if isinstance(size, torch.dtype):
        raise Refused("kernels cannot take the bits of one type for another")
    shape, count = list(map(from_torch, size)), indices.product(x.dims)
    for n in shape:
        if isinstance(n, Expr):
            builder.assume(indices.at_most(0, n), "a size that varies is not -1")
    known = indices.product(checked_shape([n for n in shape if n != -1]))
    if shape.count(-1) == 1:
        builder.check(indices.at_most(1, known), "the size -1 could stand for any")
        shape[shape.index(-1)] = indices.floor_divide(count, known)
    builder.check(indices.equal(indices.product(shape), count), "a new shape has other elements")
    return stage(reshaped(x.value, checked_shape(shape)), x.dtype)


@lowers("as_strided")
def as_strided(x: Staged, size: Sequence[Any], stride: Sequence[Any], offset: Any = None) -> Staged:
    """Decompositions use it to reshape. To them, every staged tensor is contiguous."""
    shape, strides = checked_shape(size), list(map(from_torch, stride))
    if offset is not None or strides != indices.contiguous_strides(shape):
        raise Refused("kernels have no aten::as_strided")
    return view(x, size)


@lowers("split_dim")
def split_dim(x: Staged, dim: int, outer: Any) -> Staged:
    return view(x, [*x.shape[:dim], outer, x.size(dim) // outer, *x.shape[dim + 1 :]])


@lowers("collapse_view")
def collapse(x: Staged, first: int, last: int) -> Staged:
    merged = indices.product(x.dims[first : last + 1])
    return stage(reshaped(x.value, [*x.dims[:first], merged, *x.dims[last + 1 :]]), x.dtype)


@lowers("unfold")
def unfold(x: Staged, dim: int, size: int, step: int) -> Staged:
    axis = from_first(dim, x.dim())
    builder.check(indices.at_most(size, x.dims[axis]), "a window is larger than its axis")
    shape = [*replaced(x.dims, axis, indices.floor_divide(x.dims[axis] - size, step) + 1), size]
    return viewed(x, shape, lambda at: replaced(at[:-1], axis, at[axis] * step + at[-1]))


@lowers("expand")
def expand(x: Staged, size: Sequence[Any], **_: Any) -> Staged:
    added = len(size) - x.dim()
    given = [x.dims[i - added] if from_torch(n) == -1 else n for i, n in enumerate(size)]
    tensors.check_stretches(x, shape := checked_shape(given))
    return viewed(x, shape, lambda index: index[added:])


@lowers("broadcast_in_dim")
def broadcast_in_dim(x: Staged, size: Sequence[Any], axes: Sequence[int]) -> Staged:
    aligned = [x.dims[axes.index(i)] if i in axes else 1 for i in range(len(size))]
    return expand(stage(reshaped(x.value, aligned), x.dtype), size)


@lowers("permute")
def permute(x: Staged, dims: Sequence[int]) -> Staged:
    order = [from_first(axis, x.dim()) for axis in dims]
    if sorted(order) != list(range(x.dim())):
        raise builder.Invalid("the axes are no permutation")
    shape = [x.dims[axis] for axis in order]
    return viewed(x, shape, lambda index: [index[order.index(i)] for i in range(x.dim())])


@lowers("transpose", "t")
def transpose(x: Staged, first: Any = 0, second: int = -1) -> Staged:
    if isinstance(first, list):
        return permute(x, first)
    a, b = from_first(first, x.dim()), from_first(second, x.dim())
    return permute(x, [{a: b, b: a}.get(i, i) for i in range(x.dim())])


@lowers("unsqueeze")
def unsqueeze(x: Staged, dim: int) -> Staged:
    axis = from_first(dim, x.dim() + 1)
    return viewed(x, [*x.dims[:axis], 1, *x.dims[axis:]], lambda index: replaced(index, axis))


@lowers("squeeze")
def squeeze(x: Staged, dim: int | Sequence[int] | None = None) -> Staged:
    given = range(x.dim()) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = [from_first(axis, x.dim()) for axis in given]
    shape = [n for i, n in enumerate(x.dims) if i not in axes or sizes.to_torch(n) != 1]
    return stage(reshaped(x.value, shape), x.dtype)


@lowers("select")
def select(x: Staged, dim: int, index: Any) -> Staged:
    if x.dim() == 0:
        raise builder.Invalid("a scalar has no rows")
    axis = from_first(dim, x.dim())
    position = tensors.checked_position(index, x.dims[axis])
    return viewed(x, replaced(x.dims, axis), lambda i: [*i[:axis], position, *i[axis:]])


def _clamped(bound: Size, size: Size) -> Size:
    backwards = indices.maximum(indices.minimum(bound, 0) + size, 0)
    return indices.choose(indices.at_most(0, bound), indices.minimum(bound, size), backwards)


def _span(size: Size, start: Any, end: Any, step: Any) -> tuple[Size, Size]:
    """The first position of a slice, and its length."""
    if not isinstance(step, int):
        raise Refused("the step of a slice varies")
    if step <= 0:
        raise builder.Invalid("the step of a slice is not positive")
    given = from_torch(start or 0 if isinstance(start, int | None) else start)
    limit = size if end is None else from_torch(end)
    first, last = _clamped(given, size), _clamped(limit, size)
    # Sizes that stay constant keep all that follows simple, and such slices seldom overhang.
    width, moves = limit - given, isinstance(given, Expr) and isinstance(last - first, Expr)
    if moves and isinstance(width, int) and width > 0 and tensors.TRACES[-1].is_optimistic:
        inside = apply("and", indices.at_most(0, given), indices.at_most(limit, size))
        if not inside.is_false:
            builder.assume(inside, SLICE_IS_INSIDE)
            first, last = given, limit
    length = indices.maximum(last - first, 0)
    return first, indices.divide_up(length, min(step, indices.MAX_SIZE))


@lowers("slice")
def slice_(x: Staged, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Staged:
    axis = from_first(dim, x.dim())
    first, length = _span(x.dims[axis], start, end, step)
    shape = replaced(x.dims, axis, length)
    return viewed(x, shape, lambda index: replaced(index, axis, first + index[axis] * step))


def placed(base: Staged, part: Staged, place: Any, combine: str | None = None) -> Staged:
    """`base`, with each element of `part` at the index that `place` makes of its own."""
    put = lambda *index: (element_of(part, index, base.dtype), place(index))  # noqa: E731
    return stage(builder.scatter(base.value, part.dims, put, combine), base.dtype)


@lowers("slice_backward")
def slice_backward(grad: Staged, shape: Any, dim: int, start: Any, end: Any, step: int) -> Staged:
    zeros, axis = full(shape, 0, grad.dtype), from_first(dim, len(shape))
    first, length = _span(zeros.dims[axis], start, end, step)
    list(map(assume_equal, grad.dims, replaced(zeros.dims, axis, length)))
    return placed(zeros, grad, lambda i: replaced(i, axis, first + i[axis] * step), "add")


@lowers("select_backward")
def select_backward(grad: Staged, shape: Any, dim: int, index: Any) -> Staged:
    zeros, axis = full(shape, 0, grad.dtype), from_first(dim, len(shape))
    position = tensors.checked_position(index, zeros.dims[axis])
    list(map(assume_equal, grad.dims, replaced(zeros.dims, axis)))
    return placed(zeros, grad, lambda i: [*i[:axis], position, *i[axis:]], "add")


@lowers("split_with_sizes")
def split_with_sizes(x: Staged, lengths: Sequence[Any], dim: int = 0) -> list[Staged]:
    axis, parts = from_first(dim, x.dim()), checked_shape(lengths)
    builder.check(indices.equal(sum(parts), x.dims[axis]), "the parts do not add up to the axis")

    def part(first: Size, length: Size) -> Staged:
        shape = replaced(x.dims, axis, length)
        return viewed(x, shape, lambda index: replaced(index, axis, first + index[axis]))

    return list(map(part, itertools.accumulate(parts, initial=0), parts))


@lowers("unbind")
def unbind(x: Staged, dim: int = 0) -> list[Staged]:
    return [select(x, dim, i) for i in range(x.size(dim))]


@lowers("flip", "rev")
def flip(x: Staged, dims: Sequence[int]) -> Staged:
    axes = [from_first(axis, x.dim()) for axis in dims]
    pairs = list(enumerate(x.dims))
    return viewed(x, x.dims, lambda at: [n - 1 - at[i] if i in axes else at[i] for i, n in pairs])


@lowers("repeat")
def repeat(x: Staged, repeats: Sequence[Any]) -> Staged:
    added = len(repeats) - x.dim()
    shape = checked_shape([n * m for n, m in zip([*[1] * added, *x.shape], repeats, strict=True)])
    return viewed(x, shape, lambda index: list(map(indices.modulo, index[added:], x.dims)))


def _diagonal(x: Staged, offset: int = 0, dim1: int = 0, dim2: int = 1) -> tuple[list[Size], Any]:
    """Its shape, and the function from an index into it to one into `x`."""
    shifts = {from_first(dim1, x.dim()): max(-offset, 0), from_first(dim2, x.dim()): max(offset, 0)}
    others = [i for i in range(x.dim()) if i not in shifts]
    length = indices.maximum(indices.minimum(*(x.dims[i] - n for i, n in shifts.items())), 0)

    def source(at: Sequence[Size]) -> list[Size]:
        return [at[-1] + shifts[i] if i in shifts else at[others.index(i)] for i in range(x.dim())]

    return [*(x.dims[i] for i in others), length], source


@lowers("diagonal")
def diagonal(x: Staged, *options: int) -> Staged:
    return viewed(x, *_diagonal(x, *options))


@lowers("diagonal_backward")
def diagonal_backward(grad: Staged, shape: Any, *options: int) -> Staged:
    zeros = full(shape, 0, grad.dtype)
    lengths, place = _diagonal(zeros, *options)
    list(map(assume_equal, grad.dims, lengths))
    return placed(zeros, grad, place, "add")
