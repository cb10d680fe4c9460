"""Find a private name, spelled `module:attribute`, and say so if this torch lacks it."""

import contextlib
import functools
import pkgutil
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import torch

from onnx_fx import fallbacks
from onnx_fx.errors import UnsupportedError

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")
R = TypeVar("R")

_MISSING = (ImportError, AttributeError)
_FOUND: dict[str, bool] = {}


def constant_result(function: F) -> F:
    """What `torch.compiler.assume_constant_result` does, without its import of dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def set_skipped(function: Callable[..., Any], callees: bool) -> None:
    """Have dynamo start no graph at the function, nor with `callees` at anything that it calls."""
    frames = torch._C._dynamo.eval_frame
    actions = frames._FrameAction
    strategy = frames._FrameExecStrategy(actions.SKIP, actions.SKIP if callees else actions.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)


def skipped(function: F, callees: bool = True) -> F:
    """`set_skipped` as a decorator. It runs on import, so `can_skip_frames` gives the warning."""
    with contextlib.suppress(*_MISSING):
        set_skipped(function, callees)
    return function


@functools.cache
def _report(missing: str) -> None:
    fallbacks.failed(f"a look-up in torch {torch.__version__}", LookupError(missing))


@constant_result
@skipped
def has(name: str) -> bool:
    """Whether the name exists. Code that dynamo traces asks this, then uses the name directly."""
    if name not in _FOUND:
        try:
            pkgutil.resolve_name(name)
        except _MISSING:
            _report(f"{name} is missing")
            _FOUND[name] = False
        else:
            _FOUND[name] = True
    return _FOUND[name]


def if_missing(default: object) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Return `default` if the function meets a missing name.

    For functions that run no code but torch's, and that dynamo does not trace into.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        @skipped
        def guarded(*args: P.args, **kwargs: P.kwargs) -> R:
            try:
                return function(*args, **kwargs)
            except _MISSING as error:
                _report(fallbacks.first_line(error))
                return cast(R, default)

        return guarded

    return decorate


def for_export(name: str) -> Any:
    """What the name stands for. An export has no slower route, so without it one is refused."""
    try:
        return pkgutil.resolve_name(name)
    except _MISSING as error:
        raise UnsupportedError(
            f"this export needs {name}, which torch {torch.__version__} lacks; use onnx_fx.save, "
            "or a release of torch that onnx_fx was tested with"
        ) from error
