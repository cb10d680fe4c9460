"""Passes that spare sequences their copies, or do without them."""

import onnx_ir as ir

from onnx_fx import graphs
from onnx_fx.ops.registry import is_standard
from onnx_fx.rewrite.editing import Carried, Writer, loops, made_by, readers, replace, source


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


def _last_reader(value: ir.Value, node: ir.Node, order: dict[ir.Node, int]) -> bool:
    """Whether nothing can see the list in `value` after `node` has run."""
    return all(
        reader is node
        or (
            is_standard(reader, "SequenceAt", "SequenceLength", "ConcatFromSequence")
            and order.get(reader, len(order)) < order[node]
        )  # type: ignore[arg-type]
        for reader in readers(value)
    )


def _inserts(value: ir.Value, order: dict[ir.Node, int]) -> list[ir.Node] | None:
    """The nodes that alone turn a list into a graph's output, if they are all inserts."""
    takers = [
        r
        for r in readers(value)
        if not is_standard(r, "SequenceAt", "SequenceLength", "ConcatFromSequence")
    ]
    if takers == [None]:
        return []
    if (
        len(takers) == 1
        and (insert := takers[0]) in order
        and is_standard(insert, "SequenceInsert")
    ):
        assert insert is not None
        rest = _inserts(insert.outputs[0], order) if _last_reader(value, insert, order) else None
        return None if rest is None else [insert, *rest]
    return None


def _branch_inserts(carried: Carried, order: dict[ir.Node, int]) -> list[ir.Node] | None:
    """The same for `if keep: rows.append(x)`."""
    choice = made_by(carried.after, "If")
    if choice not in order or choice is None or readers(source(carried.after)) != [None]:
        return None
    index = source(carried.after).index()
    ends = {body: source(body.outputs[index]) for _, body in graphs.bodies(choice)}  # type: ignore[index]
    # An insert outside its branch runs even if the If then chooses the old list.
    inserts = [
        node
        for body, end in ends.items()
        if (node := made_by(end, "SequenceInsert")) and node.graph is body
    ]
    if any(
        source(node.inputs[0]) is not carried.before or readers(node.outputs[0]) != [None]
        for node in inserts
    ):  # type: ignore[arg-type]
        return None
    passing = sum(end is carried.before for end in ends.values())
    others = [r for r in readers(carried.before) if r not in inserts]
    early = [
        r
        for r in others
        if is_standard(r, "SequenceAt", "SequenceLength")
        and order.get(r, len(order)) < order[choice]
    ]  # type: ignore[arg-type]
    return inserts if passing + len(inserts) == 2 and len(others) == passing + len(early) else None


def insert_in_place(graph: ir.Graph) -> None:
    """A loop that reads the sequence it grows takes one copy of it, not one for each step."""
    for loop in loops(graph, "Loop"):
        order = {node: position for position, node in enumerate(loop.body)}
        for position, carried in enumerate(loop.carried, 2):
            if not isinstance(carried.before.type, ir.SequenceType):
                continue
            inserts = _inserts(carried.before, order)
            if inserts and source(carried.after) is not inserts[-1].outputs[0]:
                continue
            inserts = inserts or _branch_inserts(carried, order)
            if not inserts:
                continue
            copy = Writer.before(loop.node).value(
                "onnx_fx::SequenceCopy", [carried.initial], carried.before.type
            )
            loop.node.replace_input_with(position, copy)
            for node in inserts:
                node.domain, node.op_type, node.version = (
                    graphs.INTERNAL,
                    "SequenceInsertInPlace",
                    1,
                )
