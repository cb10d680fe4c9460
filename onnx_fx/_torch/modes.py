"""Which of torch's modes and tracers are active."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch

from onnx_fx._torch.lookup import has, if_missing, skipped


@skipped
def is_exporting() -> bool:
    """In torch 2.11, dynamo takes `torch.compiler.is_exporting()` for True in any compile."""
    if has("torch.compiler:_is_exporting_flag"):
        return torch.compiler._is_exporting_flag
    return torch.compiler.is_exporting()


@skipped
def is_autocast_enabled() -> bool:
    """Whether autocast is on for any device."""
    if has("torch._C:_is_any_autocast_enabled"):
        return torch._C._is_any_autocast_enabled()
    return any([torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda", "xpu")])  # noqa: C419


@skipped
def may_use_forward_ad() -> bool:
    """Whether tensors may carry tangents."""
    name = "torch.autograd.forward_ad:_current_level"
    return not has(name) or torch.autograd.forward_ad._current_level >= 0


@if_missing(True)
def may_be_transformed() -> bool:
    """Whether the caller may be under `vmap`, `grad` or another transform of `torch.func`."""
    return torch._C._are_functorch_transforms_active()


@if_missing(False)
def is_in_backward() -> bool:
    """Whether autograd is running, as it is while a checkpoint computes its block again."""
    return torch._C._current_graph_task_id() != -1


@if_missing(True)
def may_be_fx_tracing() -> bool:
    """Whether `torch.fx.symbolic_trace` may be running."""
    return torch.fx._symbolic_trace.is_fx_symbolic_tracing()


@if_missing(True)
def has_function_mode() -> bool:
    """Whether a TorchFunctionMode may expect to see each call."""
    if not (count := torch._C._len_torch_function_stack()):
        return False
    # That of `torch.set_default_device` only chooses where new tensors go.
    modes = [type(torch._C._get_function_stack_at(i)).__name__ for i in range(count)]
    return modes != ["DeviceContext"] * count


@cache
def _keys_of_a_new_thread() -> list[Any]:
    queries = torch._C._dispatch_tls_local_include_set, torch._C._dispatch_tls_local_exclude_set
    with ThreadPoolExecutor(1) as thread:
        return [thread.submit(query).result() for query in queries]


@if_missing(None)
def ordinary_dispatch() -> AbstractContextManager[Any] | None:
    """A context in which autograd and `vmap` work again inside a custom operator.

    None if this torch has none. Code that needs them must then stay out of operators.
    """
    return torch._C._ForceDispatchKeyGuard(*_keys_of_a_new_thread())
