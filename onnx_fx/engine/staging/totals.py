"""Add up a value of a loop's body over the steps, as the gradient of a captured tensor needs.

Whatever is linear, and the same at every step, is done once, to the sums of its operands. A
weight's gradient at one step is a thin product. Its factors are collected instead, and multiplied
once for all steps. So a step sums nothing over the batch, and its rows stay apart.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from onnx_fx.engine.language import builder, graph, indices, scalars
from onnx_fx.engine.language.graph import Block, Formula, Loop, Shape, Value
from onnx_fx.engine.language.scalars import Expr, Size, apply
from onnx_fx.engine.lowering import views
from onnx_fx.engine.lowering.tensors import stage


def _is_zero(x: Expr) -> bool:
    return x.op == "const" and not x.data


def _largest_load(expr: Expr) -> int:
    return max((graph.typical_count(load.data.shape) for load in expr.loads), default=1)


def _is_unfolded(value: Value) -> bool:
    """Whether it is a view of a copy that was laid out for one product."""
    sources = value.node.formula.expr.loads if value.node and builder.is_view(value) else ()
    return value.is_copy or any(_is_unfolded(load.data) for load in sources)


def _mapped(formula: Formula) -> Value:
    return builder.map_(formula.shape, lambda *index: formula.at(index))


def _transposed(node: Any, shape: Shape, at: list[Size]) -> graph.Node | None:
    """A map or a reduction of this shape, whose element is the node's at an index in its axes."""
    if not isinstance(node, graph.Map | graph.Reduce):
        return None
    whole = (*shape, *node.formula.shape[len(at) :])
    expr = node.formula.at([*at, *graph.index_of(whole)[len(shape) :]])
    return replace(node, formulas=[Formula(whole, expr)])


