"""The operator `onnx_fx::control`, its shapes and its gradients."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols

from onnx_fx.compiler.recomputing import recomputed_gradients
from onnx_fx.compiler.traced.sites import SITES


@cache
def _keys_of_a_new_thread() -> list[Any]:
    queries = torch._C._dispatch_tls_local_include_set, torch._C._dispatch_tls_local_exclude_set
    with ThreadPoolExecutor(1) as thread:
        return [thread.submit(query).result() for query in queries]


def _ordinary_dispatch() -> Any:
    """An operator runs with autograd switched off, and at times `vmap` too."""
    return torch._C._ForceDispatchKeyGuard(*_keys_of_a_new_thread())


def _fresh(results: list[Tensor], given: list[Tensor]) -> list[Tensor]:
    """An operator's results must alias nothing, and have the strides that its fake promises."""
    taken = {tensor.untyped_storage()._cdata for tensor in given}
    fresh = []
    for result in results:
        storage = result.untyped_storage()._cdata
        is_own = storage not in taken and result.is_contiguous() and not result.storage_offset()
        fresh.append(result if is_own else result.clone(memory_format=torch.contiguous_format))
        taken.add(storage)
    return fresh


def _run(key: str, tensors: list[Tensor], numbers: list[int]) -> list[Tensor]:
    with _ordinary_dispatch(), torch.no_grad():
        return _fresh(SITES[key].run(tensors, numbers), tensors)


def _shapes(key: str, tensors: list[Tensor], numbers: list[int]) -> list[Tensor]:
    context = torch.library.get_ctx()
    env = context._shape_env or ShapeEnv()
    outer = set(env.var_to_range)
    try:
        results = SITES[key].shapes(env, tensors, numbers)
        if not all(isinstance(result, Tensor) for result in results):
            raise TypeError("a result is not a tensor")
    except Exception as error:
        # Dynamo breaks the graph at this kind, and the call then runs between two graphs.
        raise DynamicOutputShapeException(control._opoverload) from error
    unknown: dict[Any, Any] = {}

    def promised(size: Any) -> Any:
        if outer.issuperset(free_unbacked_symbols(size)):
            return size
        if size.node.expr not in unknown:
            least = env.bound_sympy(size.node.expr).lower
            unknown[size.node.expr] = context.new_dynamic_size(min=1 if least > 0 else 0)
        return unknown[size.node.expr]

    return [result.new_empty([promised(size) for size in result.shape]) for result in results]


control = torch.library.custom_op("onnx_fx::control", _run, mutates_args=())
control.register_fake(_shapes)

# The same without the layers of Python that `custom_op` adds, which a short loop would notice.
_BARE = "onnx_fx::control_without_gradients"
torch.library.define(_BARE, torch.library.infer_schema(_run, mutates_args=()))
torch.library.impl(_BARE, "default", _run)
torch.library.register_fake(_BARE, _shapes)
control_without_gradients = torch.ops.onnx_fx.control_without_gradients.default


@torch.library.custom_op("onnx_fx::control_backward", mutates_args=())
def _gradients(
    key: str, tensors: list[Tensor], numbers: list[int], wanted: list[bool], grads: list[Tensor]
) -> list[Tensor]:
    """Runs the call again, so that a forward pass costs no more with gradients than without."""
    with _ordinary_dispatch():
        run = partial(SITES[key].run, numbers=numbers)
        return _fresh(recomputed_gradients(run, tensors, wanted, grads), tensors + grads)


@_gradients.register_fake
def _gradient_shapes(
    key: str, tensors: list[Tensor], numbers: list[int], wanted: list[bool], grads: list[Tensor]
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, want in zip(tensors, wanted) if want]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.key, tensors, ctx.numbers = inputs
    ctx.wanted = [tensor.requires_grad for tensor in tensors]
    ctx.floats = [result.is_floating_point() for result in output]
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[None, list[Tensor | None], Any]:
    seeds = [grad for grad, is_float in zip(grads, ctx.floats) if is_float]
    found = iter(_gradients(ctx.key, list(ctx.saved_tensors), ctx.numbers, ctx.wanted, seeds))
    # torch takes an empty list for a list of tensors.
    return None, [next(found) if want else None for want in ctx.wanted], None if ctx.numbers else []


control.register_autograd(_backward, setup_context=_remember)
