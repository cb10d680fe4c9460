"""Private operators and checks, each with a public way to the same result."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from onnx_fx._torch.lookup import has, if_missing, skipped

_VMAP = (
    "_vmap_increment_nesting",
    "_vmap_decrement_nesting",
    "_add_batch_dim",
    "_remove_batch_dim",
)


@skipped
def check(condition: bool) -> None:
    """Raise unless a condition on sizes holds. A trace takes it as a fact, and checks it later."""
    if has("torch:_check"):
        torch._check(condition)
    elif not condition:
        raise RuntimeError("a size is not as the model requires")


def _assert_later(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def _assert_now(condition: Tensor, message: str) -> None:
    if not torch.jit.is_scripting():
        has("torch:_assert_async")  # which warns
    if not condition.is_meta and not bool(condition):
        raise RuntimeError(message)


# Raises unless the one element is true, with no graph break. It is chosen here, since TorchScript
# would compile both sides of a branch.
assert_async = _assert_later if hasattr(torch, "_assert_async") else _assert_now


def int8_matmul(a: Tensor, b: Tensor) -> Tensor:
    """The int32 product of two int8 matrices."""
    if has("torch:_int_mm"):
        return torch._int_mm(a, b)
    return (a.double() @ b.double()).long().int()


@if_missing(True)
def may_be_view(x: Tensor) -> bool:
    return x._is_view()


def for_each_row(function: Callable[..., Any], rows: list[Tensor], *fixed: Any) -> list[Tensor]:
    """`torch.vmap` over the first arguments. Its handling of nested ones outlasts a small batch."""
    if not all(has(f"torch._C._functorch:{name}") for name in _VMAP):
        return list(torch.vmap(lambda *given: function(*given, *fixed))(*rows))
    functorch, count = torch._C._functorch, len(rows[0])
    level = functorch._vmap_increment_nesting(count, "error")
    try:
        results = function(*(functorch._add_batch_dim(x, 0, level) for x in rows), *fixed)
        return [functorch._remove_batch_dim(result, level, count, 0) for result in results]
    finally:
        functorch._vmap_decrement_nesting()


def storage_id(x: Tensor) -> int:
    """A number that tensors have in common if they share memory."""
    storage = x.untyped_storage()
    return getattr(storage, "_cdata", None) or storage.data_ptr()
