"""The base of every module whose `forward` fx generates."""

from typing import Any

from torch import fx, nn

from onnx_fx.compiler import identity


class Generated(fx.GraphModule):
    def __init__(self, graph: fx.Graph, owned: nn.Module, class_name: str) -> None:
        """Adopts the children, parameters and buffers of `owned` as they are, in their order."""
        super().__init__(nn.Module(), fx.Graph(), class_name)
        self._modules.update(owned._modules)
        self._parameters.update(owned._parameters)
        self._buffers.update(owned._buffers)
        self._non_persistent_buffers_set.update(owned._non_persistent_buffers_set)
        self.graph = graph

    def recompile(self) -> Any:
        code = super().recompile()
        # fx's wrapper prints to stderr on errors, drops their traceback and slows every call.
        del type(self).__call__
        return code


class Body(Generated):
    """A branch or a loop body. It has no weights: its caller passes them, and layers too."""

    def recompile(self) -> Any:
        code = super().recompile()
        self.digest = identity.enrol(self)
        return code
