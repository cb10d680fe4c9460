"""Elementwise arithmetic on sizes and counters, as Python integers."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType
from torch import fx

from onnx_fx.frontend.conversion.attributes import read_attributes
from onnx_fx.frontend.conversion.scope import Scope
from onnx_fx.frontend.conversion.symbols import (
    INTEGRAL_FLOATS,
    LARGE_SIZE,
    MAX_SCALARS,
    SCALAR_TYPES,
    Constant,
    Quotients,
    Scalars,
    Symbol,
    as_scalars,
    literals,
    magnitude,
    scalars,
    simplest,
    with_magnitude,
)
from onnx_fx.ops import sizes
from onnx_fx.ops.registry import is_standard

_NUMERIC: dict[str, Callable[..., Any]] = {
    "Abs": abs,
    "Add": operator.add,
    "Div": sizes.divide,
    "Max": max,
    "Min": min,
    "Mod": operator.mod,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
    "Where": sizes.choose,
}
_LOGICAL: dict[str, Callable[..., Any]] = {
    "And": operator.and_,
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Not": sizes.negate,
    "Or": operator.or_,
    "Xor": operator.ne,
}
_ROUNDING: dict[str, Callable[..., Any]] = {
    "Floor": operator.floordiv,
    "Ceil": sizes.divide_up,
    "Cast": sizes.divide,
    "CastLike": sizes.divide,
}
# A right operand that leaves the left one as it is.
_NEUTRAL: dict[Any, int] = {
    operator.add: 0,
    operator.sub: 0,
    operator.and_: True,
    operator.mul: 1,
    **dict.fromkeys(_ROUNDING.values(), 1),
}
_COMMUTATIVE = (operator.add, operator.mul, operator.and_)
_GROWING = {operator.add: "Add", operator.sub: "Sub", operator.mul: "Mul"}
_REDUCTIONS = {"ReduceMax": "Max", "ReduceMin": "Min", "ReduceProd": "Mul", "ReduceSum": "Add"}
# Whole floats beyond this come from more than a product of two sizes, and are likely to round.
_MAX_FLOAT_MAGNITUDE = LARGE_SIZE**2


def apply(scope: Scope, function: Callable[..., Any], *operands: Any) -> Any:
    """One scalar operation, done now if it can be."""
    if function in _COMMUTATIVE and not isinstance(operands[0], fx.Node):
        operands = operands[::-1]
    if function in _NEUTRAL and operands[1] == _NEUTRAL[function]:
        return operands[0]
    if function is sizes.choose and not isinstance(operands[0], fx.Node):
        return operands[1] if operands[0] else operands[2]
    # torch exports `expand` with a test of each size for -1.
    if (
        function is operator.eq
        and operands[1] == -1
        and getattr(operands[0], "target", 0) == "size"
    ):
        return False
    divides_by_zero = function in (operator.mod, *_ROUNDING.values()) and operands[1] == 0
    if not divides_by_zero and not any(isinstance(operand, fx.Node) for operand in operands):
        return function(*operands)
    if function in _LOGICAL.values():
        return scope.call(function, *operands, returns=bool)
    node = scope.call(function, *operands, returns=int)
    return with_magnitude(node, _GROWING.get(function, ""), operands)


def _wrapped(scope: Scope, item: Any, dtype: DataType) -> Any:
    """Python's integers do not overflow, but ONNX's do."""
    if not dtype.is_integer() or magnitude(item) < 2 ** (dtype.bitwidth - 1):
        return item
    if not isinstance(item, fx.Node):
        return sizes.wrap(item, dtype.bitwidth)
    node = scope.call(sizes.wrap, item, dtype.bitwidth, returns=int)
    return with_magnitude(node, "", [2 ** (dtype.bitwidth - 1)])


def _each(
    scope: Scope, function: Callable[..., Any], parts: list[Scalars], dtype: DataType
) -> Scalars:
    arrays = np.broadcast_arrays(*(part.items for part in parts))
    items = [apply(scope, function, *operands) for operands in zip(*(a.flat for a in arrays))]
    if function not in (max, min, operator.mod, sizes.choose):
        items = [_wrapped(scope, item, dtype) for item in items]
    return Scalars(np.array(items, dtype=object).reshape(arrays[0].shape), dtype)


def _needs_tensors(op_type: str, parts: list[Scalars]) -> bool:
    """Floats that may round stay in tensors, and so do hashes, which overflow at every step."""
    literal = magnitude([n for part in parts for n in part.items.flat if isinstance(n, int)])
    if parts[0].dtype not in INTEGRAL_FLOATS:
        return op_type == "Mul" and literal >= 2 ** (parts[0].dtype.bitwidth // 2)
    if op_type == "Mul":
        return literal > 2**10 or math.prod(map(magnitude, parts)) > _MAX_FLOAT_MAGNITUDE
    return op_type in ("Add", "Sub") and literal >= 2**23


def _cast(scope: Scope, source: Scalars, to: DataType) -> Scalars:
    if (source.dtype == DataType.BOOL) == (to == DataType.BOOL):
        if to == DataType.BOOL or to.bitwidth >= source.dtype.bitwidth:
            return Scalars(source.items, to)
        items = [_wrapped(scope, item, to) for item in source.items.flat]
        return Scalars(np.array(items, dtype=object).reshape(source.items.shape), to)
    if to == DataType.BOOL:
        return _each(scope, operator.ne, [source, scalars(0)], to)
    return _each(scope, sizes.choose, [source, scalars(1), scalars(0)], to)


def _convert_type(scope: Scope, node: ir.Node, source: Symbol) -> Symbol:
    """Cast, Floor and Ceil."""
    to = node.outputs[0].dtype
    if to not in SCALAR_TYPES:
        return None
    if isinstance(source, Quotients):
        if node.op_type.startswith("Cast") and not to.is_integer():
            return source if to == source.dtype else None
        return _each(scope, _ROUNDING[node.op_type], [source.numerators, source.denominators], to)
    if not isinstance(source, Scalars):
        return None
    literal = magnitude([item for item in source.items.flat if isinstance(item, int)])
    if to in INTEGRAL_FLOATS and (literal >= 2**24 or magnitude(source) > _MAX_FLOAT_MAGNITUDE):
        return None
    return _cast(scope, source, to)


def _times_fraction(scope: Scope, integral: Symbol, factor: Symbol) -> Symbol:
    """`size * 0.5`: a factor such as this one is exact in floats."""
    if not isinstance(integral, Scalars) or not isinstance(factor, Constant):
        return None
    if (
        integral.dtype not in INTEGRAL_FLOATS
        or factor.array.size != 1
        or not 0 < factor.array.item() < 64
    ):
        return None
    numerator, denominator = factor.array.item().as_integer_ratio()
    if denominator > 64:
        return None
    top = scalars(np.full(factor.array.shape, numerator).tolist())
    product = _each(scope, operator.mul, [integral, top], integral.dtype)
    return Quotients(product, scalars(denominator, integral.dtype))


def _plus_whole(scope: Scope, name: str, left: Symbol, right: Symbol) -> Symbol:
    """`size / stride + 1`, as exporters write the length of a convolution's result."""
    ratio, integral = (left, right) if isinstance(left, Quotients) else (right, left)
    term = as_scalars(integral)
    if not isinstance(ratio, Quotients) or term is None:
        return None
    scaled = _elementwise(scope, "Mul", [term, ratio.denominators])
    if not isinstance(scaled, Scalars):
        return None
    operands = [ratio.numerators, scaled] if ratio is left else [scaled, ratio.numerators]
    total = _elementwise(scope, name, operands)
    return Quotients(total, ratio.denominators) if isinstance(total, Scalars) else None


