"""The products and convolutions of floats that the kernels take."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from onnx_fx._torch.modules import has_hooks
from onnx_fx.compiler.feed_forward.functions import attribute, is_layer_call
from onnx_fx.library import epilogue
from onnx_fx.library.convolution import Geometry, convolution
from onnx_fx.library.dense import linear
from onnx_fx.library.epilogue import Step
from onnx_fx.ops import convolution as onnx_convolution
from onnx_fx.ops.guards import guard_or_false, statically_known_true
from onnx_fx.ops.sliding import is_same, per_axis

# Up to here, calling a kernel for one row costs more than the sums that inductor writes.
_MAX_FUSED_WEIGHTS = 2**16


class Head(NamedTuple):
    """A product or a convolution."""

    sources: list[Any]
    # Given the sources' values, returns the kernel's tensors, or None if it cannot take them.
    tensors: Callable[..., list[Any] | None]
    # Given the options as text, the steps and the tensors, returns the result or None.
    run: Callable[[str, list[Step], list[Tensor]], Tensor | None]
    steps: list[Step]
    geometry: Geometry | None = None
    # The nodes before the head whose work the kernel does too.
    before: Sequence[fx.Node] = ()


def _multiply(options: str, steps: list[Step], tensors: list[Tensor]) -> Tensor | None:
    x, weight = tensors[:2]
    if x.dim() == 0 or weight.dim() != 2 or not guard_or_false(x.size(-1) == weight.size(1)):
        return None
    is_one_row = statically_known_true(x.numel() == x.size(-1))
    if is_one_row and statically_known_true(weight.numel() <= _MAX_FUSED_WEIGHTS):
        return epilogue.apply((x.unsqueeze(-2) * weight).sum(-1), steps, tensors[2:])
    return linear(options, tensors)


def _convolve(options: str, steps: list[Step], tensors: list[Tensor]) -> Tensor:
    return convolution(options, tensors)


def _settings(layer: Any) -> tuple[Any, ...]:
    return layer.stride, layer.dilation, layer.padding, layer.groups, layer.padding_mode


def _of_layer(layer: Any, args: Sequence[Any]) -> Head | None:
    kind, has_bias = type(layer), getattr(layer, "bias", None) is not None
    is_linear = kind is nn.Linear
    if not is_linear and kind not in (nn.Conv1d, nn.Conv2d):
        return None
    settings, rank = (None, 2) if is_linear else (_settings(layer), len(layer.stride) + 2)

    def tensors(layer: Any, x: Tensor) -> list[Any] | None:
        if type(layer) is not kind or has_hooks(layer) or (layer.bias is not None) != has_bias:
            return None
        if not is_linear and (x.dim() != rank or _settings(layer) != settings):
            return None
        return [x, layer.weight, layer.bias] if has_bias else [x, layer.weight]

    if is_linear:
        return Head(list(args), tensors, _multiply, [Step("add")] * has_bias)
    if isinstance(layer.padding, str) or layer.padding_mode != "zeros":
        return None
    geometry = Geometry(layer.stride, layer.dilation, 2 * layer.padding, layer.groups)
    return Head(list(args), tensors, _convolve, [Step("add_by_channel")] * has_bias, geometry)


def _matrices(a: Tensor, b: Tensor) -> list[Any] | None:
    return [a, b.t()] if b.dim() == 2 else None


def geometry_of(node: fx.Node, rank: int) -> Geometry | None:
    """Return that of a call of Conv over this many axes, unless its pads may vary."""
    given: dict[str, Any] = dict(node.kwargs)
    if is_same(auto_pad := given.get("auto_pad", "NOTSET")) or rank not in (1, 2):
        return None
    try:
        strides, dilations = (per_axis(given.get(key), rank, 1) for key in ("strides", "dilations"))
        pads = per_axis(None if auto_pad == "VALID" else given.get("pads"), 2 * rank, 0)
    except ValueError:  # which the operator raises again, if it is ever called
        return None
    return Geometry(strides, dilations, pads, given.get("group", 1))


def _of_operator(node: fx.Node) -> Head | None:
    kernel: Any = node.kwargs.get("kernel_shape") or ()
    sources = [arg for arg in node.args if arg is not None]
    if len(node.args) > 3 or (geometry := geometry_of(node, len(kernel))) is None:
        return None
    rank, shape = len(kernel) + 2, tuple(kernel)

    def tensors(x: Tensor, weight: Tensor, *bias: Tensor) -> list[Any] | None:
        return [x, weight, *bias] if x.dim() == rank and weight.shape[2:] == shape else None

    return Head(
        sources, tensors, _convolve, [Step("add_by_channel")] * (len(sources) - 2), geometry
    )


def float_head(root: nn.Module, node: fx.Node) -> Head | None:
    if is_layer_call(node) and len(node.args) == 2 and not node.kwargs:
        return _of_layer(attribute(root, node.args[0]), node.args)
    if node.target is torch.matmul and not node.kwargs:
        return Head(list(node.args), _matrices, _multiply, [])
    return _of_operator(node) if node.target is onnx_convolution.conv else None
