"""Read small expressions, whichever way an exporter has spelled them."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnx_fx.common import dtypes
from onnx_fx.ops.registry import is_standard

# The coefficient of each product of powers of the variables.
Polynomial = dict[tuple[int, ...], float]

ARITHMETIC = ("Add", "Div", "Mul", "Neg", "Pow", "Sub")
# GELU by tanh, the longest of the compounds, is 6 nodes deep on either side of the tanh.
MAX_DEPTH = 6

_ON_NUMBERS: dict[str, Callable[..., float]] = {
    "Div": lambda a, b: a / b if b else math.nan,
    "Mul": lambda a, b: a * b,
    "Reciprocal": lambda a: 1 / a if a else math.nan,
    "Sqrt": lambda a: math.sqrt(a) if a >= 0 else math.nan,
}


def _changes_nothing(node: ir.Node | None) -> bool:
    if node is None or not is_standard(node, "Identity", "Cast", "CastLike"):
        return False
    x, y = node.inputs[0], node.outputs[0]
    return x is not None and y.dtype is not None and x.dtype == y.dtype


def plain(value: ir.Value | None) -> ir.Value | None:
    """Return the value behind nodes that change nothing."""
    while value is not None and _changes_nothing(node := value.producer()) and node:
        value = node.inputs[0]
    return value


def is_one_of(node: ir.Node | None, *op_types: str) -> bool:
    """Whether the node is one of these operators, and broadcasts as NumPy does."""
    return is_standard(node, *op_types) and node is not None and "broadcast" not in node.attributes


def maker(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = value.producer() if (value := plain(value)) else None
    return node if is_one_of(node, *op_types) else None


def users(value: ir.Value) -> list[ir.Node | None]:
    """Return the nodes that compute with a value. None stands for any reader outside its graph."""
    found: list[ir.Node | None] = [None] if value.is_graph_output() else []
    for node, index in value.uses():
        if node.graph is not value.graph:
            found.append(None)
        elif index == 0 and _changes_nothing(node):
            found += users(node.outputs[0])
        elif index == 0 or not is_standard(node, "CastLike"):
            found.append(node)
    return found


def only_user(value: ir.Value, *op_types: str) -> ir.Node | None:
    found = users(value)
    return found[0] if len(found) == 1 and is_one_of(found[0], *op_types) else None


def rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def number(value: ir.Value | None, max_rank: int, depth: int = MAX_DEPTH) -> float | None:
    """Return the one number that a value always holds, unless it has more than `max_rank` axes."""
    if (value := plain(value)) is None or not depth:
        return None
    if (stored := value.const_value) is not None:
        is_scalar = (
            stored.size == 1
            and len(stored.shape) <= max_rank
            and stored.dtype.is_floating_point() | stored.dtype.is_integer()
        )
        return float(stored.numpy().item()) if is_scalar else None
    node = maker(value, "Cast", "CastLike", *_ON_NUMBERS)
    if node is None or value.dtype not in dtypes.FLOATS:
        return None
    if node.op_type not in _ON_NUMBERS:
        return number(node.inputs[0], max_rank, depth - 1)
    operands = [number(operand, max_rank, depth - 1) for operand in node.inputs]
    return None if None in operands else _ON_NUMBERS[node.op_type](*operands)


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    result: Polynomial = defaultdict(float)
    for left, x in a.items():
        for right, y in b.items():
            result[tuple(map(sum, zip(left, right)))] += x * y
    return result


def polynomial(
    value: ir.Value | None, variables: Sequence[ir.Value], depth: int = MAX_DEPTH
) -> Polynomial | None:
    """Return the value as a polynomial in these variables, if it is one of the first one's rank."""
    value, constant = plain(value), (0,) * len(variables)
    if value in variables:
        return {tuple(int(value is variable) for variable in variables): 1.0}
    if (found := number(value, rank(variables[0]) or 0)) is not None:
        return {constant: found}
    if not depth or (node := maker(value, *ARITHMETIC)) is None:
        return None
    a = polynomial(node.inputs[0], variables, depth - 1)
    b = a and polynomial(node.inputs[-1], variables, depth - 1)
    if not a or not b or len(a) * len(b) > 4:
        return None
    if node.op_type == "Neg":
        return _product(a, {constant: -1.0})
    if node.op_type in ("Add", "Sub"):
        sign = 1 if node.op_type == "Add" else -1
        return {powers: a.get(powers, 0) + sign * b.get(powers, 0) for powers in a | b}
    if node.op_type == "Mul":
        return _product(a, b)
    if list(b) != [constant] or not b[constant]:
        return None
    if node.op_type == "Div":
        return _product(a, {constant: 1 / b[constant]})
    return _product(a, _product(a, a)) if b[constant] == 3 else None
