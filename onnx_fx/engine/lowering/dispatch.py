"""Send each aten call to its rule, or else to torch's own decomposition of it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from onnx_fx._torch.tracing import decomposition_of, intercepting, not_intercepted, reshape_in_place
from onnx_fx.engine.language import builder, graph
from onnx_fx.engine.lowering import (
    convolutions,
    creation,
    dropout,
    dtypes,
    indexing,
    joining,
    layers,
    level_windows,
    library,
    pointwise,
    pools,
    products,
    reductions,
)
from onnx_fx.engine.lowering.tensors import RULES, SHORTCUTS, TRACES, Staged, Trace, mapped
from onnx_fx.fallbacks import Refused

# The modules fill RULES.
__all__ = [
    "dropout",
    "indexing",
    "joining",
    "layers",
    "level_windows",
    "library",
    "products",
    "reductions",
    "tracing",
    "convolutions",
    "pools",
]


def _check_is_staged(x: Any) -> None:
    if isinstance(x, Tensor) and not isinstance(x, Staged):
        raise Refused("the code holds a tensor that is no input, weight or buffer")


def _written(x: Staged, result: Staged) -> Staged:
    """The same scatter, but into the memory of the input."""
    node, stored = result.value.node, x.memory.stored
    is_plain = (
        isinstance(node, graph.Scatter) and node.combine is None and node.operands == [x.value]
    )
    if not (TRACES[-1].writes_cache and is_plain and stored and x.dims == stored.shape):
        raise Refused("an operator changes its input in place")

    def put(*index: Any) -> Any:
        new, *place = node.formula.at(index).args  # type: ignore[union-attr]
        return dtypes.encoded(new, x.dtype), place

    after = builder.scatter(stored, node.formula.shape, put)  # type: ignore[union-attr]
    after.node.is_effect, after.storage = True, stored.storage  # type: ignore[union-attr]
    TRACES[-1].written.add(stored)
    x.memory.stored = None
    return mapped(x.dims, x.dtype, lambda *index: dtypes.decoded(after.at(index), x.dtype))


def _in_place(operator: Any, x: Staged, result: Staged) -> Staged:
    if torch.Tag.inplace_view in operator.tags:
        reshape_in_place(x, result)
        x.defined_as = result.value
        return x
    if not x.memory.is_writable:
        result = _written(x, result)
    x.defined_as = creation.copy(x, result).value
    x.version = x.memory.version = x.memory.version + 1
    return x


def _lower(mode: Any, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = operator.overloadpacket.__name__
    if name.startswith("lift_fresh") and not isinstance(args[0], Staged):
        return pointwise.literal(args[0])
    fx.node.map_aggregate((args, kwargs), _check_is_staged)
    is_torch = operator.namespace in ("aten", "prims", "onnx_fx") and "out" not in kwargs
    if name in ("size", "stride", "numel"):
        raise Refused("an operator needs a fixed size, and has one that varies")
    if is_torch and name not in RULES and name.removesuffix("_") in RULES:
        return _in_place(operator, args[0], RULES[name[:-1]](*args, **kwargs))
    if is_torch and name in RULES:
        result = RULES[name](*args, **kwargs)
        for view in (result if isinstance(result, list) else [result]) if operator.is_view else ():
            view.memory, view.version = args[0].memory, args[0].version
        return result
    if decomposition := decomposition_of(operator):
        with mode:
            result = decomposition(*args, **kwargs)
        if result is not NotImplemented:
            return result
    raise Refused(f"kernels have no {operator.namespace}::{name}")


class _Shortcuts(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in SHORTCUTS and not torch.is_autocast_enabled("cpu") and "out" not in kwargs:
            fx.node.map_aggregate((args, kwargs), _check_is_staged)
            with not_intercepted():
                if (result := SHORTCUTS[func](*args, **kwargs)) is not None:
                    return result
        return func(*args, **kwargs)


@contextmanager
def tracing(trace: Trace) -> Iterator[None]:
    """A context in which torch's operators add nodes to the block that is being written."""
    TRACES.append(trace)
    try:
        with intercepting(_lower), _Shortcuts() if trace.has_library else nullcontext():
            yield
    finally:
        TRACES.pop()
