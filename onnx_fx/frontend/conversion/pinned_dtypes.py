"""Find the floats that keep the file's dtype after `.half()` or `.double()`.

Exporters compute sizes, counters and positions in floats, and in bfloat16 257 is 256. So what turns
floats into an integer, a truth value, a size or an angle is pinned, and so is all that leads up to
it, as far back as it is free of weights and of the inputs' real numbers. The converter casts where
a value and its reader differ, so any choice made here gives a graph whose dtypes fit.

In a float16 file, the squares and sums that `rewrite/float16.py` marks are pinned too, and so is
the arithmetic after them, up to the next product. That lets `.half()` narrow the weights safely.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnx_fx.common import dtypes, graphs
from onnx_fx.frontend.rewrite.editing import loops
from onnx_fx.ops.registry import is_fixed, is_standard

# Where a value is read: an input of a node, or an output of a graph.
Edge = tuple[ir.Node | ir.Graph, int]

_SIZE_READERS = ("SequenceLength", "Shape", "Size")
# What the rewrites write in place of operators on sequences.
_MOVING = ("Chunk", "PadRows", "SequenceCopy", "SequenceExtend", "SequenceInsertInPlace")
_PRODUCTS = ("Attention", "Conv", "ConvTranspose", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN")
_WHOLE = ("Ceil", "Floor", "Round")
# Where a size may meet a real number, as in `floor(width * ratio)` or `step < limit`.
_ARITHMETIC = (
    *_WHOLE,
    *("Add", "Cast", "Clip", "Concat", "Div", "Equal", "Gather", "Greater", "GreaterOrEqual"),
    *("Identity", "Less", "LessOrEqual", "Max", "Min", "Mul", "Reshape", "Squeeze", "Sub"),
    "Unsqueeze",
)


class _Slot(NamedTuple):
    """Values of a loop or a branch that have one dtype, and the edges that fill them."""

    values: list[ir.Value]
    edges: list[Edge]


def is_float(value: ir.Value | None) -> bool:
    """Whether the value is a tensor of floats, or a sequence of such."""
    return _is_typed(value) and value is not None and value.dtype in dtypes.FLOATS


def _is_typed(value: ir.Value | None) -> bool:
    """Whether the value is a tensor, or a sequence of them, of a known type."""
    kind = None if value is None else value.type
    kind = kind.elem_type if isinstance(kind, ir.SequenceType) else kind
    return isinstance(kind, ir.TensorType) and kind.dtype != ir.DataType.UNDEFINED


def _is_half(value: ir.Value) -> bool:
    return value.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def _pin(node: ir.Node | None) -> None:
    assert node is not None
    node.meta["pinned"] = True
    for output in node.outputs:
        output.meta["pinned"] = True


def _may_hold_floats(value: ir.Value | None) -> bool:
    return value is not None and (is_float(value) or not _is_typed(value))


def _read_at(edge: Edge) -> ir.Value | None:
    reader, index = edge
    return reader.inputs[index] if isinstance(reader, ir.Node) else reader.outputs[index]


def _size_inputs(node: ir.Node) -> Iterable[int]:
    """Positions of floats that say how large the result is, or where its elements go."""
    if is_standard(node, "Range"):
        return range(len(node.inputs))
    if is_standard(node, "Resize", "Upsample") and len(node.inputs) > 1:
        return [min(2, len(node.inputs) - 1)]
    return range(2) if is_standard(node, "OneHot") else ()


def _takes_any_dtype(node: ir.Node, index: int) -> bool:
    if is_standard(node, "Range"):
        return False
    return is_standard(node, *_SIZE_READERS) or index in _size_inputs(node) or is_fixed(node, index)


def _operands(node: ir.Node) -> list[ir.Value]:
    """The floats that the results' values are computed from."""
    if is_standard(node, *_SIZE_READERS):
        return []
    inputs = node.inputs[:1] if is_standard(node, "CastLike") else node.inputs
    sizes = _size_inputs(node)
    return [v for i, v in enumerate(inputs) if v and _may_hold_floats(v) and i not in sizes]


