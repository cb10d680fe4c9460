"""Recognise counted loops, however their exporter spells them.

Afterwards a counter is arithmetic on the iteration number, a comparison of one with a limit is part
of the trip count, and a counted loop's condition is the constant True.
"""

from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir import DataType

from onnx_fx.common import graphs
from onnx_fx.frontend.rewrite.editing import (
    Carried,
    LoopEditor,
    Writer,
    loops,
    made_by,
    scalar,
    source,
    upstream,
)
from onnx_fx.ops.registry import is_standard

_COUNTERS = (DataType.INT32, DataType.INT64)
# tf2onnx compares integers as floats.
_COMPARABLE = (*_COUNTERS, DataType.FLOAT, DataType.DOUBLE)
_INT64 = DataType.INT64
_NO_LIMIT = 2**63 - 1
# More trips than any loop makes, and clear of overflow.
_FAR = 2**61
_SMALL = 2**16
# A counter that moves no faster needs a million trips to reach numbers that float32 rounds.
_MAX_NARROW_STEP = 16
_SIZES = ("Shape", "Size", "SequenceLength")
_ARITHMETIC = ("Add", "Cast", "Div", "Gather", "Identity", "Mul", "Reshape", "Slice", "Squeeze")
_ARITHMETIC += ("Sub", "Unsqueeze")  # type: ignore[assignment]


@dataclass(frozen=True)
class _Counter:
    """`initial + offset + step * trip`, where no initial value means 0."""

    initial: ir.Value | None
    offset: int
    step: int


_TRIP = _Counter(None, 0, 1)


def _integer(value: ir.Value | None) -> int | None:
    """A 0-d integer constant, which cannot change the rank of what it is added to."""
    stored = None if value is None else source(value).const_value
    is_integer = stored is not None and stored.dtype in _COUNTERS and len(stored.shape) == 0
    return scalar(value) if is_integer else None


def _plus_constant(value: ir.Value) -> tuple[ir.Value, int] | None:
    node = made_by(value, "Add", "Sub")
    if node is None or node.inputs[0] is None or node.inputs[1] is None:
        return None
    left, right = node.inputs[0], node.inputs[1]
    if (amount := _integer(right)) is not None:
        return source(left), amount if node.op_type == "Add" else -amount
    if (amount := _integer(left)) is not None and node.op_type == "Add":
        return source(right), amount
    return None


def _uncast(value: ir.Value) -> ir.Value:
    """The integer behind casts that keep its value."""
    while (node := made_by(value, "Cast")) and value.dtype in _COMPARABLE:
        inner = node.inputs[0]
        if inner is None or inner.dtype not in _COUNTERS:
            break
        if inner.dtype == _INT64 and value.dtype == DataType.INT32 and not _is_trip(inner):
            break
        value = inner
    return source(value)


def _is_trip(value: ir.Value) -> bool:
    """Whether it is a Loop's iteration number, which fits any counter's type."""
    return value.meta.get("is_trip", False)


def _is_modest(start: ir.Value | None) -> bool:
    """Whether it is made of sizes and small constants, and so is far from the ends of its type."""

    def is_computed(value: ir.Value) -> bool:
        return is_standard(value.producer(), *_ARITHMETIC)

    def is_small(value: ir.Value) -> bool:
        number = scalar(value)
        if isinstance(number, int | float):
            return abs(number) < _SMALL
        return value.const_value is not None and value.const_value.size == 0

    return all(
        is_computed(value) or is_small(value) or _is_trip(value) or made_by(value, *_SIZES)
        for value in upstream([start], is_computed)
    )


def _is_exact(counter: _Counter, compared: ir.Value) -> bool:
    """Whether the counter neither wraps around as an int32, nor rounds as a float."""
    if abs(counter.offset) >= _SMALL:
        return False
    if compared.dtype == _INT64 and (counter.initial or compared).dtype == _INT64:
        return True
    return abs(counter.step) <= _MAX_NARROW_STEP and _is_modest(counter.initial)


def _step(carried: Carried) -> int | None:
    increment = _plus_constant(carried.after)
    if carried.initial is None or increment is None or increment[0] is not carried.before:
        return None
    return increment[1] if 0 < abs(increment[1]) < _SMALL else None


