"""Matchers for convolutions and transposed ones. Uneven padding goes around the layer."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir
from torch import nn

from onnx_fx.common import graphs
from onnx_fx.frontend.layers.matching import Context, Match, step
from onnx_fx.frontend.layers.stored import View
from onnx_fx.ops import sliding

_CONV = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
_TRANSPOSED = {1: nn.ConvTranspose1d, 2: nn.ConvTranspose2d, 3: nn.ConvTranspose3d}


@dataclass
class _Geometry:
    weight: View
    rank: int
    groups: int
    strides: list[int]
    dilations: list[int]
    pads: list[int]
    extra: list[int]
    auto_pad: str

    @property
    def reach(self) -> list[int]:
        return sliding.spans(list(self.weight.shape[2:]), self.dilations)

    def layer(self, layer: type[nn.Module], channels: tuple[int, int]) -> partial[nn.Module]:
        return partial(
            layer,
            *channels,
            self.weight.shape[2:],
            stride=tuple(self.strides),
            dilation=tuple(self.dilations),
            groups=self.groups,
            bias=False,
        )


def _geometry(context: Context, node: ir.Node) -> _Geometry | None:
    """None also for attributes that are not valid, which the operator reports."""
    weight, attributes = context.weight(node.inputs[1]), node.attributes
    if weight is None or (rank := len(weight.shape) - 2) not in _CONV:
        return None
    auto_pad, groups = attributes.get_string("auto_pad", "NOTSET"), attributes.get_int("group", 1)
    defaults = {"strides": [1], "dilations": [1], "pads": [0, 0], "output_padding": [0]}
    lists = [list(attributes.get_ints(name) or one * rank) for name, one in defaults.items()]
    if [len(items) for items in lists] != [rank, rank, 2 * rank, rank] or min(lists[0]) < 1:
        return None
    kernel = tuple(attributes.get_ints("kernel_shape") or weight.shape[2:])
    if kernel != weight.shape[2:] or groups < 1 or weight.shape[0] % groups:
        return None
    strides, dilations, pads, extra = lists
    pads = [0, 0] * rank if auto_pad == "VALID" else pads
    return _Geometry(weight, rank, groups, strides, dilations, pads, extra, auto_pad)


def _with_bias(context: Context, match: Match, channels: int, rank: int) -> Iterator[Match]:
    if (given := graphs.input_at(match.node, 2)) is not None:
        bias = context.member(given)
        if bias is not None and bias.shape == (channels,):
            yield match.with_bias(bias)
        yield replace(match, after=[*match.after, step("onnx_fx::AddChannelBias", given)])
        return
    bias, add = context.added_bias(match.outputs[0]) or (None, None)
    by_channel = (channels, *[1] * rank)
    if bias is not None and add is not None and bias.shape in (by_channel, (1, *by_channel)):
        yield match.with_bias(bias.reshaped(channels), outputs=add.outputs)
    yield match


def conv(context: Context, node: ir.Node) -> Iterator[Match]:
    if (geometry := _geometry(context, node)) is None:
        return
    weight, rank, pads = geometry.weight, geometry.rank, geometry.pads
    if sliding.is_same(geometry.auto_pad):
        pads = sliding.split_pads([reach - 1 for reach in geometry.reach], geometry.auto_pad)
    build = geometry.layer(_CONV[rank], (weight.shape[1] * geometry.groups, weight.shape[0]))
    before = []
    if sliding.is_same(geometry.auto_pad) and max(geometry.strides) > 1:
        window = {"reach": geometry.reach, "strides": geometry.strides}
        before = [step("onnx_fx::PadSame", **window, auto_pad=geometry.auto_pad)]
    elif pads[:rank] == pads[rank:] and min(pads) >= 0:
        build = partial(build, padding=tuple(pads[:rank]))
    else:
        before = [step("onnx_fx::PadEdges", pads=pads)]
    match = Match("conv", node, build, {"weight": weight}, node.inputs[:1], node.outputs, before)
    yield from _with_bias(context, match, weight.shape[0], rank)


def conv_transpose(context: Context, node: ir.Node) -> Iterator[Match]:
    geometry = _geometry(context, node)
    if geometry is None or node.attributes.get_ints("output_shape"):
        return
    weight, rank, crop = geometry.weight, geometry.rank, geometry.pads
    if sliding.is_same(geometry.auto_pad):
        excess = [r + e - s for r, e, s in zip(geometry.reach, geometry.extra, geometry.strides)]
        crop = sliding.split_pads(excess, geometry.auto_pad)
    if min(crop) < 0 or any(e >= s for e, s in zip(geometry.extra, geometry.strides)):
        return
    even = [min(pair) for pair in zip(crop[:rank], crop[rank:])]
    rest = [both - side for both, side in zip(even * 2, crop)]
    channels = weight.shape[1] * geometry.groups
    build = geometry.layer(_TRANSPOSED[rank], (weight.shape[0], channels))
    build = partial(build, padding=tuple(even), output_padding=tuple(geometry.extra))
    after = [step("onnx_fx::PadEdges", pads=rest)] if any(rest) else []
    tensors = {"weight": weight}
    match = Match("conv_transpose", node, build, tensors, node.inputs[:1], node.outputs, (), after)
    yield from _with_bias(context, match, channels, rank)
