"""Matchers for Linear, Embedding, PReLU and Dropout."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import onnx_ir as ir
from torch import nn

from onnx_fx.common import graphs
from onnx_fx.frontend.layers.matching import Context, Match, raised_to, rank_of, step, trimmed
from onnx_fx.frontend.layers.stored import View
from onnx_fx.frontend.layers.training_mode import is_training
from onnx_fx.frontend.rewrite.editing import scalar, source


def _linear(node: ir.Node, weight: View) -> Match:
    build = partial(nn.Linear, weight.shape[1], weight.shape[0], bias=False)
    return Match("linear", node, build, {"weight": weight}, node.inputs[:1], node.outputs)


def _with_added_bias(context: Context, match: Match) -> Iterator[Match]:
    width = match.tensors["weight"].shape[0]
    bias, add = context.added_bias(match.outputs[0]) or (None, None)
    if bias is not None and add is not None and trimmed(bias.shape) == (width,):
        after = raised_to(len(bias.shape), match.outputs[0])
        yield match.with_bias(bias.reshaped(width), outputs=add.outputs, after=after)
    yield match


def matmul(context: Context, node: ir.Node) -> Iterator[Match]:
    view = context.weight(node.inputs[1])
    # A product of two weights is a factorised weight, not a layer.
    if view and (weight := view.t()) and not context.view(node.inputs[0]):
        yield from _with_added_bias(context, _linear(node, weight))


def gemm(context: Context, node: ir.Node) -> Iterator[Match]:
    attributes, c = node.attributes, graphs.input_at(node, 2)
    weight = context.weight(node.inputs[1])
    if weight and not attributes.get_int("transB", 0):
        weight = weight.t()
    if weight is None or len(weight.shape) != 2 or attributes.get_float("alpha", 1.0) != 1:
        return
    # Until opset 29 allowed any rank, a vector was one row.
    before = raised_to(2, node.inputs[0]) if (node.version or 1) < 29 else []
    before += [step("Transpose", perm=[1, 0])] if attributes.get_int("transA", 0) else []
    match, width = replace(_linear(node, weight), before=before), weight.shape[0]
    beta = attributes.get_float("beta", 1.0)
    if c is None or beta == 0:
        yield from _with_added_bias(context, match)
    elif beta == 1:
        bias = context.member(c)
        if bias is not None and bias.shape in ((width,), (1, width)):
            yield match.with_bias(bias.reshaped(width))
        yield replace(match, after=[step("Add", c)])


def _embedding(rows: int, width: int, device: str) -> nn.Module:
    # Given a weight, it skips an initialisation that is slow even on the meta device.
    return nn.Embedding(rows, width, _weight=nn.Linear(width, rows, device=device).weight)


def embedding(context: Context, node: ir.Node) -> Iterator[Match]:
    table, indices = context.weight(node.inputs[0]), node.inputs[1]
    if table is None or len(table.shape) != 2 or node.attributes.get_int("axis", 0) not in (0, -2):
        return
    assert indices is not None
    picks_a_row = source(indices).const_value is not None or indices.shape == []
    if picks_a_row and not table.name.endswith(".weight"):
        return
    before = [step("onnx_fx::FromFront", size=table.shape[0])]
    build = partial(_embedding, *table.shape)
    yield Match("embedding", node, build, {"weight": table}, [indices], node.outputs, before)


def prelu(context: Context, node: ir.Node) -> Iterator[Match]:
    slope, rank = context.member(node.inputs[1]), rank_of(node.inputs[0])
    if slope is None:
        return
    count, shape = math.prod(slope.shape), trimmed(slope.shape)
    # ONNX lines the slope up with the last axes, and torch with axis 1.
    if count == 1 or (shape[0] == count and rank == len(shape) + 1 >= len(slope.shape)):
        tensors = {"weight": slope.reshaped(count)}
        yield Match("prelu", node, partial(nn.PReLU, count), tensors, node.inputs[:1], node.outputs)


def _dropout(ratio: float, device: str) -> nn.Module:
    return nn.Dropout(ratio)


def dropout(context: Context, node: ir.Node) -> Iterator[Match]:
    given, mode = graphs.input_at(node, 1), graphs.input_at(node, 2)
    ratio = node.attributes.get_float("ratio", 0.5) if given is None else context.number(given)
    is_mode_fixed = mode is None or scalar(mode) is False
    # nn.Dropout has no seed.
    is_mode_fixed |= is_training(node) and "seed" not in node.attributes
    reads_mask = any(map(graphs.is_used, node.outputs[1:]))
    if is_mode_fixed and not reads_mask and ratio is not None and 0 <= ratio < 1:
        build = partial(_dropout, round(ratio, 7))
        yield Match("dropout", node, build, {}, node.inputs[:1], node.outputs[:1])