class Totals:
    """Extends a counted loop. The loop must follow `before`, and precede the current block."""

    def __init__(self, loop: Loop, before: Block) -> None:
        self._loop, self._body, self._before = loop, loop.blocks[0], before
        self._inner: set[Any] = {*graph.given_to_block(loop)}
        self._inner.update(x for node in self._body.nodes for x in graph.defined_by(node))
        self._totals: dict[Value, Value] = {}

    def _is_steady(self, *parts: Size) -> bool:
        """Whether these are the same at every step."""
        loads = [load.data for x in parts if isinstance(x, Expr) for load in x.loads]
        return self._inner.isdisjoint([*scalars.symbols_of(*parts), *loads])

    def _carried(self, shape: Shape, like: Expr, added: Callable[[Value], Value]) -> Value:
        """The last value of a new state that starts as zeros."""
        loop, slot = self._loop, builder.slot_like([shape], like.dtype)
        with builder.writing(self._before, is_earlier=True):
            loop.operands.append(builder.full(shape, 0, like.dtype))
        with builder.writing(self._body, is_earlier=True):
            self._body.results.append(added(slot))
        loop.outputs.insert(len(loop.state), last := builder.like(slot))
        loop.state.append(slot)
        last.node = loop
        return last

    def _added_up(self, term: Formula) -> Value:
        def added(total: Value) -> Value:
            element = lambda *at: builder.combined("add", total.at(at), term.at(at))  # noqa: E731
            return builder.map_(term.shape, element)

        return self._carried(term.shape, term.expr, added)

    def _collected(self, row: Formula) -> Value:
        with builder.writing(self._body, is_earlier=True):
            rows = builder.collect(_mapped(row), self._loop.trips)
        self._loop.outputs.append(rows)
        rows.node = self._loop
        return rows

    def _of_products(self, terms: Formula) -> Value | None:
        """The sum over the steps and the last axis, if each factor lacks one of the other axes."""
        *index, k = graph.index_of(terms.shape)
        *shape, length = terms.shape
        axes = [axis for axis in index if isinstance(axis, Expr)]
        owns = [[axis for axis in axes if axis in x.symbols] for x in terms.expr.args]
        shapes = [(length, *map(indices.extent, own)) for own in owns]
        # A convolution's windows repeat their elements, and may be larger than its filters.
        most = max(graph.typical_count(shape), _largest_load(terms.expr))
        if any(_is_unfolded(load.data) for load in terms.expr.loads):
            return None
        if axes in owns or any(graph.typical_count(own) > most for own in shapes):
            return None

        def factor(expr: Expr, own: list[Expr], sizes: Shape) -> Value:
            at = [*graph.index_of(sizes)]
            pairs = [(old, new) for old, new in zip([k, *own], at) if isinstance(old, Expr)]
            rows = self._collected(Formula(sizes, indices.substitute(expr, dict(pairs))))
            return views.reshaped(rows, [self._loop.trips * length, *sizes[1:]])

        factors = list(map(factor, terms.expr.args, owns, shapes))

        def term(*at: Size) -> Expr:
            places = [[at[-1], *(at[index.index(axis)] for axis in own)] for own in owns]
            return apply("product", *map(Value.at, factors, places))

        return builder.reduce("add", shape, self._loop.trips * length, term)

    def _of_sum(self, terms: Formula) -> Value | None:
        if terms.expr.op == "product" and (total := self._of_products(terms)):
            return total
        if graph.typical_count(terms.shape) > _largest_load(terms.expr):
            return None
        # The terms go outermost, as the batch does in the tensors that they come from.
        *shape, length = terms.shape
        apart = self._added_up(Formula.of([length, *shape], lambda k, *at: terms.at([*at, k])))
        return builder.reduce("add", shape, length, lambda *at: apart.at([at[-1], *at[:-1]]))

    def _of_element(self, shape: Shape, x: Expr) -> Expr:
        """The sum of an expression in the axes of a shape. Roundings to 16 bits are dropped."""
        index = graph.index_of(shape)
        if _is_zero(x):
            return x
        if x.op == "round_to":
            return self._of_element(shape, x.args[0])
        if x.op == "add":
            return apply("add", *(self._of_element(shape, arg) for arg in x.args))
        if x.op == "mul" and any(steady := list(map(self._is_steady, x.args))):
            scale, other = x.args if steady[0] else x.args[::-1]
            return apply("mul", scale, self._of_element(shape, other))
        if x.op == "load" and self._is_steady(*x.args, *x.data.shape):
            at, source = list(map(scalars.as_size, x.args)), x.data.node
            if (
                x.data in self._inner
                and {*at} == {*index}
                and len(at) == len(index)
                and at != index
            ):
                # What is only transposed is summed the right way round at once.
                turned = self._of_node(_transposed(source, shape, at))
                if turned is not None:
                    return turned.at(index)
            is_part = graph.typical_count(x.data.shape) > graph.typical_count(shape)
            if not is_part or isinstance(source, graph.Reduce | graph.Map):
                return self.of(x.data).at(at)
        # A short product has been spelled out.
        terms = Formula((*shape, 1), apply("product", *x.args[:2])) if x.op == "fma" else None
        if terms and (total := self._of_products(terms)):
            rest = self._of_element(shape, x.args[2])
            return total.at(index) if _is_zero(rest) else apply("add", total.at(index), rest)
        return self._added_up(Formula(shape, x)).at(index)

    def _of_formula(self, formula: Formula) -> Value:
        return _mapped(Formula(formula.shape, self._of_element(formula.shape, formula.expr)))

    def _of_rows(self, shape: Shape, new: Formula, place: list[Size]) -> Value | None:
        """If each step adds to a whole row of its own, the sum is made of those rows."""
        step, trips = self._loop.step, self._loop.trips
        for axis, position in enumerate(place):
            is_row = (
                shape == (*new.shape[:axis], trips, *new.shape[axis:])
                and [*place[:axis], *place[axis + 1 :]] == graph.index_of(new.shape)
                and position in (step, trips - 1 - step)
            )
            if is_row:
                rows = self._collected(new)

                def element(*at: Size, axis: int = axis, rows: Value = rows) -> Expr:
                    is_in_order = place[axis] == self._loop.row_of(step)
                    made_at = at[axis] if is_in_order else trips - 1 - at[axis]
                    return rows.at([made_at, *at[:axis], *at[axis + 1 :]])

                return builder.map_(shape, element)
        return None

    def _of_scatter(self, node: graph.Scatter) -> Value:
        base, puts = self.of(node.operands[0]), node.formula
        new, place = Formula(puts.shape, puts.expr.args[0]), puts.expr.args[1:]

        def added(total: Value, new: Formula = new) -> Value:
            put = lambda *at: (new.at(at), puts.at(at).args[1:])  # noqa: E731
            return builder.scatter(total, puts.shape, put, "add")

        if self._is_steady(*place, *puts.shape):
            return added(base, self._of_formula(new).whole())
        total = self._of_rows(base.shape, new, list(map(scalars.as_size, place)))
        total = total or self._carried(base.shape, new.expr, added)
        if isinstance(base.node, graph.Map) and _is_zero(base.node.formula.expr):
            return total
        return (stage(base) + stage(total)).value  # type: ignore[attr-defined]

    def _of_node(self, node: graph.Node | None) -> Value | None:
        if isinstance(node, graph.Scatter):
            return self._of_scatter(node) if node.combine == "add" else None
        if node is None or not self._is_steady(*(n for x in node.formulas for n in x.shape)):
            return None
        if isinstance(node, graph.Map):
            return self._of_formula(node.formula)
        if isinstance(node, graph.Concat):
            return builder.concat(list(map(self._of_formula, node.formulas)), node.axis)
        is_sum = isinstance(node, graph.Reduce) and node.combine == "add"
        return self._of_sum(node.formula) if is_sum else None

    def of(self, value: Value) -> Value:
        """The sum over the steps of a value whose shape stays the same."""
        if value not in self._totals:
            node = value.node
            is_zeros = isinstance(node, graph.Map) and _is_zero(node.formula.expr)
            found = self._of_node(node) if is_zeros or value in self._inner else None
            self._totals[value] = found or self._added_up(value.whole())
        return self._totals[value]
