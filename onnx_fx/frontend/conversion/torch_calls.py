"""Plain torch calls for nodes whose types and constant operands leave nothing to decide.

They read like hand-written code and skip a Python call. Every other node calls its operator.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir import DataType
from torch import fx

from onnx_fx.common import dtypes, graphs
from onnx_fx.frontend.conversion.attributes import read_attributes
from onnx_fx.frontend.conversion.binder import call_operator
from onnx_fx.frontend.conversion.scope import Scope
from onnx_fx.frontend.conversion.symbols import (
    Constant,
    Scalars,
    Symbol,
    as_scalars,
    literals,
    scalars,
)
from onnx_fx.frontend.rewrite.editing import readers
from onnx_fx.ops import cast, creation, precision, sequence
from onnx_fx.ops.registry import is_standard

_WIDE = dtypes.FLOATS | {DataType.INT64, DataType.INT32}
_ORDINARY = _WIDE | {DataType.INT16, DataType.INT8, DataType.UINT8, DataType.BOOL}
_LARGEST_HALF = torch.finfo(torch.float16).max
_SMALLEST_HALF = 2.0**-24
_MAX_SUBSCRIPTS = 8
_BINARY: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}
_MIRRORED: dict[Any, Any] = {
    operator.add: operator.add,
    operator.mul: operator.mul,
    operator.sub: torch.rsub,
    operator.eq: operator.eq,
    operator.gt: operator.lt,
    operator.ge: operator.le,
    operator.lt: operator.gt,
    operator.le: operator.ge,
}


def _dtype(node: ir.Node, index: int = 0) -> DataType | None:
    value = node.inputs[index]
    return None if value is None else value.dtype


def _number(symbol: Symbol) -> Any:
    """A 0-d operand as a Python number, or None."""
    if isinstance(symbol, Scalars) and symbol.items.ndim == 0 and symbol.dtype in _WIDE:
        return symbol.items.item()
    if isinstance(symbol, Constant) and symbol.array.ndim == 0 and symbol.dtype in _WIDE:
        number = float(symbol.array) if symbol.dtype in dtypes.FLOATS else int(symbol.array)
        return number if math.isfinite(number) else None
    return None


def _small_literal(symbol: Symbol) -> Any:
    """A 0-d constant that every float type can hold, as a Python number, or None."""
    number = _number(symbol) if isinstance(symbol, Constant) else None
    fits = number is not None and abs(number) <= _LARGEST_HALF and not _is_epsilon(number)
    return number if fits else None


def _is_epsilon(number: Any) -> bool:
    return isinstance(number, float) and 0 < abs(number) < _SMALLEST_HALF


def _operand(node: ir.Node, symbol: Symbol) -> Any:
    """Like `_number`, but masks and epsilons stay buffers, which `.half()` keeps within range."""
    number = _number(symbol)
    if not isinstance(number, float) or node.op_type == "Div":
        return number
    is_lost = _is_epsilon(number) and node.op_type != "Mul"
    return None if is_lost or precision.is_mask(number) else number


def _binary(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> fx.Node | None:
    function, (left, right) = _BINARY[node.op_type], inputs
    allowed = dtypes.FLOATS if node.op_type == "Div" else _WIDE
    if _dtype(node) not in allowed or _dtype(node, 1) != _dtype(node) or read_attributes(node):
        return None
    if (number := _operand(node, right)) is not None:
        return scope.call(function, scope.tensor(left), number)
    if (number := _operand(node, left)) is not None and function in _MIRRORED:
        return scope.call(_MIRRORED[function], scope.tensor(right), number)
    return scope.call(function, scope.tensor(left), scope.tensor(right))


def _where(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> fx.Node | None:
    return (
        scope.call(torch.where, *map(scope.tensor, inputs))
        if _dtype(node, 1) in _ORDINARY
        else None
    )


def _matmul(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> fx.Node | None:
    if _dtype(node) not in dtypes.FLOATS:
        return None
    product: Any = precision.exact_matmul if scope.pinned else torch.matmul
    return scope.call(product, *map(scope.tensor, inputs))


def _cast(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> fx.Node | None:
    source, to = _dtype(node), node.outputs[0].dtype
    if source not in _ORDINARY or to not in _ORDINARY or set(node.attributes) != {"to"}:
        return None
    tensor = scope.tensor(inputs[0])
    if source == to and to not in dtypes.FLOATS:
        return tensor
    # What leaves a graph is stored, and so it is rounded in any case.
    stays = any(n and not any(graphs.bodies(n)) for n in readers(node.outputs[0]))
    rounds = to == DataType.FLOAT16 and stays
    return scope.call(cast.cast_and_round if rounds else "to", tensor, scope.dtype(to))


def _gather(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> fx.Node | None:
    index = as_scalars(inputs[1])
    if index is None or index.items.ndim != 0:
        return None
    axis = read_attributes(node).get("axis", 0)
    return scope.call(torch.select, scope.tensor(inputs[0]), axis, index.items.item())


def _ints(node: ir.Node, inputs: list[Symbol], name: str) -> list[int] | None:
    """An attribute, or the constant second input that replaced it."""
    return literals(inputs[1]) if len(inputs) > 1 else read_attributes(node).get(name)


def _unsqueeze(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> fx.Node | None:
    axes = _ints(node, inputs, "axes")
    return (
        scope.call(torch.unsqueeze, scope.tensor(inputs[0]), *axes)
        if axes and len(axes) == 1
        else None
    )


def _reshape(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> fx.Node | None:
    shape = _ints(node, inputs, "shape")
    return (
        None
        if not shape or 0 in shape
        else scope.call(torch.reshape, scope.tensor(inputs[0]), shape)
    )


def _transpose(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> fx.Node | None:
    order = read_attributes(node).get("perm")
    return scope.call(torch.permute, scope.tensor(inputs[0]), order) if order else None


def _concat(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> fx.Node | None:
    """Only where the other sizes are known to agree, since those of an empty input need not."""
    axis = read_attributes(node).get("axis")
    shapes = [list(value.shape or [None, None]) if value else [] for value in node.inputs]
    if axis is None or not all(-len(shape) <= axis < len(shape) for shape in shapes):
        return None
    others = [shape[:axis] + shape[axis:][1:] for shape in shapes]
    if not all(isinstance(n, int) for n in others[0]) or others.count(others[0]) < len(others):
        return None
    return scope.call(torch.cat, list(map(scope.tensor, inputs)), axis)


def _slice(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> fx.Node | None:
    given = [literals(symbol) if symbol is not None else [] for symbol in inputs[3:]]
    axes, steps = (given + [[], []])[:2]
    bounds = [as_scalars(symbol) for symbol in inputs[1:3]]
    if not bounds or bounds[0] is None or bounds[1] is None or axes is None or steps is None:
        return None
    starts, ends = list(bounds[0].items.flat), list(bounds[1].items.flat)
    axes, steps = axes or list(range(len(starts))), steps or [1] * len(starts)
    reverses = (starts, steps) == ([-1], [-1]) and ends in ([-(2**63)], [1 - 2**63])
    if reverses and len(axes) == 1 and _dtype(node) in _ORDINARY:
        return scope.call(torch.flip, scope.tensor(inputs[0]), axes)
    if len({len(starts), len(ends), len(axes), len(steps)}) > 1 or not all(
        0 < n < 2**31 for n in steps
    ):
        return None
    if any(abs(axis) > _MAX_SUBSCRIPTS for axis in axes):
        return None
    result = scope.tensor(inputs[0])
    for axis, start, end, step in zip(axes, starts, ends, steps):
        part = slice(start or None, None if end == 2**63 - 1 else end, None if step == 1 else step)
        whole = [slice(None)] * (axis if axis >= 0 else -1 - axis)
        result = scope.item(result, (*whole, part) if axis >= 0 else (..., part, *whole))
    return result


def _power(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> fx.Node | None:
    exponent = _small_literal(inputs[1])
    if _dtype(node) not in dtypes.FLOATS or exponent is None or read_attributes(node):
        return None
    return scope.call(torch.pow, scope.tensor(inputs[0]), exponent)


def _clip(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> fx.Node | None:
    bounds = [_small_literal(symbol) for symbol in inputs[1:]]
    omitted = sum(symbol is None for symbol in inputs[1:])
    if _dtype(node) not in _WIDE or bounds.count(None) != omitted or omitted == len(bounds):
        return None
    return scope.call(torch.clamp, scope.tensor(inputs[0]), *bounds)


def _pad(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> Symbol:
    """A constant zero is what Pad fills with anyway, at a third of the cost."""
    if len(inputs) < 3 or _dtype(node) not in _ORDINARY or literals(inputs[2]) != [0]:
        return None
    return call_operator(scope, node, [*inputs[:2], None, *inputs[3:]])[0]


def _range(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> fx.Node | None:
    """A range over sizes, whose length is then a size too."""
    parts = [part for part in map(as_scalars, inputs) if part and part.items.size == 1]
    if len(parts) != 3:
        return None
    bounds = [part.items.item() for part in parts]
    return scope.call(creation.integer_range, *bounds, scope.dtype(parts[0].dtype), scope.device())


def _split_to_sequence(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> fx.Node | None:
    split = as_scalars(inputs[1]) if inputs[1:] and inputs[1] is not None else scalars(1)
    if split is None:
        return None
    attributes, data = read_attributes(node), scope.tensor(inputs[0])
    axis, returns = attributes.get("axis", 0), list[torch.Tensor]
    if split.items.ndim:
        return scope.call(sequence.split_by, data, list(split.items.flat), axis, returns=returns)
    size, keepdims = split.items.item(), bool(attributes.get("keepdims", 1))
    if not node.meta.get("fixed_positions"):
        return scope.call(sequence.split_evenly, data, size, axis, keepdims, returns=returns)
    if size == 1 and not keepdims:
        return scope.call(torch.unbind, data, axis, returns=returns)
    return scope.call(torch.split, data, size, axis, returns=returns)


def _sequence_at(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> fx.Node | None:
    parts, position = inputs[0], literals(inputs[1])
    is_split = isinstance(parts, fx.Node) and parts.target in (torch.split, torch.unbind)
    return (
        scope.item(scope.tensor(parts), *position)
        if is_split and position and not position[1:]
        else None
    )


_RULES: dict[str, Callable[[Scope, ir.Node, list[Symbol]], Symbol]] = {
    **dict.fromkeys(_BINARY, _binary),
    "Cast": _cast,
    "Clip": _clip,
    "Concat": _concat,
    "Gather": _gather,
    "MatMul": _matmul,
    "Pad": _pad,
    "Pow": _power,
    "Range": _range,
    "Reshape": _reshape,
    "SequenceAt": _sequence_at,
    "Slice": _slice,
    "SplitToSequence": _split_to_sequence,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
    "Where": _where,
}


def call_torch(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> list[Symbol] | None:
    result = _RULES[node.op_type](scope, node, inputs) if is_standard(node, *_RULES) else None
    return None if result is None else [result]
