"""Spell out small matrix products, so that they fuse with the rest of a step.

On a CPU a call of the BLAS library costs more than such a product, and splits the kernel in two.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten

# With several rows the library reuses what it loads, and wins above this many multiplications.
MAX_MULTIPLICATIONS = 2**17
# For any number of rows, a matrix this small gives the library little to gain.
MAX_WEIGHTS = 2**12
# Products that are added up before they join the running sum, whose additions wait for each other.
_GROUP = 4


def _is_small(a: Tensor, b: Tensor) -> bool:
    if a.device.type != "cpu" or a.dtype not in (torch.float32, torch.float64):
        return False
    rows, columns = a.size(-2), b.size(-1)
    return any(
        statically_known_true(condition)
        for condition in (
            rows == 1,
            columns == 1,
            a.size(-1) == 1,
            rows * columns * a.size(-1) <= MAX_MULTIPLICATIONS,
            columns * a.size(-1) <= MAX_WEIGHTS,
        )
    )


def _product(a: Tensor, b: Tensor) -> Any:
    if not _is_small(a, b):
        return NotImplemented
    terms, depth = a.unsqueeze(-1) * b.unsqueeze(-3), a.size(-1)
    along_rows = statically_known_true(b.stride(-1) == 1)
    if along_rows and isinstance(depth, int) and depth % _GROUP == 0 and depth >= 4 * _GROUP:
        first, *others = (terms[..., i::_GROUP, :] for i in range(_GROUP))
        terms = sum(others, first)
    return terms.sum(-2)


def _addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    product = _product(a, b) if beta == alpha == 1 else NotImplemented
    return product if product is NotImplemented else product + bias


def decompositions() -> dict[Any, Any]:
    return {aten.mm.default: _product, aten.bmm.default: _product, aten.addmm.default: _addmm}
