"""Control flow as modules. Loop serves ONNX's Loop, Scan and SequenceMap."""

from typing import Any

import torch
from torch import Tensor, nn

from onnx_fx._torch.dynamo import eval_frame_callback, is_inductor
from onnx_fx._torch.modes import is_exporting
from onnx_fx._torch.operators import may_be_view
from onnx_fx.common.frames import eager_frame, not_a_frame
from onnx_fx.compiler.eager import run_eagerly
from onnx_fx.compiler.sites import BUILDS_KERNELS, run_untraced
from onnx_fx.loops.spec import LoopCall, Values
from onnx_fx.pickles import pickled_as
from onnx_fx.runtime.generated import Body
from onnx_fx.runtime.jit_trace import refusal

# What needs dynamo is imported late, since that takes seconds.


@pickled_as("If")
class If(nn.Module):
    """Both branches take the same arguments and return a tuple."""

    def __init__(self, then_branch: Body, else_branch: Body) -> None:
        super().__init__()
        self.then_branch = then_branch
        self.else_branch = else_branch

    @not_a_frame
    def forward(self, condition: Tensor | bool, captured: Values) -> Values:
        if is_exporting():
            from onnx_fx.tracing.exported.calls import export_control

            return export_control([self.then_branch, self.else_branch], condition, (captured,))
        if torch.compiler.is_dynamo_compiling() and isinstance(condition, Tensor):
            from onnx_fx.tracing.dynamo.calls import trace_branch

            return trace_branch([self.then_branch, self.else_branch], condition, captured)
        results = self.then_branch(*captured) if condition else self.else_branch(*captured)
        if not torch.compiler.is_dynamo_compiling() and eval_frame_callback():
            return _without_views(results)
        return results

    def _slow_forward(self, *args: Any) -> Values:
        raise refusal("branch")


@pickled_as("Loop")
class Loop(nn.Module):
    """Runs `body(step, *state, *scanned rows, *captured) -> (go on, *state, *rows)`.

    `step` is a Python integer. `go on` is the literal True in a counted loop.
    """

    is_loop = True

    def __init__(self, body: Body) -> None:
        super().__init__()
        self.body = body

    @not_a_frame
    def forward(
        self,
        count: Tensor | int | None,
        start: Tensor | bool,
        state: Values,
        scanned: Values,
        captured: Values,
        empties: Values,
    ) -> Values:
        """Returns the final state, then the rows of each collected output.

        `count` limits the trips, if given, and `start` says whether there is a first one. Scanned
        tensors or lists have `count` rows. `empties` has, for each collected output, its value
        after zero trips, or None where the rows form a sequence and are not stacked.
        """
        if is_exporting():
            from onnx_fx.tracing.exported.calls import export_control

            return export_control([self.body], start, (count, state, scanned, captured, empties))
        call = LoopCall(count, start, state, scanned, captured, empties)
        if torch.compiler.is_dynamo_compiling():
            from onnx_fx.tracing.dynamo.calls import trace_loop

            return trace_loop(self.body, call)
        return _run_untraced(eval_frame_callback(), self.body, call)

    def _slow_forward(self, *args: Any) -> Values:
        raise refusal("trip count")


@eager_frame
def _without_views(results: Values) -> Values:
    """Dynamo can fail on a graph that takes both a tensor and a view of it."""
    return tuple(x.clone() if isinstance(x, Tensor) and may_be_view(x) else x for x in results)


@eager_frame
def _run_untraced(compiler: Any, body: Body, call: LoopCall) -> Values:
    """With a compiler, this is between two of its graphs, and the loop still gets kernels."""
    if compiler and is_inductor(compiler):
        return _without_views(run_untraced(body, call, stacks_sequences=True))
    if BUILDS_KERNELS.get():
        return run_untraced(body, call, stacks_sequences=False)
    return _without_views(run_eagerly(body, call, True)) if compiler else run_eagerly(body, call)
