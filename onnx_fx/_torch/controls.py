"""What the user has asked of `torch.compile`. Importing this file imports no dynamo."""

from collections.abc import Callable
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onnx_fx._torch.dynamo import is_default_inductor, wants_one_graph
from onnx_fx._torch.lookup import if_missing


class Controls(NamedTuple):
    dynamic: bool | None = None
    stance: str = "default"
    errors_on_recompile: bool = False


@if_missing(Controls())
def controls() -> Controls:
    """Those of the compiled call that is running."""
    from torch._dynamo import config, eval_frame

    is_automatic = config.automatic_dynamic_shapes
    dynamic = True if not config.assume_static_by_default else None if is_automatic else False
    return Controls(dynamic, eval_frame._stance.stance, config.error_on_recompile)


@lru_cache(8)
def is_plain_compile(callback: Any) -> bool:
    return is_default_inductor(callback) and not wants_one_graph(callback)


@if_missing(RuntimeError)
def recompile_error() -> type[Exception]:
    return torch._dynamo.exc.RecompileError


@if_missing(None)
def on_reset(forget: Callable[[], None]) -> None:
    """Have the next `torch.compiler.reset()` call this, as it does for the backends."""
    from torch._dynamo.eval_frame import cached_backends

    cached_backends[id(forget)] = SimpleNamespace(reset=forget)  # type: ignore[assignment]


def marked_axes(x: Tensor) -> set[int]:
    """Those that `mark_dynamic` or `maybe_mark_dynamic` has been called on."""
    marks = vars(x)
    return {
        *marks.get("_dynamo_dynamic_indices", ()),
        *marks.get("_dynamo_weak_dynamic_indices", ()),
    }
