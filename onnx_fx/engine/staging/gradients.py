"""Branches and loops that autograd can go through. Each backward pass is a branch or a loop too.

It traces the body again, and has autograd differentiate that one step. So every operator keeps
torch's own rule for its gradient.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onnx_fx.engine.language import builder, graph, indices
from onnx_fx.engine.language.scalars import Expr, Size
from onnx_fx.engine.lowering import sizes
from onnx_fx.engine.lowering.tensors import TRACES, Staged, replaced, stage
from onnx_fx.engine.staging import control, forms, sequences
from onnx_fx.engine.staging.control import StepResults, Traced
from onnx_fx.engine.staging.totals import Totals
from onnx_fx.loops.operands import Layout, Packed, unpack
from onnx_fx.loops.spec import Values

Gradients = Sequence[Tensor | None]
# From the step number, the state and the captured values.
Step = Callable[[Any, Values, Values], StepResults]

# To save a larger table at each step that writes one row of it would take quadratic memory.
MAX_SAVED_TABLE = 2**12


class Operands(Packed):
    """Keeps a condition on sizes open, where dynamo's trace has to decide it."""

    def _pack_condition(self, value: Any) -> Layout:
        self.numbers.append(value)
        return ("number",)

    def given(self, tensors: Sequence[Tensor]) -> Any:
        return unpack(self.layout, tensors, self.numbers)


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Any, pull_back: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.pull_back = pull_back
        return tuple(run(tensors))

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> Gradients:
        return (None, None, *ctx.pull_back(seeds))


def _wants_gradients(tensors: Sequence[Tensor]) -> list[bool]:
    return [torch.is_grad_enabled() and x.requires_grad for x in tensors]


def leaves_like(tensors: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor]:
    return [x.detach().requires_grad_(want) for x, want in zip(tensors, wanted, strict=True)]


def pulled_back(results: Sequence[Any], seeds: Gradients, leaves: Sequence[Tensor]) -> Gradients:
    """The gradient of each leaf, or None where it wants none or nothing depends on it."""
    pairs = [
        (y, g) for y, g in zip(results, seeds, strict=True) if g is not None and y.requires_grad
    ]
    wanted = [x for x in leaves if x.requires_grad]
    if not pairs or not wanted:
        return [None] * len(leaves)
    for y, g in pairs:
        list(map(sizes.assume_equal, y.dims, sequences.dims(g.shape)))
    ends, starts = zip(*((y, g.expand(y.shape)) for y, g in pairs))
    with torch.autocast(TRACES[-1].device.type, enabled=False):
        found = iter(torch.autograd.grad(ends, wanted, starts, allow_unused=True))
    return [next(found) if x.requires_grad else None for x in leaves]


def branch(condition: Expr, runs: Sequence[Callable[..., Values]], captured: Values) -> Values:
    operands = Operands(captured)
    common: list[forms.Form] = []
    reached: set[int] = set()
    wanted = _wants_gradients(operands.tensors)

    def run(tensors: Sequence[Tensor]) -> list[Staged]:
        traced = control.branch(condition, [partial(r, *operands.given(tensors)) for r in runs])
        common[:] = traced.forms
        return traced.tensors

    def side(run: Callable[..., Values], seeds: Gradients) -> Values:
        with torch.enable_grad():
            leaves = leaves_like(operands.tensors, wanted)
            results = forms.all_flattened(run(*operands.given(leaves)), common)
        grads = pulled_back(results, seeds, leaves)
        reached.update(i for i, grad in enumerate(grads) if grad is not None)
        pairs = zip(grads, leaves, wanted)
        return tuple(torch.zeros_like(x) if g is None else g for g, x, want in pairs if want)

    def pull_back(seeds: Gradients) -> Gradients:
        found = iter(control.branch(condition, [partial(side, r, seeds) for r in runs]).tensors)
        pairs = zip(wanted, operands.tensors)
        grads = [next(found).expand(x.shape) if want else None for want, x in pairs]
        return [grad if i in reached else None for i, grad in enumerate(grads)]

    tensors = (
        _Call.apply(run, pull_back, *operands.tensors) if any(wanted) else run(operands.tensors)
    )
    return forms.all_rebuilt(common, tensors)


def _note_tables(before: Sequence[Any], after: Sequence[Any], saved: Sequence[Any]) -> None:
    """Note the large states that a step writes into. Most are never read, and so never saved."""
    for old, new, rows in zip(before, after, saved):
        is_small = indices.is_at_most(indices.product(old.dims), MAX_SAVED_TABLE)
        if isinstance(new.value.node, graph.Scatter) and not is_small:
            TRACES[-1].tables.append(sequences.in_tensors(rows)[0].value)  # type: ignore[attr-defined]


def _appended_axis(slot: graph.Slot, after: graph.Value) -> int | None:
    """The axis of a state that each step only appends to, so that the last holds all before it."""
    node = after.node
    while isinstance(node, graph.Concat) and slot.free == (node.axis,):
        if (source := node.formula.copied) is slot:
            return node.axis
        node = source.node if source else None
    return None


