"""Find out, as a backward pass runs, which gradients autograd would leave as None.

A gradient is reached if it is computed from one that is. The zeros that stand in for a branch that
was not taken, or for a state that no loss depends on, are computed from none.
"""

from collections.abc import Iterable, Sequence
from functools import partial, reduce

from onnx_fx.engine.language import builder, graph, scalars
from onnx_fx.engine.language.graph import Block, Node, Value
from onnx_fx.engine.language.scalars import BOOL, Expr

Flags = dict[Value, Expr]


def _any(flags: Iterable[Expr]) -> Expr:
    in_order = sorted(set(flags), key=lambda flag: flag.serial)
    return reduce(partial(scalars.apply, "or"), in_order, scalars.const(False, BOOL))


def _flag(flags: Flags, *values: Value) -> Expr:
    return _any(flags[value] for value in values if value in flags)


def _stored(flag: Expr) -> Value:
    return builder.map_([], lambda: flag)


def _through_branch(node: graph.If, flags: Flags) -> None:
    for block in node.blocks:
        _through(block, flags)
    for output, *sources in list(zip(node.outputs, *(block.results for block in node.blocks))):
        sides = [_flag(flags, source) for source in sources]
        if sides[0].op == "const" and sides[0] is sides[1]:
            flags[output] = sides[0]
            continue
        for block, flag in zip(node.blocks, sides):
            with builder.writing(block):
                block.results.append(_stored(flag))
        node.outputs.append(slot := graph.Slot((), BOOL))
        flags[output] = slot.at([])


def _through_loop(loop: graph.Loop, flags: Flags) -> None:
    """Each state gets a flag beside it, and each collected output one for all its rows."""
    body, count = loop.blocks[0], len(loop.state)
    slots = {output: graph.Slot((), BOOL) for output in loop.outputs}
    flags.update((state, slots[last].at([])) for state, last in zip(loop.state, loop.outputs))
    _through(body, flags)
    starts = [_flag(flags, operand) for operand in loop.operands]
    ends = dict(zip(loop.outputs, [_flag(flags, result) for result in body.results]))
    for node in [node for node in body.nodes if isinstance(node, graph.Collect)]:
        ends[node.rows] = _any([slots[node.rows].at([]), _flag(flags, *_loaded(node))])
    for position, (output, slot) in enumerate(slots.items()):
        end = ends[output]
        loop.operands.append(_stored(starts[position] if position < count else _any([])))
        with builder.writing(body):
            body.results.append(_stored(end))
        loop.outputs.insert(len(loop.state), last := builder.like(slot))
        loop.state.append(slot)
        flags[output] = end if end.op == "const" else last.at([])


def _loaded(node: Node) -> list[Value]:
    return [name for name in graph.used_by(node) if isinstance(name, Value)]


def _through(block: Block, flags: Flags) -> None:
    nodes, block.nodes = block.nodes, []
    with builder.writing(block):
        for node in nodes:
            if sources := [value for value in _loaded(node) if value in flags]:
                if isinstance(node, graph.If):
                    _through_branch(node, flags)
                elif isinstance(node, graph.Loop):
                    _through_loop(node, flags)
                else:
                    flags.update(dict.fromkeys(node.outputs, _flag(flags, *sources)))
            builder.add(node)


def are_reached(block: Block, seeds: Sequence[Value], gradients: Sequence[Value]) -> list[Expr]:
    """Add to a block what tells whether each gradient is reached from the seeds.

    One that depends on no seed at all is the zeros that autograd gives too, as for a rounding.
    """
    flags = dict.fromkeys(seeds, yes := scalars.const(True, BOOL))
    _through(block, flags)
    return [flags.get(gradient, yes) for gradient in gradients]
