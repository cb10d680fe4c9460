"""How each of torch's types is held in a register, rounded, and stored."""

import torch

from onnx_fx.engine.language import scalars
from onnx_fx.engine.language.scalars import BOOL, F32, F64, I32, I64, Expr, apply, cast, make
from onnx_fx.fallbacks import Refused

HALVES = (torch.float16, torch.bfloat16)
_REGISTERS = {dtype: dtype for dtype in (F32, F64, I32, I64, BOOL)}
_REGISTERS |= dict.fromkeys(HALVES, F32) | dict.fromkeys(
    (torch.int8, torch.uint8, torch.int16), I32
)


def register_of(dtype: torch.dtype) -> torch.dtype:
    if dtype not in _REGISTERS:
        raise Refused(f"kernels have no {dtype}")
    return _REGISTERS[dtype]


def storage_of(dtype: torch.dtype) -> torch.dtype:
    """The C type of an element of an input or a result. A 16-bit float is its bits."""
    return torch.int16 if dtype in HALVES else torch.uint8 if dtype == BOOL else dtype


def decoded(stored: Expr, dtype: torch.dtype) -> Expr:
    if dtype in HALVES:
        return make("from_bits", F32, (stored,), dtype)
    return cast(stored, register_of(dtype))


def encoded(x: Expr, dtype: torch.dtype) -> Expr:
    if dtype in HALVES:
        return make("to_bits", I32, (x,), dtype)
    return cast(x, I32) if dtype == BOOL else x


def rounded(x: Expr, dtype: torch.dtype) -> Expr:
    """The contents of a register, as the narrower type that it stands for would hold them."""
    if dtype in HALVES:
        if x.op == "const":
            return scalars.const(torch.tensor(x.data, dtype=dtype).item(), F32)
        return x if x.op == "round_to" and x.data == dtype else make("round_to", F32, (x,), dtype)
    if dtype == torch.uint8:
        return apply("and", x, 255)
    if dtype in (torch.int8, torch.int16):
        unused = 32 - 8 * dtype.itemsize
        return apply("shr", apply("shl", x, unused), unused)
    return x


def converted(x: Expr, dtype: torch.dtype) -> Expr:
    """`Tensor.to`. As on x86, a float that fits no integer becomes the lowest one."""
    register = register_of(dtype)
    if x.dtype.is_floating_point and register in (I32, I64):
        # The last byte of a float32 beyond 32 bits is 0, as is that of the lowest integer.
        through = I64 if dtype == torch.uint8 and x.dtype == F64 else register
        lowest = torch.iinfo(through).min
        fits = apply("lt", apply("abs", x), -lowest)
        x = scalars.select(fits, cast(scalars.select(fits, x, 0), through), lowest)
    return rounded(cast(x, register), dtype)
