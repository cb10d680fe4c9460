"""The products and convolutions of 8-bit levels that the kernels take."""

import json
from typing import Any

import torch
from torch import Tensor, fx, nn

from onnx_fx._torch.modules import has_hooks
from onnx_fx.compiler.feed_forward.epilogues import grid_of, is_rounding, is_scaling
from onnx_fx.compiler.feed_forward.functions import attribute, is_layer_call
from onnx_fx.compiler.feed_forward.heads import Head, geometry_of
from onnx_fx.library.convolution import convolution
from onnx_fx.library.dense import linear
from onnx_fx.library.epilogue import BYTES, Step
from onnx_fx.library.integer import dynamic_linear
from onnx_fx.library.pairs import pairs
from onnx_fx.ops import convolution as onnx_convolution
from onnx_fx.ops import linear_algebra
from onnx_fx.ops.guards import guard_or_false

# 32 bits hold a sum of this many products of levels.
_MAX_DEPTH = 2**31 // 255**2


def _of_dynamic_layer(layer: Any, args: list[Any]) -> Head:
    kind, has_bias = type(layer), layer.bias is not None

    def tensors(layer: Any, x: Tensor) -> list[Any] | None:
        if type(layer) is not kind or has_hooks(layer) or (layer.bias is not None) != has_bias:
            return None
        if layer.residual is not None:
            return None
        levels, zeros = layer.levels, layer.zero_points
        if x.dim() == 0 or not guard_or_false(x.size(-1) == levels.size(0)):
            return None
        given = [x, levels, levels.new_zeros([]) if zeros is None else zeros, layer.scales]
        return [*given, layer.bias] if has_bias else given

    def run(options: str, steps: list[Step], tensors: list[Tensor]) -> Tensor:
        return dynamic_linear(options, tensors)

    return Head(args, tensors, run, [Step("add")] * has_bias)


def _is_grid(tensors: tuple[Tensor, ...], count: int) -> bool:
    """Whether these are scales and 8-bit zero points in turn, each of `count` elements."""
    zeros = tensors[1::2]
    is_sized = all([x.numel() == count for x in tensors])  # noqa: C419 (dynamo traces this)
    return is_sized and zeros[0].dtype in BYTES and zeros[0].dtype == zeros[-1].dtype


def _of_pairs(node: fx.Node, summed: int, geometry: Any) -> Head | None:
    """Take a node whose operands are both dequantised. The weight is summed along `summed`."""
    x, weight, *others = node.args
    biases = [bias for bias in others if bias is not None]
    if not is_scaling(x) or not is_scaling(weight):
        return None
    assert isinstance(x, fx.Node) and isinstance(weight, fx.Node)
    # A weight that trains is rounded at each call. Any other is paired from its values.
    rounding: Any = weight.args[0]
    axis = weight.kwargs.get("axis", 1)
    is_own = is_rounding(rounding) and len(weight.users) == len(rounding.users) == 1
    before = [rounding, weight] if is_own and rounding.kwargs.get("axis", 1) == axis else []
    source = [rounding.args[0], *grid_of(rounding)] if before else [weight, *grid_of(weight)]
    rank, kept = len(geometry.strides) + 2 if geometry else 2, 1 - summed
    takes_any_rank = node.target is torch.matmul
    kernel = tuple(node.kwargs.get("kernel_shape") or ())  # type: ignore[arg-type]
    by_channel = [-1] + [1] * (rank - 2)
    texts = [json.dumps([summed, scaled]) for scaled in (None, kept)]
    x_texts = [json.dumps([summed_axis, None]) for summed_axis in range(8)]

    def tensors(x: Tensor, x_scale: Tensor, x_zero: Tensor, w: Tensor, *rest: Tensor) -> Any:
        grids, count = rest[:4], rest[0].numel()
        if w.dim() != rank or w.shape[2:] != kernel or not 0 < x.dim() <= 8:
            return None
        if not takes_any_rank and x.dim() != rank:
            return None
        if count > 1 and (axis % rank != kept or count != w.size(kept)):  # type: ignore[operator]
            return None
        fits = guard_or_false(x.size(1 if geometry else -1) == w.size(summed))
        if not fits or w.numel() > _MAX_DEPTH * w.size(kept):
            return None
        is_valid = _is_grid((x_scale, x_zero), 1) and _is_grid(grids, count)
        return [x, x_zero, w, *grids, x_scale, *rest[4:]] if is_valid else None

    def run(options: str, steps: list[Step], given: list[Tensor]) -> Tensor:
        x, x_zero, w, rounds_by, zero, scale, centre, x_scale, *operands = given
        x = pairs(x_texts[1 if geometry else x.dim() - 1], [x, x_scale, x_zero, x_zero])
        w = pairs(texts[scale.numel() > 1], [w, rounds_by, zero, centre])
        operands = [x_scale.reshape([]), scale.reshape(by_channel), *operands]
        if geometry:
            return convolution(options, [x, w, *operands])
        return linear(options, [x, w if summed else w.t(), *operands])

    steps = [Step("from_integers"), Step("mul"), Step("mul")]
    steps += [Step("add_by_channel" if geometry else "add")] * len(biases)
    sources = [x, *grid_of(x), *source, *grid_of(weight), *biases]
    return Head(sources, tensors, run, steps, geometry, before)


def integer_head(root: nn.Module, node: fx.Node) -> Head | None:
    options = node.kwargs
    if is_layer_call(node) and len(node.args) == 2 and not options:
        layer = attribute(root, node.args[0])
        is_taken = type(layer).__name__ == "DynamicInt8Linear"
        return _of_dynamic_layer(layer, list(node.args)) if is_taken else None
    if node.target is torch.matmul and not options:
        return _of_pairs(node, 0, None)
    if node.target is linear_algebra.gemm and len(node.args) <= 3:
        is_plain = options.get("alpha", 1) == options.get("beta", 1) == 1 and not options.get(
            "trans_a"
        )
        return _of_pairs(node, int(bool(options.get("trans_b"))), None) if is_plain else None
    if node.target is onnx_convolution.conv and len(node.args) <= 3:
        geometry = geometry_of(node, len(options.get("kernel_shape") or ()))  # type: ignore[arg-type]
        return _of_pairs(node, 1, geometry) if geometry and geometry.groups == 1 else None
    return None
