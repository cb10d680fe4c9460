"""Products and convolutions as calls of the kernels, each with the epilogue that follows it."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from onnx_fx._torch.modules import has_hooks
from onnx_fx.compiler.feed_forward.conditions import is_compiled_inference
from onnx_fx.compiler.feed_forward.epilogues import BATCH_NORMS
from onnx_fx.compiler.feed_forward.functions import Function, attribute, is_layer_call
from onnx_fx.frames import not_a_frame
from onnx_fx.ops import convolution as onnx_convolution
from onnx_fx.ops.guards import guard_or_false, statically_known_true
from onnx_fx.ops.sliding import is_same, per_axis
from onnx_fx.products import epilogue
from onnx_fx.products.convolution import Geometry, convolution
from onnx_fx.products.dense import linear
from onnx_fx.products.epilogue import Step

# Up to here, calling a kernel for one row costs more than the sums that inductor writes.
_MAX_FUSED_WEIGHTS = 2**16

Tensors = Callable[..., list[Any] | None]


class Head(NamedTuple):
    """A product or a convolution."""

    sources: list[Any]
    # Given the sources' values, returns the kernel's tensors, or None if they have changed in kind.
    tensors: Tensors
    steps: list[Step]
    geometry: Geometry | None = None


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
        return Head(list(args), tensors, [Step("add")] * has_bias)
    if isinstance(layer.padding, str) or layer.padding_mode != "zeros":
        return None
    geometry = Geometry(layer.stride, layer.dilation, 2 * layer.padding, layer.groups)
    return Head(list(args), tensors, [Step("add_by_channel")] * has_bias, geometry)


def _matrices(a: Tensor, b: Tensor) -> list[Any] | None:
    return [a, b.t()] if b.dim() == 2 else None


def geometry_of(node: fx.Node, rank: int) -> Geometry | None:
    """Return that of a call of Conv or MaxPool over this many axes, unless its pads may vary."""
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

    return Head(sources, tensors, [Step("add_by_channel")] * (len(sources) - 2), geometry)


def head_of(root: nn.Module, node: fx.Node) -> Head | None:
    if is_layer_call(node) and len(node.args) == 2 and not node.kwargs:
        return _of_layer(attribute(root, node.args[0]), node.args)
    if node.target is torch.matmul and not node.kwargs:
        return Head(list(node.args), _matrices, [])
    return _of_operator(node) if node.target is onnx_convolution.conv else None


def _held_by_batch_norm(layer: Any, eps: float) -> list[Any]:
    if type(layer) not in BATCH_NORMS or layer.training or has_hooks(layer) or layer.eps != eps:
        return [None]
    return [layer.running_mean, layer.running_var, layer.weight, layer.bias]


def _product(options: str, steps: list[Step], tensors: list[Tensor]) -> Tensor | None:
    x, weight = tensors[:2]
    if x.dim() == 0 or weight.dim() != 2 or not guard_or_false(x.size(-1) == weight.size(1)):
        return None
    if statically_known_true(x.numel() == x.size(-1)) and statically_known_true(
        weight.numel() <= _MAX_FUSED_WEIGHTS
    ):
        return epilogue.apply((x.unsqueeze(-2) * weight).sum(-1), steps, tensors[2:])
    return linear(options, tensors)


def stand_in(head: Head, own: list[Step], original: Function, positions: list[int]) -> Function:
    """Return a function that takes what `original` does, and calls a kernel if it may.

    `positions` are those of the head's sources among the arguments, then of the steps' operands.
    """
    steps, tensors_of, count = head.steps + own, head.tensors, len(head.sources)
    is_product = head.geometry is None
    options = json.dumps(steps if is_product else (head.geometry, steps))
    epsilons = [step.a if step.kind == "batch_norm" else None for step in own if step.has_operands]
    sources, operands = tuple(positions[:count]), tuple(zip(positions[count:], epsilons))

    @not_a_frame
    def fused(*args: Any) -> Any:
        tensors = tensors_of(*[args[i] for i in sources]) if is_compiled_inference() else None
        if tensors is not None:
            for i, eps in operands:
                tensors += [args[i]] if eps is None else _held_by_batch_norm(args[i], eps)
            if is_compiled_inference(*tensors):
                y = (
                    _product(options, steps, tensors)
                    if is_product
                    else convolution(options, tensors)
                )
                if y is not None:
                    return y
        return original(None, *args)

    return fused
