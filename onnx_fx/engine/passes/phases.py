"""Order a program's outermost nodes into phases: kernels, and large products between them.

One block of a GPU runs all of a kernel for its rows. So what needs all rows, or all blocks, must
wait for the next launch.
"""

from typing import Any, NamedTuple

from onnx_fx.engine.language import builder, graph, indices, scalars
from onnx_fx.engine.language.graph import Block, Node, Program, Value
from onnx_fx.engine.language.scalars import Expr, Size

# One block takes as long for this many multiplications as cuBLAS and a further launch do.
MIN_PRODUCT_WORK = 2**21
# A node of this many points, outside loops, repays a launch in which it has all blocks.
MIN_SPREAD_POINTS = 2**17
# A loop whose step has this many points must not lose its rows to a sum that follows it.
MIN_APART_POINTS = 2**13


class Operand(NamedTuple):
    """A factor of a product as a strided view, with its batch, its own axes, and the terms."""

    source: Value
    shape: list[Size]
    strides: list[Size]
    offset: Size


class Product(NamedTuple):
    left: Operand
    right: Operand
    sizes: tuple[Size, Size, Size, Size]  # of the batch, the rows, the columns and the terms
    shape: list[Size]  # of the result, as those three axes are made up
    order: list[int]  # the permutation that gives the node's own axes


def _points(node: Node) -> int:
    return sum(graph.typical_count(formula.shape) for formula in node.formulas)


def _operand(factor: Expr, axes: list[Expr], program: Program) -> Operand:
    """What is not a strided view of a tensor gets a copy, in the current block."""
    shape, source = list(map(indices.extent, axes)), factor.data
    if factor.loads == (factor,) and dict(program.inputs).get(source, source.dtype) == source.dtype:
        at = list(map(scalars.as_size, factor.args))
        address = indices.linear(at, indices.contiguous_strides(source.shape))
        strides: list[Any] = [indices.stride_of(address, axis) for axis in axes]
        offset = scalars.as_size(indices.substitute(address, dict.fromkeys(axes, 0)))
        is_known = None not in strides and scalars.symbols_of(offset, *strides) <= {
            *program.numbers
        }
        if is_known and all(indices.is_at_most(0, stride) for stride in strides):
            source.is_copy = True
            return Operand(source, shape, strides, offset)
    formula = graph.Formula.of(shape, lambda *at: indices.substitute(factor, dict(zip(axes, at))))
    copy = Value(formula.shape, factor.dtype, is_copy=True)
    builder.add(graph.Map(formulas=[formula], outputs=[copy]))
    return Operand(copy, shape, indices.contiguous_strides(shape), 0)


def _as_product(node: Node, program: Program) -> Product | None:
    is_product = isinstance(node, graph.Reduce) and node.formula.expr.op == "product"
    if not is_product or _points(node) < MIN_PRODUCT_WORK or node.formula.shape[-1] == 1:
        return None
    if not scalars.symbols_of(*node.formula.shape) <= {*program.numbers}:
        return None
    (*axes, k), factors = node.formula.axes, node.formula.expr.args
    batch = [x for x in axes if all(x in factor.symbols for factor in factors)]
    owns = [[x for x in axes if x in factor.symbols and x not in batch] for factor in factors]
    if not all(owns) or len(batch) + sum(map(len, owns)) < len(axes):
        return None
    if axes.index(owns[1][0]) < axes.index(owns[0][0]):
        factors, owns = factors[::-1], owns[::-1]
    left, right = (_operand(x, [*batch, *own, k], program) for x, own in zip(factors, owns))
    sizes: Any = tuple(indices.product(map(indices.extent, part)) for part in (batch, *owns, [k]))
    made = [*batch, *owns[0], *owns[1]]
    # Only what the node reads still matters.
    reads = [x.source.at([0] * len(x.source.shape)) for x in (left, right)]
    node.formula.expr = scalars.apply("product", *reads)
    return Product(left, right, sizes, list(map(indices.extent, made)), list(map(made.index, axes)))


def find_products(program: Program) -> dict[Node, Product]:
    """The outermost nodes that a library should compute. No kernel can run them afterwards."""
    found, nodes, program.block.nodes = {}, program.block.nodes, []
    with builder.writing(program.block):
        for node in nodes:
            if product := _as_product(node, program):
                found[node] = product
            builder.add(node)
    return found


def _has_heavy_steps(node: Node) -> bool:
    inner = (x for block in node.blocks for x in graph.nodes_in(block))
    return max(map(_points, inner), default=0) >= MIN_APART_POINTS


def _numbered(block: Block, products: dict[Node, Product]) -> dict[Node, int]:
    """The earliest phase of each node. Kernels have the even numbers."""
    phases: dict[Node, int] = {}
    makers: dict[Any, Node] = {}
    after_loops: set[Node] = set()  # which follow from a heavy loop of their own phase
    checked = 0
    for node in block.nodes:
        sources = [makers[name] for name in graph.used_by(node) if name in makers]
        is_safe = node not in products and graph.is_safe(node)
        phase = max([0 if is_safe else checked, *(phases[x] + phases[x] % 2 for x in sources)])
        follows = any(x in after_loops and phases[x] == phase for x in sources)
        if node in products:
            phase += 1
        elif follows and isinstance(node, graph.Reduce | graph.Scatter):
            phase += 2
        elif follows or _has_heavy_steps(node):
            after_loops.add(node)
        if any(isinstance(x, graph.Check) for x in graph.nodes_in(Block([node]))):
            checked = phase
        phases[node] = phase
        makers.update(dict.fromkeys(graph.defined_by(node), node))
    return phases


def _copied_node(node: Node, program: Program) -> Node | None:
    """For a result that has just the elements of a value, the node that computes that."""
    source = node.formula.reshaped if isinstance(node, graph.Output) else None
    is_sized = source is not None and scalars.symbols_of(*node.formula.shape) <= {*program.numbers}
    return source.node if source and is_sized and source.dtype == node.storage else None  # type: ignore[attr-defined]


def phases_of(program: Program, products: dict[Node, Product]) -> list[list[Node]]:
    """Groups of nodes in an order in which they can run. A product is the first of its group."""
    numbers = _numbered(program.block, products)
    looping = {numbers[x] for x in numbers if x.blocks}
    homes: dict[Node, list[Node]] = {}
    groups: list[list[Node]] = []
    last, is_full = -1, True
    for node in sorted(numbers, key=numbers.__getitem__):
        if (source := _copied_node(node, program)) not in homes:
            if is_full or numbers[node] != last:
                groups.append([])
            is_view = isinstance(node, graph.Map) and builder.is_view(node.outputs[0])
            is_wide = _points(node) >= MIN_SPREAD_POINTS and numbers[node] not in looping
            last = numbers[node]
            is_full = node in products or (is_wide and (not is_view or node.outputs[0].is_copy))
        homes[node] = homes.get(source) or groups[-1]  # type: ignore[arg-type]
        homes[node].append(node)
    return groups
