"""Copy an operand into the order in which a CPU's vectors read it, where that is repaid.

The copy of a weight is invariant, so it leaves its loop and is made once for each call.
"""

import math
from typing import Any

from onnx_fx.engine.language import builder, graph, indices
from onnx_fx.engine.language.graph import Block, Formula, Node
from onnx_fx.engine.language.scalars import Expr, Size
from onnx_fx.engine.passes import vectorising
from onnx_fx.engine.passes.vectorising import Machine, Nest

# Cycles to copy one element.
PACKING_COST = 0.6
# The rows of a larger matrix lie so far apart that they evict each other from the cache.
MIN_PANELLED, MIN_PANEL_USES = 2**11, 8


def _nest_of(node: Node) -> Nest:
    axes, output = node.formula.axes, node.outputs[0]
    over = axes.pop() if isinstance(node, graph.Reduce) else None
    stored_at = output.address(graph.index_of(output.shape))
    return Nest(axes, over, node.formula.expr, stored_at, graph.address_of)


def _replaced(expr: Expr, old: Expr, new: Expr) -> Expr:
    return indices.transform(expr, lambda x: new if x is old else None)


def _kept(value: graph.Value) -> graph.Value:
    value.is_copy = True
    return value


def _copy(load: Expr, axes: list[Expr]) -> graph.Value:
    shape = list(map(indices.extent, axes))
    return _kept(builder.map_(shape, lambda *at: indices.substitute(load, dict(zip(axes, at)))))


class _Packer:
    def __init__(self, node: Node, machine: Machine, runs: int, made: dict[Any, int]) -> None:
        self._node, self._nest, self._machine = node, _nest_of(node), machine
        self._runs, self._made = runs, made

    def _axes(self, load: Expr, last: Expr) -> list[Expr]:
        return [x for x in self._node.formula.axes if x in load.symbols and x is not last] + [last]

    def _reuses(self, load: Expr, axis: Expr) -> float:
        """How many runs of the node one copy would serve."""
        with builder.writing(Block()) as block:
            _copy(load, self._axes(load, axis))
        if not block.nodes:
            block.nodes.append(graph.Map(formulas=[load.data.whole()]))
        copies = max((self._made.get(x, 1) for x in graph.used_by(block.nodes[0])), default=1)
        reuses = max(1, self._runs / copies) if copies else math.inf
        return reuses if graph.is_safe(block.nodes[0]) else 1

    def _cost_if_packed(self, axis: Expr, lanes: int) -> float:
        nest = self._nest
        copies = [
            nest.count(self._axes(load, axis)) * PACKING_COST / self._reuses(load, axis)
            for load in vectorising.scattered_loads(nest, axis)
        ]
        return vectorising.cost(nest, axis, lanes, are_packed=True) + sum(copies)

    def _panelled(self, axis: Expr) -> Expr | None:
        """The one operand of a product that runs along the axis, if it should be in panels."""
        nest = self._nest
        loads = [x for x in vectorising.in_lanes(nest.expr, axis) if axis in x.symbols]
        if (
            nest.expr.op != "product"
            or axis is nest.over
            or not isinstance(indices.extent(axis), int)
        ):
            return None
        if len(loads) != 2 or loads[1].op != "load":
            return None
        size = nest.count(self._axes(loads[1], axis))
        uses = self._reuses(loads[1], axis) * nest.count() / size
        is_window = size > graph.typical_count(loads[1].data.shape)
        is_worthwhile = size >= MIN_PANELLED and uses >= MIN_PANEL_USES and not is_window
        return loads[1] if is_worthwhile or vectorising.scattered_loads(nest, axis) else None

    def _in_panels(self, axis: Expr, load: Expr) -> None:
        """Each tile's columns become one block. The last is filled up, and so is the result."""
        nest, output = self._nest, self._node.outputs[0]
        length, lanes = nest.count([axis]), vectorising.full_lanes(nest, axis, self._machine)
        width = lanes * vectorising.tile(nest, axis, lanes, self._machine).width
        others, panels = [x for x in nest.axes if x is not axis], -(-length // width)
        own = self._axes(load, axis)[:-1]

        def packed_element(panel: Size, *index: Size) -> Expr:
            column = indices.minimum(panel * width + index[-1], length - 1)
            return indices.substitute(load, dict(zip([*own, axis], [*index[:-1], column])))

        packed = _kept(builder.map_([panels, *map(indices.extent, own), width], packed_element))

        def term(*index: Size) -> Expr:
            *outer, panel, lane, k = index
            expr = _replaced(nest.expr, load, packed.at([panel_symbol, *own, axis]))
            pairs = [*zip(others, outer), (axis, lane), (nest.over, k), (panel_symbol, panel)]
            return indices.substitute(expr, dict(pairs))  # type: ignore[arg-type]

        panel_symbol, depth = indices.counter(panels), self._node.formula.shape[-1]
        wide = builder.reduce("add", [*map(indices.extent, others), panels, width], depth, term)
        view = wide.at([*others, *indices.unravel(axis, [panels, width])])
        builder.add(graph.Map(formulas=[Formula(output.shape, view)], outputs=[output]))

    def rewrite(self) -> None:
        """Add the node to the block that is being written, after any copies that it gains from."""
        nest, formula = self._nest, self._node.formula
        plain = list(vectorising.choices(nest, self._machine))
        packed = [c._replace(cost=self._cost_if_packed(c.axis, c.lanes)) for c in plain[1:]]  # type: ignore[arg-type]
        best = min(packed, key=lambda choice: choice.cost, default=None)
        if best and best.axis is not None and best.cost <= min(choice.cost for choice in plain):
            if (load := self._panelled(best.axis)) is not None:
                return self._in_panels(best.axis, load)
            for load in vectorising.scattered_loads(nest, best.axis):
                axes = self._axes(load, best.axis)
                formula.expr = _replaced(formula.expr, load, _copy(load, axes).at(axes))
        builder.add(self._node)
        return None


def pack_operands(block: Block, machine: Machine, runs: int = 1, made: Any = None) -> None:
    """`made` has, for each value and symbol, how many times it is computed: 0 if it is frozen."""
    made, nodes, block.nodes = {} if made is None else made, block.nodes, []
    with builder.writing(block):
        for node in nodes:
            inner_runs = runs * node.typical_trips if isinstance(node, graph.Loop) else runs
            made.update(dict.fromkeys(graph.given_to_block(node), inner_runs))
            for inner in node.blocks:
                pack_operands(inner, machine, inner_runs, made)
            made.update({x: runs for x in graph.defined_by(node) if made.get(x) != 0})
            if isinstance(node, graph.Map | graph.Reduce):
                _Packer(node, machine, runs, made).rewrite()
            else:
                builder.add(node)
