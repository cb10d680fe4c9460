"""Give large products to the hand-written kernel, and prepare the calls of all such kernels."""

from collections import Counter, defaultdict
from collections.abc import Sequence, Set

from onnx_fx.engine.language import builder, graph, indices
from onnx_fx.engine.language.graph import Block, Formula, Library, Node, Operand, Shape, Value
from onnx_fx.engine.language.scalars import F32, Expr, Size
from onnx_fx.engine.passes.vectorising import Machine
from onnx_fx.library.kernels import Kernel

# In multiplications. A program with less work in all is faster, and sooner built, as nests alone.
MIN_TOTAL_WORK, MIN_WORK = 2**21, 2**13
# A nest packs a weight once for all the products that read it, where the kernel stages it for each.
# That wins from so many products on, while the weight stays in a core's cache.
MIN_REUSES, MAX_REUSED_WEIGHTS = 4, 2**18
MIN_REPEATED_WORK = 2**20


class _Product:
    """A reduction as `a @ b`, on the axes `[*batch, *rows, *columns, depth]`."""

    def __init__(self, formula: Formula) -> None:
        *axes, self._depth = formula.axes
        a, b = formula.expr.args
        self.a, self.b = (b, a) if axes and axes[-1] in a.symbols else (a, b)
        self._columns = self._last_of(axes, self.b, self.a)
        self._rows = self._last_of(axes, self.a, self.b)
        self._batch, self.depth = axes, formula.shape[-1]
        groups = self._batch, self._rows, self._columns
        self.blocked = tuple(indices.product(map(indices.extent, group)) for group in groups)

    @staticmethod
    def _last_of(axes: list[Expr], own: Expr, other: Expr) -> list[Expr]:
        taken: list[Expr] = []
        while axes and axes[-1] in own.symbols and axes[-1] not in other.symbols:
            taken.insert(0, axes.pop())
        return taken

    @staticmethod
    def _stacked(factor: Expr, *groups: list[Expr]) -> Formula:
        shapes = [list(map(indices.extent, group)) for group in groups]

        def element(*index: Size) -> Expr:
            places = [i for at, shape in zip(index, shapes) for i in indices.unravel(at, shape)]
            return indices.substitute(factor, dict(zip(sum(groups, []), places)))

        return Formula.of(list(map(indices.product, shapes)), element)

    def has_weight(self, frozen: Set[Value]) -> bool:
        """Whether `b` is one matrix that never changes."""
        own = {*self._columns, self._depth}
        is_fixed = self.b.symbols <= own and all(isinstance(indices.extent(x), int) for x in own)
        return is_fixed and not self._batch and set() < {x.data for x in self.b.loads} <= frozen

    def as_packed_call(self, node: Node, machine: Machine) -> Library:
        """The copy that lays out its second operand is frozen too."""
        lanes, columns = machine.vector_bytes // 4, indices.typical(self.blocked[2])
        width = lanes * (2 if lanes == 8 else 4)  # `PANEL` in library/tiles.h
        b = self._stacked(self.b, [self._depth], self._columns)
        panels = Formula.of(
            [-(-columns // width), self.depth, width],
            lambda panel, k, lane: b.at([k, indices.minimum(panel * width + lane, columns - 1)]),
        )
        return Library(
            formulas=[self._stacked(self.a, self._rows, [self._depth]), panels],
            outputs=node.outputs,
            places=node.places,
            kernel=Kernel.of("panels", WIDTH=width),
            layouts=(Operand(F32, 1), Operand(F32, 3)),
            options=(columns,),
            blocked=self.blocked,
        )

    def as_call(self, node: Node) -> Library:
        return Library(
            formulas=[
                self._stacked(self.a, self._batch, self._rows, [self._depth]),
                self._stacked(self.b, self._batch, [self._depth], self._columns),
            ],
            outputs=node.outputs,
            places=node.places,
            kernel=Kernel("products"),
            layouts=(Operand(F32, 1), Operand(F32)),
            blocked=self.blocked,
        )


def _is_product(node: Node) -> bool:
    if not isinstance(node, graph.Reduce) or node.formula.expr.op != "product":
        return False
    return node.formula.expr.dtype == F32 and indices.is_at_most(1, node.formula.shape[-1])


def _work(node: Node) -> int:
    """A size that varies may become much larger than it is now."""
    least = indices.TYPICAL_SIZE
    sizes = [
        n if isinstance(n, int) else max(indices.typical(n), least) for n in node.formula.shape
    ]
    return graph.typical_count(sizes)


def _gains(node: Node, product: _Product, runs: int, reads: Counter[Value]) -> bool:
    _, rows, columns = map(indices.typical, product.blocked)
    if columns < 4 or _work(node) < (MIN_WORK if runs == 1 else MIN_REPEATED_WORK):
        return False
    is_reused = all(reads[load.data] >= MIN_REUSES for load in product.b.loads)
    weights = columns * indices.typical(product.depth)
    return not (is_reused and rows <= 48 and weights <= MAX_REUSED_WEIGHTS)


def choose_products(block: Block, in_loops: bool, machine: Machine, frozen: Set[Value]) -> None:
    """Replace the reductions that the library does better. Those in loops wait for batching."""
    runs = dict(graph.runs_in(block))
    products = [node for node in runs if _is_product(node)]
    has_library = any(isinstance(node, Library) for node in runs)
    if not has_library and sum(_work(node) for node in products) < MIN_TOTAL_WORK:
        return
    made = {value: n for node, n in runs.items() for value in node.outputs}
    loops = {node: n for node, n in runs.items() if isinstance(node, graph.Loop)}
    made |= {x: n * loop.typical_trips for loop, n in loops.items() for x in loop.state}
    reads: Counter[Value] = Counter()
    for node in products:
        for load in node.formula.expr.loads:
            share = graph.typical_count(
                [indices.extent(x) for x in node.formula.axes if x in load.symbols]
            )
            whole = max(graph.typical_count(load.data.shape), share, 1)
            reads[load.data] += runs[node] * share / whole / made.get(load.data, 1)  # type: ignore[assignment]
    calls = {}
    for node in products:
        if (in_loops or runs[node] == 1) and _gains(
            node, x := _Product(node.formula), runs[node], reads
        ):
            call = x.as_packed_call(node, machine) if x.has_weight(frozen) else x.as_call(node)
            calls[node] = node.outputs[0].node = call
    for inner in [block, *(inner for node in runs for inner in node.blocks)]:
        inner.nodes = [calls.get(node, node) for node in inner.nodes]


def strided(formula: Formula) -> tuple[Size, Shape] | None:
    """The offset and the strides with which the formula reads one value, if that is all it does."""
    if formula.expr.op != "load":
        return None
    found = indices.strides_of(graph.address_of(formula.expr), graph.index_of(formula.shape))
    if found is None:
        return None
    # Kernels ask whether a stride is 1, and any is right for an axis of one element.
    pairs = zip(found[1], formula.shape)
    return found[0], tuple(1 if size == 1 else stride for stride, size in pairs)


def _lies_as(formula: Formula, layout: Operand) -> bool:
    if (found := strided(formula)) is None:
        return False
    source, first = formula.expr.data, len(formula.shape) - layout.dense_axes
    wanted = zip(
        found[1][first:], indices.contiguous_strides(formula.shape[first:]), formula.shape[first:]
    )
    is_dense = all(size == 1 or stride == dense for stride, dense, size in wanted)
    return is_dense and (source.storage or source.dtype) == layout.storage


def _copied(formula: Formula, layout: Operand, made: dict[object, Value], node: Node) -> Formula:
    """The same elements, read from a copy. It leaves out the outer axes along which they repeat."""
    outer = len(formula.shape) - max(layout.dense_axes, 1)
    pairs = enumerate(zip(graph.index_of(formula.shape), formula.shape))
    shape = tuple(1 if i < outer and at not in formula.expr.symbols else n for i, (at, n) in pairs)
    if (key := (shape, formula.expr, layout.storage)) not in made:
        storage = None if layout.storage == formula.expr.dtype else layout.storage
        made[key] = Value(shape, formula.expr.dtype, is_copy=True, storage=storage)
        builder.add(
            graph.Map(
                formulas=[Formula(shape, formula.expr)], outputs=[made[key]], places=node.places
            )
        )
    return Formula.of(formula.shape, lambda *index: made[key].at(index))


def lay_out_operands(block: Block) -> None:
    """Compute each operand that does not lie in memory as its kernel wants it."""
    nodes, block.nodes = block.nodes, []
    made: dict[object, Value] = {}
    with builder.writing(block):
        for node in nodes:
            for inner in node.blocks:
                lay_out_operands(inner)
            if isinstance(node, Library):
                pairs = zip(node.formulas, node.layouts)
                node.formulas = [
                    f if _lies_as(f, x) else _copied(f, x, made, node) for f, x in pairs
                ]
            block.nodes.append(node)


def _in_groups(index: Sequence[Size], blocked: Shape, shape: Shape) -> list[Size]:
    """An index into one shape as one into another. Axes are divided only inside their group."""
    found: list[Size] = []
    for group, (at, size) in enumerate(zip(index, blocked)):
        ends = range(len(found), len(shape) + 1)
        end = next((i for i in ends if indices.product(shape[len(found) : i]) == size), None)
        if end is None:
            rest = indices.linear(index[group:], indices.contiguous_strides(blocked[group:]))
            return found + indices.unravel(rest, shape[len(found) :])
        found += indices.unravel(at, shape[len(found) : end])
    return found + [0] * (len(shape) - len(found))


def _epilogue(call: Library, reader: Node, sums: Value) -> Formula | None:
    """The reader's formula on the kernel's blocks, if it takes each sum at its own position and
    stays in vectors along the columns.
    """
    value, formula = call.outputs[0], reader.formula
    own = [load for load in formula.expr.loads if load.data is value]
    if reader.outputs[0].outermost or not all(Formula(formula.shape, x).reshaped for x in own):
        return None
    index = graph.index_of(sums.shape)
    expr = formula.at(_in_groups(index, sums.shape, formula.shape))
    expr = indices.transform(expr, lambda x: sums.at(index) if x.data is value else None)
    if isinstance(column := index[-1], Expr):
        strides = [indices.stride_of(graph.address_of(load), column) for load in expr.loads]
        if any(stride not in (0, 1) for stride in strides):
            return None
    return Formula(sums.shape, expr)


def add_epilogues(block: Block) -> None:
    """Have each kernel compute the map that alone reads its result, and run in its place."""
    readers: dict[Value, set[Node | Block]] = defaultdict(set)
    nodes = list(graph.nodes_in(block))
    for node in nodes:
        for value in [*node.operands, *(x.data for f in node.formulas for x in f.expr.loads)]:
            readers[value].add(node)
        for inner in node.blocks:
            for value in inner.results:
                readers[value].add(inner)
    for inner in [block, *(inner for node in nodes for inner in node.blocks)]:
        maps = {node for node in inner.nodes if isinstance(node, graph.Map)}
        moved: dict[Node, Library] = {}
        for call in reversed(inner.nodes):
            if not isinstance(call, Library) or call.blocked is None:
                continue
            call.sums = sums = Value(call.blocked, call.outputs[0].dtype)
            reader, *others = readers[call.outputs[0]] or [None]
            is_alone = (
                isinstance(reader, Node) and reader in maps and reader not in moved and not others
            )
            if is_alone and (formula := _epilogue(call, reader, sums)):  # type: ignore[arg-type]
                moved[reader], call.outputs = call, reader.outputs  # type: ignore[index, union-attr]
                call.places = tuple(dict.fromkeys(call.places + reader.places))  # type: ignore[union-attr]
                call.formulas.append(formula)
            else:
                call.formulas.append(sums.whole())
        gone = {*moved.values()}
        inner.nodes = [moved.get(node, node) for node in inner.nodes if node not in gone]
