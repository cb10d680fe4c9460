"""Operators that work on each element by itself."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onnx_fx.engine.language import builder, graph, scalars
from onnx_fx.engine.language.scalars import BOOL, F64, Expr, Size, apply, is_nan, select
from onnx_fx.engine.lowering import dtypes, sizes, tensors
from onnx_fx.engine.lowering.tensors import RULES, Staged, element_of, lowers, mapped, stage
from onnx_fx.fallbacks import Refused

# C's library has these under the same names.
_FUNCTIONS = ["exp", "expm1", "exp2", "log", "log1p", "log2", "log10", "sqrt", "erf", "erfc"]
_FUNCTIONS += ["sin", "cos", "tan", "asin", "acos", "atan", "atan2", "copysign"]
_FUNCTIONS += ["sinh", "cosh", "tanh", "asinh", "acosh", "atanh"]


def _sample(x: Any) -> Any:
    """A real operand from which torch derives the same types."""
    if isinstance(x, Staged):
        return torch.ones([1] * min(x.dim(), 1), dtype=x.dtype, device="cpu")
    return True if isinstance(x, torch.SymBool) else 1 if isinstance(x, torch.SymInt) else x


def _result_type(name: str, *args: Any, **kwargs: Any) -> torch.dtype:
    """It also raises torch's own error for types that the operator does not take."""
    return getattr(torch.ops.aten, name)(*map(_sample, args), **kwargs).dtype


def elementwise(dtype: torch.dtype, function: Callable[..., Expr], *operands: Any) -> Staged:
    """The function of operands that are converted to the type of its result."""

    def element(*index: Size) -> Expr:
        return dtypes.rounded(function(*(element_of(x, index, dtype) for x in operands)), dtype)

    return mapped(tensors.broadcast_shape(*operands), dtype, element)


def _rule(name: str, function: Callable[..., Expr]) -> None:
    RULES[name] = lambda *args: elementwise(_result_type(name, *args), function, *args)


def _numeric(name: str, for_truth: str) -> Callable[..., Expr]:
    return lambda a, b: apply(for_truth if a.dtype == BOOL else name, a, b)


def _whole(name: str) -> Callable[[Expr], Expr]:
    return lambda x: apply(name, x) if x.dtype.is_floating_point else x


def _sign(x: Expr) -> Expr:
    if x.dtype == BOOL:
        return x
    return apply("sub", *(scalars.cast(apply("lt", *pair), x.dtype) for pair in ((0, x), (x, 0))))


def _shift(op: str, x: Expr, amount: Expr) -> Expr:
    """As in torch, all bits leave if the amount is negative or too large."""
    last = 8 * x.dtype.itemsize - 1
    fits = apply("and", apply("le", 0, amount), apply("le", amount, last))
    shifted = apply(op, x, select(fits, amount, last))
    return shifted if op == "shr" else select(fits, shifted, 0)


def _sigmoid(x: Expr) -> Expr:
    return apply("div", 1, apply("add", apply("exp", apply("neg", x)), 1))


_add, _mul = _numeric("add", "or"), _numeric("mul", "and")
_max, _min = _numeric("max", "or"), _numeric("min", "and")

_SPELLED_OUT: dict[str, Callable[..., Expr]] = {
    **{name: partial(apply, name) for name in _FUNCTIONS},
    "mul": _mul,
    "neg": partial(apply, "neg"),
    "abs": partial(apply, "abs"),
    "maximum": _max,
    "minimum": _min,
    "clamp_min": _max,
    "clamp_max": _min,
    "sign": _sign,
    "sgn": _sign,
    "floor": _whole("floor"),
    "ceil": _whole("ceil"),
    "trunc": _whole("trunc"),
    "round": _whole("rint"),
    "relu": lambda x: apply("max", x, 0),
    "sigmoid": _sigmoid,
    "reciprocal": lambda x: apply("div", 1, x),
    "rsqrt": lambda x: apply("div", 1, apply("sqrt", x)),
    **dict.fromkeys(("__lshift__", "bitwise_left_shift"), partial(_shift, "shl")),
    **dict.fromkeys(("__rshift__", "bitwise_right_shift"), partial(_shift, "shr")),
    "bitwise_and": partial(apply, "and"),
    "bitwise_or": partial(apply, "or"),
    "bitwise_xor": partial(apply, "xor"),
    "bitwise_not": partial(apply, "not"),
}
for _name, _function in _SPELLED_OUT.items():
    _rule(_name, _function)


