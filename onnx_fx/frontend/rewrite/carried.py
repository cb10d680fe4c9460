"""Passes that leave a loop with only the state that it needs."""

import onnx_ir as ir

from onnx_fx.common import graphs
from onnx_fx.frontend.rewrite.editing import loops, replace, source, upstream


def capture_unchanged(graph: ir.Graph) -> None:
    """A value that is carried unchanged is read from outside. tf2onnx carries its weights."""
    for loop in loops(graph, "Loop", "Scan"):
        for carried in loop.carried:
            initial = carried.initial
            if initial is None or source(carried.after) is not carried.before:
                continue
            if isinstance(carried.before.type, ir.OptionalType):
                continue
            replace(carried.before, initial)
            replace(carried.final, initial)


def drop_unused(graph: ir.Graph) -> None:
    """Remove collected outputs that nothing reads, and carried values that reach no output."""
    for loop in reversed(list(loops(graph, "Loop", "Scan"))):
        carried, outputs = loop.carried, loop.node.outputs
        unread = {i for i, value in enumerate(outputs) if not graphs.is_used(value)}
        # A Scan's attributes count its collected outputs, so those stay.
        collected = {i for i in unread if i >= len(carried) and loop.is_loop}
        dead = {i for i in unread if i < len(carried)}
        inside = set(graphs.all_graphs(loop.body))
        while dead:
            first = len(outputs) - len(loop.body.outputs)
            live = [v for i, v in enumerate(loop.body.outputs, first) if i not in dead | collected]
            needed = upstream(live, lambda value: value.graph in inside)  # noqa: B023
            revived = {i for i in dead if carried[i].before in needed}
            if not revived:
                break
            dead -= revived
        if (dead or collected) and len(dead | collected) < len(outputs):
            loop.remove(dead, collected)
