"""Matchers for the normalisations that work by channel: batch, instance and group."""

from collections.abc import Container, Iterator
from dataclasses import replace
from functools import partial

import onnx_ir as ir
from torch import nn

from onnx_fx.common import graphs
from onnx_fx.frontend.layers.matching import (
    Context,
    Match,
    expected_shape,
    only_reader,
    producer,
    rank_of,
    step,
    trimmed,
    unaliased,
)
from onnx_fx.frontend.layers.stored import View, integers
from onnx_fx.frontend.layers.training import Kind, levels

_BATCH = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
_INSTANCE = {3: nn.InstanceNorm1d, 4: nn.InstanceNorm2d, 5: nn.InstanceNorm3d}


def shortest(number: float) -> float:
    """The number that its author typed before it was stored in 32 bits."""
    return float(f"{number:.7g}")


def epsilon(node: ir.Node) -> float:
    return shortest(node.attributes.get_float("epsilon", 1e-5))


def is_filler(context: Context, value: ir.Value | None, fill: float) -> bool:
    """Whether an exporter made the tensor up, because the operator needs one."""
    view = context.view(value, Kind.PATTERN)
    return view is not None and levels(view.stored) == {fill}


def fits(x: ir.Value | None, *views: View) -> bool:
    """Whether all have one type, as torch's layers want."""
    return x is not None and len({x.dtype, *(v.stored.tensor.dtype for v in views)} - {None}) == 1


def _vectors(context: Context, node: ir.Node) -> dict[str, View] | None:
    scale, bias = context.member(node.inputs[1]), context.member(node.inputs[2])
    if scale is None or bias is None or len(scale.shape) != 1 or scale.shape != bias.shape:
        return None
    return {"weight": scale, "bias": bias} if fits(node.inputs[0], scale, bias) else None


def _likely_rank(x: ir.Value | None, known: Container[int]) -> int:
    rank = rank_of(x) or len(expected_shape(x))
    return rank if rank in known else 3


def _at_rank(match: Match, rank: int, at_least_two: bool = False) -> Match:
    """The layer gets the input at the rank that it takes, whichever the input has."""
    before = [step("onnx_fx::ToRank", rank=rank, at_least_two=int(at_least_two))]
    return replace(match, before=before, after=[step("onnx_fx::ShapedLike", match.inputs[0])])


def batch_norm(context: Context, node: ir.Node) -> Iterator[Match]:
    x, tensors = node.inputs[0], _vectors(context, node)
    mean, var = (context.view(value, Kind.SETTING) for value in node.inputs[3:5])
    if any(map(graphs.is_used, node.outputs[1:])) or tensors is None or mean is None or var is None:
        return
    shape = tensors["weight"].shape
    if not (mean.shape == var.shape == shape and fits(x, tensors["weight"], mean, var)):
        return
    rank = _likely_rank(x, _BATCH)
    momentum = round(1 - node.attributes.get_float("momentum", 0.9), 6)
    build = partial(_BATCH[rank], shape[0], eps=epsilon(node), momentum=momentum)
    tensors |= {"running_mean": mean, "running_var": var}
    match = Match("batch_norm", node, build, tensors, [x], node.outputs[:1])
    if epsilon(node) > 0:  # torch refuses any other
        yield match if rank_of(x) == rank else _at_rank(match, rank)


def _group_norm(
    node: ir.Node, groups: int, tensors: dict[str, View], x: ir.Value | None, y: ir.Value
) -> Iterator[Match]:
    (channels,) = tensors["weight"].shape
    if groups > 0 and channels % groups == 0:
        build = partial(nn.GroupNorm, groups, channels, eps=epsilon(node))
        match = Match("group_norm", node, build, tensors, [x], [y])
        yield match if groups < channels else _at_rank(match, 0, at_least_two=True)


def group_norm(context: Context, node: ir.Node) -> Iterator[Match]:
    tensors, attributes = _vectors(context, node), node.attributes
    # Before opset 21 the scale has an entry for each group.
    if tensors and (node.version or 1) >= 21 and attributes.get_int("stash_type", 1) == 1:
        groups = attributes.get_int("num_groups", 0)
        yield from _group_norm(node, groups, tensors, node.inputs[0], node.outputs[0])


def _restored_shape(restored: ir.Node, x: ir.Value | None) -> list[int] | None:
    """The shape that a Reshape gives, if that is the one of `x`. Unknown sizes are 0."""
    sizes = producer(restored.inputs[1], "Shape")
    if sizes is not None:
        is_whole = not sizes.attributes.get_int("start") and "end" not in sizes.attributes
        return [0] * (rank_of(x) or 0) if is_whole and unaliased(sizes.inputs[0]) is x else None
    shape = integers(restored, "shape", 1)
    return shape if shape and min(shape) > 0 and shape == expected_shape(x) else None


def _spelled_group_norm(context: Context, node: ir.Node, groups: int) -> Iterator[Match]:
    """torch's exporters normalise `x.reshape(batch, groups, -1)` by instance."""
    grouped = producer(node.inputs[0], "Reshape")
    restored, _ = only_reader(node.outputs[0], "Reshape") or (None, None)
    if grouped is None or restored is None or grouped.attributes.get_int("allowzero"):
        return
    x = unaliased(grouped.inputs[0])
    shape = _restored_shape(restored, x) if len(restored.inputs) == 2 else None
    if not shape or integers(grouped, "shape", 1) != [0, groups, -1]:
        return
    product, factor = only_reader(restored.outputs[0], "Mul") or (None, None)
    scale = context.member(factor)
    bias, add = (context.added_bias(product.outputs[0]) if product else None) or (None, None)
    if scale is None or bias is None or add is None or scale.shape != bias.shape:
        return
    channels, *ones = trimmed(scale.shape)
    by_channel = set(ones) <= {1} and len(shape) == len(ones) + 2 >= len(scale.shape)
    if by_channel and channels > 1 and shape[1] in (0, channels):
        tensors = {"weight": scale.reshaped(channels), "bias": bias.reshaped(channels)}
        # Where the file fixes the shape, so does the layer, but for the batch.
        fixed = [step("Reshape", [0, *shape[1:]])] if shape[0] else []
        for match in _group_norm(node, groups, tensors, x, add.outputs[0]):
            if not (fixed and match.before):
                yield replace(match, before=[*fixed, *match.before])


def instance_norm(context: Context, node: ir.Node) -> Iterator[Match]:
    x, tensors = node.inputs[0], _vectors(context, node)
    if tensors is None:
        return
    (channels,) = tensors["weight"].shape
    if is_filler(context, node.inputs[1], 1) and is_filler(context, node.inputs[2], 0):
        yield from _spelled_group_norm(context, node, channels)
        tensors = {}
    rank = _likely_rank(x, _INSTANCE)
    build = partial(_INSTANCE[rank], channels, eps=epsilon(node), affine=bool(tensors))
    match = Match("instance_norm", node, build, tensors, [x], node.outputs)
    yield _at_rank(match, rank, at_least_two=True)
