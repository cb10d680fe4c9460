"""Conversions between float32 and the 16-bit floats, in integer operations that any target has."""

from collections.abc import Callable

import torch

from onnx_fx.engine.language.scalars import F32, I32, Expr, apply, bitcast, is_nan, select

_SIGN = -(2**31)


def _from_bits(bits: Expr, dtype: torch.dtype) -> Expr:
    if dtype == torch.bfloat16:
        return bitcast(apply("shl", bits, 16), F32)
    size = apply("and", bits, 0x7FFF)
    moved = apply("shl", size, 13)
    # Subnormal numbers are counted, since a product with a subnormal float32 may be slow.
    small = bitcast(apply("sub", bitcast(apply("or", size, 0x3F000000), F32), 0.5), I32)
    exponent = select(
        apply("lt", size, 0x7C00), apply("add", moved, 112 << 23), apply("or", moved, 255 << 23)
    )
    unsigned = select(apply("lt", size, 0x400), small, exponent)
    return bitcast(apply("or", unsigned, apply("and", apply("shl", bits, 16), _SIGN)), F32)


def _nearest_even(bits: Expr, dropped: int) -> Expr:
    """Adds what makes a cut of the last bits round to the nearest, and a tie to the even side."""
    is_odd = apply("and", apply("shr", bits, dropped), 1)
    return apply("add", apply("add", bits, 2 ** (dropped - 1) - 1), is_odd)


def _to_bits(x: Expr, dtype: torch.dtype) -> Expr:
    bits = bitcast(x, I32)
    if dtype == torch.bfloat16:
        return select(is_nan(x), 0x7FC0, apply("shr", _nearest_even(bits, 16), 16))
    size = apply("abs", x)
    normal = apply("sub", apply("shr", _nearest_even(bitcast(size, I32), 13), 13), 112 << 10)
    # Next to 0.5, a float32 has the spacing of float16's subnormal numbers.
    small = apply("sub", bitcast(apply("add", size, 0.5), I32), 0x3F000000)
    finite = select(apply("lt", size, 2.0**-14), small, apply("min", normal, 0x7C00))
    return apply(
        "or", select(is_nan(x), 0x7E00, finite), apply("and", apply("shr", bits, 16), 0x8000)
    )


def _round_to(x: Expr, dtype: torch.dtype) -> Expr:
    if dtype == torch.bfloat16:
        return select(
            is_nan(x), x, bitcast(apply("and", _nearest_even(bitcast(x, I32), 16), -65536), F32)
        )
    return _from_bits(_to_bits(x, dtype), dtype)


CONVERSIONS: dict[str, Callable[[Expr, torch.dtype], Expr]] = {
    "from_bits": _from_bits,
    "to_bits": _to_bits,
    "round_to": _round_to,
}