class _Loop:
    """One call of a loop. Its forward pass saves the state that each step starts from."""

    def __init__(self, count: Size | None, step: Step, state: Values, captured: Values) -> None:
        self._count, self._step = count, step
        self._captured = Operands(captured)
        self._wanted = _wants_gradients(self._captured.tensors)
        # A first trace, of which nothing is kept, shows the forms and which shapes vary.
        with torch.no_grad(), builder.writing(graph.Block()):
            probe = control.loop(count, state, lambda i, state: step(i, state, captured))
        assert probe.loop is not None
        self.forms, slots = probe.forms, probe.loop.state
        self._initial = forms.all_flattened(state, self.forms)
        self._appended = list(map(_appended_axis, slots, probe.loop.blocks[0].results))
        self._varies = [bool(x.free) and axis is None for x, axis in zip(slots, self._appended)]
        self._ends: list[Tensor] = []
        self._saved: list[Any] = []
        self._forward: Any = None

    def call(self) -> Sequence[Tensor]:
        return _Call.apply(self._run, self._pull_back, *self._initial, *self._captured.tensors)

    def _flat_step(self, number: Any, state: Sequence[Tensor], tensors: Any) -> StepResults:
        given = forms.all_rebuilt(self.forms, state), self._captured.given(tensors)
        results = self._step(number, *given)
        return results._replace(state=tuple(forms.all_flattened(results.state, self.forms)))

    def _run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        count, varies = len(self._initial), self._varies

        def saving(number: Any, state: Values) -> StepResults:
            before, lists = state[:count], iter(state[count:])
            go_on, after, rows = self._flat_step(number, before, tensors[count:])
            longer = [sequences.insert(next(lists), x) for x, v in zip(before, varies) if v]
            steady = [
                x if axis is None else x.new_full([], x.size(axis), dtype=torch.int64)
                for x, axis, v in zip(before, self._appended, varies)
                if not v
            ]
            return StepResults(go_on, (*after, *longer), (*steady, *rows))

        traced = control.loop(self._count, (*tensors[:count], *[[]] * sum(varies)), saving)
        remaining = iter(traced.tensors)
        state = [forms.rebuilt(form, remaining) for form in traced.forms]
        lists = iter(state[count:])
        self._saved = [next(lists) if v else next(remaining) for v in varies]
        self._ends, self._forward = [x.detach() for x in state[:count]], traced.loop
        return [*state[:count], *remaining]

    def _before(self, position: int, number: Any) -> Tensor:
        """A part of the state that a step started from."""
        saved, axis = sequences.at(self._saved[position], number), self._appended[position]
        if axis is None:
            return saved
        last: Any = self._ends[position]
        length = builder.read_integer(saved.value.at([]), indices.Range(0, indices.MAX_SIZE, 16))  # type: ignore[attr-defined]
        builder.check(indices.at_most(length, last.dims[axis]), "a state has shrunk")
        shape = replaced(last.dims, axis, length)
        return stage(builder.map_(shape, lambda *index: last.value.at(index)), last.dtype)

    def _pull_back(self, seeds: Gradients) -> Gradients:
        count, captured = len(self._initial), self._captured.tensors
        floats = [x.is_floating_point() for x in self._initial]
        trips, of_a_step = self._forward.trips, list[Any]()

        def back(number: Any, carried: Values) -> StepResults:
            number, remaining = sizes.to_torch(trips) - 1 - number, iter(carried)
            state_seeds = [next(remaining) if is_float else None for is_float in floats]
            row_seeds = [None if g is None else g.select(0, number) for g in seeds[count:]]
            before = [self._before(position, number) for position in range(count)]
            with torch.enable_grad():
                leaves = leaves_like([*before, *captured], [*floats, *self._wanted])
                _, after, rows = self._flat_step(number, leaves[:count], leaves[count:])
            _note_tables(before, after, self._saved)
            grads = pulled_back([*after, *rows], [*state_seeds, *row_seeds], leaves)
            pairs = zip(grads[count:], captured)
            of_a_step[:] = [None if g is None else g.expand(x.shape).value for g, x in pairs]  # type: ignore[attr-defined]
            triples = zip(grads, before, floats)
            earlier = [torch.zeros_like(x) if g is None else g for g, x, keep in triples if keep]
            return StepResults(True, tuple(earlier), ())

        triples = zip(seeds, self._ends, floats)
        starts = [torch.zeros_like(x) if g is None else g for g, x, keep in triples if keep]
        with builder.writing(graph.Block()) as ahead:
            traced = control.loop(trips, tuple(starts), back)
            loop: Any = ahead.nodes.pop()
            loop.is_reversed = True
        with builder.writing(graph.Block()) as behind:
            totals = Totals(loop, ahead)
            sums = [None if value is None else totals.of(value) for value in of_a_step]
        list(map(builder.add, [*ahead.nodes, loop, *behind.nodes]))
        TRACES[-1].reversals.append((self._forward, loop))
        found = iter(traced.tensors)
        first = [
            next(found).expand(x.shape) if keep else None for x, keep in zip(self._initial, floats)
        ]
        # For a 16-bit tensor the sum has been kept in float32.
        return [
            *first,
            *(None if v is None else stage(v).to(x.dtype) for v, x in zip(sums, captured)),
        ]


def loop(count: Size | None, step: Step, state: Values, captured: Values) -> tuple[Values, Values]:
    """The last state and the stacked rows of a loop of at least one step."""
    if any(_wants_gradients(Operands((state, captured)).tensors)):
        call = _Loop(count, step, state, captured)
        traced = Traced(call.call(), call.forms)  # type: ignore[arg-type]
    else:
        traced = control.loop(count, state, lambda number, state: step(number, state, captured))
    remaining = iter(traced.tensors)
    return tuple(forms.rebuilt(form, remaining) for form in traced.forms), tuple(remaining)
