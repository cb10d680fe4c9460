"""ONNX's Gradient operator."""

import torch
from torch import Tensor, nn

from onnx_fx.pickles import pickled_as
from onnx_fx.runtime.generated import Body


@pickled_as("Gradient")
class Gradient(nn.Module):
    """The gradients of the sum of the body's result, with respect to its first arguments."""

    def __init__(self, body: Body) -> None:
        super().__init__()
        self.body = body

    def forward(self, xs: tuple[Tensor, ...], others: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return torch.func.grad(lambda given: self.body(*given, *others)[0].sum())(xs)