def _scaled(op: Callable[..., Expr], name: str, a: Any, b: Any, alpha: Any = 1) -> Staged:
    dtype = _result_type(name, a, b)
    if isinstance(alpha, int | float) and alpha == 1:
        return elementwise(dtype, op, a, b)
    return elementwise(dtype, lambda x, y, factor: op(x, _mul(y, factor)), a, b, alpha)


def _added_to(base: graph.Value, sparse: graph.Value) -> graph.Value | None:
    """The sum as scatters into `base`, if `sparse` is scatters that add to zeros."""
    node = sparse.node
    if isinstance(node, graph.Scatter) and node.combine == "add":
        start = _added_to(base, node.operands[0])
        if start is not None:
            put = node.formula.at
            split = lambda *i: (put(i).args[0], put(i).args[1:])  # noqa: E731
            return builder.scatter(start, node.formula.shape, split, "add")
    is_zero = isinstance(node, graph.Map) and node.formula.expr is scalars.const(0, sparse.dtype)
    return base if is_zero else None


@lowers("add")
def add(a: Any, b: Any, alpha: Any = 1) -> Staged:
    # The gradient of a row is zeros but for that row, and adding it should touch no others.
    if isinstance(a, Staged) and isinstance(b, Staged) and isinstance(alpha, int) and alpha == 1:
        is_alike = a.dims == b.dims and a.dtype == b.dtype == a.value.dtype
        for base, sparse in ((a.value, b.value), (b.value, a.value)) if is_alike else ():
            if isinstance(sparse.node, graph.Scatter) and (total := _added_to(base, sparse)):
                return stage(total)
    return _scaled(_add, "add", a, b, alpha)


RULES["sub"] = partial(_scaled, partial(apply, "sub"), "sub")
RULES["rsub"] = lambda a, b, alpha=1: RULES["sub"](b, a, alpha)


def _remainder(a: Expr, b: Expr) -> Expr:
    if not a.dtype.is_floating_point:
        return apply("mod", a, b)
    rest = apply("fmod", a, b)
    differs = apply("xor", apply("lt", rest, 0), apply("lt", b, 0))
    return select(apply("and", apply("ne", rest, 0), differs), apply("add", rest, b), rest)


def _dividing(name: str, function: Callable[..., Expr], a: Any, b: Any) -> Staged:
    dtype = _result_type(name, a, 1 if isinstance(b, int) else b)
    if not dtype.is_floating_point:
        is_valid = lambda *index: apply("ne", element_of(b, index, dtype), 0)  # noqa: E731
        builder.check_each(tensors.broadcast_shape(a, b), is_valid, "a division by zero")
    return elementwise(dtype, function, a, b)


def _floor_quotient(a: Expr, b: Expr) -> Expr:
    if a.dtype.is_floating_point:
        raise Refused("kernels have no floor division of floats")
    return apply("floordiv", a, b)


def _truncated_quotient(a: Expr, b: Expr) -> Expr:
    if a.dtype.is_floating_point:
        return apply("trunc", apply("div", a, b))
    return apply("floordiv", apply("sub", a, apply("fmod", a, b)), b)


RULES["remainder"] = partial(_dividing, "remainder", _remainder)
RULES["fmod"] = partial(_dividing, "fmod", partial(apply, "fmod"))
RULES["floor_divide"] = partial(_dividing, "floor_divide", _floor_quotient)


@lowers("div")
def div(a: Any, b: Any, rounding_mode: str | None = None) -> Staged:
    if rounding_mode is None:
        return elementwise(_result_type("div", a, b), partial(apply, "div"), a, b)
    quotient = _floor_quotient if rounding_mode == "floor" else _truncated_quotient
    return _dividing("floor_divide", quotient, a, b)


def _small_power(x: Expr, exponent: float) -> Expr:
    if exponent < 0:
        return apply("div", 1, _small_power(x, -exponent))
    if exponent in (0, 0.5, 1):
        return (
            scalars.const(1, x.dtype) if exponent == 0 else x if exponent == 1 else apply("sqrt", x)
        )
    return apply("mul", _small_power(x, exponent - 1), x)


