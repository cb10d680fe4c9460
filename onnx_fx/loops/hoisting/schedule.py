"""Split a body into what runs once, what runs for many steps at once, and the core that remains."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

from torch import Tensor, fx

from onnx_fx.loops.hoisting.closed_forms import recognise
from onnx_fx.loops.hoisting.kinds import Kind, Kinds, holds_tensor
from onnx_fx.loops.hoisting.parts import ancestors, cut
from onnx_fx.loops.hoisting.row_writes import write_in_place
from onnx_fx.loops.spec import LoopSpec

# Each closed form costs a pass over the body, so without a limit the time would be quadratic.
MAX_SOLVED = 8


class Hoist(IntEnum):
    """What leaves the steps. Each level includes those before it, and reads at the counter."""

    INVARIANTS = 0
    ROWS = 1
    CLOSED_FORMS = 2


class Part(NamedTuple):
    module: fx.GraphModule
    rows: list[fx.Node]  # its inputs that differ from step to step
    fixed: list[fx.Node]  # and those that do not
    outputs: list[Any]


class Solved(NamedTuple):
    """A state that needs no loop."""

    state: fx.Node
    update: fx.Node
    form: Callable[..., Tensor]
    operands: Part


def _is_value(node: fx.Node) -> bool:
    """Containers of tensors are rebuilt where they are used, since a list may then be changed."""
    return node.op == "placeholder" or node.meta.get("python_type") not in (list[Tensor], tuple)


class Schedule:
    """The parts run in this order: `prelude` once, then for each chunk of steps the `solved`
    states, `batch` and `core`. A part that has no work is None.
    """

    def __init__(self, spec: LoopSpec, hoist: Hoist) -> None:
        self._body = body = spec.body
        self._step, self.states, self.rows = spec.step, spec.states, spec.rows
        self.scanned, self.captured, runs_every_step = spec.scanned, spec.captured, spec.is_counted
        given = dict.fromkeys([self._step, *self.states], Kind.STATE)
        given |= dict.fromkeys(self.scanned, Kind.ROW)
        given |= dict.fromkeys(self.captured, Kind.INVARIANT)
        self._kinds = kinds = Kinds(body.graph, given, runs_every_step)
        self._invariants = {n for n in body.graph.nodes if not kinds[n] and _is_value(n)}
        # Rows that are at hand without `batch`, and all that some part reads.
        self._given_rows = {*self.scanned, *kinds.reads}
        self._wanted: set[fx.Node] = set()

        updates = dict(zip(self.states, spec.updates))
        self.solved: list[Solved] = []
        for _ in range(MAX_SOLVED if hoist is Hoist.CLOSED_FORMS and runs_every_step else 0):
            if not self._solve_one(updates):
                break
            kinds.update()
        self.open_states = list(updates)
        hoisted = self._hoisted(hoist)
        self.open_rows = [i for i, row in enumerate(self.rows) if row not in hoisted]
        self.core: Part | None = None
        self.owned: list[int] = []
        if updates or self.open_rows or not runs_every_step:
            ends = [spec.go_on, *updates.values(), *(self.rows[i] for i in self.open_rows)]
            self.core = self._cut([self._step, *updates], hoisted, ends)
            self.owned = write_in_place(self.core.module, len(updates))
        self._cut_batch(hoisted)
        self._cut_prelude()

    def _hoisted(self, hoist: Hoist) -> set[fx.Node]:
        nodes = {n for n in self._body.graph.nodes if self.is_batched(n) and holds_tensor(n)}
        return self._given_rows | (set() if hoist is Hoist.INVARIANTS else nodes)

    def _cut_batch(self, hoisted: set[fx.Node]) -> None:
        wanted = [n for n in (*(self.core.rows if self.core else []), *self.rows) if n in hoisted]
        wanted += [solved.update for solved in self.solved]
        self._wanted.update(wanted)
        ends = [node for node in dict.fromkeys(wanted) if node not in self._given_rows]
        self.batch = self._cut([], self._given_rows, ends) if ends else None
        ends += [node for solved in self.solved for node in solved.operands.outputs]
        sized = ancestors(ends, self._invariants | self._given_rows) - self._given_rows
        sized = {node for node in sized if self.is_batched(node) and holds_tensor(node)}
        sized.update(solved.state for solved in self.solved)
        # For one step, every tensor that is made for a whole chunk.
        self.probe = self._cut([], self._given_rows, self._in_order(sized)) if sized else None
        # The shapes of the probe's latest inputs, and the elements of its largest result.
        self.widest: tuple[Any, int] = (None, 1)

    def _cut_prelude(self) -> None:
        self.reads = {n: read for n, read in self._kinds.reads.items() if n in self._wanted}
        once = self._wanted & self._invariants - set(self.captured)
        once.update(node for read in self.reads.values() for node in (read.source, read.position))
        outputs = self._in_order(once)
        module = cut(self._body, [self._step, *self.captured], outputs)
        self.prelude = Part(module, [], self.captured, outputs)

    def is_batched(self, node: fx.Node) -> bool:
        return self._kinds[node] is Kind.ROW

    def _in_order(self, nodes: set[fx.Node]) -> list[fx.Node]:
        return [node for node in self._body.graph.nodes if node in nodes]

    def _cut(self, first: list[fx.Node], batched: set[fx.Node], outputs: list[Any]) -> Part:
        """A part that takes `first`, then the rows that it needs, then the invariants."""
        needed = ancestors(outputs, batched | self._invariants)
        rows, fixed = self._in_order(needed & batched), self._in_order(needed & self._invariants)
        self._wanted.update(rows, fixed)
        return Part(cut(self._body, first + rows + fixed, outputs), rows, fixed, outputs)

    def _solve_one(self, updates: dict[fx.Node, Any]) -> bool:
        for state, update in updates.items():
            if recurrence := recognise(state, update, self._kinds):
                operands = self._cut([], self._given_rows, recurrence.operands)
                self.solved.append(Solved(state, updates.pop(state), recurrence.form, operands))
                self._kinds.given[state] = Kind.ROW
                self._given_rows.add(state)
                return True
        return False
