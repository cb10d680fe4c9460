"""Keep dynamo from compiling our shared functions as frames of their own.

Dynamo caches per code object and gives up after eight variants, so a function that all models run
through must never be the top of a compiled frame. It is still inlined when its caller is traced.
"""

from collections.abc import Callable
from typing import Any, TypeVar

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
