"""Attention, quantised products and forests, as calls of the CPU's hand-written kernels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from onnx_fx.engine.language import builder, graph, indices, scalars
from onnx_fx.engine.language.graph import Operand, Value
from onnx_fx.engine.language.scalars import F32, I32, Size
from onnx_fx.engine.lowering import creation, levels, pointwise, tensors, views
from onnx_fx.engine.lowering.sizes import assume_equal
from onnx_fx.engine.lowering.tensors import TRACES, Staged, lowers, shortcut, stage
from onnx_fx.fallbacks import Refused
from onnx_fx.library.kernels import Kernel
from onnx_fx.ops.ml import trees
from onnx_fx.ops.quantisation import blockwise
from onnx_fx.ops.quantisation.products import suits_the_kernel

# Which queries attention.c gives zeros.
ALL_NAN, UNSEEING_ZERO, NAN_ZERO = range(3)
# Below this many multiplications, the nests of a loop's step are as fast.
_MIN_NESTED_WORK = 2**17
# In levels. A larger weight does not stay in a core's cache, and gains nothing from being packed.
_MAX_PACKED = 2**20


def has_elements(*values: Staged) -> bool:
    """Whether none is known to be empty. The program then assumes that none is."""
    sizes = [size for x in values for size in x.dims]
    if any(indices.typical(size) == 0 for size in sizes):
        return False
    for size in sizes:
        builder.assume(indices.at_most(1, size), "a tensor is not empty")
    return True


def _require_library(name: str) -> None:
    if not TRACES[-1].has_library:
        raise Refused(f"only inference on a CPU has a kernel for {name}")


def _as_matrix(x: Staged) -> Value:
    return views.reshaped(x.value, [indices.product(x.dims[:-1]), x.dims[-1]])


def _unrepeated(x: Value) -> Value:
    """Keys or values without the repeats of heads that several queries' heads share."""
    index = graph.index_of(x.shape)
    parts = scalars.walk(builder.seen_through(x, index))
    divisors = [p.args[1].data for p in parts if p.op == "floordiv" and p.args[0] is index[1]]
    for repeats in [n for n in divisors if isinstance(n, int) and isinstance(x.shape[1], int)]:
        shape = (x.shape[0], indices.floor_divide(x.shape[1], repeats), *x.shape[2:])
        (batch, head, *rest), copy = graph.index_of(shape), indices.counter(repeats)
        element = builder.seen_through(x, [batch, head * repeats + copy, *rest])
        if copy not in element.symbols and shape[1] * repeats == x.shape[1]:
            return builder.map_(shape, lambda *_, same=element: same)
    return x


def attention(
    q: Staged,
    k: Staged,
    v: Staged,
    mask: Staged | None,
    scale: float | None,
    hidden: int,
    shares_heads: bool,
) -> Staged | None:
    """`softmax(q @ k.mT * scale + mask) @ v`, or None if the kernel does not take it.

    With `shares_heads`, `k` and `v` may have fewer. The default scale is torch's.
    """
    given = [q, k, v] if mask is None else [q, k, v, mask]
    is_alike = 2 <= q.dim() == k.dim() == v.dim() <= 4 and given[-1].dim() <= q.dim()
    if not (TRACES[-1].has_library and is_alike and all(x.dtype == F32 for x in given)):
        return None
    query, key, value, bias = (
        views.reshaped(x.value, [*[1] * (4 - x.dim()), *x.dims]) for x in (q, k, v, given[-1])
    )
    (batch, heads, rows, width), typical = query.shape, indices.typical
    scores = batch, heads, rows, key.shape[2]
    pairs = [(batch, key.shape[0]), (batch, value.shape[0]), (width, key.shape[3])]
    pairs += [(key.shape[2], value.shape[2])]
    pairs += [] if mask is None else [(a, b) for a, b in zip(scores, bias.shape) if b != 1]
    is_shared = [
        shares_heads
        and isinstance(heads, int)
        and isinstance(n := x.shape[1], int)
        and n > 0
        and heads % n == 0
        for x in (key, value)
    ]
    pairs += [(heads, x.shape[1]) for x, fits in zip((key, value), is_shared) if not fits]
    is_light = builder.is_nested() and graph.typical_count([*scores, width]) < _MIN_NESTED_WORK
    is_valid = isinstance(width, int) and all(typical(a) == typical(b) for a, b in pairs)
    if is_light or not is_valid or not has_elements(*given):
        return None
    for pair in pairs:
        assume_equal(*pair)
    if mask is not None and bias.shape[3] == 1:
        bias = builder.map_([*bias.shape[:3], scores[3]], lambda *at, x=bias: x.at(at))
    shape = (*scores[:3], bias.shape[3])
    operands = [
        (query, Operand(F32, 1)),
        *((_unrepeated(x), Operand(F32)) for x in (key, value)),
        (query if mask is None else builder.map_(shape, lambda *at: bias.at(at)), Operand(F32, 1)),
    ]
    factor = 1 / math.sqrt(typical(width)) if scale is None else float(scale)
    result = Value((batch, rows, heads, value.shape[3]), F32)
    y = builder.library(
        Kernel("attention"), operands, result, (factor, int(mask is not None), hidden)
    )
    by_heads = views.transpose(stage(y), 1, 2).value
    return stage(views.reshaped(by_heads, [*q.dims[:-1], v.dims[-1]]))


