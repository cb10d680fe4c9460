"""Shapes as lists of Python integers.

No result here depends on an inferred or declared size or rank: people call a model with other sizes
than its file declares, and exporters declare wrong ranks.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType
from torch import Tensor, fx

from onnx_fx.frontend.conversion.attributes import read_attributes
from onnx_fx.frontend.conversion.scalar_math import reduces_vector
from onnx_fx.frontend.conversion.scope import Scope, python_type
from onnx_fx.frontend.conversion.symbols import (
    INTEGRAL_FLOATS,
    LARGE_SIZE,
    MAX_SCALARS,
    Constant,
    IntList,
    Scalars,
    Symbol,
    as_scalars,
    literals,
    magnitude,
    scalars,
    simplest,
    with_magnitude,
)
from onnx_fx.ops import sequence, sizes
from onnx_fx.ops.registry import is_standard

_INTEGERS = (DataType.INT64, DataType.INT32)
_END = 2**63 - 1
_ELEMENTWISE = (
    "Add",
    "Div",
    "Equal",
    "Greater",
    "Less",
    "Max",
    "Min",
    "Mod",
    "Mul",
    "Sub",
    "Where",
)


def _list(scope: Scope, dtype: DataType, function: Callable[..., Any], *args: Any) -> IntList:
    return IntList(scope.call(function, *args, returns=list[int]), dtype)


def _taken(scope: Scope, values: IntList, function: Callable[..., Any], *args: Any) -> IntList:
    """What `function` takes from the list."""
    result = _list(scope, values.dtype, function, values.node, *args)
    with_magnitude(result.node, "", [values])
    return result


def _fits(values: IntList, dtype: DataType) -> bool:
    """Lists do not wrap around, so those that might overflow are left to tensors."""
    return dtype not in _INTEGERS or magnitude(values) < 2 ** (dtype.bitwidth - 1)


def _as_list(scope: Scope, symbol: Symbol) -> Any:
    """A node or a list that stands for a vector of integers, or None."""
    if isinstance(symbol, IntList):
        return symbol.node
    known = as_scalars(symbol)
    if known is None or known.items.ndim > 1 or known.dtype.is_floating_point():
        return None
    return [scope.as_int(item) for item in known.items.flat]


def _element(scope: Scope, values: IntList, index: Any) -> fx.Node:
    if values.shape_of is not None:
        return scope.call("size", values.shape_of, index, returns=int)
    return with_magnitude(scope.item(values.node, index, returns=int), "", [values])


def _unpack(scope: Scope, values: IntList, shape: list[int]) -> Scalars:
    """The elements of a list that must have this shape, which is checked when it runs."""
    checked = _taken(scope, values, sizes.exactly, math.prod(shape))
    items = [_element(scope, checked, index) for index in range(math.prod(shape))]
    return Scalars(np.array(items, dtype=object).reshape(shape), values.dtype)


def _part(scope: Scope, node: ir.Node, values: IntList, start: Any, end: Any) -> Symbol:
    if start == 0 and end == _END:
        return values
    if isinstance(start, int) and isinstance(end, int) and values.dtype in _INTEGERS:
        if start < 0 and end >= 2**31 - 1:
            end = 0
        elif end <= 0 <= start or start < 0 <= end:
            return _taken(scope, values, sizes.part, start, end)
        # A slice is clamped, so its length is known only if the inferred one agrees with it. Were
        # that wrong, reading an element past the end would fail loudly.
        inferred = node.outputs[0].shape
        if (
            inferred is not None
            and list(inferred) == [end - start]
            and 0 < end - start <= MAX_SCALARS
        ):
            return scalars([_element(scope, values, i) for i in range(start, end)], values.dtype)
        end = _END if start < 0 and end == 0 else end
    return _taken(scope, values, sizes.part, start, end)


def _shape(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> Symbol:
    (data,), attributes = inputs, read_attributes(node)
    start, end = attributes.get("start", 0), attributes.get("end", _END)
    if isinstance(data, Scalars | Constant):
        dims = (data.items if isinstance(data, Scalars) else data.array).shape
        return Constant(np.array(dims[start:end], np.int64))
    if isinstance(data, IntList):
        return simplest(scalars([scope.call(len, data.node, returns=int)][start:end]))
    tensor = scope.tensor(data)
    whole = _list(scope, DataType.INT64, sizes.shape, tensor)
    whole.shape_of = tensor if python_type(tensor) is Tensor else None
    return _part(scope, node, whole, start, end)


def _size(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> Symbol:
    (data,) = inputs
    if isinstance(data, Scalars | Constant):
        array = data.items if isinstance(data, Scalars) else data.array
        return Constant(np.array(array.size, np.int64))
    if isinstance(data, IntList):
        return scalars(scope.call(len, data.node, returns=int))
    dims = scope.call(sizes.shape, scope.tensor(data), returns=list[int])
    return scalars(_count(scope, dims))


def _count(scope: Scope, dims: fx.Node) -> fx.Node:
    return with_magnitude(scope.call(sizes.product, dims, returns=int), "", [2**30])


def _sequence_length(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> Symbol:
    return scalars(scope.call(sequence.length, inputs[0], returns=int))


def _gather(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> Symbol:
    values, indices = inputs[0], as_scalars(inputs[1])
    if not isinstance(values, IntList) or values.dtype not in _INTEGERS or indices is None:
        return None
    if read_attributes(node).get("axis", 0) not in (0, -1):
        return None
    items = [_element(scope, values, index) for index in indices.items.flat]
    return Scalars(np.array(items, dtype=object).reshape(indices.items.shape), values.dtype)


def _slice(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> Symbol:
    values, attributes = inputs[0], read_attributes(node)
    if not isinstance(values, IntList):
        return None
    given: list[Any] = [
        _as_list(scope, symbol) if symbol is not None else [] for symbol in inputs[1:]
    ]
    starts, ends, axes, steps = (given + [[]] * 4)[:4]
    starts, ends = attributes.get("starts", starts), attributes.get("ends", ends)
    if not all(isinstance(bound, list) and len(bound) == 1 for bound in (starts, ends)):
        return None
    if axes not in ([], [0], [-1]) or steps not in ([], [1]):
        return None
    return _part(scope, node, values, starts[0], ends[0])


def _concat(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> Symbol:
    lists = [symbol for symbol in inputs if isinstance(symbol, IntList)]
    parts = [_as_list(scope, symbol) for symbol in inputs] if lists else [None]
    if any(part is None for part in parts):
        return None
    joined: Any = functools.reduce(
        lambda a, b: (
            a + b
            if isinstance(a, list) and isinstance(b, list)
            else scope.call(operator.add, a, b, returns=list[int])
        ),
        [part for part in parts if part != []],
    )
    return IntList(with_magnitude(joined, "", parts), lists[0].dtype)


def _cast(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> Symbol:
    values, to = inputs[0], node.outputs[0].dtype
    if not isinstance(values, IntList) or to is None or not _fits(values, to):
        return None
    if to in INTEGRAL_FLOATS and values.dtype in _INTEGERS and magnitude(values) <= LARGE_SIZE:
        # Only scalars can be floats, as they must be to scale a size.
        length = node.outputs[0].shape and node.outputs[0].shape[0]
        if isinstance(length, int) and 0 < length <= MAX_SCALARS:
            return Scalars(_unpack(scope, values, [length]).items, to)
    if to not in _INTEGERS:
        return None
    return IntList(values.node, to, values.shape_of)


def _reshape(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> Symbol:
    values, shape = inputs[0], literals(inputs[-1])
    if not isinstance(values, IntList) or shape is None:
        return None
    if shape == [-1]:
        return values
    is_fixed = min(shape, default=1) > 0 and math.prod(shape) <= MAX_SCALARS
    return _unpack(scope, values, shape) if is_fixed and values.dtype in _INTEGERS else None


def _squeeze(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> Symbol:
    """A one-element slice of a shape, as a scalar."""
    values = inputs[0]
    axes = read_attributes(node).get("axes") or literals(inputs[-1])
    if not isinstance(values, IntList) or values.dtype not in _INTEGERS or axes not in ([0], [-1]):
        return None
    return _unpack(scope, values, [])


def _split(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> list[Symbol] | None:
    values, attributes, count = inputs[0], read_attributes(node), len(node.outputs)
    if not isinstance(values, IntList) or values.dtype not in _INTEGERS:
        return None
    has_operand = len(inputs) > 1 and inputs[1] is not None
    lengths = literals(inputs[1]) if has_operand else attributes.get("split", [])
    if attributes.get("axis", 0) not in (0, -1) or attributes.get("num_outputs", count) != count:
        return None
    if lengths == []:
        return [_taken(scope, values, sizes.share, index, count) for index in range(count)]
    if lengths is None or len(lengths) != count or min(lengths) < 1 or sum(lengths) > MAX_SCALARS:
        return None
    items = _unpack(scope, values, [sum(lengths)]).items
    return [Scalars(part, values.dtype) for part in np.split(items, np.cumsum(lengths)[:-1])]


def _elementwise(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> Symbol:
    name, dtype = node.op_type, node.outputs[0].dtype
    if not any(isinstance(symbol, IntList) for symbol in inputs):
        return None
    if any(read_attributes(node).values()) or len(inputs) != (3 if name == "Where" else 2):
        return None
    parts = [_as_list(scope, symbol) for symbol in inputs]
    if dtype is None or any(part is None for part in parts):
        return None
    if name == "Where":
        result = _list(scope, dtype, sizes.where, *parts)
    else:
        result = _list(scope, dtype, sizes.combine, name, *parts)
    with_magnitude(result.node, name, [1] if dtype == DataType.BOOL else parts)
    return result if name not in ("Add", "Sub", "Mul", "Div") or _fits(result, dtype) else None


def _filled(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> Symbol:
    """A vector of ones as long as a shape, which is how torch exports `expand`."""
    dims, value = inputs[0], read_attributes(node).get("value")
    if not isinstance(dims, Scalars) or dims.items.size != 1 or value is None:
        return None
    count = dims.items.item()
    if value.dtype != np.int64 or not isinstance(count, fx.Node) or count.target is not len:
        return None
    result = _list(scope, DataType.INT64, sizes.repeat, value.item(), count)
    with_magnitude(result.node, "", [value.item()])
    return result


def _product(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> Symbol:
    values = inputs[0]
    if not isinstance(values, IntList) or not reduces_vector(node, inputs):
        return None
    total = _count(scope, values.node)
    if magnitude(values) > LARGE_SIZE:  # not a product of sizes, so it may overflow
        total = scope.call(sizes.wrap, total, values.dtype.bitwidth, returns=int)
        with_magnitude(total, "", [2 ** (values.dtype.bitwidth - 1)])
    return scalars([total] if read_attributes(node).get("keepdims", 1) else total, values.dtype)


_RULES = {
    "Cast": _cast,
    "CastLike": _cast,
    "Concat": _concat,
    "ConstantOfShape": _filled,
    "Gather": _gather,
    "ReduceProd": _product,
    "Reshape": _reshape,
    "SequenceLength": _sequence_length,
    "Shape": _shape,
    "Size": _size,
    "Slice": _slice,
    "Squeeze": _squeeze,
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
}


def track(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> list[Symbol] | None:
    if is_standard(node, "Split"):
        return _split(scope, node, inputs)
    result = _RULES[node.op_type](scope, node, inputs) if is_standard(node, *_RULES) else None
    if result is None:
        return None
    return [simplest(result) if isinstance(result, Scalars) else result]
