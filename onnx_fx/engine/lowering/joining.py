"""Operators that join tensors, or pad one."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from onnx_fx.engine.language import builder, indices
from onnx_fx.engine.language.graph import Value
from onnx_fx.engine.language.scalars import Size
from onnx_fx.engine.lowering.creation import full
from onnx_fx.engine.lowering.sizes import assume_equal, checked_shape, from_torch
from onnx_fx.engine.lowering.tensors import (
    RULES,
    TRACES,
    Staged,
    element_of,
    from_first,
    lowers,
    replaced,
    stage,
)
from onnx_fx.engine.lowering.views import alias, placed, slice_, unsqueeze, viewed
from onnx_fx.fallbacks import Refused


@lowers("cat")
def cat(given: Sequence[Staged], dim: int = 0) -> Staged:
    dtype = given[0].dtype
    for x in given:
        dtype = torch.promote_types(dtype, x.dtype)
    # torch skips an empty vector, whatever the rank of the others.
    parts = [x for x in given if x.dims != (0,)] or given[:1]
    if len({x.dim() for x in parts}) > 1 or parts[0].dim() == 0:
        raise builder.Invalid("the parts differ in rank")
    axis, common = from_first(dim, parts[0].dim()), list(parts[0].dims)
    for x in parts:
        common = [n if i == axis else assume_equal(n, x.dims[i]) for i, n in enumerate(common)]
    values = [
        builder.map_(replaced(common, axis, x.dims[axis]), lambda *i, x=x: element_of(x, i, dtype))
        for x in [x for x in parts if x.dims[axis] != 0] or parts[:1]
    ]
    return stage(builder.concat(values, axis), dtype)


@lowers("stack")
def stack(parts: Sequence[Staged], dim: int = 0) -> Staged:
    return cat([unsqueeze(x, dim) for x in parts], dim)


def _padding(x: Staged, pad: Sequence[Any]) -> tuple[list[Size], tuple[Size, ...]]:
    """What is added before each axis, and the new shape."""
    amounts = [*pad, *[0] * (2 * x.dim() - len(pad))]
    before, after = amounts[-2::-2], amounts[::-2]
    shape = checked_shape([n + a + b for n, a, b in zip(x.shape, before, after)])
    for amount in map(from_torch, amounts):
        if isinstance(amount, int) and amount < 0:
            raise Refused("a padding is negative")
        builder.assume(indices.at_most(0, amount), "a padding is not negative")
    return list(map(from_torch, before)), shape


@lowers("constant_pad_nd")
def constant_pad(x: Staged, pad: Sequence[Any], value: Any = 0) -> Staged:
    for axis, (before, after) in enumerate(zip(pad[::2], pad[1::2]), 1):
        cuts = [-n if isinstance(n, int) and n < 0 else 0 for n in (before, after)]
        builder.check(indices.at_most(sum(cuts), x.dims[-axis]), "more is cut than there is")
        x = slice_(x, -axis, cuts[0], -cuts[1] or None)
    offsets, shape = _padding(x, [max(n, 0) if isinstance(n, int) else n for n in pad])
    if shape == x.dims:
        return alias(x)
    y = placed(full(shape, value, x.dtype), x, lambda at: [i + n for i, n in zip(at, offsets)])
    TRACES[-1].padded[y.value] = x.value, value, offsets
    return y


def without_padding(x: Value, fill: float, kept: int) -> tuple[Value, list[tuple[Size, Size]]]:
    """What was padded with this number on all but its first axes, and the pads of those others."""
    source, number, before = TRACES[-1].padded.get(x, (x, None, []))
    if (
        not isinstance(number, int | float)
        or number != fill
        or source.shape[:kept] != x.shape[:kept]
    ):
        return x, []
    sizes = list(zip(before, source.shape, x.shape))[kept:]
    return source, [(first, new - old - first) for first, old, new in sizes]


def _pad_from_inside(reflects: bool, x: Staged, pad: Sequence[Any]) -> Staged:
    offsets, shape = _padding(x, pad)
    for i, amount in enumerate(map(from_torch, pad)):
        fits = indices.at_most(amount + 1 if reflects else 1, x.dims[-1 - i // 2])
        builder.check(fits, "an axis is too short for its padding")

    def source(i: Size, offset: Size, size: Size) -> Size:
        if not reflects:
            return indices.minimum(indices.maximum(i - offset, 0), size - 1)
        distance = indices.maximum(i - offset, offset - i)
        return indices.minimum(distance, 2 * (size - 1) - distance)

    return viewed(x, shape, lambda index: list(map(source, index, offsets, x.dims)))


for _rank in (1, 2, 3):
    RULES[f"reflection_pad{_rank}d"] = partial(_pad_from_inside, True)
    RULES[f"replication_pad{_rank}d"] = partial(_pad_from_inside, False)
