"""Find rows that never meet, and rewrite a program to compute one share of them.

Demand flows back from the results. A value is split if all its readers read only their own row of
it. Any other value is whole, and each share computes all of it. That is always right, so only the
amount of repeated work decides whether a split is worthwhile.
"""

from collections.abc import Iterator
from typing import NamedTuple

from onnx_fx.engine.language import builder, graph, indices, scalars
from onnx_fx.engine.language.graph import Block, Formula, Node, Program, Shape, Slot, Value
from onnx_fx.engine.language.scalars import Expr, Size


class Place(NamedTuple):
    """Where the rows lie. An axis may have others merged into it: `inner` is a row's stride."""

    axis: int
    inner: Size = 1


# None stands for what is whole. A node's place is among the axes of its formulas.
Places = dict[Value | Node, Place | None]
Demand = tuple[Value | Node, Place | None]


class Rows(NamedTuple):
    size: Size  # how many there are, in terms of the program's numbers
    places: Places
    split_work: int  # typical points that the shares divide among them
    repeated_work: int  # and those that each visits

    @property
    def work_of_a_row(self) -> float:
        return self.repeated_work + self.split_work / indices.typical(self.size)


def _replaced(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _opened(formula: Formula, place: Place, row: Expr) -> tuple[Expr, Shape, list[Size]]:
    """The expression with its axis spelled as outer, row and inner; their sizes; their indices."""
    size = indices.extent(row)
    outer = indices.floor_divide(formula.shape[place.axis], size * place.inner)
    before, after = (0 if n == 1 else indices.counter(n) for n in (outer, place.inner))
    index = graph.index_of(formula.shape)
    index[place.axis] = (before * size + row) * place.inner + after
    return formula.at(index), (outer, size, place.inner), [before, row, after]


class _Search:
    def __init__(self, program: Program, size: Size) -> None:
        self._size, self._row = size, indices.counter(size)
        self._numbers = {*program.numbers}
        self._runs = dict(graph.runs_in(program.block))
        self._inputs = {value for value, _ in program.inputs}
        # A slot's neighbours must lie as it does. Its sources may also be whole.
        self._links: dict[Value, list[Value]] = {}
        self._makers: dict[Value, Node] = {}
        self._loads: dict[tuple[Node, Place | None], list[Demand]] = {}
        for node in self._runs:
            self._link(node)

    def _link(self, node: Node) -> None:
        if isinstance(node, graph.Loop):
            for slot, last, *sources in zip(
                node.state, node.outputs, node.operands, node.blocks[0].results
            ):
                self._links |= {slot: [last, *sources], last: [slot]}
        elif isinstance(node, graph.If):
            for slot, *sources in zip(node.outputs, *(block.results for block in node.blocks)):
                self._links[slot] = sources
        else:
            made = [node.rows] if isinstance(node, graph.Collect) else node.outputs
            self._makers.update(dict.fromkeys(made, node))
            self._links.update(dict.fromkeys(made, node.operands))

    def _fits(self, shape: Shape, place: Place) -> bool:
        is_known = scalars.symbols_of(place.inner) <= self._numbers
        is_positive = is_known and indices.is_at_most(1, place.inner)
        return is_positive and indices.modulo(shape[place.axis], self._size * place.inner) == 0

    def _place_in(self, load: Expr) -> Place | None:
        """Where a load's source must have its rows, for the load to stay in its own."""
        for axis, position in enumerate(map(scalars.as_size, load.args)):
            stride = indices.stride_of(position, self._row)
            if stride is not None and self._fits(load.data.shape, Place(axis, stride)):
                row = indices.modulo(indices.floor_divide(position, stride), self._size)
                if row is self._row:
                    return Place(axis, stride)
        return None

    def _read_by(self, node: Node, place: Place | None) -> list[Demand]:
        if (node, place) not in self._loads:
            exprs = [_opened(f, place, self._row)[0] if place else f.expr for f in node.formulas]
            loads = [load for expr in exprs for load in expr.loads]
            self._loads[node, place] = [(load.data, self._place_in(load)) for load in loads]
        return self._loads[node, place]

    @staticmethod
    def _in_formula(node: Node, place: Place) -> Place | None:
        """The place of a node whose result has this one, or None if it cannot be split so."""
        if isinstance(node, graph.Collect):
            return place._replace(axis=place.axis - 1) if place.axis else None
        if isinstance(node, graph.Scatter):
            target, size = node.formula.expr.args[1 + place.axis], node.outputs[0].shape[place.axis]
            pairs = enumerate(zip(graph.index_of(node.formula.shape), node.formula.shape))
            return next((place._replace(axis=i) for i, x in pairs if x == (target, size)), None)
        is_joined = isinstance(node, graph.Concat) and node.axis == place.axis
        return None if is_joined or isinstance(node, graph.Library) else place

    def _is_possible(self, value: Value, place: Place) -> bool:
        if value in self._inputs or place.axis in getattr(value, "free", ()):
            return False
        maker = self._makers.get(value)
        return self._fits(value.shape, place) and not (maker and not self._in_formula(maker, place))

    def _with(self, places: Places, *demands: Demand) -> Places:
        """The places after these demands and all that follow from them."""
        places, pending = dict(places), list(demands)
        while pending:
            thing, place = pending.pop()
            is_ruled_out = (
                place and isinstance(thing, Value) and not self._is_possible(thing, place)
            )
            if is_ruled_out or places.get(thing, place) != place:
                place = None
            if thing in places and places[thing] == place:
                continue
            places[thing] = place
            if isinstance(thing, Node):
                pending += self._read_by(thing, place)
                continue
            pending += [(other, place) for other in self._links.get(thing, ())]
            if maker := self._makers.get(thing):
                pending.append((maker, place and self._in_formula(maker, place)))
        return places

    def _rows(self, places: Places) -> Rows:
        work = [0, 0]
        for node, runs in self._runs.items():
            points = sum(graph.typical_count(f.shape) for f in node.formulas if node in places)
            work[places.get(node) is None] += runs * points
        return Rows(self._size, places, *work)

    def _options(self, places: Places, node: Node) -> Iterator[Places]:
        shape = node.formula.shape
        for axis, size in enumerate(shape):
            for inner in dict.fromkeys([1, indices.floor_divide(size, self._size)]):
                if self._fits(shape, Place(axis, inner)):
                    yield self._with(places, (node, Place(axis, inner)))

    def rows(self) -> Rows:
        decisions = graph.Let | graph.If | graph.Until
        places = self._with({}, *((n, None) for n in self._runs if isinstance(n, decisions)))
        for node in [
            n for kind in (graph.Output, graph.Check) for n in self._runs if type(n) is kind
        ]:
            whole = self._with(places, (node, None))
            # Fusion repeats maps, so a check of maps alone may guard reads of other shares' rows.
            lost = [x for x in places if isinstance(x, Value) and places[x] and not whole[x]]
            if isinstance(node, graph.Check) and all(type(x.node) is graph.Map for x in lost):
                places = whole
                continue
            options = [*self._options(places, node), whole]
            places = min(options, key=lambda option: self._rows(option).work_of_a_row)
        unread = [value for value in self._links if value not in places]
        return self._rows(self._with(places, *((value, None) for value in unread)))


def find_rows(program: Program) -> Rows | None:
    """The rows of which one alone is the least work, if most of the work is split."""
    outputs = [node for node in program.block.nodes if isinstance(node, graph.Output)]
    sizes = dict.fromkeys(size for node in outputs for size in node.formula.shape)
    if not scalars.symbols_of(*sizes) <= {*program.numbers}:
        return None
    found = [_Search(program, size).rows() for size in sizes if indices.is_at_most(2, size)]
    best = min(found, key=lambda rows: rows.work_of_a_row, default=None)
    return best if best and best.repeated_work < best.split_work else None


class _Rewriter:
    def __init__(self, rows: Rows, first: Size, length: Size) -> None:
        self._size, self._places, self._first, self._length = rows.size, rows.places, first, length

    def shrunk(self, shape: Shape, place: Place) -> Shape:
        size = indices.floor_divide(shape[place.axis], self._size) * self._length
        return _replaced(shape, place.axis, size)

    def _local(self, position: Size, place: Place, row: Size) -> Size:
        outer = indices.floor_divide(position, self._size * place.inner)
        return (outer * self._length + row) * place.inner + indices.modulo(position, place.inner)

    def _in_whole(self, formula: Formula, place: Place) -> list[Size]:
        """The index in the whole of each point of a formula that has shrunk."""
        index = graph.index_of(formula.shape)
        outer = indices.floor_divide(index[place.axis], self._length * place.inner)
        index[place.axis] += (outer * (self._size - self._length) + self._first) * place.inner
        return index

    def _formula(self, formula: Formula, place: Place, written: Place | None = None) -> Formula:
        """`written` is the place in the result of a scatter."""
        row, local = indices.counter(self._size), indices.counter(self._length)
        expr, (outer, _, inner), (before, _, after) = _opened(formula, place, row)

        def moved(args: tuple[Expr, ...], at: Place) -> Shape:
            index = tuple(map(scalars.as_size, args))
            return _replaced(index, at.axis, self._local(index[at.axis], at, local))

        def change(x: Expr) -> Expr | None:
            at = self._places.get(x.data) if x.op == "load" else None
            return None if at is None else x.data.at(moved(x.args, at))

        expr = indices.transform(expr, change)
        if written:
            index = map(scalars.lift, moved(expr.args[1:], written))
            expr = scalars.make("put", expr.dtype, (expr.args[0], *index))
        shape = self.shrunk(formula.shape, place)
        parts = indices.unravel(graph.index_of(shape)[place.axis], [outer, self._length, inner])
        parts = [0 if n == 1 else i for i, n in zip(parts, [outer, self._length, inner])]
        pairs = [*zip([before, local, after], parts), (row, self._first + parts[1])]
        return Formula(
            shape, indices.substitute(expr, {a: i for a, i in pairs if isinstance(a, Expr)})
        )

    def _handed_to(self, targets: list[Value] | list[Slot], sources: list[Value]) -> list[Value]:
        """The sources, with a copy of this share's rows in place of each that is whole."""

        def share(source: Value, place: Place) -> Value:
            formula = self._formula(source.whole(), place)
            copy = Value(formula.shape, source.dtype)
            return builder.add(graph.Map(formulas=[formula], outputs=[copy])).outputs[0]

        pairs = zip(map(self._places.get, targets), sources)
        return [share(x, place) if place and not self._places.get(x) else x for place, x in pairs]

    def _output(self, node: graph.Output, shape: Shape) -> Node:
        if place := self._places[node]:
            node.part_of = shape, self._in_whole(node.formula, place)
            return node
        is_first = Formula((), indices.equal(self._first, 0))
        return graph.If(formulas=[is_first], blocks=[Block([node]), Block()])

    def rewrite(self, block: Block, targets: list[Value] | list[Slot]) -> None:
        nodes, block.nodes = block.nodes, []
        with builder.writing(block):
            for node in nodes:
                slots = node.state if isinstance(node, graph.Loop) else node.outputs
                node.operands = self._handed_to(slots, node.operands)
                for inner in node.blocks:
                    self.rewrite(inner, slots)
                shapes = [formula.shape for formula in node.formulas]
                if place := self._places.get(node):
                    written = self._places[slots[0]] if isinstance(node, graph.Scatter) else None
                    node.formulas = [self._formula(f, place, written) for f in node.formulas]
                builder.add(
                    self._output(node, shapes[0]) if isinstance(node, graph.Output) else node
                )
            block.results = self._handed_to(targets, block.results)


def keep_share(program: Program, rows: Rows, first: Size, length: Size) -> None:
    """Make the program compute `length` rows from `first` on, and write them into whole results.

    Both are in terms of the program's numbers, to which the caller adds symbols for this. Shares
    are not empty, and together they cover each row once. If one stops, all results are void.
    """
    rewriter = _Rewriter(rows, first, length)
    for value, place in rows.places.items():
        if place and isinstance(value, Value):
            value.shape = rewriter.shrunk(value.shape, place)
    rewriter.rewrite(program.block, [])
