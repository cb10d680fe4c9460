"""Have a loop's backward pass read the long sums of its forward pass, instead of repeating them.

The backward step was traced with a copy of the forward step in it. Each node of that copy is put in
the terms of the forward loop and looked up there. One that is not found is just computed again.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from onnx_fx.engine.language import builder, graph, indices, scalars
from onnx_fx.engine.language.graph import Formula, Loop, Node, Value
from onnx_fx.engine.language.scalars import Expr, Size
from onnx_fx.engine.passes.tables import reads_of

# A shorter sum costs less than to write its result to memory and to read it back.
MIN_SAVED_TERMS = 16


def _through_views(expr: Expr) -> Expr:
    def change(x: Expr) -> Expr | None:
        return builder.seen_through(x.data, _index(x)) if x.op == "load" else None

    return indices.transform(expr, change)


def _index(load: Expr) -> list[Size]:
    return list(map(scalars.as_size, load.args))


def _read_by(node: Node) -> list[Expr]:
    formulas = [*node.formulas, *(x.whole() for x in node.operands)]
    return [_through_views(formula.expr) for formula in formulas]


def _key(node: Node, exprs: list[Expr]) -> Any:
    options = [getattr(node, name, None) for name in ("combine", "axis", "kernel", "options")]
    return type(node), *options, *(formula.shape for formula in node.formulas), *exprs


def _originals(forward: Loop, backward: Loop) -> dict[Any, Any]:
    """For the values and symbols of the backward step that have one, their equal in the other."""
    kinds = graph.Map | graph.Reduce | graph.Concat | graph.Library | graph.Let | graph.Scatter
    steps = forward.blocks[0].nodes
    known = {_key(x, _read_by(x)): x for x in steps if isinstance(x, kinds)}
    rows = {x.rows: x.formula for x in steps if isinstance(x, graph.Collect)}
    found: dict[Any, Any] = {backward.step: forward.trips - 1 - forward.step}

    def change(x: Expr) -> Size | None:
        if x.op == "symbol":
            return found.get(x)
        if x.data in rows and x.args[0] is forward.step:
            return _through_views(rows[x.data].at(_index(x)[1:]))
        return found[x.data].at(_index(x)) if x.data in found else None

    for node in [node for node in backward.blocks[0].nodes if isinstance(node, kinds)]:
        exprs = [indices.transform(x, change) for x in _read_by(node)]
        if original := known.get(_key(node, exprs)):
            found.update(zip(graph.defined_by(node), graph.defined_by(original)))
    return found


def _is_costly(node: Node) -> bool:
    if isinstance(node, graph.Reduce):
        return indices.typical(node.formula.shape[-1]) >= MIN_SAVED_TERMS
    return isinstance(node, graph.Library)


def _saved_for(value: Value, readers: dict[Any, list[Node]], originals: dict[Any, Any]) -> Value:
    """The last value that alone stands for this one, such as the sum of two products."""
    while len(readers[value]) == 1 and isinstance(reader := readers[value][0], graph.Map):
        later = reader.outputs[0]
        is_larger = graph.typical_count(later.shape) > graph.typical_count(value.shape)
        if later not in originals or is_larger:
            break
        value = later
    return value


def reuse_sums(forward: Loop, backward: Loop, tables: Sequence[Value]) -> None:
    """The loops make the same steps, in opposite order. Both have been pruned.

    What a step looks up in one of the tables is saved too, so that the table need not be.
    """
    originals, body = _originals(forward, backward), backward.blocks[0]
    readers: dict[Any, list[Node]] = defaultdict(list)
    for node in body.nodes:
        for name in graph.used_by(node):
            readers[name].append(node)
    look_ups = {x.node for rows in tables for x in reads_of(rows, body) if x.is_look_up}
    wanted = [
        x for x in body.nodes if _is_costly(x) or (isinstance(x, graph.Map) and x in look_ups)
    ]
    sums = [node.outputs[0] for node in wanted if node.outputs[0] in originals]
    saved = {_saved_for(value, readers, originals) for value in sums}
    nodes, body.nodes, step = body.nodes, [], forward.trips - 1 - backward.step
    for node in nodes:
        # Equal shapes in the two steps mention nothing that is defined in either.
        if len(node.outputs) == 1 and (value := node.outputs[0]) in saved:
            with builder.writing(forward.blocks[0]):
                rows = builder.collect(originals[value], forward.trips)
            forward.outputs.append(rows)
            row = Formula.of(value.shape, lambda *at, rows=rows: rows.at([step, *at]))
            value.node = node = graph.Map(formulas=[row], outputs=[value])
            rows.node = forward
            # Memory delivers a row faster in one piece than to several readers in parts.
            value.is_copy = len(readers[value]) > 1
        body.nodes.append(node)
