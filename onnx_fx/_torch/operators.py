"""Private operators and checks, each with a public way to the same result."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from onnx_fx._torch.lookup import has, if_missing, skipped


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


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN's linear layer for dense float32 tensors. It has no gradient."""
    if has("torch:ops.mkldnn._linear_pointwise"):
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


@if_missing(True)
def may_be_view(x: Tensor) -> bool:
    return x._is_view()


@if_missing(None)
def unbatched(x: Tensor, *others: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]] | None:
    """All rows of a tensor under `vmap` along axis 0, and the way back for a result.

    None unless that `vmap` is the only transform of `x`, and the others have none.
    """
    functorch = torch._C._functorch
    if not functorch.is_batchedtensor(x):
        return None
    rows, level = functorch.get_unwrapped(x), functorch.maybe_get_level(x)
    add = functorch._add_batch_dim
    if any(map(functorch.is_functorch_wrapped_tensor, (rows, *others))):
        return None
    return rows.movedim(functorch.maybe_get_bdim(x), 0), lambda result: add(result, 0, level)
