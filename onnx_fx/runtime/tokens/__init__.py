"""Compiled decoding of one token by a quantised language model, as one call of C.

Its products take some tens of microseconds each. So the calls of a compiled graph, with their
guards, would cost as much again. `cutting` finds the part of the graph that a `program` can run,
dynamo compiles the little before and after it, and a snapshot stands in for dynamo's guards.
"""

from typing import Any

import torch
from torch import Tensor, fx, nn

from onnx_fx import fallbacks
from onnx_fx._torch.dynamo import is_inductor
from onnx_fx._torch.modes import is_autocast_enabled
from onnx_fx.common.frames import eager_frame, not_a_frame
from onnx_fx.compiler.snapshot import Snapshot
from onnx_fx.ops import c_kernels
from onnx_fx.ops.microsoft.grouped_attention import group_query_attention
from onnx_fx.runtime.inlining import Assumptions, still_hold
from onnx_fx.runtime.tokens.cutting import Cut, cut
from onnx_fx.runtime.tokens.program import Program


class TokenRoute:
    """`program` is what ran last, and `refusal` says why there is none."""

    def __init__(self, graph: fx.Graph, assumptions: Assumptions) -> None:
        is_decoder = bool(graph.find_nodes(op="call_function", target=group_query_attention))
        self._graph, self._assumptions = graph if is_decoder else None, assumptions
        self._cut: Cut | None = None
        self._snapshot: Snapshot | None = None
        self.program: Program | None = None
        self.refusal: str | None = None

    def _refuse(self, error: Exception) -> None:
        if isinstance(error, fallbacks.Refused):
            self.refusal = str(error)
            fallbacks.LOG.info("a token runs as a compiled graph, not as one program: %s", error)
        else:
            self.refusal = fallbacks.failed("the program for a token", error)

    @eager_frame
    def _cut_for(self, root: nn.Module, values: list[Any], callback: Any) -> Cut | None:
        """None unless the call is inference of one token, in a module that a program may run."""
        if self._graph is None or type(values[0]) is not Tensor or values[0].shape != (1, 1):
            return None
        has_mode = torch.is_grad_enabled() or is_autocast_enabled() or not c_kernels.may_be_opaque()
        if has_mode or not values[0].is_cpu or not is_inductor(callback):
            return None
        if self._snapshot is None or not self._snapshot.holds(root):
            self._snapshot, self.program, self.refusal = Snapshot(root), None, None
            try:
                if self._snapshot.has_hooks or not still_hold(root, self._assumptions):
                    raise fallbacks.Refused("a module has hooks, or a block was changed")
                self._cut = self._cut or cut(root, self._graph)
            except fallbacks.Refused as refusal:
                self._refuse(refusal)
        return None if self.refusal else self._cut

    @eager_frame
    def _run_program(self, root: nn.Module, parts: Cut, known: list[Any]) -> list[Any] | None:
        operands = [known[position] for position in parts.operands]
        if self.program is None:
            try:
                self.program = Program.of(root, parts, operands)
            except Exception as error:
                self._refuse(error)
        return None if self.program is None else self.program.run(operands)

    @not_a_frame
    def run(self, root: nn.Module, values: list[Any], callback: Any) -> tuple[Any] | None:
        """The module's result in a tuple, or None if the call takes the usual route."""
        if (parts := self._cut_for(root, values, callback)) is None:
            return None
        known = [*values, *parts.before.function(root, *parts.before.picked(values))]
        if (results := self._run_program(root, parts, known)) is None:
            return None
        known += results
        if parts.after is not None:
            known += parts.after.function(root, *parts.after.picked(known))
        return (parts.returned(known),)
