"""DequantizePacked: the block formats of GGUF files, decoded for all blocks at once.

The decoders take the bytes as int32, one row per block, and return one row of floats per block.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnx_fx.errors import ModelError
from onnx_fx.ops.opaque import is_writing_onnx
from onnx_fx.ops.registry import choices, op, prepared_by
from onnx_fx.ops.sizes import product

# Elements and bytes in a block.
BLOCKS = {
    "q1_0": (128, 18),
    "q2_0": (64, 18),
    "q4_0": (32, 18),
    "q4_1": (32, 20),
    "q5_0": (32, 22),
    "q5_1": (32, 24),
    "q8_0": (32, 34),
    "q8_1": (32, 36),
    "q2_k": (256, 84),
    "q3_k": (256, 110),
    "q4_k": (256, 144),
    "q5_k": (256, 176),
    "q6_k": (256, 210),
    "q8_k": (256, 292),
    "iq1_s": (256, 50),
    "iq1_m": (256, 56),
    "iq2_xxs": (256, 66),
    "iq2_xs": (256, 74),
    "iq2_s": (256, 82),
    "iq3_xxs": (256, 98),
    "iq3_s": (256, 110),
    "iq4_nl": (32, 18),
    "iq4_xs": (256, 136),
    "tq1_0": (256, 54),
    "tq2_0": (256, 66),
    "mxfp4": (32, 17),
    "nvfp4": (64, 36),
}
_NONLINEAR_LEVELS = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
_TWICE_FLOAT4 = [sign * level for sign in (1, -1) for level in (0, 1, 2, 3, 4, 6, 8, 12)]


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    """Split each byte of the last axis into neighbouring fields, the lowest first."""
    if bits == 8:
        return packed
    source = packed
    if not torch.jit.is_scripting() and is_writing_onnx():
        source = packed.int()  # torch's exporter mistypes a shift of uint8
    fields = [(source >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
    return torch.stack(fields, -1).flatten(-2).to(packed.dtype)


def _planes(packed: Tensor, bits: int, run: int) -> Tensor:
    """In each run of bytes, the lowest field of every byte, then the next field, and so on."""
    fields = unpack_bits(packed.unflatten(1, [-1, run, 1]), bits)
    return fields.transpose(2, 3).flatten(1)


def _integers(digits: Tensor, count: int, bits: int) -> Tensor:
    """Join each `count` neighbouring digits of `bits` bits, the lowest first."""
    shifts = torch.arange(count, device=digits.device) * bits
    return (digits.unflatten(-1, [-1, count]) << shifts).sum(-1)


def _float(word: Tensor, exponent_bits: int = 5, fraction_bits: int = 10) -> Tensor:
    """The IEEE number with these bits. TorchScript cannot view a tensor as another type."""
    top = (1 << exponent_bits) - 1
    exponent, fraction = (word >> fraction_bits) & top, word & ((1 << fraction_bits) - 1)
    significand = fraction.float() / (1 << fraction_bits) + (exponent > 0)
    size = significand * torch.exp2((exponent.clamp(min=1) - top // 2).float())
    size = size.masked_fill((exponent == top) & (fraction != 0), float("nan"))
    size = size.masked_fill((exponent == top) & (fraction == 0), float("inf"))
    return torch.where(word >> (exponent_bits + fraction_bits) != 0, -size, size)


def _half(blocks: Tensor, start: int) -> Tensor:
    return _float(_integers(blocks[:, start : start + 2], 2, 8))


def _signed(data: Tensor) -> Tensor:
    return (data ^ 128) - 128


def _scaled(scales: Tensor, levels: Tensor, minima: Tensor | None = None) -> Tensor:
    """Give each of the scales an equal share of the levels."""
    values = scales.unsqueeze(2) * levels.unflatten(1, [scales.size(1), -1])
    return (values if minima is None else values - minima.unsqueeze(2)).flatten(1)


def _linear(blocks: Tensor, format: str) -> Tensor:
    if format == "q8_k":
        return _float(_integers(blocks[:, :4], 4, 8), 8, 23) * _signed(blocks[:, 4:260])
    scale = _half(blocks, 0)
    if format == "q1_0":
        return scale * (2 * unpack_bits(blocks[:, 2:], 1) - 1)
    if format == "q2_0":
        return scale * (unpack_bits(blocks[:, 2:], 2) - 1)
    if format.startswith("q8"):
        return scale * _signed(blocks[:, -32:])
    levels, middle = _planes(blocks[:, -16:], 4, 16), 8
    if format.startswith("q5"):
        levels, middle = levels + 16 * unpack_bits(blocks[:, -20:-16], 1), 16
    return scale * (levels - middle) if format.endswith("0") else scale * levels + _half(blocks, 2)


def _nested(blocks: Tensor, format: str) -> Tensor:
    """The K formats, in which the scales of sub-blocks are themselves quantised."""
    if format == "q2_k":
        scales = _half(blocks, 80) * (blocks[:, :16] & 15)
        minima = _half(blocks, 82) * (blocks[:, :16] >> 4)
        return _scaled(scales, _planes(blocks[:, 16:80], 2, 32), minima)
    if format == "q3_k":
        scales = _planes(blocks[:, 96:104], 4, 8) + 16 * _planes(blocks[:, 104:108], 2, 4) - 32
        levels = _planes(blocks[:, 32:96], 2, 32) + 4 * _planes(blocks[:, :32], 1, 32) - 4
        return _scaled(_half(blocks, 108) * scales, levels)
    if format == "q6_k":
        levels = _planes(blocks[:, :128], 4, 64) + 16 * _planes(blocks[:, 128:192], 2, 32) - 32
        return _scaled(_half(blocks, 208) * _signed(blocks[:, 192:208]), levels)
    # Eight scales and eight minima of six bits. The last four of each borrow the top of the first.
    first = blocks[:, 4:12].unflatten(1, [2, 4])
    last = _planes(blocks[:, 12:16], 4, 4).unflatten(1, [2, 4]) + 16 * (first >> 6)
    factors = torch.cat([first & 63, last], 2)
    levels = _planes(blocks[:, -128:], 4, 32)
    if format == "q5_k":
        levels = levels + 16 * _planes(blocks[:, 16:48], 1, 32)
    return _scaled(_half(blocks, 0) * factors[:, 0], levels, _half(blocks, 2) * factors[:, 1])


def _base_three(packed: Tensor, digits: int) -> Tensor:
    """Each byte is a fraction of 256, whose digits are read off the top."""
    planes: list[Tensor] = []
    for _ in range(digits):
        planes.append((packed * 3) >> 8)
        packed = (packed * 3) & 255
    return torch.cat(planes, 1)


def _ternary(blocks: Tensor, format: str) -> Tensor:
    if format == "tq2_0":
        return _half(blocks, 64) * (_planes(blocks[:, :64], 2, 32) - 1)
    first, second, rest = blocks[:, :52].split([32, 16, 4], 1)
    levels = torch.cat([_base_three(first, 5), _base_three(second, 5), _base_three(rest, 4)], 1)
    return _half(blocks, 52) * (levels - 1)


def _sixteen_levels(blocks: Tensor, format: str, codebook: Tensor) -> Tensor:
    if format == "nvfp4":
        # Unsigned float8 e4m3, halved as the levels are doubled. Its NaN stands for zero.
        exponent, fraction = (blocks[:, :4] >> 3) & 15, blocks[:, :4] & 7
        scales = (fraction + 8 * (exponent > 0)) * torch.exp2((exponent.clamp(min=1) - 11).float())
        scales = scales.masked_fill(blocks[:, :4] == 127, 0.0)
        return _scaled(scales, codebook[_planes(blocks[:, 4:], 4, 8)])
    if format == "iq4_xs":
        scales = unpack_bits(blocks[:, 4:8], 4) + 16 * unpack_bits(blocks[:, 2:4], 2) - 32
        return _scaled(_half(blocks, 0) * scales, codebook[_planes(blocks[:, 8:], 4, 16)])
    scale = torch.exp2((blocks[:, :1] - 128).float()) if format == "mxfp4" else _half(blocks, 0)
    return scale * codebook[_planes(blocks[:, -16:], 4, 16)]


def _shifted_grid(blocks: Tensor, format: str, codebook: Tensor) -> Tensor:
    """The IQ1 formats: rows of eight ternary levels, each row moved up or down by an eighth."""
    if format == "iq1_s":
        words = unpack_bits(blocks[:, 34:], 1).unflatten(1, [8, 16])
        rows = blocks[:, 2:34] + 256 * _integers(words[:, :, :12].flatten(1), 3, 1)
        scale, factors = _half(blocks, 0), words[:, :, 12:15]
        down = words[:, :, 15].repeat_interleave(4, 1)
    else:
        words = unpack_bits(blocks[:, 48:], 1).unflatten(1, [4, 16])
        nibbles = unpack_bits(blocks[:, 32:48], 4)
        rows, down = blocks[:, :32] + 256 * (nibbles & 7), nibbles >> 3
        scale = _float(_integers(words[:, :, 12:].flatten(1), 16, 1))
        factors = words[:, :, :12]
    levels = codebook[rows] + (0.125 - 0.25 * down.float()).unsqueeze(2)
    return _scaled(scale * (2 * _integers(factors.flatten(1), 3, 1) + 1), levels.flatten(1))


def _with_parity(signs: Tensor) -> Tensor:
    """Add to each seven sign bits the eighth, which makes their count even."""
    sevens = signs.flatten(1).unflatten(1, [32, 7])
    return torch.cat([sevens, sevens.sum(2, keepdim=True) & 1], 2).flatten(1)


def _signed_grid(blocks: Tensor, format: str, codebook: Tensor) -> Tensor:
    """The IQ2 and IQ3 formats: rows of magnitudes, with a sign bit for each element."""
    if format == "iq2_s":
        rows = blocks[:, 2:34] + 256 * unpack_bits(blocks[:, 66:74], 2)
        signs, factors = unpack_bits(blocks[:, 34:66], 1), unpack_bits(blocks[:, 74:], 4)
    elif format == "iq3_s":
        rows = blocks[:, 2:66] + 256 * unpack_bits(blocks[:, 66:74], 1)
        signs, factors = unpack_bits(blocks[:, 74:106], 1), unpack_bits(blocks[:, 106:], 4)
    elif format == "iq2_xs":
        words = unpack_bits(blocks[:, 2:66], 1).unflatten(1, [32, 16])
        rows = _integers(words[:, :, :9].flatten(1), 9, 1)
        signs, factors = _with_parity(words[:, :, 9:]), unpack_bits(blocks[:, 66:], 4)
    else:
        rows, extra = blocks[:, 2:66], blocks[:, 66:]
        if format == "iq2_xxs":
            groups = rows.unflatten(1, [8, 8])
            rows, extra = groups[:, :, :4].flatten(1), groups[:, :, 4:].flatten(1)
        words = unpack_bits(extra, 1).unflatten(1, [8, 32])
        signs, factors = _with_parity(words[:, :, :28]), extra[:, 3::4] >> 4
    step = 0.125 if format.startswith("iq2") else 0.25 if format == "iq3_xxs" else 1.0
    scales = _half(blocks, 0) * (2 * factors + 1) * step
    return _scaled(scales, codebook[rows].flatten(1) * (1 - 2 * signs))


def _codebook(format: str) -> np.ndarray | None:
    if format.endswith("fp4"):
        return np.array(_TWICE_FLOAT4, np.int8)
    if format.startswith("iq4"):
        return np.array(_NONLINEAR_LEVELS, np.int8)
    if not format.startswith("iq"):
        return None
    # The tables are part of the specification. The path is private, so only these formats need it.
    from onnx.reference.ops._gguf_codebooks import CODEBOOKS

    name = "iq1s" if format.startswith("iq1") else format.replace("_", "")
    width, levels, bits, text = CODEBOOKS[f"{name}_grid"]
    positions = unpack_bits(torch.tensor(list(bytes.fromhex(text)), device="cpu"), bits)
    return np.array(levels, np.int8)[positions.tolist()].reshape(-1, width)


def _prepare(format: str, shape: list[int], output_dtype: int = 1) -> dict[str, Any]:
    format = format.removeprefix("gguf:")
    elements, block_bytes = BLOCKS[format]
    if min(shape) < 0 or shape[-1] % elements:
        raise ModelError(f"rows of shape {shape} are not whole {format} blocks of {elements}")
    return {
        "format": format,
        "shape": shape,
        "packed_shape": [product(shape) // elements, block_bytes],
        "output_dtype": output_dtype,
        "codebook": _codebook(format),
    }


@op("DequantizePacked", since=29)
@choices(format=[f"gguf:{name}" for name in BLOCKS])
@prepared_by(_prepare)
def dequantize_packed(
    x: Tensor,
    format: str,
    shape: list[int],
    packed_shape: list[int],
    output_dtype: torch.dtype,
    codebook: Tensor | None,
) -> Tensor:
    if x.dim() != 1 or x.size(0) != product(packed_shape):
        raise ValueError(f"expected a vector of {product(packed_shape)} bytes, found {x.shape}")
    blocks = x.reshape(packed_shape).int()
    if codebook is None:
        if format.startswith("tq"):
            values = _ternary(blocks, format)
        elif format.endswith("_k") and format != "q8_k":
            values = _nested(blocks, format)
        else:
            values = _linear(blocks, format)
    elif codebook.dim() == 1:
        values = _sixteen_levels(blocks, format, codebook)
    elif format.startswith("iq1"):
        values = _shifted_grid(blocks, format, codebook)
    else:
        values = _signed_grid(blocks, format, codebook)
    return values.reshape(shape).to(output_dtype)
