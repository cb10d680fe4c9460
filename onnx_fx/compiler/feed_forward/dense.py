"""Linear layers and activations in the forms that inductor makes the best code of."""

import torch
from torch import Tensor, nn

from onnx_fx.compiler import products
from onnx_fx.ops.guards import statically_known_true
from onnx_fx.ops.sizes import product

# Up to here, a library call for one row costs more than the sums that inductor writes.
_MAX_FUSED_WEIGHTS = 2**16


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return products.linear(x, weight, bias).contiguous()


# As an operator, it chooses by the sizes of each call, and takes the weight in either layout.
_LIBRARY = torch.library.Library("onnx_fx", "FRAGMENT")
_LIBRARY.define("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_LIBRARY.impl("linear", _linear, "CPU")
torch.library.register_fake(
    "onnx_fx::linear", lambda x, weight, _: x.new_empty([*x.shape[:-1], weight.size(0)])
)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """None where torch's own is as fast."""
    if not products.fits(x, weight, bias):
        return None
    rows = product(list(x.shape[:-1]))
    if statically_known_true(rows == 1) and statically_known_true(
        weight.numel() <= _MAX_FUSED_WEIGHTS
    ):
        return with_bias((x.unsqueeze(-2) * weight).sum(-1), bias)
    if products.suits_onednn(rows, weight):
        return torch.ops.onnx_fx.linear(x.contiguous(), weight, bias)
    return None


def with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias


def stored(x: Tensor) -> Tensor:
    """Make inductor compute `x` once, in row-major order, and not at each place that reads it."""
    x = x.contiguous()
    return x.as_strided(x.shape, x.stride())


def linear_of_one_hot(positions: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Look the product up. A position out of range stands for a row of zeros."""
    count = weight.size(1)
    table = nn.functional.pad(weight.t(), [0, 0, 0, 1])
    # In the product, the zeros meet all other weights, and make NaN of those that are not finite.
    wild = (~table.isfinite()).to(table.dtype)
    table = torch.where(wild.sum(0) > wild, torch.nan, table)
    rows = torch.where((positions >= 0) & (positions < count), positions, count)
    return nn.functional.embedding(rows, stored(with_bias(table, bias)))


def tanh(x: Tensor) -> Tensor:
    """Within a few units in the last place, at a fraction of the cost of the library's."""
    square = x * x
    # Near zero the subtraction below would cancel, and the Taylor series needs few terms.
    series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
    far = 1 - 2 / (torch.exp(2 * x) + 1)
    return torch.where(square < 0.09, x * (1 + square * series), far)
