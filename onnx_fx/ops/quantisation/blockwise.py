"""Products with weights of 2, 4 or 8 bits that have a scale for each block of a row.

The weight stays packed, as MatMulNBits has it. No more than a slab of it is ever dequantised, and
the backward pass keeps nothing but the packed tensors.
"""

import threading
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnx_fx.common.graphs import MICROSOFT
from onnx_fx.library import kernels
from onnx_fx.library.kernels import Kernel
from onnx_fx.ops import c_kernels, opaque
from onnx_fx.ops.c_kernels import OPERATORS
from onnx_fx.ops.quantisation.linear import dequantise
from onnx_fx.ops.quantisation.packed import unpack_bits

_THREAD = threading.local()
KERNEL_BLOCKS = (16, 32, 64, 128, 256)
# Elements of a slab: one that stays in a CPU's cache, and one that keeps a GPU busy.
_CPU_SLAB, _DEVICE_SLAB = 1 << 18, 1 << 25


def zero_levels(zero_points: Tensor | None, scales: Tensor, bits: int) -> Tensor:
    """The level that stands for zero in each block, shaped like the matrix of scales."""
    if zero_points is None:
        return torch.full_like(scales, 1 << (bits - 1))
    if zero_points.is_floating_point():
        return zero_points.reshape(scales.shape)
    return unpack_bits(zero_points.reshape([scales.size(0), -1]), bits)[:, : scales.size(1)]


