"""GroupQueryAttention's usual form as one call of a C kernel, for inference on a CPU."""

import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onnx_fx.ops import c_kernels
from onnx_fx.ops.c_kernels import OPERATORS, address, threads_for
from onnx_fx.ops.guards import statically_known_true

# Takes the arguments of `attend`.
InSteps = Callable[..., tuple[Tensor, Tensor, Tensor]]

# The `Call` of decoding.c.
_CALL = struct.Struct("10P11q2d")
# The kernel passes over the cache for each token. For more, torch's blocked attention is faster.
_MOST_TOKENS = 32


def kernel(width: int) -> Any:
    return c_kernels.kernel("microsoft/decoding.c", "attend", 1, HEAD=width)


def serves(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens: Tensor,
    *others: Tensor | None,
) -> bool:
    """Whether `attend` may run. `others` are the tables of angles and the sinks."""
    floats = query, key, value, past_key, past_value, *others
    if past_key is None or past_value is None or (key is None) != (value is None):
        return False
    if not c_kernels.may_be_opaque() or c_kernels.needs_gradient(*floats):
        return False
    if not all([x is None or (x.is_cpu and x.dtype == torch.float32) for x in floats]):  # noqa: C419
        return False
    has_keys = key is None or statically_known_true(key.size(1) == query.size(1))
    return seqlens.is_cpu and has_keys and query.dim() == 3 and past_key.dim() == 4


def extend(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    keys: Tensor,
    values: Tensor,
    seqlens: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    sinks: Tensor | None,
    heads: int,
    kv_heads: int,
    interleaved: bool,
    window: int,
    scale: float,
    softcap: float,
) -> Tensor | None:
    """Run the kernel. Return None, and write nothing, for a call that it does not take."""
    (batch, length, features), (_, _, capacity, width) = query.shape, keys.shape
    ends = [last + 1 for last in seqlens.reshape(-1).tolist()]
    if len(ends) != batch or not batch or min(ends) < 1 or not 0 < length <= _MOST_TOKENS:
        return None
    rows, shared = max(*ends, length), kv_heads * width
    fits = keys.shape == values.shape == (batch, kv_heads, capacity, width) and rows <= capacity
    fits = fits and features == heads * width + (2 * shared if key is None else 0)
    fits = fits and kv_heads > 0 and heads % kv_heads == 0 and window != 0
    fits = fits and keys.is_contiguous() and values.is_contiguous()
    fits = fits and (sinks is None or sinks.numel() == heads)
    if cos is not None:
        fits = fits and sin is not None and sin.shape == cos.shape and cos.dim() == 2
        fits = fits and rows <= cos.size(0) and 2 * cos.size(1) <= width
    if key is not None and value is not None:
        fits = fits and key.shape == value.shape == (batch, length, shared)
    if not fits or width % 16 or not 0 < width <= 512 or not (function := kernel(width)):
        return None
    dense = [x if x is None else x.contiguous() for x in (query, key, value, cos, sin, sinks)]
    q, k, v, *tables = map(address, dense)
    if key is None:
        k, v = q + 4 * heads * width, q + 4 * (heads * width + shared)
    y, lengths = query.new_empty([batch, length, heads * width]), seqlens.int().contiguous()
    call = _CALL.pack(
        *(q, k, v, keys.data_ptr(), values.data_ptr(), y.data_ptr(), lengths.data_ptr(), *tables),
        *(features, features if key is None else shared, batch, length, capacity, heads, kv_heads),
        *(0 if cos is None else cos.size(1), interleaved, window, threads_for(y.numel() * rows)),
        *(scale or width**-0.5, softcap),
    )
    if function(call):
        raise MemoryError("no memory is left for the scores of attention")
    return y


def _attend_in_place(in_steps: InSteps, total: int, *operands: Any) -> Tensor:
    y = extend(*operands)
    return in_steps(True, total, *operands)[0] if y is None else y


def _attend_to_copy(in_steps: InSteps, total: int, *operands: Any) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value, keys, values, seqlens, *rest = operands
    length, room = query.size(1), total - keys.size(2)
    # Only a cache that is full, and grows by the new rows, has no unused rows to clear.
    if room == length <= _MOST_TOKENS and set(seqlens.reshape(-1).tolist()) == {total - 1}:
        new = keys.new_empty([*keys.shape[:2], room, keys.size(3)])
        grown = torch.cat([keys, new], 2), torch.cat([values, new], 2)
        if (y := extend(query, key, value, *grown, seqlens, *rest)) is not None:
            return y, *grown
    return in_steps(False, total, *operands)


def _result(total: int, query: Tensor, *operands: Any) -> Tensor:
    return query.new_empty([*query.shape[:2], operands[8] * operands[2].size(3)])


def _results(total: int, query: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    batch, heads, capacity, width = operands[2].shape
    shape = [batch, heads, torch.sym_max(torch.sym_max(total, query.size(1)), capacity), width]
    return _result(total, query, *operands), query.new_empty(shape), query.new_empty(shape)


_OPERANDS = (
    "SymInt total, Tensor query, Tensor? key, Tensor? value, Tensor{} keys, Tensor{} values, "
    "Tensor seqlens, Tensor? cos, Tensor? sin, Tensor? sinks, int heads, int kv_heads, "
    "bool interleaved, int window, float scale, float softcap"
)
OPERATORS.define(f"attend_in_place({_OPERANDS.format('(a!)', '(b!)')}) -> Tensor")
OPERATORS.define(f"attend({_OPERANDS.format('', '')}) -> (Tensor, Tensor, Tensor)")
torch.library.register_fake("onnx_fx::attend_in_place", _result)
torch.library.register_fake("onnx_fx::attend", _results)


def implement(in_steps: InSteps) -> None:
    """Complete the operators with what runs the calls that the kernel does not take."""
    OPERATORS.impl("attend_in_place", partial(_attend_in_place, in_steps), "CPU")
    OPERATORS.impl("attend", partial(_attend_to_copy, in_steps), "CPU")


def attend(in_place: bool, total: int, *operands: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The result and both caches, for the operands of `extend`."""
    if in_place:
        return torch.ops.onnx_fx.attend_in_place.default(total, *operands), *operands[3:5]
    return torch.ops.onnx_fx.attend.default(total, *operands)
