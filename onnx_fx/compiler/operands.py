"""Captured values in the form that a kernel reads fastest."""

from typing import Any

import torch
from torch import Tensor, nn

from onnx_fx.compiler.packing import FlatLayer, flat
from onnx_fx.compiler.steps import is_uniform

# Up to this size, transposing a weight at each call costs less than it saves.
MAX_TRANSPOSED_WEIGHTS = 2**13
_MIN_TRANSPOSED_OUTPUTS = 8


class TransposedLinear(nn.Module):
    """With the outputs side by side in memory, no sum has to be taken across a vector's lanes."""

    weight: Tensor
    bias: Tensor | None

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight.t(), self.bias)


def stack_if_uniform(value: Any) -> Any:
    return torch.stack(value) if isinstance(value, list) and is_uniform([value]) else value


def for_kernels(value: Any) -> Any:
    """Layers must be stock ones."""
    value = flat(value) if isinstance(value, nn.Module) else value
    if not isinstance(value, FlatLayer):
        return stack_if_uniform(value)
    *_, name, _, slots = value.layout
    if name != "Linear":
        return value
    weight, *bias = value.tensors
    is_small = weight.numel() <= MAX_TRANSPOSED_WEIGHTS and len(weight) >= _MIN_TRANSPOSED_OUTPUTS
    if not (is_small and weight.is_cpu):
        return value
    layout = ("layer", __name__, TransposedLinear.__name__, (), slots)
    return FlatLayer(layout, [weight.t().contiguous(), *bias])
