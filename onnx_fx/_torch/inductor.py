"""Have inductor compile a loop's step with eager mode's results."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from onnx_fx._torch.lookup import if_missing

# Inductor's own check of an index aborts the process inside a parallel region, and its integer
# arithmetic assumes that nothing wraps or is divided by zero.
_INDEXING = ("index", "gather", "embedding", "scatter", "take", "_unsafe_index")
_ON_INTEGERS = (
    "add",
    "sub",
    "mul",
    "neg",
    "abs",
    "pow",
    "div",
    "floor_divide",
    "remainder",
    "fmod",
)


def _needs_eager_kernel(node: fx.Node) -> bool:
    name, result = getattr(node.target, "overloadpacket", None), node.meta.get("val")
    if name is None or not isinstance(result, Tensor):
        return False
    is_integer = not result.is_floating_point() and result.dtype != torch.bool
    return name.__name__.startswith(_INDEXING) or (is_integer and name.__name__ in _ON_INTEGERS)


@cache
def _options() -> dict[str, Any]:
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class LeaveToAten(CustomGraphPass):
        def __call__(self, graph: fx.Graph) -> None:
            for node in filter(_needs_eager_kernel, graph.nodes):
                node.meta["should_fallback"] = True

        def uuid(self) -> Any:
            return "onnx_fx", _INDEXING, _ON_INTEGERS

    return {"post_grad_custom_post_pass": LeaveToAten(), "emulate_precision_casts": True}


@if_missing(None)
def compiled_step(step: Callable[..., Any], backend: str | None) -> Callable[..., Any] | None:
    """Its first argument, the step number, is a symbol from the start."""
    from torch.fx.experimental.sym_node import DynamicInt

    settings: Any = {"backend": backend} if backend else {"options": _options()}
    compiled = torch.compile(step, fullgraph=True, **settings)
    return lambda number, *args: compiled(DynamicInt(number), *args)


@if_missing(False)
def is_limit_of_dynamo(error: Exception) -> bool:
    """Whether dynamo cannot make one graph of the code, or has made too many."""
    from torch._dynamo import exc
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    limits = exc.Unsupported, exc.UserError, exc.FailOnRecompileLimitHit
    cause = error.inner_exception if isinstance(error, exc.BackendCompilerFailed) else error
    return isinstance(error, limits) or isinstance(cause, GuardOnDataDependentSymNode)
