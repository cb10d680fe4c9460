"""Conversions between element types."""

import torch
from torch import Tensor

from onnx_fx.ops.registry import op


@op("Cast", since=6)
def cast(input: Tensor, to: torch.dtype) -> Tensor:
    return input.to(to)
