"""What loops carry. Each function takes the outer scope, and returns a `State`."""

from collections.abc import Callable
from typing import NamedTuple

from tests.support.random_models import containers, tensors
from tests.support.random_models.scope import FLOAT, INT64, INTEGER, Value, tensor_of


class State(NamedTuple):
    initial: Value
    # (body, the value before a step) -> the value after it
    update: Callable
    like: Value | None = None  # what holds at every step, if not all that holds of the initial
    # The body's other nodes may read it. That often rules out a faster form, which must notice.
    shared: float = 0.3


def _start(scope):
    """A tensor like a row of the input, as most states are."""
    row = scope.pick("tensor").shape[scope.one_of(0, 1, 1) :]
    if scope.chance(0.25) and row:
        return tensor_of(row).but(name=scope.op("ConstantOfShape", tensors.sizes(scope, row)))
    return tensors.tensor_like(scope, row)


def _row(body, before):
    """What a step adds to a state. It mostly depends on something that the body computed."""
    row = tensors.tensor_like(body, before.shape[body.one_of(0, 0, 0, 1) :])
    own = body.pick("tensor", lambda value: value in body.values)
    if own and row not in body.values and body.chance(0.8):
        row = row.but(name=body.op("Add", row, body.op("ReduceMax", own, keepdims=0)))
    return tensors.tame(body, row)


def recurrent(scope):
    def update(body, before):
        return body.op("Tanh", body.op("Add", body.op("Mul", before, 0.5), _row(body, before)))

    return State(_start(scope), update, shared=0.9)


def overwritten(scope):
    """It may take another state's value, or its own."""
    like = containers.some_type(scope)

    def update(body, before):
        after = containers.conforming(body, like)
        return tensors.tame(body, after) if like.kind == "tensor" and body.chance(0.5) else after

    return State(containers.conforming(scope, like), update, like, shared=0.7)


def unchanged(scope):
    return State(scope.pick("tensor"), lambda body, before: before, shared=1)


def running(scope):
    def update(body, before):
        row, draw = _row(body, before), body.rng.random()
        if draw < 0.15:
            row = body.op("Cast", tensors.above(body, row), to=FLOAT)
        elif draw < 0.25:
            row = body.one_of(1.0, 0.3)
        op_type = "Add" if draw < 0.5 else body.one_of("Max", "Min")
        return body.op(op_type, *body.one_of((before, row), (row, before)))

    return State(_start(scope), update)


def selected(scope):
    """An extreme that a comparison picks, or the latest row that passed a test."""

    def update(body, before):
        row = _row(body, before)
        tests = ["Less", "Greater"] + ["LessOrEqual", "GreaterOrEqual"] * (body.opset >= 12)
        pairs = (before, row), (row, before)
        if body.chance(0.5):
            takes = body.op(body.one_of(*tests), *body.one_of(*pairs))
        else:
            takes = tensors.above(body, _row(body, before))
        return body.op("Where", takes, *body.one_of(*pairs))

    return State(_start(scope), update)


def tally(scope):
    def update(body, before):
        amount = body.op("Cast", tensors.condition(body), to=INT64) if body.chance(0.5) else 2
        return body.op("Add", before, amount)

    return State(containers.conforming(scope, INTEGER), update, shared=0.6)


def growing(scope):
    initial = scope.pick("tensor", lambda value: value.shape)
    axis = scope.rng.randrange(len(initial.shape))
    like = tensor_of(tensors.resized(initial.shape, axis, None))
    return State(initial, lambda body, before: tensors.lengthened(body, before, axis), like, 0.6)


def buffer(scope):
    def update(body, before):
        row = before.shape[1:]
        for _ in range(body.one_of(1, 1, 2)):
            if body.chance(0.4):
                old = body.op("Gather", before, tensors.index(body, before.shape[0]))
                body.offer(old, tensor_of(row))
            rows = tensors.vector(body, tensors.tame(body, tensors.tensor_like(body, row)))
            position = body.op("Reshape", tensors.index(body, before.shape[0]), [1, 1])
            options = {"reduction": "add"} if body.opset >= 16 and body.chance(0.3) else {}
            before = before.but(name=body.op("ScatterND", before, position, rows, **options))
        return before

    return State(scope.pick("tensor", lambda value: value.shape), update)


def _growing_sequence(scope, update):
    initial = containers.some_sequence(scope)
    return State(initial, update, initial.but(length=None))


def appended(scope):
    def update(body, before):
        if body.chance(0.25):
            containers.read_sequence(body, before)
        after = containers.inserted(body, before, anywhere=body.chance(0.4))
        draw = body.rng.random()
        if draw < 0.15:
            containers.read_sequence(body, body.one_of(before, after))
        if draw < 0.25:
            return containers.inserted(body, after)
        return containers.erased(body, after) if draw > 0.9 else after

    return _growing_sequence(scope, update)


def appended_at_times(scope):
    def update(body, before):
        branches = [body.child(), body.child()]
        body.rng.shuffle(branches)
        longer = containers.inserted(body.one_of(branches[0], branches[0], body), before)
        other = containers.inserted(branches[1], before) if body.chance(0.2) else before
        graphs = [branches[0].graph([longer]), branches[1].graph([other])]
        body.rng.shuffle(graphs)
        return body.op("If", tensors.condition(body), then_branch=graphs[0], else_branch=graphs[1])

    return _growing_sequence(scope, update)


OF_ONE_SHAPE = [recurrent, recurrent, unchanged, running, running, selected, buffer, tally]
OF_TENSORS = [*OF_ONE_SHAPE, growing, overwritten, overwritten]
OF_SEQUENCES = [appended, appended, appended_at_times]
