"""Find the elementwise nodes after a product or a convolution, which its kernel can take on."""

import math
import operator
from typing import Any, NamedTuple

import torch
from onnx_ir import DataType
from torch import fx, nn

from onnx_fx.compiler.feed_forward.functions import attribute, is_layer_call
from onnx_fx.library.epilogue import Step
from onnx_fx.ops import activations, compounds, convolution
from onnx_fx.ops.quantisation.linear import dequantize_linear, quantize_linear

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)

_BYTES = (DataType.INT8, DataType.UINT8)
_GATES = (torch.sigmoid, activations.hard_sigmoid)
_ON_TENSORS: dict[Any, str] = {
    operator.add: "add",
    operator.sub: "sub",
    operator.mul: "mul",
    operator.truediv: "div",
    convolution.add_channel_bias: "add_by_channel",
}
# For each function, its steps, given its further arguments.
_ON_NUMBERS: dict[Any, Any] = {
    operator.add: lambda a: [Step("shift", a)],
    operator.sub: lambda a: [Step("shift", -a)],
    operator.mul: lambda a: [Step("scale", a)],
    operator.truediv: lambda a: [Step("scale", 1 / a)] if 1e-30 < abs(a) < 1e30 else [],
    torch.neg: lambda: [Step("scale", -1)],
    torch.relu: lambda: [Step("clamp", 0, math.inf)],
    torch.sigmoid: lambda: [Step("sigmoid")],
    torch.clamp: lambda min=None, max=None: [
        Step("clamp", -math.inf if min is None else min, math.inf if max is None else max)
    ],
    activations.clip_by_attributes: lambda min=-math.inf, max=math.inf: (
        [Step("clamp", min, max)] if math.isfinite(min - max) else []
    ),
    activations.leaky_relu: lambda alpha=0.01: [Step("leaky_relu", alpha)],
    activations.hard_sigmoid: lambda alpha=0.2, beta=0.5: [
        *(Step("scale", alpha), Step("shift", beta), Step("clamp", 0, 1))
    ],
    activations.hard_swish: lambda: [Step("hard_swish")],
    activations.swish: lambda alpha=1.0: [Step("swish", alpha)],
    **dict.fromkeys(
        (activations.gelu, compounds.gelu),
        lambda approximate="none": [Step("gelu" if approximate == "none" else "gelu_by_tanh")],
    ),
}


class Epilogue(NamedTuple):
    nodes: list[fx.Node]
    steps: list[Step]
    # The steps' tensors in order, with a layer in the place of those of a batch norm.
    operands: list[fx.Node]


def _is_literal(value: Any) -> bool:
    if isinstance(value, int | float):
        return abs(value) < 1e38
    return value is None or isinstance(value, str)


def _steps(root: nn.Module, node: fx.Node, x: fx.Node) -> tuple[list[Step], list[Any]]:
    """Return the steps that do what the node does to `x`, if any, and their operands."""
    args = list(node.args)
    if is_layer_call(node) and args[1:] == [x] and not node.kwargs:
        layer = attribute(root, args[0])
        return (
            ([Step("batch_norm", layer.eps)], args[:1]) if type(layer) in BATCH_NORMS else ([], [])
        )
    if node.target in (operator.add, operator.mul) and args[1] is x:
        args.reverse()
    first, *others = args or [None]
    if node.op != "call_function" or first is not x or x in others:
        return [], []
    if node.target in _ON_TENSORS and others and isinstance(others[0], fx.Node):
        return [Step(_ON_TENSORS[node.target])], others
    if node.target in _ON_NUMBERS and all(map(_is_literal, [*others, *node.kwargs.values()])):
        return _ON_NUMBERS[node.target](*others, **node.kwargs), []
    return [], []


def grid_of(node: fx.Node) -> list[Any]:
    """Return the scale and zero point of QuantizeLinear or DequantizeLinear."""
    return list(node.args[1:3])


def is_scaling(node: Any) -> bool:
    """Whether the node is DequantizeLinear, with a zero point and without blocks."""
    is_one = getattr(node, "target", None) is dequantize_linear
    return is_one and None not in grid_of(node) and not node.kwargs.get("block_size")


def is_rounding(node: Any) -> bool:
    """Whether the node is such a QuantizeLinear, from float32 to 8-bit levels held as floats."""
    if getattr(node, "target", None) is not quantize_linear:
        return False
    options = node.kwargs
    has_types = (
        options.get("y_scale_type") == DataType.FLOAT and options.get("y_zero_point_type") in _BYTES
    )
    return (
        has_types
        and options.get("straight_through")
        and not (options.get("block_size") or options.get("precision"))
    )


def _only_user(node: fx.Node, may_join: set[fx.Node]) -> fx.Node | None:
    return next(iter(may_join.intersection(node.users)), None) if len(node.users) == 1 else None


def _next_part(root: nn.Module, last: fx.Node, may_join: set[fx.Node]) -> Epilogue | None:
    if (node := _only_user(last, may_join)) is None:
        return None
    if is_rounding(node) and node.args[0] is last:
        back = _only_user(node, may_join)
        if back is None or not is_scaling(back) or back.args[0] is not node:
            return None
        return Epilogue([node, back], [Step("requantise")], grid_of(node) + grid_of(back))
    steps, operands = _steps(root, node, last)
    # What a gate multiplies is often larger than it, as in squeeze-and-excitation.
    is_gating = last.target in _GATES and bool(operands)
    return Epilogue([node], steps, operands) if steps and not is_gating else None


def epilogue_of(root: nn.Module, head: fx.Node, may_join: set[fx.Node]) -> Epilogue:
    """Follow the head's result for as long as each node is its only reader."""
    found = Epilogue([], [], [])
    while part := _next_part(root, [head, *found.nodes][-1], may_join):
        found = Epilogue(
            found.nodes + part.nodes, found.steps + part.steps, found.operands + part.operands
        )
    return found
