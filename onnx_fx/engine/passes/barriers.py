"""Where the threads of a block must wait for each other, and the host for the block."""

from collections.abc import Collection
from typing import NamedTuple

from onnx_fx.engine.language import scalars
from onnx_fx.engine.language import statements as s


class _Touched(NamedTuple):
    read: frozenset[s.Buffer] = frozenset()
    written: frozenset[s.Buffer] = frozenset()

    def joined(self, other: "_Touched") -> "_Touched":
        return _Touched(self.read | other.read, self.written | other.written)

    def swapped(self, swap: s.Swap) -> "_Touched":
        names = {swap.first: swap.second, swap.second: swap.first}
        return _Touched(*(frozenset(names.get(x, x) for x in buffers) for buffers in self))


def buffers_read(statement: s.Statement) -> frozenset[s.Buffer]:
    """The buffers that a statement reads, apart from those of the statements inside it."""
    match statement:
        case s.Store():
            exprs = [statement.expr, scalars.lift(statement.address)]
        case s.Call():
            inner = buffers_read(statement.epilogue.store) if statement.epilogue else frozenset()
            return inner | {x.buffer for x in statement.operands}
        case s.Guard():
            exprs = [statement.holds]
        case s.Branch():
            exprs = [statement.condition]
        case s.Assign():
            exprs = [value for _, value in statement.pairs]
        case _:
            exprs = []
    return frozenset(load.data for expr in exprs for load in expr.loads)


def _insert(body: list[s.Statement], since: _Touched, shared: frozenset[s.Buffer]) -> _Touched:
    """`since` is what has been touched since the last barrier. Returns the same for the end."""
    statements, body[:] = list(body), []
    for statement in statements:
        written = shared & {statement.buffer} if isinstance(statement, s.Store) else frozenset()
        now = _Touched(shared & buffers_read(statement), written)
        conflicts = now.read & since.written or now.written & (since.read | since.written)
        if conflicts or (isinstance(statement, s.Repeat) and any(since)):
            body.append(s.Barrier())
            since = _Touched()
        body.append(statement)
        since = since.joined(now)
        if isinstance(statement, s.Swap):
            since = since.swapped(statement)
        elif isinstance(statement, s.Branch):
            since = _Touched.joined(*(_insert(side, since, shared) for side in statement.sides))
        elif isinstance(statement, s.Repeat) and any(_insert(statement.body, since, shared)):
            statement.body.append(s.Barrier())
    return since


def buffers_changed(body: list[s.Statement]) -> set[s.Buffer]:
    found = set()
    for statement in s.statements_in(body):
        if isinstance(statement, s.Store | s.Reserve):
            found.add(statement.buffer)
        elif isinstance(statement, s.Swap):
            found |= {statement.first, statement.second}
    return found


def insert_barriers(kernel: s.Kernel, private: Collection[s.Buffer]) -> None:
    """Put a barrier between any two uses of a buffer of which one writes.

    Each thread has a copy of its own of the private buffers.
    """
    _insert(kernel.body, _Touched(), frozenset(buffers_changed(kernel.body).difference(private)))


def _decides_status(statement: s.Statement) -> bool:
    if isinstance(statement, s.Swap):
        return statement.first.count is None
    return isinstance(statement, s.Guard | s.Reserve) or bool(getattr(statement, "pairs", None))


def may_stop(kernel: s.Kernel) -> bool:
    """Whether a run can end with any status but FINISHED, if nobody interrupts it."""
    return any(isinstance(x, s.Guard | s.Reserve) for x in s.statements_in(kernel.body))


def depends_on_data(kernel: s.Kernel) -> bool:
    """Whether two runs with the same numbers may differ in their status, report or trips."""
    for statement in s.statements_in(kernel.body):
        inner = [x for side in getattr(statement, "sides", ()) for x in s.statements_in(side)]
        if buffers_read(statement) and any(map(_decides_status, [statement, *inner])):
            return True
    return kernel.report_words > 0