def _elementwise(scope: Scope, name: str, parts: list[Scalars]) -> Symbol:
    dtype = parts[-1].dtype
    try:
        too_many = np.broadcast(*(part.items for part in parts)).size > MAX_SCALARS
    except ValueError:
        return None
    if too_many or _needs_tensors(name, parts) or (name == "Where" and dtype == DataType.BOOL):
        return None
    if name in ("Equal", "Xor") and dtype == DataType.BOOL:  # torch cannot compare traced truths
        parts = [_cast(scope, part, DataType.INT64) for part in parts]
    if name in _LOGICAL:
        return _each(scope, _LOGICAL[name], parts, DataType.BOOL)
    if dtype in INTEGRAL_FLOATS and name in ("Div", "Mod"):
        return Quotients(*parts) if name == "Div" else None
    if name in ("Min", "Max"):
        return functools.reduce(lambda a, b: _each(scope, _NUMERIC[name], [a, b], dtype), parts)
    return _each(scope, _NUMERIC[name], parts, dtype)


def _reduce(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> Symbol:
    values = inputs[0]
    if not isinstance(values, Scalars) or not values.dtype.is_integer() or values.items.ndim != 1:
        return None
    if values.items.size == 0 or not reduces_vector(node, inputs):
        return None
    function = _NUMERIC[_REDUCTIONS[node.op_type]]
    total = functools.reduce(lambda a, b: apply(scope, function, a, b), values.items)
    total = _wrapped(scope, total, values.dtype)
    return scalars([total] if read_attributes(node).get("keepdims", 1) else total, values.dtype)


def reduces_vector(node: ir.Node, inputs: list[Symbol]) -> bool:
    """Whether a reduction whose input is a vector is known to reduce its one axis."""
    attributes = read_attributes(node)
    has_operand = len(inputs) > 1 and inputs[1] is not None
    axes = literals(inputs[1]) if has_operand else attributes.get("axes", [])
    return axes in ([0], [-1]) or (axes == [] and not attributes.get("noop_with_empty_axes"))


def _clip(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> Symbol:
    result = inputs[0]
    for name, bound in zip(("Max", "Min"), inputs[1:]):
        if bound is not None:
            limit = as_scalars(bound)
            if not isinstance(result, Scalars) or limit is None:
                return None
            result = _elementwise(scope, name, [result, limit])
    return result if len(inputs) > 1 and isinstance(result, Scalars) else None


def _compute(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> Symbol:
    name = node.op_type
    if name in _ROUNDING:
        return _convert_type(scope, node, inputs[0])
    if name in _REDUCTIONS:
        return _reduce(scope, node, inputs)
    if name == "Clip":
        return _clip(scope, node, inputs)
    if any(read_attributes(node).values()):  # fmod, or broadcasting as it was before opset 7
        return None
    parts = [part for part in map(as_scalars, inputs) if part is not None]
    if len(parts) == len(inputs):
        return _elementwise(scope, name, parts)
    if name == "Mul":
        return _times_fraction(scope, *inputs) or _times_fraction(scope, *inputs[::-1])
    return _plus_whole(scope, name, *inputs) if name in ("Add", "Sub") else None


def compute(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> list[Symbol] | None:
    if not is_standard(node, *_NUMERIC, *_LOGICAL, *_ROUNDING, *_REDUCTIONS, "Clip"):
        return None
    if all(isinstance(symbol, Constant) for symbol in inputs):
        return None
    result = _compute(scope, node, inputs)
    if result is None:
        return None
    return [simplest(result) if isinstance(result, Scalars) else result]
