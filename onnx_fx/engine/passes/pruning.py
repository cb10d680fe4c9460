"""Drop what no result and no check needs, down to single carried values and rows."""

from collections import defaultdict
from typing import Any

from onnx_fx.engine.language import graph, scalars
from onnx_fx.engine.language.graph import Block, Node, Slot


def _record(block: Block, parent: Node | None, needs: dict[Any, list[Any]]) -> None:
    """For each node, value and symbol, note what it needs."""
    for node in block.nodes:
        needs[node] += [parent]
        for name in graph.defined_by(node):
            needs[name] += [node]
        if not node.blocks:
            needs[node] += graph.used_directly(node)
        elif isinstance(node, graph.Loop):
            needs[node] += scalars.symbols_of(0 if node.count is None else node.count)
            for i, slot in enumerate(node.state):
                needs[slot] += [node.operands[i], node.blocks[0].results[i], node]
                needs[node.outputs[i]] += [slot]
        else:
            needs[node] += [*node.formula.expr.symbols, *(x.data for x in node.formula.expr.loads)]
            for i, output in enumerate(node.outputs):
                needs[output] += [inner.results[i] for inner in node.blocks]
        for value in (*node.outputs, *getattr(node, "state", ())):
            needs[value] += scalars.symbols_of(*value.shape)
            for i in value.free if isinstance(value, Slot) else ():
                needs[value.shape[i]] += [value]
        if isinstance(node, graph.Collect | graph.Until):
            needs[node.rows if isinstance(node, graph.Collect) else parent] += [node]
        for inner in node.blocks:
            _record(inner, node, needs)


def _sweep(block: Block, live: set[Any]) -> None:
    block.nodes = [node for node in block.nodes if node in live]
    for node in [node for node in block.nodes if node.blocks]:
        slots = node.state if isinstance(node, graph.Loop) else node.outputs
        kept = [i for i, slot in enumerate(slots) if slot in live]
        rows = [rows for rows in node.outputs[len(slots) :] if rows in live]
        node.outputs = [node.outputs[i] for i in kept] + rows
        if isinstance(node, graph.Loop):
            node.state, node.operands = ([x[i] for i in kept] for x in (node.state, node.operands))  # type: ignore[assignment]
        for inner in node.blocks:
            inner.results = [inner.results[i] for i in kept]
            _sweep(inner, live)


def prune(block: Block) -> None:
    needs: dict[Any, list[Any]] = defaultdict(list)
    _record(block, None, needs)
    pending: list[Any] = [
        node
        for node in graph.nodes_in(block)
        if isinstance(node, graph.Check | graph.Output) or getattr(node, "is_effect", False)
    ]
    live = set(pending)
    while pending:
        new = set(needs[pending.pop()]) - live
        live |= new
        pending += new
    _sweep(block, live)
