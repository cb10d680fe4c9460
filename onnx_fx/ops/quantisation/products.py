"""Exact sums of products of levels.

float64 holds every such sum, has kernels on CPU and CUDA, and is left alone by autocast and TF32.
CPUs with 8-bit dot products take faster ways to the same numbers. Levels that carry a gradient come
as float32, and so do their sums.
"""

from typing import Any

import torch
from torch import Tensor

from onnx_fx._torch.lookup import constant_result
from onnx_fx._torch.modes import is_exporting
from onnx_fx._torch.operators import int8_matmul
from onnx_fx.library import kernels
from onnx_fx.library.kernels import Kernel
from onnx_fx.ops import opaque, sliding
from onnx_fx.ops.convolution import conv, weigh_windows
from onnx_fx.ops.guards import guard_or_false, statically_known_true
from onnx_fx.ops.quantisation.linear import spread
from onnx_fx.ops.sizes import product
from onnx_fx.ops.sliding import per_axis

_CPU = torch.cpu.get_capabilities()
# Without these instructions torch's 8-bit product is a plain loop, far slower than float64.
HAS_VNNI = torch.backends.mkldnn.is_available() and bool(_CPU.get("avx512_vnni"))


@torch.jit.unused
def _has_fast_kernels(x: Tensor) -> bool:
    return x.is_cpu and not (is_exporting() or torch.jit.is_tracing() or x.is_floating_point())


@constant_result
def _convolves_exactly() -> bool:
    """Without oneDNN, torch may choose a Winograd kernel. Autocast rounds the result."""
    return bool(torch.backends.mkldnn.enabled) and not torch.is_autocast_enabled("cpu")


def _signed(x: Tensor, zero_point: Tensor | None) -> tuple[Tensor, Tensor]:
    """The same differences, between int8 levels and an int32 zero point."""
    offset = x.new_zeros([], dtype=torch.int32) if zero_point is None else zero_point.int()
    return (x, offset) if x.dtype == torch.int8 else ((x ^ 128).view(torch.int8), offset - 128)


def suits_the_kernel(a: Tensor, b: Tensor, a_zero: Tensor, b_zero: Tensor) -> bool:
    """Whether all are bytes, `a` has one zero point, and `b` one or a vector."""
    pairs = (a, a_zero), (b, b_zero)
    has_types = all(x.dtype == zero.dtype in (torch.int8, torch.uint8) for x, zero in pairs)
    return (
        has_types
        and statically_known_true(a_zero.numel() == 1)
        and b_zero.shape in ((), (1,), b.shape[1:])
    )


