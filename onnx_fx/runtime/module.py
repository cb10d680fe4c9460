"""The module that `load` returns."""

from typing import Any

from torch import fx, nn

from onnx_fx.runtime.frames import not_a_frame
from onnx_fx.runtime.generated import Generated
from onnx_fx.runtime.signature import Port, bind


class OnnxModule(Generated):
    """An ONNX model. It owns all weights and layers, those that its bodies use too."""

    __jit_unused_properties__ = [
        *Generated.__jit_unused_properties__,
        "input_names",
        "output_names",
    ]

    def __init__(
        self, graph: fx.Graph, owned: nn.Module, inputs: tuple[Port, ...], outputs: tuple[Port, ...]
    ) -> None:
        super().__init__(graph, owned, "OnnxModule")
        self._inputs = inputs
        self._outputs = outputs

    @property
    def input_names(self) -> list[str]:
        """The ONNX names of the inputs, in order."""
        return [port.name for port in self._inputs]

    @property
    def output_names(self) -> list[str]:
        """The ONNX names of the outputs, in order."""
        return [port.name for port in self._outputs]

    @not_a_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapped_call_impl(*bind(self._inputs, args, kwargs))
