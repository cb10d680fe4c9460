"""The GPU's product of a few rows with a packed weight, which reads the weight once, as it lies."""

from copy import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from onnx_fx import fallbacks
from onnx_fx.engine.printing.cuda_source import Source, with_runtime
from onnx_fx.engine.targets.cuda import driver
from onnx_fx.fallbacks import Refused
from onnx_fx.ops.c_kernels import OPERATORS
from onnx_fx.ops.quantisation import blockwise
from onnx_fx.ops.quantisation.blockwise import KERNEL_BLOCKS, PackedWeight

# An estimate of where dequantising a slab for cuBLAS starts to repay.
FEW_ROWS = 8
_THREADS, _WARP, _OWN_WORDS = 128, 32, 8
_READERS = {getattr(torch, name): f"read_{name}" for name in ("float32", "float16", "bfloat16")}
# The comparison is for faults, and has room for TF32.
_TOLERANCE = 1e-2

# By device and macros: a kernel, or the reason why there is none.
KERNELS: dict[Any, driver.Function | str] = {}


def macros(x: Tensor, weight: PackedWeight) -> dict[str, Any] | None:
    """Return what the kernel for these operands is built with, or None if none takes them."""
    levels, scales, zeros = weight.tensors
    floats = x, scales, zeros if zeros is not None and weight.kind == 2 else scales
    packed = levels, zeros if zeros is not None and weight.kind == 1 else levels
    rows = x.shape[:-1].numel()
    fits = (
        0 < rows <= FEW_ROWS
        and weight.columns > 0
        and x.size(-1) == weight.depth
        and weight.g_idx is None
        and weight.block_size in KERNEL_BLOCKS
        and levels.data_ptr() % 4 == 0
        and all(part.dtype in _READERS for part in floats)
        and all(part.dtype == torch.uint8 for part in packed)
        and all(part.device == x.device and part.is_contiguous() for part in (*floats[1:], *packed))
    )
    if not fits:
        return None
    readers = dict(zip(("READ_X", "READ_SCALE", "READ_ZERO"), (_READERS[t.dtype] for t in floats)))
    sizes = {"BITS": weight.bits, "BLOCK": weight.block_size, "ROWS": 1 << (rows - 1).bit_length()}
    return sizes | readers | {"ZERO_KIND": weight.kind}


def source(defined: dict[str, Any]) -> Source:
    lines = [f"#define {name} {value}" for name, value in defined.items()]
    kernel = "\n".join([*lines, Path(__file__).with_suffix(".h").read_text()])
    return Source(with_runtime(kernel, _THREADS, _OWN_WORDS, 0), _THREADS, 0, 0)


def _launched(kernel: driver.Function, x: Tensor, weight: PackedWeight) -> Tensor:
    y = x.new_empty([*x.shape[:-1], weight.columns], dtype=torch.float32)
    shares, tensors = (
        -(-weight.columns // (_THREADS // _WARP)),
        (x.contiguous(), *weight.tensors, y),
    )
    sizes = x.shape[:-1].numel(), weight.columns, weight.depth
    kernel(shares, [shares, 0, 0, 0, *(0 if t is None else t for t in tensors), *sizes])
    return y


def _prepare(key: Any, defined: dict[str, Any], x: Tensor, weight: PackedWeight) -> None:
    """Build the kernel, and compare it with the product by slabs on rows of our own."""
    device = driver.device_at(x.device)
    if device.is_capturing():  # which forbids the wait
        return
    kernel = device.load(source(defined))
    probe = torch.arange(x.numel(), device=x.device).sin().to(x.dtype).view(x.shape)
    expected = blockwise.product_by_slabs(probe.float(), copy(weight)).nan_to_num(0, 0, 0)
    found = _launched(kernel, probe, weight).nan_to_num(0, 0, 0)
    if (found - expected).abs().max() > _TOLERANCE * expected.abs().max():
        raise RuntimeError("its result differs from that of the dequantised weight")
    KERNELS[key] = kernel


def product(x: Tensor, rounds: bool, *packed: Any) -> Tensor:
    weight = PackedWeight(*packed)
    if (defined := macros(x, weight)) is not None:
        if (key := (x.device, *defined.values())) not in KERNELS:
            try:
                _prepare(key, defined, x, weight)
            except Refused as refusal:
                KERNELS[key] = str(refusal)
                fallbacks.LOG.info("packed weights are dequantised in slabs: %s", refusal)
            except Exception as error:
                KERNELS[key] = fallbacks.failed("the GPU's kernel for packed weights", error)
        if callable(kernel := KERNELS.get(key)):
            return _launched(kernel, x, weight).to(x.dtype)
    return blockwise.product_by_slabs(x, weight)


OPERATORS.impl("block_product", product, "CUDA")