def _int8_product(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    if not HAS_VNNI:
        zeros = [
            x.new_zeros([]) if zero is None else zero for x, zero in ((a, a_zero), (b, b_zero))
        ]
        if suits_the_kernel(a, b, *zeros) and a.size(-1) == b.size(0) and a.numel() * b.numel():
            y = a.new_empty([*a.shape[:-1], b.size(1)], dtype=torch.int32)
            operands = [
                a.flatten(0, -2).int().contiguous(),
                b.contiguous(),
                zeros[0].int().view(1),
                zeros[1].int().expand(b.size(1)),
            ]
            if kernels.call(
                Kernel("bytes"), y, operands, a.dtype == torch.int8, b.dtype == torch.int8
            ):
                return y
        return _wrapped(_centred(a, a_zero) @ _centred(b, b_zero)).contiguous()
    (a, a_zero), (b, b_zero) = _signed(a, a_zero), _signed(b, b_zero)
    depth, columns = b.shape
    # The kernel misreads a matrix whose axis of length 1 has an unusual stride.
    if min(depth, columns) == 1 or not b.t().is_contiguous():
        b = b.reshape(-1).contiguous().view(depth, columns)
    # A last row of ones sums the columns of `b` on the way.
    rows = torch.cat([a.reshape(a.shape[:-1].numel(), depth), a.new_ones([1, depth])])
    sums = int8_matmul(rows, b)
    result = sums[:-1].view(*a.shape[:-1], columns)
    if a_zero.any():
        result.sub_(a_zero * (sums[-1] - depth * b_zero))
    if b_zero.any():
        result.sub_(a.sum(-1, keepdim=True, dtype=torch.int32) * b_zero)
    return result


# As an operator of its own, so that no compiler chooses other strides for the kernel.
_opaque_product = torch.library.custom_op("onnx_fx::int8_product", _int8_product, mutates_args=())


@_opaque_product.register_fake
def _product_shape(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    return a.new_empty([*a.shape[:-1], b.size(1)], dtype=torch.int32)


@_opaque_product.register_vmap
def _batched_product(
    info: Any, axes: tuple[int | None, ...], *operands: Tensor | None
) -> tuple[Tensor, int]:
    pairs = [*zip(operands, axes)]
    a, b, a_zero, b_zero = (x if x is None or i is None else x.movedim(i, 0) for x, i in pairs)
    if a is not None and axes[0] is not None and axes[1] is None and axes[3] is None:
        if a_zero is not None and axes[2] is not None:
            a_zero = a_zero[:, *[None] * (a.dim() - a_zero.dim())]
        return _opaque_product(a, b, a_zero, b_zero), 0
    rows = (
        [x if x is None or i is None else x.select(i, row) for x, i in pairs]
        for row in range(info.batch_size)
    )
    return torch.stack([_opaque_product(*row) for row in rows]), 0


def _as_integers(x: Tensor, zero_point: Tensor | None) -> Tensor:
    """Levels that are floats in their own type again, unless their gradient is needed."""
    if x.dtype != torch.float32 or zero_point is None:
        return x
    return x if torch.is_grad_enabled() and x.requires_grad else x.to(zero_point.dtype)


def _centred(x: Tensor, zero_point: Tensor | None) -> Tensor:
    return x.double() if zero_point is None else x.double() - zero_point.double()


def _wrapped(sums: Tensor) -> Tensor:
    """Overflow wraps, as in a 32-bit accumulator."""
    return sums.long().int()


def by_row(parameter: Tensor) -> Tensor:
    """A scale or zero point of a product's left operand, shaped to broadcast."""
    if statically_known_true(parameter.numel() == 1):
        return parameter.reshape([])
    return parameter.unsqueeze(1) if parameter.dim() == 1 else parameter


def like_product(factor: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """A scale or bias for `[..., rows, columns]`, without the axes that `a @ b` lacks."""
    if guard_or_false(factor.numel() == 1):
        return factor.reshape([])
    if a.dim() == 1 and factor.dim() > 1:
        return factor.squeeze(-2)
    return factor.squeeze(-1) if b.dim() == 1 else factor


def level_matmul(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    """`(a - a_zero) @ (b - b_zero)`: int32 for integer levels, and float64 for float8 ones."""
    sums = _matmul(_as_integers(a, a_zero), _as_integers(b, b_zero), a_zero, b_zero)
    return sums.float() if a.dtype == torch.float32 or b.dtype == torch.float32 else sums


def _matmul(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    if a_zero is not None:
        a_zero = by_row(a_zero)
    if b_zero is not None and statically_known_true(b_zero.numel() == 1):
        b_zero = b_zero.reshape([])
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a lone test)
        if a.dim() >= 2 and b.dim() == 2 and _has_fast_kernels(a) and _has_fast_kernels(b):
            return _opaque_product(a, b, a_zero, b_zero)
    sums = _centred(a, a_zero) @ _centred(b, b_zero)
    return sums if a.is_floating_point() or b.is_floating_point() else _wrapped(sums)


def level_conv(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None,
    w_zero: Tensor | None,
    auto_pad: str,
    dilations: list[int] | None,
    group: int,
    pads: list[int] | None,
    strides: list[int] | None,
) -> Tensor:
    """The convolution of `x - x_zero` with `w - w_zero`: int32 for integer levels."""
    are_floats = x.is_floating_point() or w.is_floating_point()
    x, w = _as_integers(x, x_zero), _as_integers(w, w_zero)
    x_offset = x.new_zeros([]) if x_zero is None else x_zero.reshape([])
    w_offset = w.new_zeros([]) if w_zero is None else spread(w_zero, w, 0)
    if x.is_floating_point() or w.is_floating_point():
        x, w = _centred(x, x_offset), _centred(w, w_offset)
        return conv(x, w, None, auto_pad, dilations, group, None, pads, strides).float()
    sums = _conv(x, w, x_offset, w_offset, auto_pad, dilations, group, pads, strides)
    return sums.float() if are_floats else sums


def _conv(
    x: Tensor,
    w: Tensor,
    x_offset: Tensor,
    w_offset: Tensor,
    auto_pad: str,
    dilations: list[int] | None,
    group: int,
    pads: list[int] | None,
    strides: list[int] | None,
) -> Tensor:
    if not torch.jit.is_scripting():
        # The engine finds the levels, and sums them as they are.
        if opaque.is_staged() and x.is_cpu:
            x, w = x.int() - x_offset.int(), w.int() - w_offset.int()
            return conv(x, w, None, auto_pad, dilations, group, None, pads, strides)
        fits_float32 = statically_known_true(product(list(w.shape[1:])) * 255 * 255 < 1 << 24)
        if fits_float32 and _has_fast_kernels(x) and _convolves_exactly():
            x, w = x.float() - x_offset, w.float() - w_offset
            return conv(x, w, None, auto_pad, dilations, group, None, pads, strides).int()
    rank, kernel = x.dim() - 2, list(w.shape[2:])
    steps, gaps = per_axis(strides, rank, 1), per_axis(dilations, rank, 1)
    padding = sliding.resolve_pads(x, sliding.spans(kernel, gaps), steps, pads, auto_pad)
    if group != 1:
        windows = sliding.windows(sliding.pad(_centred(x, x_offset), padding), kernel, steps, gaps)
        return _wrapped(weigh_windows(windows, _centred(w, w_offset), None, group))
    padded = (sliding.pad(x.int() - x_offset, padding) + x_offset).to(x.dtype)
    patches = sliding.windows(padded, kernel, steps, gaps).movedim(1, -2).flatten(-2)
    return level_matmul(patches, w.flatten(1).t(), x_offset, w_offset.flatten()).movedim(-1, 1)
