"""Passes that spare sequences their copies, or do without them."""

from collections import Counter

import onnx_ir as ir

from onnx_fx.common import graphs
from onnx_fx.frontend.rewrite.editing import (
    Carried,
    Writer,
    loops,
    made_by,
    readers,
    replace,
    source,
)
from onnx_fx.ops.registry import is_standard

_LOOKING = ("SequenceAt", "SequenceLength", "ConcatFromSequence")
Order = dict[ir.Node | None, int]


def _appended_row(carried: Carried) -> ir.Value | None:
    """What the body appends, if that is all that it does with the sequence."""
    insert = made_by(carried.after, "SequenceInsert")
    if insert is None or graphs.input_at(insert, 2) is not None:
        return None
    if isinstance(carried.before.type, ir.OptionalType) or carried.initial is None:
        return None
    only_appends = readers(carried.before) == [insert] and readers(insert.outputs[0]) == [None]
    return insert.inputs[1] if only_appends else None


def collect_appends(graph: ir.Graph) -> None:
    """A sequence that a loop only appends to becomes a collected output."""
    for loop in loops(graph, "Loop"):
        for carried in loop.carried:
            row = _appended_row(carried)
            if row is None or not graphs.is_used(carried.final):
                continue
            holds = ir.SequenceType(row.type or ir.TensorType(ir.DataType.UNDEFINED))
            rows = loop.collect(row, holds)
            if made_by(carried.initial, "SequenceEmpty") is None:
                rows = Writer.after(loop.node).value(
                    "onnx_fx::SequenceExtend", [carried.initial, rows], holds
                )
            replace(carried.final, rows)


def _takers(value: ir.Value, before: ir.Node | None, order: Order) -> list[ir.Node | None]:
    """The readers of a list, less those that only look at it, and do so before this node."""
    end = len(order) if before is None else order[before]
    return [
        reader
        for reader in readers(value)
        if not (is_standard(reader, *_LOOKING) and order.get(reader, len(order)) < end)
    ]


def _chained_inserts(carried: Carried, order: Order) -> list[ir.Node]:
    """The inserts that make the next list of the last one, if nothing sees a list after them."""
    inserts: list[ir.Node] = []
    value, taker = source(carried.after), None
    while _takers(value, taker, order) == [taker]:
        if value is carried.before:
            return inserts
        taker = made_by(value, "SequenceInsert")
        if taker is None or taker not in order or taker.inputs[0] is None:
            break
        inserts.append(taker)
        value = source(taker.inputs[0])
    return []


def _branch_inserts(carried: Carried, order: Order) -> list[ir.Node]:
    """The same for `if keep: rows.append(x)`."""
    after, choice = source(carried.after), made_by(carried.after, "If")
    if choice is None or choice not in order or readers(after) != [None]:
        return []
    # For each branch its insert, or None where it hands the list on.
    takers: list[ir.Node | None] = []
    for _, branch in graphs.bodies(choice):
        end = source(branch.outputs[choice.outputs.index(after)])
        insert = made_by(end, "SequenceInsert")
        # An insert outside its branch runs even if the If then chooses the old list.
        is_own = insert is not None and insert.graph is branch and readers(end) == [None]
        if end is not carried.before and not is_own:
            return []
        takers.append(insert)
    if Counter(_takers(carried.before, choice, order)) != Counter(takers):
        return []
    return [insert for insert in takers if insert is not None]


def insert_in_place(graph: ir.Graph) -> None:
    """A loop that reads the sequence it grows takes one copy of it, not one for each step."""
    for loop in loops(graph, "Loop"):
        order: Order = {node: position for position, node in enumerate(loop.body)}
        for position, carried in enumerate(loop.carried, 2):
            holds = carried.before.type
            if not isinstance(holds, ir.SequenceType):
                continue
            inserts = _chained_inserts(carried, order) or _branch_inserts(carried, order)
            if inserts:
                writer = Writer.before(loop.node)
                copy = writer.value("onnx_fx::SequenceCopy", [carried.initial], holds)
                loop.node.replace_input_with(position, copy)
            for node in inserts:
                node.domain, node.op_type = graphs.INTERNAL, "SequenceInsertInPlace"
                node.version = 1
