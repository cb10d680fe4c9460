"""Compute after a loop, for all steps at once, the products that only its collected rows need.

Rows that it only copies from outside, or collects twice, leave it too.
"""

from typing import Any

from onnx_fx.engine.language import builder, graph, indices, scalars
from onnx_fx.engine.language.graph import Block, Formula, Loop, Node, Value
from onnx_fx.engine.language.scalars import Expr, Size
from onnx_fx.engine.passes.batching import MIN_WEIGHTS, weights_of


def _is_movable(node: Node, inner: set[Any], loop: Loop) -> bool:
    """Whether it can run for any step afterwards, given rows of the values that it reads."""
    if not isinstance(node, graph.Map | graph.Reduce | graph.Collect):
        return False
    shapes = [node.formula.shape, *(load.data.shape for load in node.formula.expr.loads)]
    sizes = scalars.symbols_of(*(size for shape in shapes for size in shape))
    return inner.isdisjoint(sizes | node.formula.expr.symbols - {loop.step})


def _moved_nodes(loop: Loop, inner: set[Any]) -> list[Node]:
    body = loop.blocks[0]
    staying: set[Any] = {*body.results}
    trailing: list[Node] = []
    for node in reversed(body.nodes):
        if _is_movable(node, inner, loop) and staying.isdisjoint(node.outputs):
            trailing.insert(0, node)
        else:
            staying |= graph.used_by(node)
    moved: list[Node] = []
    later: set[Any] = set()
    for node in trailing:
        reads = inner.intersection(graph.used_by(node)) - {loop.step}
        is_copy = isinstance(node, graph.Collect) and not reads
        if is_copy or weights_of(node, inner) >= MIN_WEIGHTS or later & reads:
            moved.append(node)
            later.update(node.outputs)
    return moved


def _sink(loop: Loop) -> None:
    """Adds the nodes that leave the loop to the current block."""
    body, inner = loop.blocks[0], {*graph.given_to_block(loop)}
    inner.update(name for node in body.nodes for name in graph.defined_by(node))
    moved, collected = _moved_nodes(loop, inner), dict[Any, Value]()
    for kept in [x for x in body.nodes if isinstance(x, graph.Collect) and x not in moved]:
        first = collected.setdefault((kept.formula.shape, kept.formula.expr), kept.rows)
        if first is not kept.rows:
            body.nodes.remove(kept)
            loop.outputs.remove(kept.rows)
            builder.add(graph.Map(formulas=[first.whole()], outputs=[kept.rows]))

    def rows_of(value: Value) -> Value:
        if (key := (value.shape, value.whole().expr)) not in collected:
            with builder.writing(body):
                collected[key] = builder.collect(value, loop.trips)
            loop.outputs.append(collected[key])
            collected[key].node = loop
        return collected[key]

    def for_all_steps(formula: Formula) -> Formula:
        def element(row: Size, *index: Size) -> Expr:
            def change(x: Expr) -> Size | None:
                if x.op == "load" and x.data in inner:
                    return rows_of(x.data).at([row, *map(scalars.as_size, x.args)])
                return loop.row_of(row) if x is loop.step else None

            return indices.transform(formula.at(index), change)

        return Formula.of([loop.trips, *formula.shape], element)

    for node in moved:
        body.nodes.remove(node)
        node.formulas = [for_all_steps(node.formula)]
        if isinstance(node, graph.Collect):
            loop.outputs.remove(node.rows)
            node = graph.Map(formulas=node.formulas, outputs=[node.rows])
        else:
            value = node.outputs[0]
            node.outputs = [Value((loop.trips, *value.shape), value.dtype)]
            collected[value.shape, value.whole().expr] = node.outputs[0]
        builder.add(node)


def sink_products(block: Block) -> None:
    """Only from loops that no other holds."""
    nodes, block.nodes = block.nodes, []
    with builder.writing(block):
        for node in nodes:
            builder.add(node)
            if isinstance(node, Loop):
                _sink(node)
            for inner in node.blocks if isinstance(node, graph.If) else ():
                sink_products(inner)
