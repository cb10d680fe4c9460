"""Checks and allocations in C, for what every compiled call repeats. They need no dynamo."""

import gc
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from onnx_fx._torch.lookup import constant_result, has

_GUARDS = "torch._C._dynamo.guards"


@constant_result
@cache
def can_guard() -> bool:
    """Whether the guards of this file work."""
    return all(
        has(f"{_GUARDS}:{name}") for name in ("TensorGuards", "GlobalStateGuard", "dict_version")
    )


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Tests tensors for the classes, dtypes, devices, sizes, strides and `requires_grad` of these.

    It also fails under other modes of the dispatcher, such as `inference_mode`.
    """
    guards = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def state_guard() -> Callable[[], bool]:
    """Tests that grad mode, autocast, the default dtype and the number of threads are as now."""
    return torch._C._dynamo.guards.GlobalStateGuard().check


def version_reader() -> Callable[[dict[Any, Any]], int]:
    """What gives a dict's version, a number that changes with each of its edits."""
    return torch._C._dynamo.guards.dict_version


def attributes_of(kind: type) -> dict[str, Any]:
    """The dict behind `vars(kind)`, whose version can be read."""
    return gc.get_referents(vars(kind))[0]  # type: ignore[no-any-return]


@cache
def allocator() -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """What makes an empty tensor on the CPU from its sizes, strides and dtype."""
    if has(f"{_GUARDS}:_empty_strided_cpu"):
        return torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined,no-any-return]
    return lambda sizes, strides, dtype: torch.empty_strided(
        sizes, strides, dtype=dtype, device="cpu"
    )


def _always() -> bool:
    return True


is_profiling: Callable[[], bool] = getattr(torch.autograd, "_profiler_enabled", _always)
