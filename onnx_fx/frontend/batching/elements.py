"""Follow the elements of small tensors, such as shapes, as numbers and expressions in symbols."""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy

from onnx_fx.frontend.batching import running
from onnx_fx.frontend.batching.rows import are_numbers, is_size
from onnx_fx.frontend.batching.rules import Call
from onnx_fx.frontend.conversion.folding import MOVING
from onnx_fx.frontend.conversion.symbols import MAX_SCALARS
from onnx_fx.ops.registry import is_standard

_NAMES = map("s{}".format, itertools.count())
_INTEGERS = ir.DataType.INT64, ir.DataType.INT32


def any_size() -> sympy.Symbol:
    return sympy.Symbol(next(_NAMES), integer=True, nonnegative=True)


def unknown(count: int) -> list[Any]:
    return [sympy.Symbol(next(_NAMES)) for _ in range(count)]


def plain(element: Any) -> Any:
    return int(element) if isinstance(element, sympy.Integer) else element


def _divide(a: Any, b: Any) -> Any:
    return sympy.floor(sympy.S(a) / b) if is_size(a) and is_size(b) and b != 0 else None


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Cast": lambda a: a,
    "Div": _divide,
    "Equal": lambda a, b: sympy.S(a - b).is_zero,
    "Mul": operator.mul,
    "Sub": operator.sub,
    "Where": lambda condition, a, b: (a if condition else b) if are_numbers([condition]) else None,
}


def _moved(call: Call) -> list[list[Any]] | None:
    """Run the operator on the elements' positions."""
    count = len(call.inputs) if call.node.op_type == "Concat" else 1
    holds_positions = call.inputs[0].value.dtype in (*_INTEGERS, ir.DataType.FLOAT)
    if not holds_positions or not all(are_numbers(x.elements) for x in call.inputs[count:] if x):
        return None
    table: list[Any] = []
    arrays = []
    for index, x in enumerate(call.inputs):
        numbers = x and x.elements
        if index < count:
            numbers = range(len(table), len(table) + len(x.elements))
            table += x.elements
        arrays.append(x and np.array(numbers, x.value.dtype.numpy()).reshape(x.shape))
    return [[table[int(i)] for i in y.flat] for y in running.results(call.node, arrays)]


def _calculated(call: Call) -> list[list[Any]] | None:
    node = call.node
    values = [x.value for x in call.inputs[node.op_type == "Where" :]]
    values += node.outputs if node.op_type == "Cast" else []
    if not all(value.dtype in _INTEGERS for value in values):
        return None
    arrays = [np.array(x.elements, object).reshape(x.shape) for x in call.inputs]
    columns = [array.flat for array in np.broadcast_arrays(*arrays)]
    found = map(_ARITHMETIC[node.op_type], *columns)
    return [[unknown(1)[0] if element is None else plain(element) for element in found]]


def computed(call: Call) -> list[list[Any]] | None:
    """The elements of each of the node's results. None if they are not followed."""
    node = call.node
    if is_standard(node, "Shape"):
        start, end = node.attributes.get_int("start"), node.attributes.get_int("end")
        return [list(call.inputs[0].shape[start:end])]
    if is_standard(node, "Size"):
        return [[math.prod(call.inputs[0].shape)]]
    is_small = all(are_numbers(shape) and math.prod(shape) <= MAX_SCALARS for shape in call.shapes)
    is_known = all(x.elements is not None and x.value.dtype for x in call.inputs if x)
    if not is_small or not is_known or len(call.shapes) != len(node.outputs):
        return None
    if is_standard(node, *MOVING):
        return _moved(call)
    is_aligned = "broadcast" not in node.attributes  # as it is from opset 7
    return _calculated(call) if is_standard(node, *_ARITHMETIC) and is_aligned else None
