"""The GPU's product of a few rows with a packed weight, which reads the weight once, as it lies."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnx_fx import fallbacks
from onnx_fx.fallbacks import Refused
from onnx_fx.library import cuda
from onnx_fx.ops.c_kernels import OPERATORS
from onnx_fx.ops.quantisation.blockwise import KERNEL_BLOCKS, PackedWeight, product_by_slabs

# An estimate of where dequantising a slab for cuBLAS starts to repay.
FEW_ROWS = 8
# The fastest of three choices on an H100. A warp takes GROUP rows of the weight.
THREADS, GROUP, UNROLLED = 128, 2, 4
_ALIGNMENT = 16
_TYPES = {getattr(torch, name): name for name in ("float32", "float16", "bfloat16")}
# The comparison is for faults, and has room for TF32 and for a result in bfloat16.
_TOLERANCE = 1e-2

# Takes `x`, the levels, the scales and the zero points.
_Product = Callable[..., Tensor]

# For each kind of call that has been seen: its product, or None if it goes by slabs.
PRODUCTS: dict[Any, _Product | None] = {}


def source(x: Tensor, weight: PackedWeight) -> cuda.Source:
    """The kernel for these operands. Raises `Refused` if none takes them."""
    levels, scales, zeros = weight.tensors
    floats = x, scales, zeros if zeros is not None and weight.kind == 2 else scales
    packed = levels, zeros if zeros is not None and weight.kind == 1 else levels
    if weight.g_idx is not None or weight.block_size not in KERNEL_BLOCKS or not weight.columns:
        raise Refused("the weight has `g_idx`, no columns, or an unusual size of block")
    if any(t.dtype not in _TYPES for t in floats) or any(t.dtype != torch.uint8 for t in packed):
        raise Refused("there is no kernel for the types of its tensors")
    if any(t.device != x.device or not t.is_contiguous() for t in (*floats[1:], *packed)):
        raise Refused("the weight is not contiguous, or is on another device")
    if levels.data_ptr() % _ALIGNMENT:
        raise Refused("the weight is not aligned")
    rows = 1 << (x.shape[:-1].numel() - 1).bit_length()
    macros: dict[str, Any] = {"THREADS": THREADS, "GROUP": GROUP, "ROWS": rows}
    macros |= {"BITS": weight.bits, "BLOCK": weight.block_size, "BLOCKS": weight.blocks}
    macros |= zip(("X_TYPE", "SCALE_TYPE", "ZERO_TYPE"), (_TYPES[t.dtype] for t in floats))
    lines = [f"#define {name} {value}" for name, value in macros.items()]
    lines.append(f"enum {{ ZERO_KIND = {weight.kind}, UNROLLED = {max(UNROLLED // rows, 1)} }};")
    return cuda.Source("\n".join([*lines, Path(__file__).with_suffix(".h").read_text()]), THREADS)


@cache
def _loaded(device: cuda.Device, source: cuda.Source) -> cuda.Function:
    return device.load(source)


def _launched(
    kernel: cuda.Function, shape: list[int], rows: int, padding: int, x: Tensor, *weight: Any
) -> Tensor:
    if padding:
        x = functional.pad(x, [0, padding])
    if not x.is_contiguous() or x.data_ptr() % _ALIGNMENT:
        x = x.clone(memory_format=torch.contiguous_format)
    y, (levels, scales, zeros), columns = x.new_empty(shape), weight, shape[-1]
    blocks = -(-columns // (GROUP * THREADS // cuda.WARP))
    kernel(blocks, [x, levels, scales, 0 if zeros is None else zeros, y, rows, columns])
    return y


def _checked_product(x: Tensor, weight: PackedWeight) -> _Product:
    """Build the kernel, and compare it with the product by slabs on rows of our own."""
    kernel = _loaded(cuda.device_at(x.device), source(x, weight))
    shape, padding = [*x.shape[:-1], weight.columns], -weight.depth % weight.block_size
    run = partial(_launched, kernel, shape, x.shape[:-1].numel(), padding)
    probe = torch.arange(x.numel(), device=x.device).sin().to(x.dtype).view(x.shape)
    found = run(probe, *weight.tensors).float().nan_to_num(0, 0, 0)
    expected = product_by_slabs(probe.float(), weight).to(x.dtype).float().nan_to_num(0, 0, 0)
    if (found - expected).abs().max() > _TOLERANCE * expected.abs().max():
        raise RuntimeError("its result differs from that of the dequantised weight")
    return run


def _prepare(key: Any, x: Tensor, weight: PackedWeight) -> None:
    try:
        if not cuda.device_at(x.device).is_capturing():  # which forbids the comparison
            PRODUCTS[key] = _checked_product(x, weight)
    except Refused as refusal:
        PRODUCTS[key] = None
        fallbacks.LOG.info("a packed weight is dequantised in slabs, as %s", refusal)
    except Exception as error:
        fallbacks.failed("the GPU's kernel for packed weights", error)
        PRODUCTS[key] = None


def product(x: Tensor, rounds: bool, *packed: Any) -> Tensor:
    """`block_product` on a GPU. The host's share of a call takes longer than the kernel."""
    levels, scales, zeros, g_idx, *sizes = packed
    if g_idx is None and 0 < x.numel() <= FEW_ROWS * sizes[1] and x.size(-1) == sizes[1]:
        kinds = [
            (t.shape, t.dtype, t.get_device(), t.is_contiguous())
            for t in (x, levels, scales, zeros)
            if t is not None
        ]
        if (key := (levels.data_ptr() % _ALIGNMENT, *sizes, *kinds)) not in PRODUCTS:
            _prepare(key, x, PackedWeight(*packed))
        if run := PRODUCTS.get(key):
            return run(x, levels, scales, zeros)
    return product_by_slabs(x, PackedWeight(*packed))


OPERATORS.impl("block_product", product, "CUDA")