def _slots(graph: ir.Graph) -> Iterator[_Slot]:
    for node in graphs.all_nodes(graph):
        branches = [body for _, body in graphs.bodies(node)] if is_standard(node, "If") else []
        if branches and all(len(body.outputs) == len(node.outputs) for body in branches):
            for index, output in enumerate(node.outputs):
                yield _Slot([output], [(body, index) for body in branches])
    for loop in loops(graph, "Loop", "Scan"):
        node, body, carried = loop.node, loop.body, len(loop.carried)
        first_input, first_output = (2, 1) if loop.is_loop else (0, 0)
        for index, output in enumerate(node.outputs):
            slot = _Slot([output], [(body, first_output + index)])
            if index < carried:
                slot.values.append(body.inputs[first_input + index])
                slot.edges.append((node, first_input + index))
            yield slot
        for index in range(first_input + carried, len(node.inputs)):
            yield _Slot([body.inputs[index]], [(node, index)])


def _closure(
    start: Iterable[ir.Value | None], neighbours: Callable[[ir.Value], Iterable[ir.Value | None]]
) -> set[ir.Value]:
    found: set[ir.Value] = set()
    pending = list(start)
    while pending:
        value = pending.pop()
        if value is not None and value not in found:
            found.add(value)
            pending.extend(neighbours(value))
    return found


def _is_table(node: ir.Node) -> bool:
    """Whether the node reads a buffer that is a constant in all but its key."""
    return node.meta.get("is_table", False)


def _is_plain(node: ir.Node) -> bool:
    """Whether the node computes in whichever float type it is given, and its types are known."""
    values = [*filter(None, node.inputs), *filter(graphs.is_used, node.outputs)]
    is_ours = node.domain == graphs.INTERNAL and node.op_type in _MOVING
    is_known = is_ours or _is_table(node) or is_standard(node, node.op_type)
    return is_known and not any(graphs.bodies(node)) and all(map(_is_typed, values))


