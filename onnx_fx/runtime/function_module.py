"""The module that `convert` puts in the place of a call of a function."""

from collections.abc import Callable
from typing import Any

from torch import nn

from onnx_fx.pickles import pickled_as


@pickled_as("Operator")
class Operator(nn.Module):
    """A function as a module, so that it can have an `onnx_mapping` and hooks."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)
