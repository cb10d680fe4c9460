"""Random masks. Each is a hash of the call's seed and of its place, so it can be made again."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from onnx_fx.engine.language import builder, indices
from onnx_fx.engine.language.scalars import F32, I32, I64, Expr, Size, apply, cast
from onnx_fx.engine.lowering.tensors import RULES, TRACES, Staged, lowers, mapped
from onnx_fx.fallbacks import Refused

# Odd numbers with well-spread bits: 2**64 and 2**32 over the golden ratio, and SplitMix64's.
_MULTIPLIERS = {I64: (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9), I32: (0x9E3779B1, 0x85EBCA6B)}


def _high_bits(x: Expr, count: int) -> Expr:
    return apply("and", apply("shr", x, 8 * x.dtype.itemsize - count), 2**count - 1)


def _mixed(x: Expr, salt: Size) -> Expr:
    x = apply("xor", x, cast(salt, x.dtype))
    for multiplier in _MULTIPLIERS[x.dtype]:
        x = apply("mul", apply("add", x, 1), multiplier)
        x = apply("xor", x, _high_bits(x, 4 * x.dtype.itemsize))
    return x


def next_stream() -> Expr | None:
    """A stream for one draw, or for one call of a body."""
    trace = TRACES[-1]
    trace.draws += 1
    return None if trace.stream is None else _mixed(trace.stream, trace.draws)


@contextmanager
def drawing_from(stream: Expr | None, step: Size) -> Iterator[None]:
    """A body that runs twice with the same stream and step draws the same numbers."""
    trace = TRACES[-1]
    before = trace.stream, trace.draws
    trace.stream, trace.draws = None if stream is None else _mixed(stream, step), 0
    try:
        yield
    finally:
        trace.stream, trace.draws = before


@lowers("rand_like")
def rand_like(x: Staged, **_: Any) -> Staged:
    stream, TRACES[-1].is_random = next_stream(), True
    if stream is None:
        raise Refused("random numbers are drawn where none were expected")
    key, strides = builder.map_([], lambda: stream), indices.contiguous_strides(x.dims)
    low, high = cast(key.at([]), I32), cast(apply("shr", key.at([]), 32), I32)

    def element(*index: Size) -> Expr:
        bits = _mixed(_mixed(low, indices.linear(index, strides)), high)
        uniform = apply("mul", cast(_high_bits(bits, 24), F32), 2.0**-24)
        return cast(uniform, x.value.dtype)

    return mapped(x.dims, x.value.dtype, element)


@lowers("bernoulli")
def bernoulli(x: Staged, p: Any = 0.5, **_: Any) -> Staged:
    return RULES["_to_copy"](RULES["lt"](rand_like(x), p), x.dtype)


@lowers("native_dropout")
def native_dropout(x: Staged, p: float, train: bool) -> tuple[Staged, Staged]:
    kept = RULES["ge"](rand_like(x), p if train else 0.0)
    return RULES["mul"](RULES["mul"](x, kept), 1 / (1 - p) if train else 1), kept
