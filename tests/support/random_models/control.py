"""If, Loop, Scan and SequenceMap, with random statements in their bodies."""

from tests.support.random_models import containers, states, tensors
from tests.support.random_models.scope import FLOAT, INT32, INT64, INTEGER, TRUTH, tensor_of

_MAX_DEPTH = 3
_NO_LIMIT = 2**63 - 1


def fill(scope, count):
    for _ in range(count):
        if scope.depth < _MAX_DEPTH and scope.chance(0.17 / (scope.depth or 1)):
            control_flow(scope)
        else:
            family = containers if scope.chance(0.2) else tensors
            scope.rng.choice(family.STATEMENTS)(scope)


def control_flow(scope):
    choices = [loop] * 5 + [scan] * 2 + [branch] * (5 if scope.depth else 2)
    choices += [sequence_map] * (scope.opset >= 17) + [unwrap] * (scope.opset >= 16)
    scope.rng.choice(choices)(scope)


def branch(scope):
    likes = [containers.some_type(scope) for _ in range(scope.one_of(1, 1, 2))]
    uneven = likes[0].kind == "tensor" and likes[0].shape and scope.chance(0.25)
    graphs = []
    for inner in (scope.child(), scope.child()):
        fill(inner, scope.one_of(0, 1, 2))
        results = [containers.conforming(inner, like) for like in likes]
        if uneven and not graphs:
            results[0] = tensors.lengthened(inner, results[0], 0)
        graphs.append(inner.graph(results, scope.chance(0.7)))
    if uneven:
        likes[0] = tensor_of((scope.symbol(), *likes[0].shape[1:]))
    condition = tensors.condition(scope)
    condition = tensors.vector(scope, condition) if scope.chance(0.15) else condition
    names = scope.node("If", [condition], len(likes), then_branch=graphs[0], else_branch=graphs[1])
    for name, like in zip(names, likes):
        scope.offer(name, like)


def unwrap(scope):
    """An optional's element, or a default."""
    optional = scope.pick("optional")
    if optional is None:
        like = containers.some_type(scope)
        like = like if like.kind == "optional" else containers.optional_of(scope.pick("tensor"))
        optional = containers.conforming(scope, like)
    present, absent = scope.child(), scope.child()
    element = optional.holds.but(name=present.op("OptionalGetElement", optional))
    default = containers.conforming(absent, optional.holds)
    graphs = {"then_branch": present.graph([element]), "else_branch": absent.graph([default])}
    scope.offer(scope.op("If", scope.op("OptionalHasElement", optional), **graphs), optional.holds)


def _instance(scope, like):
    """A carried tensor's growing size is a new one wherever it is met."""
    return containers.element_of(scope, like) if like.kind == "tensor" else like


def _enter(body, carried):
    likes = [state.like or state.initial for state in carried]
    return [
        body.parameter(_instance(body, like), body.chance(state.shared) or None in like.shape)
        for state, like in zip(carried, likes)
    ]


def _step(body, carried, befores):
    """The body's statements, and then the next states."""
    if body.chance(0.7):
        tensors.read(body)
    fill(body, body.one_of(0, 1, 2))
    afters = [state.update(body, before) for state, before in zip(carried, befores)]
    afters = [before.but(name=getattr(x, "name", x)) for before, x in zip(befores, afters)]
    for state, after in zip(carried, afters):
        if after.kind == "tensor" and not state.like and body.chance(state.shared):
            body.offer(after, after)
    return afters


def _rows(scope, body, count):
    return [body.pick("tensor", lambda value: scope.knows(value.shape)) for _ in range(count)]


def _trips(scope):
    """A number of trips, and the size that it is, if it is one and so at least 1."""
    if scope.chance(0.25):
        return scope.op("Sub", scope.op("Mod", tensors.integer(scope), 5), 1), None
    dims = ["N", 2, 3] if scope.repeats else ["T", "T", "T", "N", 3]
    dim = scope.rng.choice(dims)
    return tensors.size(scope, dim), dim


class _Counter:
    """`while i < n`, in the ways that exporters write it."""

    def __init__(self, scope, trips):
        self.stride, self.first = scope.one_of(1, 1, 1, 2, -1, -3), scope.one_of(0, 0, 0, 1, -2)
        self.like = INTEGER.but(dtype=scope.one_of(INT64, INT32), shape=scope.one_of((), (), (1,)))
        self._as_floats = scope.opset >= 13 and scope.chance(0.2)
        self._inclusive = scope.opset >= 12 and scope.chance(0.3)
        self._swapped = scope.chance(0.3)
        first = self.first
        if scope.chance(0.25):
            first = self.first = tensors.integer(scope)
        end = scope.op("Mul", scope.op("Sub", trips, int(self._inclusive)), self.stride)
        self.initial, self._end = (
            self._typed(scope, x) for x in (first, scope.op("Add", end, first))
        )

    def _typed(self, scope, number):
        if isinstance(number, int):
            return scope.constant([number] if self.like.shape else number, self.like.dtype)
        number = tensors.vector(scope, number) if self.like.shape else number
        return scope.op("Cast", number, to=self.like.dtype)

    def holds(self, scope, value):
        pair = [value, self._end]
        pair = [scope.op("Cast", x, to=FLOAT) for x in pair] if self._as_floats else pair
        op_type = "Less" if (self.stride > 0) != self._swapped else "Greater"
        op_type += "OrEqual" * self._inclusive
        return scope.op(op_type, *(pair[::-1] if self._swapped else pair))

    def advance(self, body, before):
        if body.chance(0.3):
            return body.op("Sub", before, body.constant(-self.stride, self.like.dtype))
        stride = body.constant(self.stride, self.like.dtype)
        return body.op("Add", *body.one_of((before, stride), (stride, before)))

    def trip(self, body, before):
        """The number of the trip, computed from the counter."""
        number = body.op("Squeeze", before, axes=[0]) if self.like.shape else before
        number = body.op("Cast", number, to=INT64) if self.like.dtype != INT64 else number
        number = body.op("Sub", number, self.first) if self.first else number
        return body.op("Div", number, self.stride) if self.stride != 1 else number


