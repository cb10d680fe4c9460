"""Spell out operators so that they fuse well with the rest of a small step.

On a CPU a call of the BLAS library costs more than a small product, and splits the kernel in two.
"""

from typing import Any

import torch
from torch import Tensor
from torch._inductor.inductor_prims import force_stride_order
from torch.fx.experimental.symbolic_shapes import statically_known_true

from onnx_fx.ops import sorting

aten = torch.ops.aten

# With several rows the library reuses what it loads, and wins above this many multiplications.
MAX_MULTIPLICATIONS = 2**17
# For any number of rows, a matrix this small gives the library little to gain.
MAX_WEIGHTS = 2**12
# Products that are added up before they join the running sum, whose additions wait for each other.
_GROUP = 4
# A sum for each row lets inductor load each weight once for all of them, and fits in registers.
_MAX_SEPARATE_ROWS = 8
_MAX_SEARCHES = 8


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


def _stored(x: Tensor) -> Tensor:
    """Inductor would otherwise compute an operand again for each use, and one element at a time."""
    x = x.contiguous()
    if not all(isinstance(stride, int) for stride in x.stride()):
        # torch 2.11 cannot order symbolic strides.
        return force_stride_order(x.view(-1), [1]).view(x.shape)
    return force_stride_order(x, x.stride())


def _product(a: Tensor, b: Tensor) -> Any:
    if not _is_small(a, b):
        return NotImplemented
    a, b = (a, _stored(b)) if statically_known_true(b.size(-1) == 1) else (_stored(a), b)
    terms, rows, depth = a.unsqueeze(-1) * b.unsqueeze(-3), a.size(-2), a.size(-1)
    along_rows = statically_known_true(b.stride(-1) == 1)
    is_long = isinstance(depth, int) and depth >= 4 * _GROUP
    if along_rows and is_long and isinstance(rows, int) and _GROUP <= rows <= _MAX_SEPARATE_ROWS:
        return torch.stack([row.sum(-2) for row in terms.unbind(-3)], -2)
    if along_rows and is_long and depth % _GROUP == 0:
        first, *others = (terms[..., i::_GROUP, :] for i in range(_GROUP))
        terms = sum(others, first)
    return terms.sum(-2)


def _addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    product = _product(a, b) if beta == alpha == 1 else NotImplemented
    return product if product is NotImplemented else product + bias


def _layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
    """Two sums, where inductor's running variance would divide at each vector."""
    if x.device.type != "cpu" or x.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    axes = list(range(-len(shape), 0))
    mean = x.mean(axes, keepdim=True)
    scale = ((x - mean).square().mean(axes, keepdim=True) + eps).rsqrt()
    y = (x - mean) * scale
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, mean, scale


def top_k(x: Tensor, k: int, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The operator, with a few of the largest found one by one and not by the library's sort."""
    is_few = isinstance(k, int) and 1 < k <= _MAX_SEARCHES and k <= x.size(axis)
    if not (is_few and largest and x.is_cpu and x.is_floating_point()):
        return sorting.top_k(x, k, axis, largest)
    keys = x.detach().movedim(axis, -1)
    positions, found = torch.arange(keys.size(-1), device=x.device), []
    free = torch.ones_like(keys, dtype=torch.bool)
    for _ in range(k):
        best = torch.where(free, keys, -torch.inf).amax(-1, keepdim=True)
        is_best = free & ((keys == best) | keys.isnan())
        found.append(torch.where(is_best, positions, keys.size(-1)).amin(-1, keepdim=True))
        free = free & (positions != found[-1])
    indices = torch.cat(found, -1).movedim(-1, axis)
    return x.gather(axis, indices), indices


def decompositions() -> dict[Any, Any]:
    return {
        aten.mm.default: _product,
        aten.bmm.default: _product,
        aten.addmm.default: _addmm,
        aten.native_layer_norm.default: _layer_norm,
    }