def dequantise_blocks(
    levels: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    g_idx: Tensor | None,
    depth: int,
    block_size: int,
    bits: int,
) -> Tensor:
    """The weight as `[columns, depth]`, in at least float32."""
    scales = scales.reshape([-1, (depth + block_size - 1) // block_size])
    levels = unpack_bits(levels.reshape([scales.size(0), scales.size(1), -1]), bits)
    offsets = zero_levels(zero_points, scales, bits)
    if g_idx is None:
        return dequantise(levels, scales.unsqueeze(2), offsets.unsqueeze(2)).flatten(1)[:, :depth]
    scales, offsets = scales.index_select(1, g_idx[:depth]), offsets.index_select(1, g_idx[:depth])
    return dequantise(levels.flatten(1)[:, :depth], scales, offsets)


class PackedWeight:
    """A packed weight whose tensors are known to fit each other."""

    def __init__(
        self,
        levels: Tensor,
        scales: Tensor,
        zero_points: Tensor | None,
        g_idx: Tensor | None,
        columns: int,
        depth: int,
        block_size: int,
        bits: int,
    ) -> None:
        self.blocks = blocks = -(-depth // block_size)
        self.kind = 0 if zero_points is None else 2 if zero_points.is_floating_point() else 1
        found = [levels.numel(), scales.numel(), 0 if zero_points is None else zero_points.numel()]
        per_row = (
            blocks * block_size * bits // 8,
            blocks,
            (0, -(-blocks * bits // 8), blocks)[self.kind],
        )
        if found != [columns * count for count in per_row]:
            raise ValueError(
                f"a weight of {columns} by {depth} with {bits} bits in blocks of {block_size} "
                f"needs {per_row} bytes, scales and zero points in each row, but has {found} in all"
            )
        self.tensors, self.g_idx = (levels, scales, zero_points), g_idx
        self.columns, self.depth, self.block_size, self.bits = columns, depth, block_size, bits

    @property
    def zero_dtype(self) -> torch.dtype:
        return torch.float32 if self.kind == 2 else torch.uint8

    def kernel_for(self, x: Tensor, **macros: int) -> Kernel | None:
        """None if blockwise.c does not take this format."""
        levels, scales, zeros = self.tensors
        fits = (
            self.g_idx is None
            and self.block_size in KERNEL_BLOCKS
            and self.columns * self.depth > 0
        )
        fits = fits and x.is_cpu and x.dtype != torch.float64 and scales.is_cpu
        fits = fits and levels.is_cpu and levels.dtype == torch.uint8
        if zeros is not None:
            fits = fits and zeros.is_cpu and (self.kind == 2 or zeros.dtype == torch.uint8)
        macros |= {"BITS": self.bits, "BLOCK": self.block_size, "ZERO_POINTS": self.kind}
        return Kernel.of("blockwise", **macros) if fits else None

    @cached_property
    def operands(self) -> list[Tensor]:
        """The tensors as the kernel reads them."""
        levels, scales, zeros = self.tensors
        given = levels, scales.float(), levels if zeros is None else zeros.to(self.zero_dtype)
        return [x.contiguous().view(-1) for x in given]

    def slabs(self, x: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Runs of dequantised rows with the dtype of `x`. Each may overwrite the one before."""
        width = self.blocks * self.block_size
        step = min(self.columns, max(256, (_CPU_SLAB if x.is_cpu else _DEVICE_SLAB) // width))
        if kernel := self.kernel_for(x, DEQUANTISES=True):
            slab = _scratch(step * width).view(step, width)
        for first in range(0, self.columns, step):
            count = min(step, self.columns - first)
            rows = slice(first, first + count)
            if kernel and kernels.call(kernel, slab, [slab, *self.operands], count, first):
                weight = slab[:count, : self.depth]
            else:
                parts = [
                    t if t is None else t.reshape(self.columns, -1)[rows] for t in self.tensors
                ]
                sizes = self.depth, self.block_size, self.bits
                weight = dequantise_blocks(*parts, self.g_idx, *sizes)  # type: ignore[arg-type, call-arg]
            yield rows, weight.to(x.dtype)


def _scratch(count: int) -> Tensor:
    """This thread's slab. With a new one for each product, the heap fragments by about its size."""
    if len(getattr(_THREAD, "slab", ())) < count:
        with torch.inference_mode(False):
            _THREAD.slab = torch.empty(count, dtype=torch.float32, device="cpu")
    return _THREAD.slab[:count]  # type: ignore[no-any-return]


def _as_matrix(x: Tensor) -> Tensor:
    """CPUs multiply 16-bit floats slowly, and round the sums."""
    x = x.reshape(x.shape[:-1].numel(), x.size(-1))
    return x.float() if x.is_cpu and x.element_size() < 4 else x


def product_by_slabs(x: Tensor, weight: PackedWeight) -> Tensor:
    if x.size(-1) != weight.depth:
        raise ValueError(
            f"the weight takes {weight.depth} features, but the input has {x.size(-1)}"
        )
    matrix = _as_matrix(x)
    y = matrix.new_empty([matrix.size(0), weight.columns])
    for part, slab in weight.slabs(matrix):
        y[:, part].addmm_(matrix, slab.t(), beta=0)
    return y.view(*x.shape[:-1], weight.columns).to(x.dtype)


def _product(x: Tensor, rounds: bool, *packed: Any) -> Tensor:
    """That of a GPU is in `blockwise_gpu.py`."""
    weight, (*leading, depth) = PackedWeight(*packed), x.shape
    rows, columns = x.shape[:-1].numel(), weight.columns
    if depth == weight.depth and (kernel := weight.kernel_for(x, ROUNDS=rounds)):
        matrix = x.reshape(rows, depth).float().contiguous()
        y = matrix.new_empty([*leading, columns])
        if kernels.call(kernel, y, [matrix, *weight.operands], columns, 0):
            return y.to(x.dtype)
    return product_by_slabs(x, weight)


def _transposed_product(y: Tensor, *packed: Any) -> Tensor:
    weight, matrix = PackedWeight(*packed), _as_matrix(y)
    x = matrix.new_zeros([matrix.size(0), weight.depth])
    for part, slab in weight.slabs(matrix):
        x.addmm_(matrix[:, part], slab)
    return x.view(*y.shape[:-1], weight.depth).to(y.dtype)


_PACKED = (
    "Tensor levels, Tensor scales, Tensor? zero_points, Tensor? g_idx, "
    "int columns, int depth, int block_size, int bits"
)
OPERATORS.define(f"block_product(Tensor x, bool rounds, {_PACKED}) -> Tensor")
OPERATORS.define(f"block_product_transposed(Tensor y, {_PACKED}) -> Tensor")
OPERATORS.impl("block_product", _product, "CompositeExplicitAutograd")
OPERATORS.impl("block_product_transposed", _transposed_product, "CompositeExplicitAutograd")
torch.library.register_fake(
    "onnx_fx::block_product", lambda x, _, *packed: x.new_empty([*x.shape[:-1], packed[4]])
)
torch.library.register_fake(
    "onnx_fx::block_product_transposed", lambda y, *packed: y.new_empty([*y.shape[:-1], packed[5]])
)


class _Product(torch.autograd.Function):
    """The product with the weight or with its transpose. Each is the other's backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, transposed: bool, *packed: Any) -> Tensor:
        ctx.save_for_backward(*packed[:4])
        ctx.transposed, ctx.sizes = transposed, packed[4:]
        if transposed:
            return torch.ops.onnx_fx.block_product_transposed.default(x, *packed).detach()
        return torch.ops.onnx_fx.block_product.default(x, False, *packed).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Product.apply(grad, not ctx.transposed, *ctx.saved_tensors, *ctx.sizes), *[None] * 9


@torch.jit.unused
def _stays_packed(scales: Tensor, zero_points: Tensor | None) -> bool:
    return c_kernels.may_be_opaque() and not c_kernels.needs_gradient(scales, zero_points)


def block_linear(
    x: Tensor,
    levels: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    g_idx: Tensor | None,
    columns: int,
    depth: int,
    block_size: int,
    bits: int,
    accuracy_level: int,
) -> Tensor:
    """`x @ weight.T`. At accuracy level 4, compiled inference rounds each block of `x` to int8."""
    if not torch.jit.is_scripting():
        packed = levels, scales, zero_points, g_idx, columns, depth, block_size, bits
        is_valid_node = x.dtype == scales.dtype and block_size in KERNEL_BLOCKS
        if opaque.is_writing_onnx() and is_valid_node and not scales.requires_grad:
            sizes = {"N": columns, "K": depth, "block_size": block_size, "bits": bits}
            return torch.onnx.ops.symbolic(
                f"{MICROSOFT}::MatMulNBits",
                [x, levels, scales, zero_points, g_idx],
                dict(sizes, accuracy_level=accuracy_level),
                dtype=x.dtype,
                shape=[*x.shape[:-1], columns],
                version=1,
            )
        if depth > 0 and _stays_packed(scales, zero_points):
            if torch.is_grad_enabled() and x.requires_grad:
                return _Product.apply(x, False, *packed)
            is_compiled = torch.compiler.is_compiling() or opaque.is_staged()
            is_inference = is_compiled and not torch.is_grad_enabled()
            rounds = accuracy_level == 4 and is_inference
            return torch.ops.onnx_fx.block_product.default(x, rounds, *packed)
    weight = dequantise_blocks(levels, scales, zero_points, g_idx, depth, block_size, bits)
    return functional.linear(x, weight.reshape([columns, depth]).to(x.dtype))