@lowers("pow")
def power(x: Any, exponent: Any) -> Staged:
    dtype = _result_type("pow", x, exponent)
    if isinstance(exponent, int | float) and exponent in (-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4):
        return elementwise(dtype, partial(_small_power, exponent=exponent), x)
    if not dtype.is_floating_point:
        raise Refused("kernels have no powers of integers")
    return elementwise(dtype, partial(apply, "pow"), x, exponent)


@lowers("clamp")
def clamp(x: Staged, low: Any = None, high: Any = None) -> Staged:
    dtype = _result_type("clamp", x, low, high)
    for bound, limit, op in ((low, _max, "larger"), (high, _min, "smaller")):
        if dtype.is_floating_point and isinstance(bound, int | float) and not math.isnan(bound):
            x = elementwise(dtype, partial(apply, op), bound, x)  # one instruction, not three
        elif bound is not None:
            x = elementwise(dtype, limit, x, bound)
    return x


def _comparing(op: str, is_swapped: bool, a: Any, b: Any) -> Staged:
    common = torch.result_type(_sample(a), _sample(b))

    def element(*index: Size) -> Expr:
        pair = [element_of(x, index, common) for x in (a, b)[:: -1 if is_swapped else 1]]
        pair = [dtypes.rounded(x, common) if x.op == "const" else x for x in pair]
        return apply(op, *(scalars.cast(x, scalars.I32) if common == BOOL else x for x in pair))

    return mapped(tensors.broadcast_shape(a, b), BOOL, element)


for _name in scalars.COMPARISONS:
    RULES[_name] = partial(_comparing, _name, False)
RULES["gt"], RULES["ge"] = partial(_comparing, "lt", True), partial(_comparing, "le", True)
for _name in ("and", "or", "xor", "not"):
    RULES[f"logical_{_name}"] = partial(elementwise, BOOL, partial(apply, _name))


@lowers("isnan")
def isnan(x: Staged) -> Staged:
    return mapped(x.dims, BOOL, lambda *index: is_nan(x.value.at(index)))


@lowers("isinf")
def isinf(x: Staged) -> Staged:
    wide = x.value.dtype if x.is_floating_point() else F64
    return mapped(
        x.dims, BOOL, lambda *i: apply("eq", apply("abs", element_of(x, i, wide)), math.inf)
    )


@lowers("where")
def where(condition: Staged, a: Any, b: Any, dtype: torch.dtype | None = None) -> Staged:
    kind = dtype or _result_type("where", condition, a, b)

    def element(*index: Size) -> Expr:
        sides = [element_of(x, index, kind) for x in (a, b)]
        sides = [dtypes.rounded(x, kind) if x.op == "const" else x for x in sides]
        return select(element_of(condition, index, BOOL), *sides)

    return mapped(tensors.broadcast_shape(condition, a, b), kind, element)


@lowers("masked_fill")
def masked_fill(x: Staged, mask: Staged, number: Any) -> Staged:
    return where(mask, number, x, _result_type("masked_fill", x, mask, number))


@lowers("_local_scalar_dense", "item")
def item(x: Staged) -> Any:
    element = tensors.only_element(x)
    if element.op == "const":
        return element.data
    if x.is_floating_point():
        raise Refused("a float that the data decides is used as a Python number")
    number = sizes.to_torch(builder.read_integer(element))
    return number != 0 if x.dtype == BOOL else number


@lowers("_assert_async")
def assert_async(x: Staged, *_: Any) -> None:
    builder.check_each(x.dims, lambda *i: element_of(x, i, BOOL), "an operator's check fails")


def literal(x: Tensor) -> Staged:
    """A tensor that the code spells out with `torch.tensor`."""
    if x.numel() > 16:
        raise Refused("an operator makes a large constant of its own")
    register = dtypes.register_of(x.dtype)
    parts = [builder.full([1], number, register) for number in x.flatten().tolist()]
    joined = builder.concat(parts, 0) if parts else builder.full([0], 0, register)
    return RULES["view"](stage(joined, x.dtype), x.shape)
