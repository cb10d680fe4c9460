"""Functions of float32 as arithmetic on a CPU's vectors, right to a few units in the last place.

A scalar gets the same arithmetic, so a result never depends on an element's position. The
coefficients are least-squares fits at Chebyshev nodes, the lowest power first.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

from onnx_fx.engine.language import scalars
from onnx_fx.engine.language.scalars import F32, I32, Expr, apply, bitcast, cast, select

_EXPM1 = (0.500000004, 0.166665434, 0.0416663663, 0.0083665623, 0.00139403221)
_ERF = (1.12837917, -0.376126269, 0.112835975, -0.0268543288, 0.00518931194, -0.000801885499)
_ERF += (7.88249711e-05,)  # type: ignore[assignment]
_ERFC = (
    0.510791372,
    0.343580419,
    0.139734781,
    0.0182187197,
    -0.0107419203,
    -0.00322340252,
    0.00149178667,
    0.000383173267,
    -0.000234980234,
)
_TAIL = (-1, -1.1511276808, -0.45900182666, -5.3105217636e-2, 7.8856768027e-3, -7.1101290828e-4)
_TAIL += (2.6573506123e-5,)  # type: ignore[assignment]
_EXP2 = (1, 0.6931469776, 0.24022242, 0.0555073376, 0.009671518, 0.0013264742)
_SIN = (-0.166666666, 0.00833333101, -0.000198408501, 2.7524249e-06, -2.38659628e-08)
# Each part but the last is so short that its product with a small integer is exact.
_LN2 = (0.693359375, math.log(2) - 0.693359375)
_PI = (3.140625, 8116 * 2.0**-23, math.pi - 3.140625 - 8116 * 2.0**-23)
# Adding this leaves the nearest integer in the last bits.
_ROUNDER = 1.5 * 2**23
_MAX_REDUCED_ANGLE = 8000.0

add, sub, mul, div, fma, less = (
    partial(apply, op) for op in ("add", "sub", "mul", "div", "fma", "lt")
)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = scalars.const(coefficients[-1], F32)
    for coefficient in coefficients[-2::-1]:
        total = fma(total, x, coefficient)
    return total


def _clamped(x: Expr, low: float, high: float) -> Expr:
    """NaN stays, as the second operand of `larger` and `smaller` does."""
    return apply("smaller", high, apply("larger", low, x))


def _remainder(x: Expr, multiple: Expr, parts: Sequence[float]) -> Expr:
    for part in parts:
        x = fma(multiple, -part, x)
    return x


def _split_exp(x: Expr) -> tuple[Expr, Expr]:
    """`n` and `q` such that `exp(x) == 2**n * (1 + q)`."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    r = _remainder(x, sub(shifted, _ROUNDER), _LN2)
    return sub(bitcast(shifted, I32), 0x4B400000), fma(mul(r, r), _polynomial(r, _EXPM1), r)


def _two_to(n: Expr) -> Expr:
    return bitcast(apply("shl", add(n, 127), 23), F32)


def _exp(x: Expr) -> Expr:
    n, q = _split_exp(_clamped(x, -150, 89))
    # Two factors reach subnormal numbers and infinity.
    half = _two_to(first := apply("shr", n, 1))
    return mul(fma(q, half, half), _two_to(sub(n, first)))


def _one_plus_exp(x: Expr) -> Expr:
    """As a sigmoid has it. The sum hides all small powers, so one factor is enough."""
    x = _clamped(x, -80, 89)
    shifted = fma(x, 1 / math.log(2), _ROUNDER + 126)
    r = _remainder(x, sub(shifted, _ROUNDER + 126), _LN2)
    twice = _polynomial(r, [2 * n for n in (1, 1, *_EXPM1)])
    return fma(twice, bitcast(apply("shl", bitcast(shifted, I32), 23), F32), 1)


def _moderate_expm1(x: Expr) -> Expr:
    n, q = _split_exp(x)
    return fma(q, _two_to(n), sub(_two_to(n), 1))


def _expm1(x: Expr) -> Expr:
    return select(less(80, x), _exp(x), _moderate_expm1(_clamped(x, -30, 80)))


