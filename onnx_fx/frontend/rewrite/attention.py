"""Give `softmax(q @ k.T * scale + mask) @ v` one node."""

import math
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_fx.common import dtypes, graphs
from onnx_fx.frontend.rewrite.editing import Writer, replace_node
from onnx_fx.frontend.rewrite.expressions import (
    is_one_of,
    maker,
    number,
    only_user,
    plain,
    rank,
    users,
)

# A score is lost when it is added to a number below this, so that adding fills as Where does.
_ABSORBING = -1e30


@dataclass
class _Scores:
    """What is done to the product of queries and keys, in this order."""

    scale: float = 1.0
    condition: ir.Value | None = None
    fill: ir.Value | None = None
    fills_where: bool = False
    biases: list[ir.Value | None] = field(default_factory=list)


def _sole_maker(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """Return the node that makes a value which has only one reader."""
    node = maker(value, *op_types)
    return node if node and len(users(node.outputs[0])) == 1 else None


def _unscaled(value: ir.Value | None) -> tuple[ir.Value | None, float]:
    """Return the value before it was multiplied or divided by numbers, and their product."""
    scale = 1.0
    while node := maker(value, "Mul", "Div"):
        orders = [node.inputs, node.inputs[::-1]] if node.op_type == "Mul" else [node.inputs]
        found = [(x, number(factor, rank(x) or 0)) for x, factor in orders]
        x, factor = next((pair for pair in found if pair[1]), (None, None))
        if not factor or not 1e-6 < abs(factor) < 1e6 or len(users(node.outputs[0])) > 1:
            break
        value, scale = x, scale * factor if node.op_type == "Mul" else scale / factor
    return plain(value), scale


def _product(value: ir.Value | None, scores: _Scores) -> ir.Node | None:
    """Return the MatMul that a value comes from, and note in `scores` what lies between."""
    if where := _sole_maker(value, "Where"):
        for fills_where, (fill, kept) in (True, where.inputs[1:]), (False, where.inputs[:0:-1]):
            if (number(fill, 1) or 0) <= _ABSORBING:
                scores.condition = where.inputs[0]
                scores.fill = fill
                scores.fills_where = fills_where
                value = kept
                break
    value, scores.scale = _unscaled(value)
    return _sole_maker(value, "MatMul")


def _biased_product(value: ir.Value | None, depth: int = 3) -> tuple[ir.Node, _Scores] | None:
    if (add := _sole_maker(value, "Add")) is None:
        product = _product(value, scores := _Scores())
        return None if product is None else (product, scores)
    for summand, bias in (add.inputs, add.inputs[::-1]) if depth else ():
        if found := _biased_product(summand, depth - 1):
            found[1].biases.append(bias)
            return found
    return None


def _weights(softmax: ir.Node) -> tuple[ir.Value, bool]:
    """Return the weights as the second product reads them, and whether NaN has become zero."""
    weights = softmax.outputs[0]
    if narrowing := only_user(weights, "Cast"):
        weights = narrowing.outputs[0]
    readers = users(weights)
    for where in readers if len(readers) == 2 else ():
        test = where and is_one_of(where, "Where") and _sole_maker(where.inputs[0], "IsNaN")
        if where and test and plain(test.inputs[0]) is plain(where.inputs[2]) is weights:
            return (where.outputs[0], True) if number(where.inputs[1], 1) == 0 else (weights, False)
    return weights, False


def _is_root_of_default_scale(value: ir.Value | None, q: ir.Value | None) -> bool:
    """Whether the value is `sqrt(1 / sqrt(q.size(-1)))`, as the TorchScript exporter writes it."""
    outer = maker(value, "Sqrt")
    quotient = outer and maker(outer.inputs[0], "Div")
    inner = quotient and number(quotient.inputs[0], 1) == 1 and maker(quotient.inputs[1], "Sqrt")
    cast = inner and maker(inner.inputs[0], "Cast")
    last = cast and maker(cast.inputs[0], "Slice")
    shape = last and maker(last.inputs[0], "Shape")
    if not last or not shape or shape.attributes or plain(shape.inputs[0]) is not plain(q):
        return False
    bounds = [number(bound, 1) for bound in last.inputs[1:]]
    return len(bounds) == 2 and bounds[0] == -1 and (bounds[1] or 0) >= 2**31 - 1


def _operands(product: ir.Node) -> tuple[ir.Value | None, ir.Value | None, float, bool]:
    """Return queries, keys as columns, their scale, and whether 1 / sqrt(width) joins that."""
    left, right = (_sole_maker(x, "Mul") for x in product.inputs)
    if (
        left
        and right
        and all(_is_root_of_default_scale(n.inputs[1], left.inputs[0]) for n in (left, right))
    ):
        return left.inputs[0], right.inputs[0], 1.0, True
    (q, q_scale), (k, k_scale) = map(_unscaled, product.inputs)
    return q, k, q_scale * k_scale, False


def _as_rows(writer: Writer, columns: ir.Value, axes: int) -> ir.Value | None:
    transpose, order = maker(columns, "Transpose"), list(range(axes))
    if transpose and (given := transpose.attributes.get_ints("perm")):
        columns, order = transpose.inputs[0] or columns, list(given)
    order[-2:] = order[-1], order[-2]
    if order == sorted(order):
        return columns
    return writer.value("Transpose", [columns], columns.type, perm=order)


def _fuse(softmax: ir.Node) -> None:
    widening = _sole_maker(softmax.inputs[0], "Cast")
    is_widened = widening is not None and softmax.outputs[0].dtype == ir.DataType.FLOAT
    found = _biased_product((widening if widening and is_widened else softmax).inputs[0])
    weights, nan_to_zero = _weights(softmax)
    last = only_user(weights, "MatMul")
    if found is None or last is None or plain(last.inputs[0]) is not weights:
        return
    product, scores = found
    q, k, scale, by_width = _operands(product)
    axes = rank(softmax.outputs[0]) or 0
    axis = softmax.attributes.get_int("axis", -1 if (softmax.version or 1) >= 13 else 1)
    if q is None or k is None or axis not in (-1, axes - 1) or min(rank(q) or 0, rank(k) or 0) < 2:
        return
    if q.dtype not in dtypes.FLOATS or q.dtype != weights.dtype or not math.isfinite(scale):
        return
    writer, (bias, *others) = Writer.before(last), scores.biases or [None]
    for other in others:
        bias = writer.value("Add", [bias, other], q.type)
    keys = _as_rows(writer, k, rank(k) or 0)
    flags = {"by_width": by_width, "fills_where": scores.fills_where, "nan_to_zero": nan_to_zero}
    inputs = [q, keys, last.inputs[1], bias, scores.condition, scores.fill]
    attributes = {name: 1 for name, is_set in flags.items() if is_set}
    replace_node(last, "FusedAttention", inputs, scale=scale * scores.scale, **attributes)


def fuse_attention(graph: ir.Graph) -> None:
    for node in graphs.all_nodes(graph):
        if is_one_of(node, "Softmax"):
            _fuse(node)
