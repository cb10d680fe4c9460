"""The module that `load` returns."""

from typing import Any

import torch
from torch import fx, nn

from onnx_fx.runtime.failures import raise_with_place
from onnx_fx.runtime.frames import not_a_frame
from onnx_fx.runtime.generated import Generated
from onnx_fx.runtime.signature import Port, bind, has_strings, in_order
from onnx_fx.runtime.strings import revealed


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
        # Here, since nn.Module could not pass on an input that is named `self`.
        return nn.Module.__call__(self, *in_order(self._inputs, args, kwargs))

    # Dynamo enters a GraphModule here and not at `__call__`, and so does `module.compile()`.
    @not_a_frame
    def _call_impl(self, /, *args: Any, **kwargs: Any) -> Any:
        values = bind(self, self._inputs, args, kwargs)
        results = self._run(values)
        return revealed(results) if has_strings(self._outputs) else results

    @not_a_frame
    def _run(self, values: list[Any]) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return nn.Module._call_impl(self, *values)
        try:
            return nn.Module._call_impl(self, *values)
        except Exception as error:
            raise_with_place(error)
            raise
