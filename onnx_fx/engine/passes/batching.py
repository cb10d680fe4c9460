"""Run a product that ignores a loop's state for many steps at once, to reuse its weights."""

from typing import Any

from onnx_fx.engine.language import builder, graph, indices, scalars
from onnx_fx.engine.language.graph import Block, Formula, Loop, Node, Value
from onnx_fx.engine.language.scalars import Expr, Size

# A multiple of every height of a tile. Longer chunks only push the other weights out of the cache.
CHUNK_STEPS = 48
# With fewer weights, or with more rows, a product is as fast inside the step.
MIN_WEIGHTS, MAX_ROWS = 2**11, 3
# This many weights no longer stay in a core's cache, so more rows are still too few.
MANY_WEIGHTS, MAX_ROWS_FOR_MANY = 2**16, 16


def _independent_of_state(loop: Loop) -> list[Node]:
    """The nodes that could be computed for a later step. In a counted loop that is sure to come."""
    found: list[Node] = []
    bound: set[Any] = {*graph.given_to_block(loop)} - {loop.step}
    may_rely_on_check = False
    for node in loop.blocks[0].nodes:
        is_free = (
            isinstance(node, graph.Map | graph.Reduce | graph.Check)
            and bound.isdisjoint(graph.used_by(node))
            and loop.step not in scalars.symbols_of(*node.formula.shape)
        )
        if is_free and (not may_rely_on_check or graph.is_safe(node)):
            found.append(node)
        else:
            bound.update(graph.defined_by(node))
            may_rely_on_check |= isinstance(node, graph.Check)
    return found


def weights_of(node: Node, changing: set[Any]) -> int:
    """If it is a product, the size of a factor that reads none of these values and symbols."""
    is_product = isinstance(node, graph.Reduce) and node.formula.expr.op == "product"
    for factor in node.formula.expr.args if is_product else ():
        if changing.isdisjoint([*factor.symbols, *(x.data for x in factor.loads)]):
            own = [indices.extent(axis) for axis in node.formula.axes if axis in factor.symbols]
            return graph.typical_count(own)
    return 0


def _gains(node: Node, loop: Loop, per_step: set[Value]) -> bool:
    if (weights := weights_of(node, {loop.step, *per_step})) < MIN_WEIGHTS:
        return False
    most = MAX_ROWS_FOR_MANY if weights >= MANY_WEIGHTS else MAX_ROWS
    return graph.typical_count(node.formula.shape) // weights <= most


def _for_a_chunk(
    node: Node, step: Expr, first: Size, length: Size, chunks: dict[Value, Value]
) -> None:
    def element(offset: Size, *index: Size) -> Expr:
        def change(x: Expr) -> Size | None:
            if x.op == "load" and x.data in chunks:
                return chunks[x.data].at([offset, *x.args])
            return first + offset if x is step else None

        return indices.transform(node.formula.at(index), change)

    shape = [length, *node.formula.shape]
    if isinstance(node, graph.Check):
        builder.check_each(shape, element, *node.reason)
    elif isinstance(node, graph.Reduce):
        chunks[node.outputs[0]] = builder.reduce(node.combine, shape[:-1], shape[-1], element)
    else:
        chunks[node.outputs[0]] = builder.map_(shape, element)


def _batch(loop: Loop, outside: list[Node]) -> None:
    """At the first step of each chunk a branch computes it. The loop carries it to the others."""
    body, free = loop.blocks[0], _independent_of_state(loop)
    per_step = {value for node in free for value in node.outputs}
    products = [node for node in free if _gains(node, loop, per_step)]
    if not products:
        return
    chunks: dict[Value, Value] = {}
    with builder.writing(Block()) as fresh:
        length = indices.minimum(CHUNK_STEPS, loop.trips - loop.step)
        for node in free[: free.index(products[-1]) + 1]:
            _for_a_chunk(node, loop.step, loop.step, length, chunks)
    values = [node.outputs[0] for node in products]
    fresh.results = [chunks[value] for value in values]
    carried = [builder.slot_like([[None, *x.shape]], x.dtype) for x in values]
    current, offset = list(map(builder.like, carried)), indices.modulo(loop.step, CHUNK_STEPS)
    with builder.writing(Block(outside)):
        loop.operands += [builder.full([0, *x.shape], 0, x.dtype) for x in values]
    with builder.writing(Block()) as first:
        is_due = [Formula((), indices.equal(offset, 0))]
        builder.add(
            graph.If(formulas=is_due, blocks=[fresh, Block([], [*carried])], outputs=[*current])
        )
        for value, chunk in zip(values, current):
            row = Formula.of(value.shape, lambda *index, chunk=chunk: chunk.at([offset, *index]))
            builder.add(graph.Map(formulas=[row], outputs=[value]))
    body.nodes = first.nodes + [node for node in body.nodes if node not in products]
    body.results += current
    loop.outputs[len(loop.state) : len(loop.state)] = map(builder.like, carried)
    loop.state += carried


def batch_products(block: Block) -> None:
    nodes, block.nodes = block.nodes, []
    for node in nodes:
        for inner in node.blocks:
            batch_products(inner)
        if isinstance(node, Loop) and node.is_counted and node.typical_trips > MAX_ROWS:
            _batch(node, block.nodes)
        block.nodes.append(node)


def hoist_products(block: Block, least_work: int) -> None:
    """Compute the large ones before their loop, for all its steps. Only for outermost loops."""
    nodes, block.nodes = block.nodes, []
    for loop in nodes:
        if isinstance(loop, Loop) and loop.is_counted:
            free, wholes = _independent_of_state(loop), dict[Value, Value]()
            changing = {loop.step, *(value for node in free for value in node.outputs)}
            products = [
                node
                for node in free
                if weights_of(node, changing) >= MIN_WEIGHTS
                and graph.typical_count([loop.trips, *node.formula.shape]) >= least_work
            ]
            with builder.writing(block):
                for node in free[: free.index(products[-1]) + 1] if products else ():
                    _for_a_chunk(node, loop.step, 0, loop.trips, wholes)
            for node in products:
                [value], body = node.outputs, loop.blocks[0].nodes
                row = wholes[value].at([loop.step, *graph.index_of(value.shape)])
                value.node = graph.Map(formulas=[Formula(value.shape, row)], outputs=[value])
                body[body.index(node)] = value.node
        block.nodes.append(loop)
