"""Split off the work that depends only on inputs that never change, so that it runs only once."""

from collections.abc import Set

from onnx_fx.engine.language import graph
from onnx_fx.engine.language.graph import Block, Formula, Node, Program, Value
from onnx_fx.engine.passes.cutting import storage_of

_MOVABLE = graph.Map | graph.Reduce | graph.Concat | graph.Scatter | graph.Library | graph.Check


def _frozen_nodes(block: Block, frozen: Set[Value]) -> list[Node]:
    """A node in a branch or a loop may never run, so it counts only if it cannot fail."""
    known, outermost, found = set(frozen), set(block.nodes), []
    for node in graph.nodes_in(block) if frozen else ():
        is_movable = isinstance(node, _MOVABLE) and graph.used_by(node) - {_sums(node)} <= known
        if is_movable and (node in outermost or graph.is_safe(node)):
            found.append(node)
            known.update(node.outputs)
    return found


def _sums(node: Node) -> Value | None:
    return node.sums if isinstance(node, graph.Library) else None


def frozen_values(block: Block, frozen: Set[Value]) -> set[Value]:
    """The frozen inputs, and all that follows from them alone."""
    return {*frozen, *(x for node in _frozen_nodes(block, frozen) for x in node.outputs)}


def _as_in_memory(value: Value) -> graph.Output:
    order = sorted(range(len(value.shape)), key=lambda i: i != value.outermost)
    formula = Formula.of(
        [value.shape[i] for i in order],
        lambda *at: value.at([at[order.index(i)] for i in range(len(order))]),
    )
    return graph.Output(formulas=[formula], storage=value.storage or storage_of(value))


def freeze(program: Program, frozen: Set[Value]) -> tuple[Program, Program]:
    """A program to run once, on the frozen inputs, and one for each call. Both are optimised.

    The second takes the other inputs, the frozen ones that it still reads, and then the results of
    the first. The given program is used up.
    """
    nodes = _frozen_nodes(program.block, frozen)
    # To fill memory with one number is quicker than to read it.
    moved = {x for x in nodes if not (isinstance(x, graph.Map) and x.formula.expr.op == "const")}
    for block in [program.block, *(x for n in graph.nodes_in(program.block) for x in n.blocks)]:
        block.nodes = [node for node in block.nodes if node not in moved]
    used = {x for node in program.block.nodes for x in graph.used_by(node)}
    handed_on = [x for node in nodes if node in moved for x in node.outputs if x in used]
    outputs = list(map(_as_in_memory, handed_on))
    once = Program([x for x in program.inputs if x[0] in frozen], [], Block([*nodes, *outputs]))
    inputs = [x for x in program.inputs if x[0] not in frozen]
    inputs += [x for x in once.inputs if x[0] in used]
    inputs += [(value, output.storage) for value, output in zip(handed_on, outputs)]
    return once, program._replace(inputs=inputs)
