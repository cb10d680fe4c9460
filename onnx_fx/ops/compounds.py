"""What `rewrite/` writes in the place of the nodes that spell a compound out."""

import math

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.nn import functional

from onnx_fx._torch.modes import is_exporting, may_use_forward_ad
from onnx_fx.common.graphs import INTERNAL
from onnx_fx.ops.activations import hard_swish, softmax, swish
from onnx_fx.ops.guards import guard_or_false, statically_known_true
from onnx_fx.ops.registry import op

op("FusedHardSwish", INTERNAL)(hard_swish)
op("FusedSwish", INTERNAL)(swish)


@op("FusedGelu", INTERNAL)
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """Unlike the operator Gelu, it is no more accurate far below zero than its formula."""
    return functional.gelu(x, approximate=approximate)


@op("FusedRotary", INTERNAL)
def rotate(x: Tensor, cos: Tensor, sin: Tensor, front_end: int, back_start: int) -> Tensor:
    return torch.addcmul(x * cos, torch.cat([-x[..., back_start:], x[..., :front_end]], -1), sin)


def as_one_mask(
    bias: Tensor | None, condition: Tensor | None, fill: Tensor | None, fills_where: bool
) -> Tensor | None:
    """Return what to add to the scores, for a fill so large that a score is lost in it."""
    if condition is None or fill is None:
        return bias
    mask = torch.where(condition, fill, 0.0) if fills_where else torch.where(condition, 0.0, fill)
    return mask if bias is None else mask + bias


def as_heads(x: Tensor) -> Tensor:
    """Return the tensor with the four axes that attention kernels want."""
    return x if x.dim() == 4 else x.reshape([1 for _ in range(4 - x.dim())] + list(x.shape))


def suits_a_kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """Whether no operand is empty or broadcast, but for a mask that leaves the scores' shape."""
    if q.dim() > 4 or k.dim() != q.dim() or v.dim() != q.dim():
        return False
    if not (q.dtype == k.dtype and q.dtype == v.dtype) or (
        mask is not None and mask.dim() > q.dim()
    ):
        return False
    for axis in range(q.dim() - 2):
        if not (
            guard_or_false(q.size(axis) == k.size(axis))
            and guard_or_false(q.size(axis) == v.size(axis))
        ):
            return False
    if mask is not None:
        scores = list(q.shape[:-1]) + [k.size(-2)]
        for axis in range(-mask.dim(), 0):
            size = mask.size(axis)
            if not (statically_known_true(size == 1) or guard_or_false(size == scores[axis])):
                return False
    return guard_or_false(q.numel() > 0) and guard_or_false(v.numel() > 0)


@torch.jit.unused
def _needs_only_values(tensors: list[Tensor | None]) -> bool:
    """torch's kernels have no second or forward derivatives, and get the first ones wrong in a
    row that a finite mask hides entirely. An export keeps the file's steps.
    """
    if is_exporting() or torch.jit.is_tracing() or may_use_forward_ad():
        return False
    wanted = [x is not None and x.requires_grad for x in tensors]
    return not (torch.is_grad_enabled() and any(wanted))


@torch.jit.unused
def _by_kernel(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, nan_to_zero: bool
) -> Tensor:
    if mask is not None:
        mask = as_heads(mask)
        if not mask.is_cpu:
            # CUDA's kernels multiply by log2(e), which would make the lowest floats infinite. They
            # also need an element for each key.
            mask = torch.where(mask < -1e30, mask / 2, mask)
            mask = mask.expand([-1, -1, -1, k.size(-2)]).contiguous()
        mask = mask.to(q.dtype)
    y = functional.scaled_dot_product_attention(
        as_heads(q), as_heads(k), as_heads(v), mask, scale=scale
    )
    if mask is not None and not nan_to_zero:
        # Where the kernel gives zeros to a query that sees no key, Softmax gives NaN.
        y = y + mask.amax(-1, True).clamp(max=0) * 0
    return y if q.dim() == 4 else y.reshape([*q.shape[:-1], v.size(-1)])


@op("FusedAttention", INTERNAL)
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    condition: Tensor | None = None,
    fill: Tensor | None = None,
    scale: float = 1.0,
    by_width: bool = False,
    fills_where: bool = False,
    nan_to_zero: bool = False,
) -> Tensor:
    """Return `softmax(q @ k.mT * scale + bias) @ v`.

    Before the bias, `fill` replaces the scores where `condition` equals `fills_where`. `by_width`
    divides the scale by the root of the queries' width.
    """
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only such a block)
        # No fill of float16 is large enough to be added.
        if _needs_only_values([q, k, v, bias]) and (fill is None or q.dtype != torch.float16):
            mask = as_one_mask(bias, condition, fill, fills_where)
            if suits_a_kernel(q, k, v, mask):
                factor = scale / math.sqrt(guard_scalar(q.size(-1))) if by_width else scale
                return _by_kernel(q, k, v, mask, factor, nan_to_zero)
    return attend_in_steps(
        q, k, v, bias, condition, fill, scale, by_width, fills_where, nan_to_zero
    )


def attend_in_steps(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    condition: Tensor | None,
    fill: Tensor | None,
    scale: float,
    by_width: bool,
    fills_where: bool,
    nan_to_zero: bool,
) -> Tensor:
    """`attend` as the file spells it."""
    if by_width or scale != 1:
        q = q * (scale * q.size(-1) ** -0.5 if by_width else scale)
    scores = q @ k.mT
    if condition is not None and fill is not None:
        scores = (
            torch.where(condition, fill, scores)
            if fills_where
            else torch.where(condition, scores, fill)
        )
    weights = softmax(scores if bias is None else scores + bias)
    return (torch.where(weights.isnan(), 0.0, weights) if nan_to_zero else weights) @ v
