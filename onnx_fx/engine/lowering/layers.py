"""Norms, activations and resizing. torch's decompositions would serve, but stage slowly."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from onnx_fx.engine.language import builder, indices, scalars
from onnx_fx.engine.language.graph import Value
from onnx_fx.engine.language.scalars import F32, I64, Expr, Size, apply, cast, select
from onnx_fx.engine.lowering import reductions, views
from onnx_fx.engine.lowering.pointwise import elementwise
from onnx_fx.engine.lowering.sizes import checked_shape
from onnx_fx.engine.lowering.tensors import SHORTCUTS, Staged, replaced, shortcut, stage

add, sub, mul, div = (partial(apply, op) for op in ("add", "sub", "mul", "div"))


def _are_floats(*tensors: Staged | None) -> bool:
    return all(x is None or x.dtype == F32 for x in tensors)


def _hard_gate(x: Expr) -> Expr:
    return apply("min", apply("max", add(x, 3), 0), 6)


def _swish(x: Expr, gate: Expr) -> Expr:
    return div(x, add(apply("exp", apply("neg", gate)), 1))


def _activation(function: Any, formula: Any) -> None:
    def rule(x: Staged, *options: Any, inplace: bool = False, **named: Any) -> Staged | None:
        is_plain = _are_floats(x) and not inplace
        return elementwise(F32, lambda y: formula(y, *options, **named), x) if is_plain else None

    SHORTCUTS[function] = rule


def _gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        return _swish(x, mul(x, add(mul(mul(x, x), 0.0713548163), 1.5957691216)))
    return apply("gelu", x)


_activation(functional.gelu, _gelu)
_activation(functional.silu, lambda x: _swish(x, x))
_activation(functional.hardswish, lambda x: mul(mul(x, _hard_gate(x)), 1 / 6))
_activation(
    functional.leaky_relu,
    lambda x, negative_slope=0.01: select(apply("lt", 0, x), x, mul(x, negative_slope)),
)


def _inverse_deviation(variance: Staged, epsilon: float) -> Staged:
    return elementwise(F32, lambda v: div(1, apply("sqrt", add(v, epsilon))), variance)


def _affine(x: Staged, mean: Staged, factor: Staged, *rest: Staged | None) -> Staged:
    """`(x - mean) * factor`, times the first of the rest and plus the second."""
    steps = [(op, operand) for op, operand in zip((mul, add), rest) if operand is not None]

    def formula(y: Expr, centre: Expr, scale: Expr, *operands: Expr) -> Expr:
        y = mul(sub(y, centre), scale)
        for (op, _), operand in zip(steps, operands):
            y = op(y, operand)
        return y

    return elementwise(F32, formula, x, mean, factor, *(operand for _, operand in steps))


@shortcut(functional.layer_norm, torch.layer_norm)
def layer_norm(
    x: Staged,
    normalized_shape: Sequence[Any],
    weight: Staged | None = None,
    bias: Staged | None = None,
    eps: float = 1e-5,
    *_: Any,
) -> Staged | None:
    shape = checked_shape(normalized_shape)
    fits = all(y is None or y.dims == shape for y in (weight, bias))
    if not (shape and fits and x.dims[-len(shape) :] == shape and _are_floats(x, weight, bias)):
        return None
    variance, mean = reductions.var_mean(x, range(-len(shape), 0), 0, True)
    return _affine(x, mean, _inverse_deviation(variance, eps), weight, bias)


@shortcut(functional.batch_norm)
def batch_norm(
    x: Staged,
    running_mean: Staged | None,
    running_var: Staged | None,
    weight: Staged | None = None,
    bias: Staged | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Staged | None:
    given = running_mean, running_var, weight, bias
    fits = x.dim() >= 2 and all(y is None or y.dims == x.dims[1:2] for y in given)
    if (
        training
        or running_mean is None
        or running_var is None
        or not (fits and _are_floats(x, *given))
    ):
        return None
    factor = _inverse_deviation(running_var, eps)
    factor = factor if weight is None else elementwise(F32, mul, factor, weight)
    shape = [x.dims[1], *[1] * (x.dim() - 2)]
    mean, factor = (stage(views.reshaped(y.value, shape)) for y in (running_mean, factor))
    shift = None if bias is None else stage(views.reshaped(bias.value, shape))
    return _affine(x, mean, factor, None, shift)  # type: ignore[arg-type]


def _whole_factor(size: Size, count: Size) -> int | None:
    factor = indices.floor_divide(count, size)
    return factor if isinstance(factor, int) and factor > 0 and factor * size == count else None


def _stretched(x: Value, axis: int, count: Size, aligns_corners: bool) -> Value:
    """Linear interpolation along one axis, from positions that are rounded as torch's."""
    size, shape = x.shape[axis], replaced(x.shape, axis, count)
    if size == count:
        return x

    def position(i: Size) -> Expr:
        if aligns_corners:
            return mul(
                cast(i, F32), div(cast(size - 1, F32), cast(indices.maximum(count - 1, 1), F32))
            )
        step = div(cast(size, F32), cast(count, F32))
        return apply("max", sub(mul(add(cast(i, F32), 0.5), step), 0.5), 0)

    positions = builder.map_([count], position)
    last = scalars.lift(size - 1)
    lows = builder.map_([count], lambda i: apply("min", cast(positions.at([i]), I64), last))
    highs = builder.map_([count], lambda i: apply("min", add(lows.at([i]), 1), last))
    shares = builder.map_(
        [count], lambda i: apply("min", sub(positions.at([i]), cast(lows.at([i]), F32)), 1)
    )

    def element(*index: Size) -> Expr:
        low, high = (x.at(replaced(index, axis, y.at([index[axis]]))) for y in (lows, highs))
        share = shares.at([index[axis]])
        return add(mul(low, sub(1, share)), mul(high, share))

    return builder.map_(shape, element)


@shortcut(functional.interpolate)
def interpolate(
    x: Staged, size: Any = None, mode: str = "nearest", **options: Any
) -> Staged | None:
    is_plain = not any(value for name, value in options.items() if name != "align_corners")
    if not (is_plain and isinstance(size, list) and x.dim() == len(size) + 2 == 4):
        return None
    counts = checked_shape(size)
    for n in (*x.dims[2:], *counts):
        builder.check(indices.at_most(1, n), "an image is empty")
    factors: list[Any] = list(map(_whole_factor, x.dims[2:], counts))
    if mode == "nearest-exact" and None not in factors:
        source = lambda at: [*at[:2], *map(indices.floor_divide, at[2:], factors)]  # noqa: E731
        return views.viewed(x, [*x.dims[:2], *counts], source)
    if mode != "bilinear" or not _are_floats(x):
        return None
    # Only the first pass gathers its elements one by one, and it has the fewer rows.
    wide = _stretched(x.value, 3, counts[1], bool(options.get("align_corners")))
    return stage(_stretched(wide, 2, counts[0], bool(options.get("align_corners"))))