class _Analysis:
    def __init__(self, graph: ir.Graph) -> None:
        self._nodes = graphs.all_nodes(graph)
        self._plain = set(filter(_is_plain, self._nodes))
        self._slot_of = {value: slot for slot in _slots(graph) for value in slot.values}
        self._next: dict[ir.Value | None, list[ir.Value]] = defaultdict(list)
        values = [value for node in self._nodes for value in node.outputs]
        values += [value for current in graphs.all_graphs(graph) for value in current.inputs]
        for value in values:
            for earlier in self._sources(value):
                self._next[earlier].append(value)
        self._smooth = self._find_smooth(graph)
        self._real = self._find_real(graph, values)
        self._counted = self._find_counted()

    def mark(self) -> None:
        for value in _closure(self._demands(), self._keep):
            # A call would round a pinned input of 16 bits, even after `.float()`.
            if value.is_graph_input() and self._is_free(value) and not _is_half(value):
                value.meta["pinned"] = True
        large = self._wide(node.outputs[0] for node in self._nodes if node.meta.get("needs_range"))
        for value in _closure(large, lambda value: self._wide(self._next[value])):
            _pin(value.producer())

    def _wide(self, values: Iterable[ir.Value]) -> Iterator[ir.Value]:
        """Those that may stay float32 when the weights are narrowed."""
        for value in values:
            node = value.producer()
            is_arithmetic = node in self._plain and not is_standard(node, *_PRODUCTS)
            if is_arithmetic and value.type == ir.TensorType(ir.DataType.FLOAT):
                yield value

    def _sources(self, value: ir.Value) -> list[ir.Value | None]:
        if value in self._slot_of:
            return [_read_at(edge) for edge in self._slot_of[value].edges]
        node = value.producer()
        return [] if node is None else [*_operands(node)]

    def _find_smooth(self, graph: ir.Graph) -> set[ir.Value]:
        """The floats that a gradient may pass through."""

        def earlier(value: ir.Value) -> Iterable[ir.Value | None]:
            is_flat = is_standard(value.producer(), *_WHOLE) or not _may_hold_floats(value)
            return [] if is_flat else self._sources(value)

        ends: list[ir.Value | None] = list(graph.outputs)
        for node in self._nodes:
            if node not in self._plain and not is_standard(node, "If", "Loop", "Scan"):
                ends += node.inputs
                ends += [value for _, body in graphs.bodies(node) for value in body.outputs]
        return _closure(ends, earlier)

    def _find_real(self, graph: ir.Graph, values: list[ir.Value]) -> set[ir.Value]:
        """The floats that depend on weights or on real inputs, or of which we cannot tell."""

        def is_origin(value: ir.Value) -> bool:
            if value in self._slot_of:
                return not all(map(is_float, [*self._slot_of[value].values, *self._sources(value)]))
            if value.graph is graph and value.is_graph_input():
                return value in self._smooth or not is_float(value)
            return value.producer() not in self._plain

        def later(value: ir.Value) -> Iterable[ir.Value]:
            results = filter(_may_hold_floats, self._next[value])
            return [result for result in results if not is_standard(result.producer(), *_WHOLE)]

        return _closure([v for v in values if _may_hold_floats(v) and is_origin(v)], later)

    def _find_counted(self) -> set[ir.Value]:
        """The floats that are arithmetic on integers, and take no part in training."""

        def later(value: ir.Value) -> Iterable[ir.Value]:
            return [
                result
                for result in filter(is_float, self._next[value])
                if self._is_free(result) or self._is_inert_arithmetic(result.producer())
            ]

        casts = [node for node in self._plain if is_standard(node, "Cast", "CastLike")]
        start = [n.outputs[0] for n in casts if n.inputs[0] and not is_float(n.inputs[0])]
        start += filter(self._is_free, self._slot_of)
        return _closure([value for value in start if is_float(value)], later)

    def _is_free(self, value: ir.Value) -> bool:
        return value not in self._real

    def _is_inert_arithmetic(self, node: ir.Node | None) -> bool:
        if node is None or node not in self._plain or node.op_type not in _ARITHMETIC:
            return False
        floats = [value for value in node.outputs if is_float(value)]
        return node.op_type in _WHOLE or self._smooth.isdisjoint(floats)

    def _take(self, node: ir.Node | None) -> list[ir.Value]:
        """Pin the node if it may be. Returns the operands that should then be pinned too."""
        if node is None or node not in self._plain or is_pinned(node):
            return []
        operands = _operands(node)
        is_sized = self._is_inert_arithmetic(node) and not self._counted.isdisjoint(operands)
        if not is_sized and not all(map(self._is_free, operands)):
            return []
        _pin(node)
        return operands

    def _demands(self) -> Iterator[ir.Value | None]:
        for node in self._nodes:
            yield from filter(is_float, (graphs.input_at(node, i) for i in _size_inputs(node)))
            decides = any(graphs.is_used(v) and not is_float(v) for v in node.outputs)
            if (decides and _operands(node)) or node.op_type in ("Cos", "Range", "Sin"):
                yield from self._take(node)

    def _keep(self, value: ir.Value) -> Iterable[ir.Value | None]:
        if value not in self._slot_of:
            return self._take(value.producer())
        if not self._is_free(value):
            return []
        slot = self._slot_of[value]
        value.meta["pinned"] = True
        for reader, index in slot.edges:
            reader.meta.setdefault("exact_edges", set()).add(index)
        return [*slot.values, *self._sources(value)]


def mark_pinned(graph: ir.Graph) -> set[str]:
    """Mark the pinned nodes and values, and return the keys of the buffers among them."""
    _Analysis(graph).mark()
    reads = {n: n.attributes["path"].as_string() for n in graphs.all_nodes(graph) if _is_table(n)}
    keys = {key for node, key in reads.items() if is_pinned(node)}
    for node, key in reads.items():
        if key in keys:
            node.outputs[0].meta["pinned"] = True
    return keys


def is_pinned(marked: ir.Node | ir.Value) -> bool:
    return marked.meta.get("pinned", False)


def reads_pinned(reader: ir.Node | ir.Graph, index: int) -> bool | None:
    """Whether the edge wants the file's dtype. None if it takes any."""
    if index in reader.meta.get("exact_edges", ()):
        return True
    if isinstance(reader, ir.Graph):
        return False
    return None if _takes_any_dtype(reader, index) else is_pinned(reader)
