"""Control flow as modules. Loop serves ONNX's Loop, Scan and SequenceMap."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from onnx_fx.runtime.frames import eager_frame
from onnx_fx.runtime.generated import Body

Values = tuple[Any, ...]


class If(nn.Module):
    """Both branches take the same arguments and return a tuple."""

    def __init__(self, then_branch: Body, else_branch: Body) -> None:
        super().__init__()
        self.then_branch = then_branch
        self.else_branch = else_branch

    @eager_frame
    def forward(self, condition: Tensor | bool, captured: Values) -> Values:
        return self.then_branch(*captured) if condition else self.else_branch(*captured)


class Loop(nn.Module):
    """Runs `body(step, *state, *scanned rows, *captured) -> (go on, *state, *rows)`.

    `step` is a Python integer. `go on` is the literal True in a counted loop.
    """

    def __init__(self, body: Body) -> None:
        super().__init__()
        self.body = body

    @eager_frame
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
        tensors or lists have `count` rows. `empties` has, for each collected output, its value after
        zero trips, or None where the rows form a sequence and are not stacked.
        """
        limit = 2**63 if count is None else int(count)
        sources = [item.unbind(0) if isinstance(item, Tensor) else item for item in scanned]
        split = len(state) + 1
        collected = []
        step, go_on = 0, start
        while step < limit and go_on:
            results = self.body(step, *state, *[rows[step] for rows in sources], *captured)
            go_on, state = results[0], results[1:split]
            collected.append(results[split:])
            step += 1
        rows = [_join([row[i] for row in collected], empty) for i, empty in enumerate(empties)]
        return (*state, *rows)


def _join(rows: list[Any], empty: Any) -> Any:
    if empty is None:
        return rows
    if not rows:
        return empty
    return torch.stack(rows) if isinstance(empty, Tensor) else np.stack(rows)
