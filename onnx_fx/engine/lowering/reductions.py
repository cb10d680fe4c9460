"""Operators that reduce an axis, accumulate along it, or order it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from onnx_fx.engine.language import builder, indices, scalars
from onnx_fx.engine.language.graph import Value
from onnx_fx.engine.language.scalars import BOOL, I32, I64, Expr, Size, apply, cast, select
from onnx_fx.engine.lowering import creation, dtypes, pointwise, sizes, views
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

# Each of the best is found by a pass over the axis. Past this much work, torch's sort is faster.
MAX_SEARCH_WORK = 2**20

Axes = int | Sequence[int] | None


def _axes(x: Staged, dim: Axes) -> list[int]:
    given = [dim] if isinstance(dim, int) else dim or range(x.dim())
    return sorted({from_first(axis, x.dim()) for axis in given} & {*range(x.dim())})


def along(combine: str, shape: Sequence[Size], axis: int, element: builder.Element) -> Value:
    """Reduce one axis of a formula, and keep it with size 1."""

    def term(*index: Size) -> Size:
        return element(*replaced(index[:-1], axis, index[-1]))

    return builder.reduce(combine, replaced(shape, axis, 1), shape[axis], term)


def _reduced(combine: str, x: Value, axes: list[int]) -> Value:
    """The axes stay, with size 1. Neighbours are reduced as one."""
    if not axes:
        return x
    first = last = axes[-1]
    while first - 1 in axes:
        first -= 1
    kept = [1 if first <= i <= last else n for i, n in enumerate(x.shape)]
    shape = [*x.shape[:first], indices.product(x.shape[first : last + 1]), *x.shape[last + 1 :]]
    merged = views.reshaped(x, shape)
    result = along(combine, shape, first, lambda *index: merged.at(index))
    return _reduced(combine, views.reshaped(result, kept), [i for i in axes if i < first])


def _finished(x: Value, axes: list[int], keepdim: bool, dtype: torch.dtype) -> Staged:
    x = views.reshaped(x, [n for i, n in enumerate(x.shape) if keepdim or i not in axes])
    return mapped(x.shape, dtype, lambda *index: dtypes.converted(x.at(index), dtype))


def _in_registers(x: Staged, dtype: torch.dtype) -> Value:
    """Truth values are counted as integers."""
    register = I32 if dtype == BOOL else dtypes.register_of(dtype)
    return builder.map_(x.dims, lambda *index: cast(element_of(x, index, dtype), register))


def _total(
    combine: str, x: Staged, dim: Axes = None, keepdim: bool = False, dtype: Any = None
) -> Staged:
    dtype, axes = dtype or (x.dtype if x.is_floating_point() else I64), _axes(x, dim)
    return _finished(_reduced(combine, _in_registers(x, dtype), axes), axes, keepdim, dtype)


RULES["sum"], RULES["prod"] = partial(_total, "add"), partial(_total, "mul")


def _mean(x: Value, axes: list[int], correction: float = 0) -> Value:
    total = _reduced("add", x, axes)
    count = cast(indices.product(x.shape[i] for i in axes), x.dtype)
    divisor = apply("max", apply("sub", count, correction), 0) if correction else count
    return builder.map_(total.shape, lambda *index: apply("div", total.at(index), divisor))


@lowers("mean")
def mean(x: Staged, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Staged:
    dtype, axes = dtype or x.dtype, _axes(x, dim)
    if not dtype.is_floating_point:
        raise builder.Invalid("integers have no mean")
    return _finished(_mean(_in_registers(x, dtype), axes), axes, keepdim, dtype)


@lowers("var_mean")
def var_mean(x: Staged, dim: Axes = None, correction: Any = None, keepdim: bool = False) -> Any:
    axes = _axes(x, dim)
    centre = _mean(x.value, axes)

    def square(*index: Size) -> Expr:
        distance = apply("sub", x.value.at(index), centre.at(index))
        return apply("mul", distance, distance)

    spread = _mean(builder.map_(x.dims, square), axes, 1 if correction is None else correction)
    return tuple(_finished(result, axes, keepdim, x.dtype) for result in (spread, centre))


RULES["var"] = lambda *args, **kwargs: var_mean(*args, **kwargs)[0]


def _extreme(combine: str, x: Staged, dim: Axes = None, keepdim: bool = False) -> Staged:
    axes = _axes(x, dim)
    for axis in axes:
        builder.assume(indices.at_most(1, x.dims[axis]), "an extreme is taken of something")
    return _finished(_reduced(combine, _in_registers(x, x.dtype), axes), axes, keepdim, x.dtype)


def _truth(combine: str, x: Staged, dim: Axes = None, keepdim: bool = False) -> Staged:
    axes = [] if dim == [] else _axes(x, dim)
    found = _reduced(combine, _in_registers(x, BOOL), axes)
    holds = builder.map_(found.shape, lambda *index: apply("lt", 0, found.at(index)))
    return _finished(holds, axes, keepdim, x.dtype if x.dtype == torch.uint8 else BOOL)


def _first_equal(x: builder.Element, best: Value, shape: Sequence[Size], axis: int) -> Value:
    """The first position of an extreme. NaN is the extreme wherever it occurs."""

    def position(*index: Size) -> Expr:
        element = scalars.lift(x(*index))
        is_best = apply("or", apply("eq", element, best.at(index)), scalars.is_nan(element))
        return select(is_best, cast(index[axis], I32), cast(shape[axis] - 1, I32))

    return along("min", shape, axis, position)


def _position(combine: str, x: Staged, dim: int | None = None, keepdim: bool = False) -> Staged:
    if dim is None or x.dim() == 0:
        flat = _position(combine, views.view(x, [-1]), 0)
        return views.view(flat, [1] * x.dim() * keepdim)
    axis, keys = from_first(dim, x.dim()), _in_registers(x, x.dtype)
    builder.check(indices.at_most(1, x.dims[axis]), "an empty axis has no extreme")
    best = _reduced(combine, keys, [axis])
    found = _first_equal(lambda *index: keys.at(index), best, x.dims, axis)
    return _finished(found, [axis], keepdim, I64)


def _extreme_and_position(combine: str, x: Staged, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Staged):
        return RULES[f"{combine}imum"](x, dim)
    if dim is None:
        return _extreme(combine, x)
    return _extreme(combine, x, dim, keepdim), _position(combine, x, dim, keepdim)


for _combine, _quantifier in (("max", "any"), ("min", "all")):
    RULES[f"a{_combine}"] = partial(_extreme, _combine)
    RULES[f"arg{_combine}"] = partial(_position, _combine)
    RULES[_combine] = partial(_extreme_and_position, _combine)
    RULES[_quantifier] = partial(_truth, _combine)


def _softmax(is_log: bool, x: Staged, dim: int, half_to_float: bool) -> Staged:
    if x.dim() == 0:
        return views.view(_softmax(is_log, views.view(x, [1]), 0, half_to_float), [])
    axes, dtype = _axes(x, dim), scalars.F32 if half_to_float else x.dtype
    shifted = RULES["sub"](stage(x.value), stage(_reduced("max", x.value, axes)))
    powers = RULES["exp"](shifted)
    total = stage(_reduced("add", powers.value, axes))
    result = RULES["sub"](shifted, RULES["log"](total)) if is_log else pointwise.div(powers, total)
    return creation.to_dtype(result, dtype)


RULES["_softmax"], RULES["_log_softmax"] = partial(_softmax, False), partial(_softmax, True)


@lowers("logsumexp")
def logsumexp(x: Staged, dim: Axes, keepdim: bool = False) -> Staged:
    if not x.is_floating_point():
        raise Refused("kernels have no logsumexp of integers")
    axes = _axes(x, dim)
    largest = stage(_reduced("max", x.value, axes))
    shift = pointwise.where(pointwise.isinf(largest), 0, largest, largest.dtype)
    total = _reduced("add", RULES["exp"](RULES["sub"](stage(x.value), shift)).value, axes)
    return _finished(pointwise.add(RULES["log"](stage(total)), shift).value, axes, keepdim, x.dtype)


def _rows_to_axis(rows: Value, axis: int, dtype: torch.dtype) -> Staged:
    """Put rows, each of size 1 on this axis, side by side on it."""

    def element(*index: Size) -> Expr:
        return dtypes.converted(rows.at([index[axis], *replaced(index, axis, 0)]), dtype)

    return mapped(replaced(rows.shape[1:], axis, rows.shape[0]), dtype, element)


def _running(combine: str, x: Staged, dim: int, dtype: Any = None) -> Staged:
    dtype = dtype or (x.dtype if x.is_floating_point() else I64)
    if x.dim() == 0 or 0 in x.dims:
        return creation.to_dtype(x, dtype)
    axis, terms = from_first(dim, x.dim()), _in_registers(x, dtype)
    builder.assume(indices.at_most(1, x.dims[axis]), "a running total has terms")
    # torch keeps the running total of float32 in float64.
    shape, wide = replaced(x.dims, axis, 1), scalars.F64 if dtype == scalars.F32 else terms.dtype

    def step(i: Expr, state: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        term = lambda index: cast(terms.at(replaced(index, axis, i)), wide)  # noqa: E731
        total = builder.map_(shape, lambda *at: apply(combine, state[0].at(at), term(at)))
        return [total], [total]

    start = builder.map_(shape, lambda *_: builder.identity(combine, wide))
    return _rows_to_axis(builder.repeat(x.dims[axis], [start], step)[1], axis, dtype)


RULES["cumsum"], RULES["cumprod"] = partial(_running, "add"), partial(_running, "mul")


def _sort_key(x: Expr, largest: bool) -> Expr:
    """An integer that is greater for a better element. NaN is the largest, and -0 equals 0."""
    if x.dtype.is_floating_point:
        highest = torch.iinfo(integer := I32 if x.dtype == scalars.F32 else I64).max
        size = scalars.bitcast(apply("abs", x), integer)
        x = select(scalars.is_nan(x), highest, select(apply("lt", x, 0), apply("neg", size), size))
    return x if largest else apply("not", x)


def best_positions(x: Staged, count: Size, dim: int, largest: bool) -> Staged:
    """Where the best elements of an axis are, best first. Equal ones keep their order."""
    axis = from_first(dim, x.dim())
    length, shape = x.dims[axis], replaced(x.dims, axis, 1)
    builder.check(indices.within(count, length + 1), "more are asked for than there are")
    if isinstance(work := count * length, int) and work > MAX_SEARCH_WORK:
        raise Refused("torch's sort is faster on so many elements")
    builder.assume(indices.at_most(work, MAX_SEARCH_WORK), "there are few elements to sort")
    if 0 in (count, *x.dims):
        return creation.full(replaced(x.dims, axis, count), 0, I64)
    elements = _in_registers(x, x.dtype)
    keys = builder.map_(x.dims, lambda *index: _sort_key(elements.at(index), largest))
    limits = torch.iinfo(keys.dtype)

    def step(_: Expr, last: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        def is_left(index: Sequence[Size]) -> Expr:
            key, (last_key, last_place) = keys.at(index), (value.at(index) for value in last)
            is_later = apply("lt", last_place, cast(index[axis], I32))
            is_tied = apply("and", apply("eq", key, last_key), is_later)
            return apply("or", apply("lt", key, last_key), is_tied)

        def place(*index: Size) -> Expr:
            is_best = apply("and", is_left(index), apply("eq", keys.at(index), best.at(index)))
            return select(is_best, cast(index[axis], I32), cast(length - 1, I32))

        best = along("max", x.dims, axis, lambda *i: select(is_left(i), keys.at(i), limits.min))
        found = along("min", x.dims, axis, place)
        return [best, found], [found]

    # A loop makes at least one step, which is harmless even on an empty axis.
    start = builder.full(shape, limits.max, keys.dtype), builder.full(shape, -1, I32)
    rows = builder.repeat(indices.maximum(count, 1), start, step)[2]
    return _rows_to_axis(builder.map_([count, *shape], lambda *i: rows.at(i)), axis, I64)


@lowers("topk")
def topk(x: Staged, k: Any, dim: int = -1, largest: bool = True, *_: Any) -> tuple[Staged, Staged]:
    positions = best_positions(x, sizes.from_torch(k), dim, largest)
    axis = from_first(dim, x.dim())
    element = lambda *i: x.value.at(replaced(i, axis, positions.value.at(i)))  # noqa: E731
    return mapped(positions.dims, x.dtype, element), positions


@lowers("sort")
def sort(x: Staged, dim: int = -1, descending: bool = False, **_: Any) -> tuple[Staged, Staged]:
    return topk(x, x.size(dim), dim, descending)
