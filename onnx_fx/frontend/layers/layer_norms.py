"""Matchers for LayerNorm and RMSNorm, as one operator or spelled out."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import onnx_ir as ir
from torch import nn

from onnx_fx.common import dtypes, graphs
from onnx_fx.frontend.layers.matching import (
    Context,
    Match,
    Step,
    expected_shape,
    only_reader,
    producer,
    raised_to,
    rank_of,
    step,
    trimmed,
    unaliased,
)
from onnx_fx.frontend.layers.norms import epsilon, fits, is_filler, shortest
from onnx_fx.frontend.layers.stored import View, integers


def _last_axes(x: ir.Value | None, axes: list[int]) -> int | None:
    """How many axes these are, if they are certain to be the last ones."""
    rank = rank_of(x)
    from_back = sorted(axis if axis < 0 or rank is None else axis - rank for axis in axes)
    return len(axes) if axes and from_back == list(range(-len(axes), 0)) else None


def _covers(scale: View, x: ir.Value | None, count: int | None) -> bool:
    """Whether the scale has the shape of the normalised axes. A size of 1 may be broadcast."""
    shape = trimmed(scale.shape)
    declared = expected_shape(x)[-len(shape) :]
    return len(shape) == count and 1 not in (*shape, *declared) and fits(x, scale)


def _match(node: ir.Node, centred: bool, scale: View, eps: float, x: ir.Value | None) -> Match:
    shape = trimmed(scale.shape)
    layer: Any = partial(nn.LayerNorm, bias=False) if centred else nn.RMSNorm
    kind, tensors = "layer_norm" if centred else "rms_norm", {"weight": scale.reshaped(*shape)}
    return Match(kind, node, partial(layer, shape, eps=eps), tensors, [x], node.outputs[:1])


def operator(context: Context, node: ir.Node) -> Iterator[Match]:
    x, scale, given = node.inputs[0], context.member(node.inputs[1]), graphs.input_at(node, 2)
    axis, rank = node.attributes.get_int("axis", -1), rank_of(x)
    count = -axis if axis < 0 else None if rank is None else rank - axis
    if scale is None or not _covers(scale, x, count) or any(map(graphs.is_used, node.outputs[1:])):
        return
    if node.attributes.get_int("stash_type", 1) not in (1, scale.stored.tensor.dtype):
        return
    match = _match(node, node.op_type == "LayerNormalization", scale, epsilon(node), x)
    no_bias = given is None or is_filler(context, given, 0)
    if is_filler(context, node.inputs[1], 1) and no_bias:
        yield replace(match, build=partial(match.build, elementwise_affine=False), tensors={})
    bias = context.member(given)
    if bias is not None and trimmed(bias.shape) == trimmed(scale.shape):
        yield match.with_bias(bias.reshaped(*trimmed(bias.shape)))
    yield match if given is None else replace(match, after=[step("Add", given)])


def _mean(value: ir.Value | None) -> tuple[ir.Value | None, list[int]] | None:
    """What a value is the mean of, and over which axes."""
    node = producer(value, "ReduceMean")
    if node is None or not node.attributes.get_int("keepdims", 1):
        return None
    return unaliased(node.inputs[0]), integers(node, "axes", 1) or []


def _squared(context: Context, value: ir.Value | None) -> ir.Value | None:
    node = producer(value, "Pow", "Mul")
    if node is None:
        return None
    base, other = map(unaliased, node.inputs)
    is_square = other is base if node.op_type == "Mul" else context.number(other) == 2
    return base if is_square else None


def _divided(context: Context, root: ir.Value) -> tuple[ir.Value | None, ir.Value] | None:
    """What is divided by `root`, directly or through its reciprocal, and the quotient."""
    node, other = only_reader(root, "Div", "Reciprocal") or (None, None)
    if node is None or (node.op_type == "Div" and node.inputs[0] is not other):
        return None
    if node.op_type == "Reciprocal" or context.number(other) == 1:
        node, other = only_reader(node.outputs[0], "Mul") or (None, None)
    return None if node is None else (unaliased(other), node.outputs[0])


def _same(a: ir.Value | None, b: ir.Value | None) -> bool:
    """Whether two values are equal. Some exporters centre or widen the input twice."""
    one, other = producer(a, "Sub", "Cast"), producer(b, "Sub", "Cast")
    if a is b or one is None or other is None:
        return a is b
    same_inputs = [*map(unaliased, one.inputs)] == [*map(unaliased, other.inputs)]
    return same_inputs and a is not None and b is not None and a.dtype == b.dtype


def spelled_out(context: Context, sqrt: ir.Node) -> Iterator[Match]:
    """`d / sqrt(mean(d * d) + eps) * scale`, where `d` is `x` or `x - mean(x)`."""
    guarded = producer(sqrt.inputs[0], "Add")
    if guarded is None:
        return
    variance, small = guarded.inputs if _mean(guarded.inputs[0]) else guarded.inputs[::-1]
    square, axes = _mean(variance) or (None, [])
    x, eps = _squared(context, square), context.number(small)
    numerator, y = _divided(context, sqrt.outputs[0]) or (None, None)
    if x is None or y is None or eps is None or not _same(x, numerator):
        return
    centring = producer(x, "Sub")
    centred = False
    if centring and _mean(centring.inputs[1]) == (unaliased(centring.inputs[0]), axes):
        x, centred = unaliased(centring.inputs[0]), True
    # Half-precision models widen the input and narrow the quotient, as torch's layers do inside.
    widening, narrowing = producer(x, "Cast"), only_reader(y, "Cast")
    if widening and narrowing and x is not None and x.dtype == ir.DataType.FLOAT:
        x, y = widening.inputs[0], narrowing[0].outputs[0]
        if x is None or x.dtype not in dtypes.FLOATS:
            return
    product, factor = only_reader(y, "Mul") or (None, None)
    scale = context.weight(factor)
    if product is None or scale is None or not _covers(scale, x, _last_axes(x, axes)):
        return
    match, shape = _match(product, centred, scale, shortest(eps), x), trimmed(scale.shape)
    bias, add = context.added_bias(product.outputs[0]) or (None, None)
    if centred and bias is not None and add is not None and trimmed(bias.shape) == shape:
        after = _broadcast(x, shape, scale, bias)
        yield match.with_bias(bias.reshaped(*shape), outputs=add.outputs, after=after)
    yield replace(match, after=_broadcast(x, shape, scale))


def _broadcast(x: ir.Value | None, shape: tuple[int, ...], *views: View) -> list[Step]:
    rank = max(len(view.shape) for view in views)
    return raised_to(rank, x) if rank > len(shape) else []