@shortcut(functional.scaled_dot_product_attention)
def scaled_dot_product_attention(
    query: Staged,
    key: Staged,
    value: Staged,
    attn_mask: Staged | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Staged | None:
    if (
        dropout_p
        or (is_causal and attn_mask is not None)
        or not isinstance(scale, float | int | None)
    ):
        return None
    if is_causal:
        shape = query.dims[-2], key.dims[-2]
        attn_mask = tensors.mapped(
            shape, torch.bool, lambda row, column: indices.at_most(column, row)
        )
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = pointwise.where(attn_mask, 0.0, -math.inf, F32)
    return attention(query, key, value, attn_mask, scale, UNSEEING_ZERO, enable_gqa)


def _whole(x: Staged, dtype: torch.dtype) -> tuple[Value, Operand]:
    """The tensor as one contiguous vector of this type."""
    converted = creation.to_dtype(x, dtype).value
    return views.reshaped(converted, [indices.product(x.dims)]), Operand(dtype, 1)


@lowers("block_product")
def block_product(x: Staged, rounds: bool, *packed: Any) -> Staged:
    _require_library("a packed product")
    weight = blockwise.PackedWeight(*packed)
    if (kernel := weight.kernel_for(x, ROUNDS=rounds)) is None:
        raise Refused("the kernel for packed products lacks this format")
    assume_equal(x.dims[-1], weight.depth)
    matrix, (stored, scales, zeros) = _as_matrix(creation.to_dtype(x, F32)), weight.tensors
    operands = [(matrix, Operand(F32, 1)), _whole(stored, torch.uint8), _whole(scales, F32)]  # type: ignore[arg-type]
    operands.append(operands[1] if zeros is None else _whole(zeros, weight.zero_dtype))  # type: ignore[arg-type]
    blocked = (1, matrix.shape[0], weight.columns)
    result = Value((*x.dims[:-1], weight.columns), F32)
    y = builder.library(kernel, operands, result, (weight.columns, 0), blocked)
    return creation.to_dtype(stage(y), x.dtype)


@lowers("int8_product")
def int8_product(a: Staged, b: Staged, a_zero: Staged | None, b_zero: Staged | None) -> Staged:
    """`(a - a_zero) @ (b - b_zero)` in 32 bits."""
    zeros = [
        creation.full([], 0, x.dtype) if z is None else z for x, z in ((a, a_zero), (b, b_zero))
    ]
    # `mm` packs the weight before the loop, and `bytes.c` would do so at each step.
    is_repeated = TRACES[-1].loops and levels.has_few_rows(a.value) and b.value.is_static
    is_repeated = is_repeated and levels.MIN_WORK <= graph.typical_count(b.dims) <= _MAX_PACKED
    suits = TRACES[-1].has_library and suits_the_kernel(a, b, *zeros) and has_elements(a, b)
    if is_repeated or not suits:
        left, right = (creation.to_dtype(x, I32) for x in (a, b))
        left, right = (
            tensors.RULES["sub"](x, creation.to_dtype(z, I32)) for x, z in zip((left, right), zeros)
        )
        y = tensors.RULES["mm"](stage(_as_matrix(left)), right)
        return stage(views.reshaped(y.value, [*a.dims[:-1], b.dims[1]]))
    assume_equal(a.dims[-1], b.dims[0])
    matrix, columns, by_column = _as_matrix(a), b.dims[1], _whole(zeros[1], I32)[0]
    operands = [(matrix, Operand(I32, 1)), (b.value, Operand(b.dtype, 1)), _whole(zeros[0], I32)]
    # A stride of 0 serves the zero point that all columns share.
    operands.append((builder.map_([columns], lambda i: by_column.at([i])), Operand(I32)))
    result = Value((*a.dims[:-1], columns), I32)
    signs = [int(x.dtype == torch.int8) for x in (a, b)]
    return stage(
        builder.library(Kernel("bytes"), operands, result, signs, (1, matrix.shape[0], columns))
    )


@lowers("tree_totals")
def tree_totals(
    x: Staged, tables: Sequence[Staged], depth: Size, width: int, reduce: str
) -> Staged:
    _require_library("a forest")
    if (kernel := trees.kernel_for(x, tables)) is None:
        raise Refused("the kernel for forests lacks these types")
    operands = [(part.value, Operand(part.dtype, part.dim())) for part in (x, *tables)]
    result = Value((x.dims[0], width + 1), tables[-1].dtype)
    options = depth, width + 1, trees.REDUCTIONS.index(reduce)
    return stage(builder.library(kernel, operands, result, options))
