"""Send each aten call to its rule, or else to torch's own decomposition of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from onnx_fx._torch.tracing import decomposition_of, intercepting, reshape_in_place
from onnx_fx.engine.lowering import (
    creation,
    dropout,
    indexing,
    joining,
    pointwise,
    products,
    reductions,
)
from onnx_fx.engine.lowering.tensors import RULES, TRACES, Staged, Trace
from onnx_fx.fallbacks import Refused

__all__ = ["dropout", "indexing", "joining", "products", "reductions", "tracing"]  # they fill RULES


def _check_is_staged(x: Any) -> None:
    if isinstance(x, Tensor) and not isinstance(x, Staged):
        raise Refused("the code holds a tensor that is no input, weight or buffer")


def _in_place(operator: Any, x: Staged, result: Staged) -> Staged:
    if torch.Tag.inplace_view in operator.tags:
        reshape_in_place(x, result)
        x.defined_as = result.value
        return x
    if not x.memory.is_writable:
        raise Refused("an operator changes its input in place")
    x.defined_as = creation.copy(x, result).value
    x.version = x.memory.version = x.memory.version + 1
    return x


def _lower(mode: Any, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = operator.overloadpacket.__name__
    if name.startswith("lift_fresh") and not isinstance(args[0], Staged):
        return pointwise.literal(args[0])
    fx.node.map_aggregate((args, kwargs), _check_is_staged)
    is_torch = operator.namespace in ("aten", "prims") and "out" not in kwargs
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


@contextmanager
def tracing(trace: Trace) -> Iterator[None]:
    """A context in which torch's operators add nodes to the block that is being written."""
    TRACES.append(trace)
    try:
        with intercepting(_lower):
            yield
    finally:
        TRACES.pop()
