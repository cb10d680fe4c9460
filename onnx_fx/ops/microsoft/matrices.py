"""Distances between rows, and inverses."""

import torch
from torch import Tensor

from onnx_fx.common.graphs import MICROSOFT
from onnx_fx.ops.registry import choices, op
from onnx_fx.ops.widening import precise, restored


@op("CDist", MICROSOFT)
@choices(metric=("sqeuclidean", "euclidean"))
def cdist(a: Tensor, b: Tensor, metric: str = "sqeuclidean") -> Tensor:
    # As one product, in float64, since the terms cancel for rows that are close. Moving the origin
    # into the data lets float64 rows, too, keep their digits.
    origin = b.detach().double().sum(0).nan_to_num(0.0, 0.0, 0.0) / max(b.size(0), 1)
    left, right = a.double() - origin, b.double() - origin
    norms = left.square().sum(1, keepdim=True) + right.square().sum(1)
    squares = torch.addmm(norms, left, right.t(), alpha=-2).clamp(min=0)
    if metric == "sqeuclidean":
        return squares.to(a.dtype)
    # The root has no finite slope at 0.
    is_zero = squares == 0
    return squares.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0).to(a.dtype)


@op("Inverse", MICROSOFT)
def inverse(x: Tensor) -> Tensor:
    """A singular matrix gives infinities and NaN, as in onnxruntime."""
    return restored(torch.linalg.inv_ex(precise(x))[0], x)
