"""Compute a map's elements where they are used, unless that would repeat work."""

from collections import defaultdict
from typing import NamedTuple

from onnx_fx.engine.language import graph, indices, scalars
from onnx_fx.engine.language.builder import is_view
from onnx_fx.engine.language.graph import Block, Formula, Value
from onnx_fx.engine.language.scalars import Expr
from onnx_fx.engine.passes.pruning import prune

# Bounds the depth of recursion, and the time that each further fusion takes.
MAX_OPERATIONS, MAX_ROUNDS = 120, 3


class _Use(NamedTuple):
    formula: Formula
    runs: int
    node: graph.Node


def _overwritten(block: Block) -> set[Value]:
    """The values whose memory a scatter or an append would like to take."""
    found = set()
    for node in graph.nodes_in(block):
        if isinstance(node, graph.Scatter):
            found.add(node.operands[0])
        elif isinstance(node, graph.Concat) and not node.outputs[0].is_static:
            found.update(load.data for load in node.formula.expr.loads)
    return found


def _is_regular(load: Expr, axes: list[Expr]) -> bool:
    """Whether the address moves by fixed strides, apart from indices that are looked up."""
    atoms = [atom for atoms in scalars.terms(graph.address_of(load)) for atom in atoms]
    return all(a.op == "symbol" or a.loads or a.symbols.isdisjoint(axes[-1:]) for a in atoms)


def _inlined(use: Formula, value: Value, definition: Formula) -> Expr:
    """The expression stays if strided reads would become computed ones, or it would grow large."""
    is_worse = False

    def change(x: Expr) -> Expr | None:
        nonlocal is_worse
        if x.op != "load" or x.data is not value:
            return None
        new = definition.at(list(map(scalars.as_size, x.args)))
        if _is_regular(x, use.axes) and all(_is_regular(y, definition.axes) for y in own):
            is_worse |= not all(_is_regular(y, use.axes) for y in new.loads)
        return new

    own = definition.expr.loads
    expr = indices.transform(use.expr, change)
    is_large = len(scalars.walk(expr, _is_arithmetic)) > MAX_OPERATIONS
    return use.expr if is_worse or (is_large and not is_view(value)) else expr


def _is_arithmetic(x: Expr) -> bool:
    return x.op not in ("load", "polynomial") or len(x.loads) > 1


def _is_worthwhile(value: Value, runs: int, uses: list[_Use]) -> bool:
    reads = sum(
        use.runs * graph.typical_count(use.formula.shape)
        for use in uses
        for load in use.formula.expr.loads
        if load.data is value
    )
    return reads <= runs * graph.typical_count(value.shape)


def _reads_in_order(use: _Use, value: Value) -> bool:
    loads = [load for load in use.formula.expr.loads if load.data is value]
    in_order = all(Formula(use.formula.shape, load).reshaped for load in loads)
    return isinstance(use.node, graph.Map) and in_order


def _epilogues(nodes: list[graph.Node], uses: dict[Value, dict[Formula, _Use]]) -> set[Value]:
    """The values that a hand-written kernel can compute from its sums, at no cost in memory."""
    found: set[Value] = set()
    for node in nodes:
        is_start = isinstance(node, graph.Library) and node.blocked is not None
        if is_start or (isinstance(node, graph.Map) and node.outputs[0] in found):
            readers = uses[node.outputs[0]].values()
            if all(_reads_in_order(use, node.outputs[0]) for use in readers):
                found.update(use.node.outputs[0] for use in readers)
    return found


def _fuse(block: Block, views_only: bool) -> bool:
    """Returns whether any formula has changed."""
    nodes, overwritten = list(graph.runs_in(block)), _overwritten(block)
    uses: dict[Value, dict[Formula, _Use]] = defaultdict(dict)
    taken_whole: set[Value] = set()
    for node, runs in nodes:
        taken_whole.update(node.operands, *(inner.results for inner in node.blocks))
        for formula in node.formulas:
            for load in formula.expr.loads:
                uses[load.data][formula] = _Use(formula, runs, node)
    epilogues = set() if views_only else _epilogues([node for node, _ in nodes], uses)
    has_changed = False
    for node, runs in [pair for pair in nodes if isinstance(pair[0], graph.Map)]:
        value, count = node.outputs[0], graph.typical_count(node.outputs[0].shape)
        readers = list(uses[value].values())
        sources = [load.data for load in node.formula.expr.loads]
        # A small part is read out first, so that the whole can then be changed in place.
        if any(x in overwritten and 2 * count <= graph.typical_count(x.shape) for x in sources):
            continue
        if value.is_copy:
            continue
        if not is_view(value):
            if views_only or value in taken_whole or not _is_worthwhile(value, runs, readers):
                continue
            if value in epilogues and not all(_reads_in_order(use, value) for use in readers):
                continue
        for reader in readers:
            old = reader.formula.expr
            reader.formula.expr = _inlined(reader.formula, value, node.formula)
            has_changed |= reader.formula.expr is not old
            if not is_view(value):
                reader.node.places = tuple(dict.fromkeys(node.places + reader.node.places))
    if has_changed:
        prune(block)
    return has_changed


def fuse(block: Block, views_only: bool = False) -> None:
    """Views go first, so that the uses of what lies behind them can be counted."""
    _fuse(block, views_only=True)
    # A map with several readers may have only one once those have been fused.
    for _ in range(0 if views_only else MAX_ROUNDS):
        if not _fuse(block, views_only=False):
            break
