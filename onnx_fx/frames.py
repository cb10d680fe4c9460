"""Steer where dynamo's graphs begin and end.

Dynamo caches per code object and gives up after eight variants, so a function that all models run
through must never be the top of a compiled frame. It is still inlined when its caller is traced.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame

F = TypeVar("F", bound=Callable[..., Any])


def _skip(function: F, callees: Any) -> F:
    strategy = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, callees)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def not_a_frame(function: F) -> F:
    """The function runs as Python; what it calls may be compiled."""
    return _skip(function, eval_frame._FrameAction.DEFAULT)


def eager_frame(function: F) -> F:
    """The function runs as Python, and so does all that it calls."""
    return _skip(function, eval_frame._FrameAction.SKIP)


def _allows_breaks() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return not (tracer.one_graph or tracer.error_on_graph_break or tracer.export)


# What `torch.compiler.assume_constant_result` does, without its import of dynamo.
_allows_breaks._dynamo_marked_constant = True  # type: ignore[attr-defined]


@eager_frame
def prefer_graph_break(reason: str) -> None:
    """Have the caller run between two graphs, unless one graph was asked for."""
    if torch.compiler.is_dynamo_compiling() and _allows_breaks():
        torch._dynamo.graph_break(reason)
