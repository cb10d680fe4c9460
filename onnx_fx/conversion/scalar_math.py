"""Elementwise arithmetic on sizes and counters, as Python integers."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir import DataType
from torch import fx

from onnx_fx.conversion.attributes import read_attributes
from onnx_fx.conversion.scope import Scope
from onnx_fx.conversion.symbols import (
    MAX_SCALARS,
    SCALAR_TYPES,
    WHOLE_FLOATS,
    Constant,
    Quotients,
    Scalars,
    Symbol,
    as_scalars,
    scalars,
    simplest,
)
from onnx_fx.ops import sizes
from onnx_fx.ops.registry import is_standard

_NUMERIC: dict[str, Callable[..., Any]] = {
    "Abs": abs,
    "Add": operator.add,
    "Div": sizes.divide,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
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
    "Not": torch.sym_not,
    "Or": operator.or_,
}
_ROUNDING: dict[str, Callable[..., Any]] = {
    "Floor": operator.floordiv,
    "Ceil": sizes.divide_up,
    "Cast": sizes.divide,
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


def apply(scope: Scope, function: Callable[..., Any], *operands: Any) -> Any:
    """One scalar operation, done now if it can be."""
    if function in _COMMUTATIVE and not isinstance(operands[0], fx.Node):
        operands = operands[::-1]
    if function in _NEUTRAL and operands[1] == _NEUTRAL[function]:
        return operands[0]
    if function is sizes.choose and not isinstance(operands[0], fx.Node):
        return operands[1] if operands[0] else operands[2]
    divides_by_zero = function in (operator.mod, *_ROUNDING.values()) and operands[1] == 0
    if not divides_by_zero and not any(isinstance(operand, fx.Node) for operand in operands):
        return function(*operands)
    is_logical = function is operator.ne or function in _LOGICAL.values()
    return scope.call(function, *operands, returns=bool if is_logical else int)


def _each(
    scope: Scope, function: Callable[..., Any], parts: list[Scalars], dtype: DataType
) -> Scalars:
    arrays = np.broadcast_arrays(*(part.items for part in parts))
    items = [apply(scope, function, *operands) for operands in zip(*(a.flat for a in arrays))]
    return Scalars(np.array(items, dtype=object).reshape(arrays[0].shape), dtype)


def _may_overflow(op_type: str, parts: list[Scalars]) -> bool:
    """Python's integers neither wrap nor round, so hashes and the like stay in tensors."""
    bits = {DataType.INT32: 31, DataType.FLOAT: 24, DataType.DOUBLE: 53}.get(parts[0].dtype, 63)
    limit = {"Mul": 2 ** (bits // 2 - 2), "Add": 2 ** (bits - 1), "Sub": 2 ** (bits - 1)}
    given = [
        abs(item) for part in parts for item in part.items.flat if not isinstance(item, fx.Node)
    ]
    return op_type in limit and max(given, default=0) > limit[op_type]


def _cast(scope: Scope, source: Scalars, to: DataType) -> Scalars:
    if (source.dtype == DataType.BOOL) == (to == DataType.BOOL):
        return Scalars(source.items, to)
    if to == DataType.BOOL:
        return _each(scope, operator.ne, [source, scalars(0)], to)
    return _each(scope, sizes.choose, [source, scalars(1), scalars(0)], to)


def _convert_type(scope: Scope, node: ir.Node, source: Symbol) -> Symbol:
    """Cast, Floor and Ceil."""
    to = node.outputs[0].dtype
    if to not in SCALAR_TYPES:
        return None
    if isinstance(source, Quotients):
        if node.op_type == "Cast" and not to.is_integer():
            return source if to == source.dtype else None
        return _each(scope, _ROUNDING[node.op_type], [source.numerators, source.denominators], to)
    if not isinstance(source, Scalars):
        return None
    literal = [abs(item) for item in source.items.flat if not isinstance(item, fx.Node)]
    if to != DataType.INT64 and max(literal, default=0) >= (2**31 if to.is_integer() else 2**24):
        return None
    return _cast(scope, source, to)


def _times_fraction(scope: Scope, whole: Symbol, factor: Symbol) -> Symbol:
    """`size * 0.5`: a factor such as this one is exact in floats."""
    if not isinstance(whole, Scalars) or not isinstance(factor, Constant):
        return None
    if (
        whole.dtype not in WHOLE_FLOATS
        or factor.array.size != 1
        or not 0 < factor.array.item() < 64
    ):
        return None
    numerator, denominator = factor.array.item().as_integer_ratio()
    if denominator > 64:
        return None
    top = scalars(np.full(factor.array.shape, numerator).tolist())
    product = _each(scope, operator.mul, [whole, top], whole.dtype)
    return Quotients(product, scalars(denominator, whole.dtype))


def _compute(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> Symbol:
    name = node.op_type
    if name in _ROUNDING:
        return _convert_type(scope, node, inputs[0])
    if any(read_attributes(node).values()):  # fmod, or broadcasting as it was before opset 7
        return None
    parts = [part for part in map(as_scalars, inputs) if part is not None]
    if len(parts) < len(inputs):
        if name == "Mul":
            return _times_fraction(scope, *inputs) or _times_fraction(scope, *inputs[::-1])
        return None
    dtype = parts[-1].dtype
    try:
        too_many = np.broadcast(*(part.items for part in parts)).size > MAX_SCALARS
    except ValueError:
        return None
    if too_many or _may_overflow(name, parts) or (name == "Where" and dtype == DataType.BOOL):
        return None
    if name in _LOGICAL:
        return _each(scope, _LOGICAL[name], parts, DataType.BOOL)
    if dtype in WHOLE_FLOATS and name in ("Div", "Mod"):
        return Quotients(*parts) if name == "Div" else None
    if name in ("Min", "Max"):
        return functools.reduce(lambda a, b: _each(scope, _NUMERIC[name], [a, b], dtype), parts)
    return _each(scope, _NUMERIC[name], parts, dtype)


def compute(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> list[Symbol] | None:
    if not is_standard(node, *_NUMERIC, *_LOGICAL, *_ROUNDING):
        return None
    if all(isinstance(symbol, Constant) for symbol in inputs):
        return None
    result = _compute(scope, node, inputs)
    if result is None:
        return None
    return [simplest(result) if isinstance(result, Scalars) else result]
