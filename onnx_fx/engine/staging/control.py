"""Trace a branch or a loop into a node of the graph. No gradients are recorded here."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from onnx_fx.engine.language import builder, graph, indices, scalars
from onnx_fx.engine.language.graph import Block, Formula, Slot
from onnx_fx.engine.language.scalars import Expr, Size
from onnx_fx.engine.lowering.sizes import to_torch
from onnx_fx.engine.lowering.tensors import TRACES, Staged, stage, truth_of
from onnx_fx.engine.staging import forms
from onnx_fx.engine.staging.forms import Form, Unlike
from onnx_fx.fallbacks import Refused, is_interruption
from onnx_fx.loops.spec import Values


class StepResults(NamedTuple):
    go_on: Any
    state: Values
    rows: Values


class Traced(NamedTuple):
    """The results of a branch, or a loop's last state and then its stacked rows."""

    tensors: list[Staged]
    forms: list[Form]  # of the results, or of the state
    loop: graph.Loop | None = None


class FirstStepDiffers(Refused):
    """The state does not keep the form that it starts with."""


class SidesDiffer(Refused):
    """The results of a branch's two sides have no form in common."""


class RowsVary(Refused):
    """The rows of the output at this position may differ in shape."""


def _attempt(block: Block, run: Callable[[], Values]) -> Values | Exception:
    """A branch that cannot run on these shapes stops the kernel, but only if it is taken."""
    with builder.writing(block):
        try:
            return run()
        except Refused:
            raise
        except Exception as error:
            if is_interruption(error):
                raise
            reason, block.nodes = builder.reason_for(error), []
            builder.fail(reason)
            return error if reason.is_error else builder.Invalid(*reason)


def branch(condition: Expr, runs: Sequence[Callable[[], Values]]) -> Traced:
    serial, blocks = scalars.next_serial(), [Block(), Block()]
    outcomes = list(map(_attempt, blocks, runs))
    valid = [(b, results) for b, results in zip(blocks, outcomes) if isinstance(results, tuple)]
    if not valid:
        raise outcomes[0]  # type: ignore[misc]
    found, flat = [], []
    try:
        for block, results in valid:
            with builder.writing(block):
                found.append([forms.form_of(x, serial) for x in results])
        common = list(map(forms.merged, found[0], found[-1]))
    except Unlike as error:
        raise SidesDiffer(f"a result of a branch on data {error}") from error
    for block, results in valid:
        with builder.writing(block):
            flat.append(forms.all_flattened(results, common))
            block.results = [x.value for x in flat[-1]]
    slots = []
    for sides in zip(*flat):
        shapes = [[n if forms.is_older(n, serial) else None for n in x.dims] for x in sides]
        slots.append(builder.slot_like(shapes, sides[0].value.dtype))
    for block in [block for block in blocks if not block.results]:
        with builder.writing(block):
            empty = lambda x: [0 if i in x.free else n for i, n in enumerate(x.shape)]  # noqa: E731
            block.results = [builder.full(empty(slot), 0, slot.dtype) for slot in slots]
    builder.add(graph.If(formulas=[Formula((), condition)], blocks=blocks, outputs=[*slots]))
    return Traced([stage(slot, x.dtype) for slot, x in zip(slots, flat[0])], common)


@contextmanager
def _in_loop() -> Iterator[None]:
    TRACES[-1].loops += 1
    try:
        yield
    finally:
        TRACES[-1].loops -= 1


def _widened(slot: Slot, after: Staged, serial: int) -> Slot:
    """A slot that can also hold the state after a step."""
    for old, new in zip(slot.shape, after.dims):
        if old == 1 and new not in (0, 1, 2) and forms.is_older(new, serial):
            raise FirstStepDiffers("a carried value is broadcast at the first step")
    before = [None if i in slot.free else n for i, n in enumerate(slot.shape)]
    wider = builder.slot_like([before, after.dims], slot.dtype)
    return slot if wider.free == slot.free else wider


def loop(count: Size | None, state: Values, step: Callable[[Any, Values], StepResults]) -> Traced:
    """A loop of at least one step. It is traced until the forms and shapes of its state settle."""
    serial, slots = scalars.next_serial(), None
    try:
        held = [forms.form_of(x, serial) for x in state]
        while True:
            initial = forms.all_flattened(state, held)
            slots = slots or [builder.slot_like([x.dims], x.value.dtype) for x in initial]
            counter = indices.counter(2**48 if count is None else count)
            with builder.writing(Block()) as block, _in_loop():
                before = [stage(slot, x.dtype) for slot, x in zip(slots, initial)]
                for x in before:
                    x.memory.is_writable = False
                results = step(to_torch(counter), forms.all_rebuilt(held, before))
                wider = [
                    forms.merged(f, forms.form_of(x, serial)) for f, x in zip(held, results.state)
                ]
                if wider != held:
                    held, slots = wider, None
                    continue
                after = forms.all_flattened(results.state, held)
                slots, old = [_widened(*pair, serial) for pair in zip(slots, after)], slots
                if slots == old:
                    block.results = [x.value for x in after]
                    trips, rows = _finish_step(results, count, serial)
                    break
    except Unlike as error:
        raise FirstStepDiffers(f"a carried value {error}") from error
    outputs = [*map(builder.like, slots), *rows]
    starts = [x.value for x in initial]
    node = graph.Loop(
        operands=starts,
        blocks=[block],
        outputs=outputs,
        step=counter,
        count=count,
        trips=trips,
        state=slots,
    )
    builder.add(node)
    tensors = [stage(value, x.dtype) for value, x in zip(outputs, (*initial, *results.rows))]
    return Traced(tensors, held, node)


def _finish_step(results: StepResults, count: Size | None, serial: int) -> tuple[Size, list[Any]]:
    """Add the test for the end and the collecting of rows. Returns the trips and the rows."""
    for position, row in enumerate(results.rows):
        if not isinstance(row, Tensor):
            raise Refused("a loop collects something that is not a tensor")
        if not all(forms.is_older(size, serial) for size in row.dims):  # type: ignore[attr-defined]
            raise RowsVary(position)
    go_on, trips = truth_of(results.go_on), count
    if trips is None or not go_on.is_true:
        builder.add(graph.Until(formulas=[Formula((), scalars.apply("not", go_on))]))
        most = indices.TYPICAL_SIZE if count is None else indices.typical(count)
        trips = indices.symbol(indices.Range(1, 2**48, max(1, min(most, indices.TYPICAL_SIZE))))
    return trips, [builder.collect(row.value, trips) for row in results.rows]