def loop(scope):
    trips, dim = _trips(scope)
    counter = _Counter(scope, trips) if scope.chance(0.4) else None
    kinds = states.OF_TENSORS + states.OF_SEQUENCES * (scope.opset >= 14)
    carried = [scope.rng.choice(kinds)(scope) for _ in range(scope.one_of(0, 1, 1, 1, 2, 2, 3))]
    if counter:
        count = scope.one_of(None, _NO_LIMIT, 30, trips)
        start = counter.holds(scope, counter.initial)
    else:
        count, start = trips, scope.one_of(None, True, True)
    may_skip = not counter and scope.chance(0.1)
    start = tensors.condition(scope) if may_skip else start

    body, position = scope.child(repeats=True), INTEGER.but(below=dim)
    body.parameter(position, offered=not counter or body.chance(0.3))
    go_on = body.parameter(TRUTH.but(shape=counter.like.shape if counter else ()), False)
    counts = [body.parameter(counter.like, False)] if counter else []
    if counter:
        body.offer(counter.trip(body, counts[0]), position)
    afters = _step(body, carried, _enter(body, carried))
    rows = _rows(scope, body, body.one_of(0, 1, 1, 2) if carried else 1)
    if counter:
        counts = [counter.like.but(name=counter.advance(body, counts[0]))]
        go_on = go_on.but(name=counter.holds(body, counts[0]))
    elif body.chance(0.3):
        go_on = go_on.but(name=body.constant(True))
    may_stop = start is not None and body.chance(0.25)
    if may_stop:
        go_on = go_on.but(name=body.op("And", go_on, tensors.condition(body)))

    initial = ([counter.initial] if counter else []) + [state.initial for state in carried]
    graph = body.graph([go_on, *counts, *afters, *rows])
    names = scope.node("Loop", [count, start, *initial], len(initial) + len(rows), body=graph)
    if counter and scope.chance(0.3):
        scope.offer(names[0], counter.like.but(kind="result"))
    for name, state in zip(names[len(counts) :], carried):
        scope.offer(name, _instance(scope, state.like or state.initial))
    for name, row in zip(names[len(initial) :], rows):
        if dim and not may_skip:
            scope.offer(name, tensor_of((scope.symbol() if may_stop else dim, *row.shape)))
        else:  # Without a trip, a row's dynamic sizes are 0.
            scope.offer(scope.op("Tanh", scope.op("ReduceSum", name, keepdims=0)), tensor_of(()))
            scope.read.discard(name)
            scope.offer(name, row.but(kind="result", shape=(None,) * (len(row.shape) + 1)))


def scan(scope):
    dim = "N" if scope.repeats else scope.one_of("T", "T", "N")
    sources = [scope.pick("tensor", lambda x: dim in x.shape) for _ in range(scope.one_of(1, 2))]
    axes = [source.shape.index(dim) for source in sources]
    kinds = scope.rng.choices(states.OF_ONE_SHAPE, k=scope.one_of(0, 1, 1, 2))
    carried = [kind(scope) for kind in kinds]
    body = scope.child(repeats=True)
    befores = _enter(body, carried)
    for source, axis in zip(sources, axes):
        body.parameter(tensor_of(tensors.resized(source.shape, axis)))
    afters = _step(body, carried, befores)
    rows = _rows(scope, body, body.one_of(0, 1, 2) if carried else 1)
    places = [scope.rng.randrange(len(row.shape) + 1) for row in rows]
    options = {
        "scan_input_axes": [a - scope.one_of(0, len(x.shape)) for a, x in zip(axes, sources)],
        "scan_input_directions": [scope.one_of(0, 0, 1) for _ in sources],
        "scan_output_axes": [a - scope.one_of(0, len(x.shape) + 1) for a, x in zip(places, rows)],
        "scan_output_directions": [scope.one_of(0, 0, 1) for _ in rows],
    }
    names = scope.node(
        "Scan",
        [*(state.initial for state in carried), *sources],
        len(carried) + len(rows),
        body=body.graph([*afters, *rows]),
        num_scan_inputs=len(sources),
        **{name: values for name, values in options.items() if any(values)},
    )
    for name, state in zip(names, carried):
        scope.offer(name, state.initial)
    for name, row, axis in zip(names[len(carried) :], rows, places):
        scope.offer(name, tensor_of((*row.shape[:axis], dim, *row.shape[axis:])))


def sequence_map(scope):
    sequence = containers.some_sequence(scope)
    others = scope.one_of([], [sequence], [scope.pick("tensor")])
    body = scope.child(repeats=True)
    for value in (sequence, *others):
        body.parameter(containers.element_of(body, value))
    fill(body, body.one_of(1, 2))
    rows = [body.pick("tensor") for _ in range(body.one_of(1, 1, 2))]
    names = scope.node("SequenceMap", [sequence, *others], len(rows), body=body.graph(rows))
    for name, row in zip(names, rows):
        shape = tuple(dim if scope.knows([dim]) else None for dim in row.shape)
        scope.offer(name, sequence.but(shape=shape))