class _Recogniser:
    def __init__(self, loop: LoopEditor) -> None:
        self.loop = loop
        self.outside = Writer.before(loop.node)
        self.counters = {loop.body.inputs[0]: _TRIP}
        for carried in loop.carried:
            if (step := _step(carried)) is not None:
                self.counters[carried.before] = _Counter(carried.initial, 0, step)

    def counter(self, value: ir.Value) -> _Counter | None:
        value, offset = _uncast(value), 0
        while value not in self.counters:
            if (increment := _plus_constant(value)) is None:
                return None
            value, offset = _uncast(increment[0]), offset + increment[1]
        base = self.counters[value]
        return _Counter(base.initial, offset, base.step)

    def limit(self, value: ir.Value) -> ir.Value | None:
        """An integer that the loop does not change, as a value of the outer graph."""
        value = _uncast(value)
        number = scalar(value)
        if number is not None and float(number).is_integer() and abs(number) < 2**63:
            return self.outside.constant(int(number))
        if value.dtype in _COUNTERS and not self.loop.is_inside(value):
            return self.as_integer(value)
        # `i < len(x)`, with the length taken inside the body.
        size = made_by(value, "Size", "SequenceLength")
        if size and size.inputs[0] and not self.loop.is_inside(source(size.inputs[0])):
            return self.outside.value(size.op_type, [source(size.inputs[0])], _INT64)
        return None

    def as_integer(self, value: ir.Value) -> ir.Value:
        cast = self.outside.value("Cast", [value], _INT64, to=_INT64)
        return self.outside.value("Reshape", [cast, self.outside.constant([])], _INT64)

    def compute(self, op_type: str, left: ir.Value, right: ir.Value | int) -> ir.Value:
        operand = self.outside.constant(right) if isinstance(right, int) else right
        return self.outside.value(op_type, [left, operand], _INT64)

    def clamp(self, value: ir.Value, low: ir.Value | int, high: ir.Value | int) -> ir.Value:
        return self.compute("Max", self.compute("Min", value, high), low)

    def gap(self, counter: _Counter, limit: ir.Value) -> ir.Value:
        """`limit - initial`, without overflow: INT64_MAX is a way to say "no limit"."""
        if counter.initial is None:
            return limit if _is_modest(limit) else self.clamp(limit, -_FAR, _FAR)
        initial = self.as_integer(counter.initial)
        if _is_modest(counter.initial):
            return self.compute("Sub", self.gap(_TRIP, limit), initial)
        low = self.compute("Sub", self.compute("Max", initial, 0), _NO_LIMIT)
        high = self.compute("Add", self.compute("Min", initial, 0), _NO_LIMIT)
        return self.clamp(self.compute("Sub", self.clamp(limit, low, high), initial), -_FAR, _FAR)

    def trips(self, condition: ir.Value) -> ir.Value | None:
        """The trips of a loop that has begun, if `condition` compares a counter with a limit."""
        node = made_by(condition, "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
        if node is None or node.inputs[0] is None or node.inputs[1] is None:
            return None
        low, high = node.inputs[0], node.inputs[1]
        if node.op_type.startswith("Greater"):
            low, high = high, low
        for moving, fixed, sign in ((low, high, 1), (high, low, -1)):
            counter = self.counter(moving)
            if counter is None or counter.step * sign < 0 or not _is_exact(counter, moving):
                continue
            if (limit := self.limit(fixed)) is None:
                continue
            gap = self.gap(counter, limit)
            gap = (
                self.compute("Sub", gap, counter.offset)
                if sign > 0
                else self.compute("Sub", self.outside.constant(counter.offset), gap)
            )
            # The condition holds after this many trips, and fails after the next.
            step, inclusive = abs(counter.step), node.op_type.endswith("OrEqual")
            holding = self.compute("Div", self.compute("Add", gap, step - 1 + inclusive), step)
            return self.compute("Max", self.compute("Add", holding, 1), 1)
        return None


def _conjuncts(condition: ir.Value) -> list[ir.Value]:
    found: list[ir.Value] = []
    pending = [condition]
    while pending and len(found) + len(pending) < 16:
        value = source(pending.pop())
        node = made_by(value, "And", "Cast")
        operands = [operand for operand in node.inputs if operand is not None] if node else []
        if operands and all(operand.dtype == DataType.BOOL for operand in operands):
            pending.extend(operands)
        else:
            found.append(value)
    return found + pending


def _count_trips(recogniser: _Recogniser) -> None:
    loop = recogniser.loop
    count = graphs.input_at(loop.node, 0)
    count = None if scalar(count) == _NO_LIMIT else count
    undecided = []
    for condition in _conjuncts(loop.body.outputs[0]):
        if condition is loop.body.inputs[1] or scalar(condition) is True:
            continue
        trips = recogniser.trips(condition)
        if trips is None:
            undecided.append(condition)
        else:
            count = (
                trips
                if count is None
                else recogniser.compute("Min", recogniser.as_integer(count), trips)
            )
    loop.node.resize_inputs(max(len(loop.node.inputs), 2))
    loop.node.replace_input_with(0, count)
    end = Writer(loop.body, None, loop.node)
    go_on = undecided.pop() if undecided else end.constant(True, DataType.BOOL)
    for condition in undecided:
        go_on = end.value("And", [condition, go_on], DataType.BOOL)
    loop.body.outputs[0] = loop.returnable(go_on)


def _derive_counters(recogniser: _Recogniser) -> None:
    loop = recogniser.loop
    trip = loop.body.inputs[0]
    for carried in loop.carried:
        counter, dtype = recogniser.counters.get(carried.before), carried.after.dtype
        if counter is None or dtype is None:
            continue
        uses = list(carried.before.uses())
        start = loop.at_start()
        number = start.value("Reshape", [trip, start.constant([])], _INT64)
        moved = start.value("Mul", [number, start.constant(counter.step)], _INT64)
        current = start.value(
            "Add", [counter.initial, start.value("Cast", [moved], dtype, to=dtype)], dtype
        )
        for node, index in uses:
            node.replace_input_with(index, current)
        loop.body.outputs[:] = [current if v is carried.before else v for v in loop.body.outputs]


def recognise_counted(graph: ir.Graph) -> None:
    # Outer loops come first, since an inner counter may start at an outer one.
    for loop in reversed(list(loops(graph, "Loop"))):
        loop.body.inputs[0].meta["is_trip"] = True
        recogniser = _Recogniser(loop)
        _count_trips(recogniser)
        _derive_counters(recogniser)
