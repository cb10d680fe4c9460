"""The role of each operand of a loop, and of each parameter and result of its body."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from torch import Tensor, fx

Values = tuple[Any, ...]


class LoopCall(NamedTuple):
    """The arguments of one call of a loop."""

    count: Tensor | int | None  # type: ignore[assignment]  # limits the steps, if given
    start: Tensor | bool  # whether there is a first step
    state: Values
    scanned: Values  # tensors or lists of `count` rows
    captured: Values
    # For each collected output its value after zero steps, or None where the rows form a sequence.
    empties: Values

    def without_steps(self) -> Values:
        """The loop's results if it makes no step."""
        return (*self.state, *[[] if empty is None else empty for empty in self.empties])


@dataclass(frozen=True)
class LoopSpec:
    """A body's nodes by their roles. It is derived from the live body, and never pickled."""

    body: fx.GraphModule
    step: fx.Node
    states: list[fx.Node]
    scanned: list[fx.Node]
    captured: list[fx.Node]
    go_on: Any
    updates: list[Any]
    rows: list[Any]
    is_counted: bool  # there is a trip count, and nothing else ends the loop

    @classmethod
    def of(cls, body: fx.GraphModule, call: LoopCall) -> Self:
        step, *inputs = body.graph.find_nodes(op="placeholder")
        outputs: Any = body.graph.output_node().args[0]
        go_on, *results = outputs
        states, varying = len(call.state), len(call.state) + len(call.scanned)
        parameters = inputs[:states], inputs[states:varying], inputs[varying:]
        is_counted = call.count is not None and go_on is True
        return cls(body, step, *parameters, go_on, results[:states], results[states:], is_counted)
