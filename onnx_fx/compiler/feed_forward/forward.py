"""Derive the `forward` that `torch.compile` sees, when it first asks for it."""

from types import SimpleNamespace
from typing import Any

from torch import fx, nn

from onnx_fx._torch.lookup import constant_result
from onnx_fx.common.frames import eager_frame, not_a_frame
from onnx_fx.common.subgraphs import Function
from onnx_fx.compiler.feed_forward.partitioning import partitioned
from onnx_fx.compiler.feed_forward.regions import share_equal_blocks
from onnx_fx.compiler.feed_forward.substitution import with_stand_ins


def forward_to_compile(root: nn.Module, graph: fx.Graph) -> Function:
    """Return a function of the module and of all the graph's inputs."""
    derived = SimpleNamespace(function=None)

    @constant_result
    @eager_frame
    def derive() -> bool:
        if derived.function is None:
            faster = with_stand_ins(root, graph)
            share_equal_blocks(root, faster)
            derived.function = partitioned(faster)
        return True

    @not_a_frame
    def forward(self: nn.Module, *args: Any) -> Any:
        derive()
        return derived.function(self, *args)

    return forward
