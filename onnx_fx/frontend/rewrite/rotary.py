"""Give `x * cos + cat([-x[..., half:], x[..., :half]], -1) * sin` one node."""

import onnx_ir as ir

from onnx_fx.common import dtypes, graphs
from onnx_fx.frontend.rewrite.editing import replace_node
from onnx_fx.frontend.rewrite.expressions import is_one_of, maker, number, only_user, plain, rank


def _is_last(axis: float | None, x: ir.Value | None) -> bool:
    return axis in (-1, (rank(x) or 0) - 1)


def _slice(value: ir.Value | None) -> list[ir.Value | None]:
    """Return what is sliced along its last axis, with the start and the end, or else nothing."""
    node = maker(value, "Slice")
    if node is None or len(node.inputs) < 4:
        return []
    x, start, end, axis = node.inputs[:4]
    step = graphs.input_at(node, 4)
    is_plain = _is_last(number(axis, 1), x) and (step is None or number(step, 1) == 1)
    return [plain(x), start, end] if is_plain else []


def _other(node: ir.Node, value: ir.Value | None) -> ir.Value | None:
    """Return the operand beside `value`, or None if that is no operand."""
    a, b = map(plain, node.inputs)
    return b if a is value else a if b is value else None


def _fuse(concat: ir.Node) -> None:
    negation = maker(concat.inputs[0], "Neg")
    back, front = _slice(negation.inputs[0] if negation else None), _slice(concat.inputs[1])
    if not back or not front or (x := front[0]) is not back[0]:
        return
    reaches_ends = number(front[1], 1) == 0 and (number(back[2], 1) or 0) >= 2**31 - 1
    turned = only_user(concat.outputs[0], "Mul")
    total = turned and only_user(turned.outputs[0], "Add")
    kept = turned and total and maker(_other(total, turned.outputs[0]), "Mul")
    if not (turned and total and kept and reaches_ends):
        return
    cos, sin = _other(kept, x), _other(turned, concat.outputs[0])
    if cos and _is_last(concat.attributes.get_int("axis"), x):
        replace_node(total, "FusedRotary", [x, cos, sin, front[2], back[1]])


def fuse_rotary_embeddings(graph: ir.Graph) -> None:
    for node in graphs.all_nodes(graph):
        is_pair = is_one_of(node, "Concat") and len(node.inputs) == 2
        if is_pair and node.outputs[0].dtype in dtypes.FLOATS:
            _fuse(node)
