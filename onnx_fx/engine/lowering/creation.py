"""Operators that make a tensor, or convert one."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from onnx_fx.engine.language import scalars
from onnx_fx.engine.language.scalars import I64
from onnx_fx.engine.lowering import dtypes, tensors
from onnx_fx.engine.lowering.sizes import checked_shape, from_torch
from onnx_fx.engine.lowering.tensors import (
    RULES,
    Staged,
    element_of,
    lowers,
    mapped,
)
from onnx_fx.fallbacks import Refused


@lowers("full")
def full(shape: Sequence[Any], number: Any, dtype: torch.dtype | None = None, **_: Any) -> Staged:
    kind = bool if isinstance(number, torch.SymBool) else type(number)
    dtype = dtype or {float: torch.get_default_dtype(), bool: torch.bool}.get(kind, I64)
    element = dtypes.rounded(element_of(number, [], dtype), dtype)
    return mapped(checked_shape(shape), dtype, lambda *_: element)


@lowers("scalar_tensor")
def scalar_tensor(number: Any, dtype: torch.dtype | None = None, **_: Any) -> Staged:
    return full([], number, dtype or torch.get_default_dtype())


@lowers("new_full")
def new_full(x: Staged, shape: Any, number: Any, dtype: Any = None, **_: Any) -> Staged:
    return full(shape, number, dtype or x.dtype)


@lowers("full_like", "fill")
def full_like(x: Staged, number: Any, dtype: torch.dtype | None = None, **_: Any) -> Staged:
    if isinstance(number, Staged):
        return copy(x, number)
    return full(x.shape, number, dtype or x.dtype)


for _name, _number in (("zeros", 0.0), ("ones", 1.0), ("empty", 0.0)):
    RULES[_name] = partial(full, number=_number)
    RULES[f"new_{_name}"] = partial(new_full, number=_number)
    RULES[f"{_name}_like"] = partial(full_like, number=_number)
RULES["zero"] = RULES["zeros_like"]


@lowers("copy")
def copy(x: Staged, source: Staged, *_: Any) -> Staged:
    tensors.check_stretches(source, x.dims)
    return mapped(x.dims, x.dtype, lambda *index: element_of(source, index, x.dtype))


@lowers("_to_copy", "convert_element_type")
def to_dtype(x: Staged, dtype: torch.dtype | None = None, **_: Any) -> Staged:
    target = dtype or x.dtype
    return mapped(x.dims, target, lambda *index: element_of(x, index, target))


@lowers("arange")
def arange(*limits: Any, dtype: torch.dtype | None = None, **_: Any) -> Staged:
    start, end, step = (*[0] * (len(limits) == 1), *limits, 1)[:3]
    if not isinstance(step, int) or any(isinstance(limit, float) for limit in limits):
        raise Refused("a range has bounds that are floats, or a step that varies")
    (count,) = checked_shape([-((start - end) // step)])
    first, kind = from_torch(start), dtype or I64
    return mapped([count], kind, lambda i: dtypes.converted(scalars.lift(first + i * step), kind))


@lowers("iota")
def iota(length: Any, start: Any, step: int, dtype: torch.dtype, **_: Any) -> Staged:
    return arange(start, start + length * step, step, dtype=dtype)
