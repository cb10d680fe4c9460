"""How a backward pass reads a table: a large state that each step writes a few rows of.

To save it at every step takes memory that is quadratic in the steps. Eager mode does so only if
the steps read much of it, and otherwise keeps just the rows that they read.
"""

from collections.abc import Iterator
from typing import NamedTuple

from onnx_fx.engine.language import builder, graph, indices, scalars
from onnx_fx.engine.language.graph import Block, Node, Value

# A read of up to this share of a table is a look-up.
_SMALL_SHARE = 1 / 4


class Read(NamedTuple):
    node: Node
    is_look_up: bool


def reads_of(rows: Value, block: Block) -> Iterator[Read]:
    """`rows` has the table of each step. Large views of it, and writes into it, are it too."""
    most, aliases = _SMALL_SHARE * graph.typical_count(rows.shape[1:]), {rows}
    read_sizes = {node.symbol for node in graph.nodes_in(block) if isinstance(node, graph.Let)}
    for node in graph.nodes_in(block):
        if isinstance(node, graph.Scatter) and node.operands[0] in aliases:
            aliases.add(node.outputs[0])
        counts = [
            graph.typical_count([indices.extent(x) for x in formula.axes if x in load.symbols])
            for formula in node.formulas
            for load in formula.expr.loads
            if load.data in aliases
        ]
        is_view = isinstance(node, graph.Map) and builder.is_view(node.outputs[0])
        if counts and is_view and max(counts) > most:
            aliases.add(node.outputs[0])
        elif counts:
            # A part whose size the data decides is a slice, which in eager mode holds the whole.
            is_slice = not read_sizes.isdisjoint(scalars.symbols_of(*node.formula.shape))
            yield Read(node, max(counts) <= most and not is_slice)


def is_saved_in_vain(rows: Value, block: Block) -> bool:
    """Whether a pruned program saves the table for nothing but look-ups."""
    is_saved = any(rows in node.outputs for node in graph.nodes_in(block))
    return is_saved and all(read.is_look_up for read in reads_of(rows, block))
