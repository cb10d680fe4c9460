"""Gathers and scatters. Every index is checked before any element is touched."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from onnx_fx.engine.language import builder, indices, scalars
from onnx_fx.engine.language.graph import Shape, Value
from onnx_fx.engine.language.scalars import BOOL, I64, Expr, Size, apply, cast
from onnx_fx.engine.lowering import creation, dtypes, sizes, tensors, views
from onnx_fx.engine.lowering.tensors import (
    RULES,
    Staged,
    element_of,
    from_first,
    lowers,
    mapped,
    replaced,
    stage,
)
from onnx_fx.fallbacks import Refused

_COMBINES = {
    "sum": "add",
    "add": "add",
    "prod": "mul",
    "multiply": "mul",
    "amax": "max",
    "amin": "min",
}


def _positions(index: Staged, size: Size, may_be_negative: bool = False) -> Value:
    """The indices from the front of an axis, once a check has found them all inside it."""
    if index.dtype not in (torch.int32, I64):
        raise Refused(f"kernels take no indices of {index.dtype}")

    def position(*at: Size) -> Expr:
        given = element_of(index, at, I64)
        from_end = apply("add", given, scalars.lift(size))
        return scalars.select(apply("lt", given, 0), from_end, given) if may_be_negative else given

    found = builder.map_(index.dims, position)

    def is_inside(*at: Size) -> Expr:
        return apply("and", apply("le", 0, found.at(at)), apply("lt", found.at(at), size))

    builder.check_each(index.dims, is_inside, "an index is out of range")
    return found


def _advanced(x: Staged, given: Sequence[Staged | None]) -> tuple[Shape, Any]:
    """The shape of `x[given]`, and the function from an index into it to one into `x`."""
    if len(given) > x.dim():
        raise builder.Invalid("there are more indices than axes")
    found = {i: _positions(at, x.dims[i], True) for i, at in enumerate(given) if at is not None}
    common = tensors.broadcast_shape(*(at.shape for at in found.values()))
    others = [i for i in range(x.dim()) if i not in found]
    # The new axes replace the indexed ones if those are neighbours, and else come first.
    first = min(found) if max(found) - min(found) < len(found) else 0
    shape = (*(x.dims[i] for i in others[:first]), *common, *(x.dims[i] for i in others[first:]))

    def source(index: Sequence[Size]) -> list[Size]:
        end = first + len(common)
        place = dict(zip(others, [*index[:first], *index[end:]]))
        place |= {i: at.at(index[end - len(at.shape) : end]) for i, at in found.items()}
        return [place[i] for i in range(x.dim())]

    return shape, source


@lowers("index", "_unsafe_index")
def index_(x: Staged, given: Sequence[Staged | None]) -> Staged:
    shape, source = _advanced(x, given)
    return mapped(shape, x.dtype, lambda *index: x.value.at(source(index)))


def _scattered(x: Staged, shape: Shape, new: Any, place: Any, combine: str | None) -> Staged:
    if x.dtype == BOOL:
        combine = {None: None, "add": "or", "max": "or"}.get(combine, "and")
    put = lambda *index: (element_of(new, index, x.dtype), place(index))  # noqa: E731
    result = builder.scatter(x.value, shape, put, combine)
    if combine is None and isinstance(new, Staged):
        return stage(result, x.dtype)
    return mapped(x.dims, x.dtype, lambda *index: dtypes.rounded(result.at(index), x.dtype))


@lowers("index_put", "_index_put_impl", "_unsafe_index_put")
def index_put(x: Staged, given: Any, new: Staged, accumulate: bool = False, *_: Any) -> Staged:
    shape, place = _advanced(x, given)
    while new.dim() > len(shape) and new.dims[0] == 1:
        new = views.squeeze(new, 0)
    tensors.check_stretches(new, shape)
    return _scattered(x, shape, new, place, "add" if accumulate else None)


@lowers("embedding")
def embedding(table: Staged, index: Staged, *_: Any) -> Staged:
    rows, shape = _positions(index, table.dims[0]), [*index.dims, table.dims[1]]
    return mapped(shape, table.dtype, lambda *at: table.value.at([rows.at(at[:-1]), at[-1]]))


@lowers("embedding_dense_backward")
def embedding_backward(
    grad: Staged, index: Staged, count: Any, padding: int, scaled: bool
) -> Staged:
    if padding >= 0 or scaled:
        raise Refused("kernels have no gradient for an embedding with these options")
    return index_put(creation.full([count, grad.shape[-1]], 0, grad.dtype), [index], grad, True)


def _along_axis(x: Staged, dim: int, index: Staged) -> list[Staged | None]:
    axis = from_first(dim, x.dim())
    return [*[None] * axis, stage(_positions(views.view(index, [-1]), x.dims[axis]))]


@lowers("index_select")
def index_select(x: Staged, dim: int, index: Staged) -> Staged:
    return index_(x, _along_axis(x, dim, index))


@lowers("index_add")
def index_add(x: Staged, dim: int, index: Staged, new: Staged, alpha: Any = 1) -> Staged:
    return index_put(x, _along_axis(x, dim, index), RULES["mul"](new, alpha), True)


def _element_places(x: Staged, dim: int, index: Staged, new: Any = None) -> Any:
    """For `gather` and `scatter`, the function from an index into `index` to one into `x`."""
    if x.dim() == 0:
        raise Refused("kernels gather and scatter no scalars")
    axis = from_first(dim, x.dim())
    for other, skipped in ((x, axis), (new, None)):
        if isinstance(other, Staged):
            builder.assume(scalars.const(other.dim() == index.dim(), BOOL), "the ranks are equal")
            for i, pair in enumerate(zip(index.dims, other.dims)):
                if i != skipped:
                    builder.assume(
                        indices.at_most(*pair), "the indices are no larger than the data"
                    )
    positions = _positions(index, x.dims[axis])
    return lambda at: replaced(at, axis, positions.at(at))


@lowers("gather")
def gather(x: Staged, dim: int, index: Staged, **_: Any) -> Staged:
    place = _element_places(x, dim, index)
    return mapped(index.dims, x.dtype, lambda *at: x.value.at(place(at)))


@lowers("scatter", "scatter_reduce")
def scatter(
    x: Staged, dim: int, index: Staged, new: Any, reduce: str = "", include_self: bool = True
) -> Staged:
    if reduce == "mean" or not include_self:
        raise Refused("kernels have no such scatter")
    place = _element_places(x, dim, index, new)
    return _scattered(x, index.dims, new, place, _COMBINES.get(reduce))


RULES["scatter_add"] = partial(scatter, reduce="add")


@lowers("nonzero")
def nonzero(x: Staged) -> Staged:
    flat = creation.to_dtype(views.view(x, [-1]), BOOL)
    (length,) = flat.dims
    known = indices.Range(0, indices.MAX_SIZE, indices.typical(length) // 2, length + 1)
    count = builder.read_integer(RULES["sum"](flat).value.at([]), known)
    counts = RULES["cumsum"](flat, 0).value

    def put(i: Size) -> tuple[Expr, list[Size]]:
        # The zeros all go to one more place at the end.
        return cast(i, I64), [scalars.select(flat.value.at([i]), counts.at([i]) - 1, count)]

    found = builder.scatter(builder.full([count + 1], 0, I64), flat.dims, put)
    columns = [
        builder.map_(
            [count, 1], lambda i, _, axis=axis: indices.unravel(found.at([i]), x.dims)[axis]
        )
        for axis in range(x.dim())
    ]
    return (
        stage(builder.concat(columns, 1))
        if columns
        else creation.full([sizes.to_torch(count), 0], 0)
    )
