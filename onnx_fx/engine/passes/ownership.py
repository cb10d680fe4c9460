"""Find where a value's memory can pass to the next value, and lay out the values that grow."""

from collections.abc import Container
from typing import Any

from onnx_fx.engine.language import graph
from onnx_fx.engine.language.graph import Block, Node, Slot, Value

# A node and the position of its operand, or a block and the position of its result.
Handover = tuple[Node | Block, int]


def _loaded(formulas: list[graph.Formula]) -> set[Value]:
    return {load.data for formula in formulas for load in formula.expr.loads}


def _last_uses(
    owner: Node | Block, values: list[Any], live: set[Any], also_read: Container[Any] = ()
) -> set[Handover]:
    dead = [x is not None and x not in live and x not in also_read for x in values]
    return {(owner, i) for i, x in enumerate(values) if dead[i] and values.count(x) == 1}


def last_uses(block: Block, live_after: set[Any]) -> set[Handover]:
    """The places where a value is taken whole, and nothing reads it afterwards."""
    found = _last_uses(block, block.results, live_after)
    live = live_after | {*block.results}
    for node in reversed(block.nodes):
        if isinstance(node, graph.Concat):
            found |= _last_uses(node, [node.formula.copied], live, _loaded(node.formulas[1:]))
        elif isinstance(node, graph.Map):
            found |= _last_uses(node, [node.formula.reshaped], live)
        elif isinstance(node, graph.Loop):
            # What the body reads from outside, it reads again at the next step.
            operands, node.operands = node.operands, []
            captured, node.operands = graph.used_by(node), operands
            found |= last_uses(node.blocks[0], live | captured)
            found |= _last_uses(node, operands, live, captured)
        else:
            found |= _last_uses(node, node.operands, live, _loaded(node.formulas))
            for inner in node.blocks:
                found |= last_uses(inner, live)
        live |= graph.used_by(node)
    return found


def computed_in_place(
    block: Block, outputs: list[graph.Output], last: set[Handover]
) -> tuple[dict[Value, graph.Output], set[graph.Output]]:
    """The values that can be computed in a result's memory, and the results that this finishes.

    A value qualifies if it has just the result's elements, or if a scatter makes it so.
    """
    makers = {x: node for node in block.nodes for x in node.outputs if not isinstance(x, Slot)}
    free = {x for x, node in makers.items() if not getattr(node, "is_effect", False)}
    for node in graph.nodes_in(block):
        if node.blocks:
            free -= {*node.operands, *(x for inner in node.blocks for x in inner.results)}
    homes: dict[Value, graph.Output] = {}
    for output in outputs:
        value = output.formula.reshaped
        while value in free and value.dtype == output.storage and not value.outermost:
            free.remove(value)
            homes[value], maker = output, makers[value]
            is_turned = isinstance(maker, graph.Scatter) and (maker, 0) in last
            value = maker.operands[0] if is_turned else None
    return homes, {*homes.values()}


def lay_out_growing(block: Block) -> None:
    """Put the axis that grows outermost, in all values that hand their memory to each other."""
    groups: dict[Value, list[Value]] = {}

    def join(a: Value, b: Value) -> None:
        can_follow = isinstance(b, Slot) or isinstance(b.node, graph.Concat | graph.Scatter)
        can_follow = can_follow and not getattr(b.node, "is_effect", False)
        first, second = groups.setdefault(a, [a]), groups.setdefault(b, [b])
        if can_follow and not b.is_static and first is not second:
            first += second
            groups.update(dict.fromkeys(second, first))

    appends, outside_loops = [], {node for node in block.nodes if not node.blocks}
    for node in graph.nodes_in(block):
        if isinstance(node, graph.Concat) and node not in outside_loops:
            first = node.formula.copied
            if first is not None and not isinstance(first.shape[node.axis], int):
                join(node.outputs[0], first)
                appends.append(node)
        sources = [node.operands, getattr(node, "state", []), *(b.results for b in node.blocks)]
        for values in sources:
            for output, source in zip(node.outputs, values):
                join(output, source)
    for node in appends:
        for value in groups[node.outputs[0]]:
            value.outermost = node.axis
