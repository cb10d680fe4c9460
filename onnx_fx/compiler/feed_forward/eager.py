"""Eager inference of a convolutional network, with the kernels for images.

torch's own reorder the image and the filters at each call, which can cost more than the products.
"""

from typing import Any

import torch
from torch import Tensor, fx, nn

from onnx_fx import fallbacks
from onnx_fx._torch.modes import has_function_mode
from onnx_fx._torch.tracing import is_intercepted
from onnx_fx.common.subgraphs import Function
from onnx_fx.compiler.feed_forward.conditions import is_plain_mode
from onnx_fx.compiler.feed_forward.functions import attribute
from onnx_fx.compiler.feed_forward.partitioning import partitioned
from onnx_fx.compiler.feed_forward.substitution import with_eager_stand_ins
from onnx_fx.library import library
from onnx_fx.ops import convolution

# Smaller models would not repay the seconds that the kernels take to build.
MIN_WEIGHTS = 2**17


def _filters(root: nn.Module, node: fx.Node) -> Any:
    if node.target is convolution.conv:
        return attribute(root, node.args[1])
    layer: Any = attribute(root, node) if node.op == "call_module" else None
    return layer.weight if type(layer) in (nn.Conv1d, nn.Conv2d) else None


class EagerRoute:
    """`refusal` says why calls take the graph as it is, once one has asked."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._function: Function | None = None
        self.refusal: str | None = None

    def _derive(self, root: nn.Module) -> None:
        filters = (_filters(root, node) for node in self._graph.nodes)
        if sum(x.numel() for x in filters if isinstance(x, Tensor)) < MIN_WEIGHTS:
            self.refusal = "the model has few filters"
        elif (obstacle := library.obstacle()) is not None:
            self.refusal = fallbacks.first_line(obstacle)
            fallbacks.LOG.info("eager convolutions are torch's own: %s", self.refusal)
        else:
            self._function = partitioned(with_eager_stand_ins(root, self._graph))

    def function_for(self, root: nn.Module, values: list[Any]) -> Function | None:
        """None unless the call is inference on the CPU that nothing records or changes."""
        if self.refusal or torch.is_grad_enabled() or torch.jit.is_tracing():
            return None
        is_on_cpu = all(type(x) is Tensor and x.is_cpu for x in values if isinstance(x, Tensor))
        if not is_on_cpu or has_function_mode() or is_intercepted() or not is_plain_mode():
            return None
        if self._function is None:
            self._derive(root)
        return self._function

    def give_up(self, error: Exception) -> None:
        self.refusal = fallbacks.failed("eager inference with our convolutions", error)