def _tanh(x: Expr) -> Expr:
    grown = _moderate_expm1(apply("smaller", 20, mul(apply("abs", x), 2)))
    return apply("copysign", div(grown, add(grown, 2)), x)


def _log(x: Expr) -> Expr:
    is_tiny = less(x, 2.0**-126)
    # The offset is the bits of sqrt(1/2), which centres the mantissa on 1.
    bits = sub(bitcast(select(is_tiny, mul(x, 2.0**24), x), I32), 0x3F3504F3)
    mantissa = bitcast(add(apply("and", bits, 0x7FFFFF), 0x3F3504F3), F32)
    power = cast(apply("shr", bits, 23), F32)
    power = select(is_tiny, sub(power, 24), power)
    s = div(sub(mantissa, 1), add(mantissa, 1))
    series = fma(mul(s, mul(s, s)), _polynomial(mul(s, s), [2 / 3, 2 / 5, 2 / 7, 2 / 9]), add(s, s))
    result = fma(power, _LN2[0], fma(power, _LN2[1], series))
    special = select(less(x, 0), math.nan, select(apply("eq", x, 0), -math.inf, x))
    return select(apply("and", less(0, x), less(x, math.inf)), result, special)


def _log1p(x: Expr) -> Expr:
    """The factor makes up for the rounding of `1 + x`."""
    rounded = add(x, 1)
    is_plain = apply("or", apply("eq", rounded, 1), apply("eq", x, math.inf))
    return select(is_plain, x, mul(_log(rounded), div(x, sub(rounded, 1))))


def _tail(size: Expr) -> Expr:
    """`erfc` of a number that is not negative."""
    size = apply("smaller", 11, size)
    t = div(2, add(size, 2))
    return mul(mul(t, _polynomial(fma(t, 2, -1), _ERFC)), _exp(apply("neg", mul(size, size))))


def _erfc(x: Expr) -> Expr:
    tail = _tail(apply("abs", x))
    return select(less(x, 0), sub(2, tail), tail)


def _erf(x: Expr) -> Expr:
    size = apply("abs", x)
    far = apply("copysign", sub(1, _tail(apply("smaller", 4, size))), x)
    return select(less(size, 1), mul(x, _polynomial(mul(x, x), _ERF)), far)


def _gelu(x: Expr) -> Expr:
    """The polynomial is the logarithm to base 2 of the normal distribution's tail."""
    distance = apply("smaller", 14, apply("abs", x))
    power = apply("larger", -127, _polynomial(distance, _TAIL))
    shifted = add(power, _ROUNDER + 127)
    scale = bitcast(apply("shl", bitcast(shifted, I32), 23), F32)
    tail = mul(_polynomial(sub(power, sub(shifted, _ROUNDER + 127)), _EXP2), scale)
    return fma(apply("neg", distance), tail, apply("larger", 0, x))


def _wave(name: str, x: Expr) -> Expr:
    """The cosine is the sine a half turn later. C's library takes the largest angles."""
    shifted = add(fma(x, 1 / math.pi, 0.5 * (name == "cos")), _ROUNDER)
    r = _remainder(x, sub(sub(shifted, _ROUNDER), 0.5 * (name == "cos")), _PI)
    sine = fma(mul(r, mul(r, r)), _polynomial(mul(r, r), _SIN), r)
    near = bitcast(apply("xor", bitcast(sine, I32), apply("shl", bitcast(shifted, I32), 31)), F32)
    return scalars.make("patched", F32, (less(_MAX_REDUCED_ANGLE, apply("abs", x)), near, x), name)


def _floor(x: Expr) -> Expr:
    nearest = apply("rint", x)
    return select(less(x, nearest), sub(nearest, 1), nearest)


FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "exp": _exp,
    "one_plus_exp": _one_plus_exp,
    "expm1": _expm1,
    "tanh": _tanh,
    "log": _log,
    "log1p": _log1p,
    "erf": _erf,
    "erfc": _erfc,
    "gelu": _gelu,
    "sin": partial(_wave, "sin"),
    "cos": partial(_wave, "cos"),
    "floor": _floor,
    "ceil": lambda x: apply("neg", _floor(apply("neg", x))),
    "trunc": lambda x: apply("copysign", _floor(apply("abs", x)), x),
}
