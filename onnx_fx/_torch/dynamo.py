"""Questions for `torch.compile`, and its graph break. Importing this file imports no dynamo."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from onnx_fx._torch.lookup import constant_result, has, if_missing, set_skipped, skipped


def _nothing() -> None:
    pass


@constant_result
@if_missing(False)
@cache
def can_skip_frames() -> bool:
    """Whether `skipped` has any effect."""
    set_skipped(_nothing, callees=True)
    return True


@partial(skipped, callees=False)
def eval_frame_callback() -> Any:
    """What would compile the next frame: true between two graphs of a compiled call.

    Below a frame that skips its callees, as `eager_frame` does, it is always None.
    """
    if has("torch._C._dynamo.eval_frame:get_eval_frame_callback"):
        return torch._C._dynamo.eval_frame.get_eval_frame_callback()
    return None


@if_missing(False)
def is_inductor(backend: Any) -> bool:
    """Whether a backend, or the callback that wraps one, is inductor."""
    from torch._dynamo.eval_frame import innermost_backend

    return getattr(innermost_backend(backend), "compiler_name", None) == "inductor"


@if_missing(True)
def wants_one_graph(callback: Any) -> bool:
    """Whether the callback is that of `fullgraph=True`, which raises if no frame is compiled."""
    from torch._dynamo.convert_frame import ConvertFrameAssert

    while callback is not None and not isinstance(callback, ConvertFrameAssert):
        callback = getattr(callback, "_torchdynamo_orig_backend", None)
    return callback is not None


def _tracer() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx()


@constant_result
@if_missing(False)
def traces_for_inductor() -> bool:
    """Whether the graph that dynamo now traces will go to inductor."""
    return is_inductor(_tracer().output.compiler_fn)


@if_missing(False)
def is_default_inductor(backend: Any) -> bool:
    """Whether a backend, or the callback that wraps one, is inductor with no mode or options."""
    from torch._dynamo.eval_frame import innermost_backend

    return is_inductor(backend) and not innermost_backend(backend).config  # type: ignore[attr-defined]


@if_missing(False)
def traces_for_default_inductor() -> bool:
    return is_default_inductor(_tracer().output.compiler_fn)


@constant_result
@if_missing(False)
def allows_graph_breaks() -> bool:
    """Whether the trace that dynamo now makes may be split. A body of torch's `scan` may not."""
    tracer = _tracer()
    inner = tracer.output.current_tracer
    while inner.parent is not None:
        if "checkpoint" not in str(inner.source_target):  # which then runs eagerly
            # As with `fullgraph=True`, without which inductor cannot read such a loop's counter.
            env = tracer.output.shape_env
            env.settings = replace(env.settings, allow_scalar_outputs=True)
            return False
        inner = inner.parent
    return not (tracer.one_graph or tracer.error_on_graph_break or tracer.export)


@skipped
def graph_break(reason: str) -> None:
    """End dynamo's graph here. Outside a trace it does nothing."""
    if not torch.compiler.is_dynamo_compiling():
        return
    if has("torch._dynamo:graph_break"):
        torch._dynamo.graph_break(msg=reason)
    else:
        torch.compiler.disable(_nothing)()


@if_missing(False)
def lacks_cpp_compiler() -> bool:
    """Whether inductor is known to find no C++ compiler."""
    from torch._inductor import cpp_builder, exc  # which takes seconds

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return True
    return False


@skipped
def call_under(callback: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Call a function with a result of `eval_frame_callback` in force again."""
    if not callback or not has("torch._C._dynamo.eval_frame:set_eval_frame"):
        return function(*args)
    previous = torch._C._dynamo.eval_frame.set_eval_frame(callback)
    try:
        return function(*args)
    finally:
        torch._C._dynamo.eval_frame.set_eval_frame(previous)


@if_missing(None)
def mark_dynamic(x: torch.Tensor, dim: int) -> None:
    """Have dynamo trace for every size of this axis at once, and not first for the present one."""
    torch._dynamo.maybe_mark_dynamic(x, dim)
