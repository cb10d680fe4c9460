"""Find where a value's memory can pass to the next value, and lay out the values that grow."""

from typing import Any

from onnx_fx.engine.language import graph
from onnx_fx.engine.language.graph import Block, Node, Slot, Value

# A node and the position of its operand, or a block and the position of its result.
Handover = tuple[Node | Block, int]


def _loaded(formulas: list[graph.Formula]) -> set[Value]:
    return {load.data for formula in formulas for load in formula.expr.loads}


def _last_uses(owner: Node | Block, values: list[Any], live: set[Any]) -> set[Handover]:
    pairs = enumerate(values)
    return {
        (owner, i) for i, x in pairs if x is not None and x not in live and values.count(x) == 1
    }


def last_uses(block: Block, live_after: set[Any]) -> set[Handover]:
    """The places where a value is taken whole, and nothing reads it afterwards."""
    found = _last_uses(block, block.results, live_after)
    live = live_after | {*block.results}
    for node in reversed(block.nodes):
        if isinstance(node, graph.Concat):
            found |= _last_uses(node, [node.formula.copied], live | _loaded(node.formulas[1:]))
        elif isinstance(node, graph.Map):
            found |= _last_uses(node, [node.formula.reshaped], live)
        elif isinstance(node, graph.Loop):
            # What the body reads from outside, it reads again at the next step.
            operands, node.operands = node.operands, []
            captured, node.operands = graph.used_by(node), operands
            found |= last_uses(node.blocks[0], live | captured)
            found |= _last_uses(node, operands, live | captured)
        else:
            found |= _last_uses(node, node.operands, live | _loaded(node.formulas))
            for inner in node.blocks:
                found |= last_uses(inner, live)
        live |= graph.used_by(node)
    return found


def computed_in_place(block: Block, outputs: list[graph.Output]) -> dict[graph.Output, Value]:
    """The values that can be computed in a result's memory, as it has just their elements."""
    free = {x for node in block.nodes for x in node.outputs if not isinstance(x, Slot)}
    for node in graph.nodes_in(block):
        free -= {*node.operands, *(x for inner in node.blocks for x in inner.results)}
        free -= _loaded(node.formulas) if isinstance(node, graph.Concat) else set()
        free -= {*node.outputs} if isinstance(node, graph.Concat | graph.Scatter) else set()
    found = {}
    for output in outputs:
        if (
            (value := output.formula.reshaped) is not None
            and value in free
            and value.dtype == output.storage
        ):
            free.remove(value)
            found[output] = value
    return found


def lay_out_growing(block: Block) -> None:
    """Put the axis that grows outermost, in all values that hand their memory to each other."""
    groups: dict[Value, list[Value]] = {}

    def join(a: Value, b: Value) -> None:
        can_follow = isinstance(b, Slot) or isinstance(b.node, graph.Concat | graph.Scatter)
        first, second = groups.setdefault(a, [a]), groups.setdefault(b, [b])
        if can_follow and not b.is_static and first is not second:
            first += second
            groups.update(dict.fromkeys(second, first))

    appends = []
    for node in graph.nodes_in(block):
        if isinstance(node, graph.Concat):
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
