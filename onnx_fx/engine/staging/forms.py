"""The form in which a branch or a loop hands on a value: always as a few tensors."""

from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onnx_fx.engine.language.scalars import Size, symbols_of
from onnx_fx.engine.lowering.sizes import to_torch
from onnx_fx.engine.lowering.tensors import TRACES
from onnx_fx.engine.staging import sequences
from onnx_fx.loops.operands import Ragged, Stacked


class Kind(IntEnum):
    """From EMPTY on, each kind can hold a sequence of the kinds before it."""

    ABSENT = 0
    NUMBER = 1
    TENSOR = 2
    EMPTY = 3
    STACKED = 4
    RAGGED = 5


class Form(NamedTuple):
    kind: Kind
    dtype: torch.dtype | None = None
    # Those of a sequence's elements, with None where they vary. A tensor has None for each axis.
    sizes: tuple[Size | None, ...] = ()


class Unlike(Exception):
    """Two values have no form in common. The message says how they differ."""


def is_older(size: Size | None, serial: int) -> bool:
    """Whether a size is known outside a block that was begun at this serial."""
    return size is not None and all(symbol.serial < serial for symbol in symbols_of(size))


def form_of(value: Any, serial: int) -> Form:
    if value is None or (isinstance(value, list) and not value):
        return Form(Kind.ABSENT if value is None else Kind.EMPTY)
    if isinstance(value, Tensor):
        return Form(Kind.TENSOR, value.dtype, (None,) * value.dim())
    if isinstance(value, int | torch.SymInt | torch.SymBool):
        is_truth = isinstance(value, bool | torch.SymBool)
        return Form(Kind.NUMBER, torch.bool if is_truth else torch.int64)
    if not isinstance(value, list | Stacked | Ragged):
        raise Unlike(f"is a {type(value).__name__}")
    whole = sequences.in_tensors(value)
    sizes = sequences.dims(whole.sizes if isinstance(whole, Ragged) else whole.rows.shape[1:])
    known = tuple(size if is_older(size, serial) else None for size in sizes)
    return Form(Kind.RAGGED if None in known else Kind.STACKED, whole[0].dtype, known)


def merged(a: Form, b: Form) -> Form:
    a, b = sorted((a, b), key=lambda form: form.kind)
    if a.kind is Kind.TENSOR and b.kind >= Kind.EMPTY and a.sizes:
        a = Form(Kind.STACKED, a.dtype, b.sizes if b.kind > Kind.EMPTY else a.sizes[1:])
    if Kind.EMPTY in (a.kind, b.kind) and a.kind >= Kind.EMPTY:
        return b if a.kind is Kind.EMPTY else a
    if a.kind is not b.kind and a.kind < Kind.EMPTY:
        raise Unlike("is there only at times")
    if a.dtype != b.dtype or len(a.sizes) != len(b.sizes):
        raise Unlike("changes its rank or type")
    sizes = tuple(m if m == n else None for m, n in zip(a.sizes, b.sizes))
    return Form(Kind.RAGGED if a.kind > Kind.EMPTY and sizes != a.sizes else b.kind, a.dtype, sizes)


def flattened(value: Any, form: Form) -> list[Tensor]:
    """The tensors of a value. Only the first can have a gradient."""
    device = TRACES[-1].device
    if form.kind in (Kind.ABSENT, Kind.EMPTY, Kind.TENSOR):
        return [value] if form.kind is Kind.TENSOR else []
    if form.kind is Kind.NUMBER:
        return [torch.full([], value, dtype=form.dtype, device=device)]
    if isinstance(value, list) and not value:
        shape = [0, *(0 if size is None else to_torch(size) for size in form.sizes)]
        value = torch.zeros(shape, dtype=form.dtype, device=device)
    whole = sequences.in_tensors(value)
    return [whole[0]] if form.kind is Kind.STACKED else [*sequences.as_ragged(whole)[:2]]


def rebuilt(form: Form, tensors: Iterator[Tensor]) -> Any:
    if form.kind in (Kind.ABSENT, Kind.EMPTY):
        return None if form.kind is Kind.ABSENT else []
    if form.kind is Kind.RAGGED:
        sizes = tuple(None if size is None else to_torch(size) for size in form.sizes)
        return Ragged(next(tensors), next(tensors), sizes)
    first = next(tensors)
    if form.kind is Kind.NUMBER:
        return first.item()
    return Stacked(first) if form.kind is Kind.STACKED else first


def all_flattened(values: Any, forms: list[Form]) -> list[Any]:
    return [x for pair in zip(values, forms, strict=True) for x in flattened(*pair)]


def all_rebuilt(forms: list[Form], tensors: Any) -> tuple[Any, ...]:
    remaining = iter(tensors)
    return tuple(rebuilt(form, remaining) for form in forms)
