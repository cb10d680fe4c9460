"""Tools for passes that add nodes and change a Loop's signature."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_fx.common import graphs
from onnx_fx.ops.registry import is_standard

# The opset of the standard nodes that passes add. Each node carries its own.
_OPSET = 18


class Writer:
    """Adds nodes before `anchor`, or at the end of `graph`, on behalf of the node `origin`."""

    def __init__(self, graph: ir.Graph, anchor: ir.Node | None, origin: ir.Node) -> None:
        self._graph, self._anchor, self._origin = graph, anchor, origin
        self.written: list[ir.Node] = []

    @classmethod
    def before(cls, node: ir.Node) -> "Writer":
        assert node.graph is not None
        return cls(node.graph, node, node)

    @classmethod
    def after(cls, node: ir.Node, origin: ir.Node | None = None) -> "Writer":
        graph = node.graph
        assert graph is not None
        # A node that nothing reads, to write before. It goes with the other dead nodes.
        marker = ir.node("Identity", [None], version=_OPSET)
        graph.insert_after(node, marker)
        return cls(graph, marker, origin or node)

    def node(
        self, op_type: str, inputs: Sequence[ir.Value | None], outputs: int = 1, **attributes: Any
    ) -> ir.Node:
        """`op_type` may be `onnx_fx::Name`, for an internal operator."""
        domain, _, op_type = op_type.rpartition("::")
        version = 1 if domain else _OPSET
        node = ir.node(
            op_type, inputs, attributes, domain=domain, num_outputs=outputs, version=version
        )
        node.meta["place"] = graphs.place(self._origin)
        self.written.append(node)
        if self._anchor is None:
            self._graph.append(node)
        else:
            self._graph.insert_before(self._anchor, node)
        return node

    def value(
        self, op_type: str, inputs: Sequence[ir.Value | None], holds: Any, **attributes: Any
    ) -> ir.Value:
        """The output of a new node. `holds` is a DataType or a whole ONNX type."""
        (value,) = self.node(op_type, inputs, **attributes).outputs
        value.type = ir.TensorType(holds) if isinstance(holds, ir.DataType) else holds
        return value

    def constant(self, data: Any, dtype: ir.DataType = ir.DataType.INT64) -> ir.Value:
        tensor = ir.tensor(np.array(data, dtype.numpy()))
        name = f"constant_{len(self._graph.initializers)}"
        while name in self._graph.initializers:
            name += "_"
        value = ir.val(name, dtype, ir.Shape(np.shape(data)), const_value=tensor)
        self._graph.register_initializer(value)
        return value


def replace(old: ir.Value, new: ir.Value) -> None:
    """Read `new` wherever `old` was read. The main graph's outputs keep their names."""
    graph = old.graph
    if old.is_graph_output() and graph is not None:
        node = ir.node("Identity", [new], version=_OPSET)
        graph.append(node)
        (alias,) = node.outputs
        alias.name, alias.type, alias.shape = old.name, old.type, old.shape
        alias.meta.update(old.meta)
        graph.outputs[:] = [alias if value is old else value for value in graph.outputs]
    old.replace_all_uses_with(new)


def replace_node(
    node: ir.Node, internal: str, inputs: Sequence[ir.Value | None], **attributes: Any
) -> None:
    """Have an internal operator compute the node's one output."""
    (old,) = node.outputs
    new = Writer.before(node).value(
        f"{graphs.INTERNAL}::{internal}", inputs, old.type, **attributes
    )
    new.name, new.shape = old.name, old.shape
    replace(old, new)


def source(value: ir.Value) -> ir.Value:
    """The value behind any Identity nodes."""
    while is_standard(node := value.producer(), "Identity") and node and node.inputs[0]:
        value = node.inputs[0]
    return value


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = None if value is None else source(value).producer()
    return node if is_standard(node, *op_types) else None


def scalar(value: ir.Value | None) -> Any:
    """The number in a constant of one element, or None."""
    stored = None if value is None else source(value).const_value
    return stored.numpy().item() if stored is not None and stored.size == 1 else None


def readers(value: ir.Value) -> list[ir.Node | None]:
    """The nodes that read a value, through Identity nodes. None stands for a graph's output."""
    found: list[ir.Node | None] = []
    pending = [value]
    for current in pending:
        if current.is_graph_output() and current.graph is not None:
            found.extend(None for output in current.graph.outputs if output is current)
        for node, _ in current.uses():
            if is_standard(node, "Identity"):
                pending.append(node.outputs[0])
            else:
                found.append(node)
    return found


def upstream(
    values: Sequence[ir.Value | None], within: Callable[[ir.Value], bool]
) -> set[ir.Value]:
    """These values and all that they come from, not looking behind those outside `within`."""
    found: set[ir.Value] = set()
    seen: set[ir.Node] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value is None or value in found:
            continue
        found.add(value)
        node = value.producer()
        if node is not None and node not in seen and within(value):
            seen.add(node)
            pending.extend(node.inputs)
            pending.extend(output for _, body in graphs.bodies(node) for output in body.outputs)
    return found


@dataclass
class Carried:
    """One carried value of a Loop or Scan, in its four places."""

    initial: ir.Value | None
    before: ir.Value
    after: ir.Value
    final: ir.Value


class LoopEditor:
    """A Loop or a Scan, seen as its carried values."""

    def __init__(self, node: ir.Node) -> None:
        self.node = node
        self.body = node.attributes["body"].as_graph()
        self.is_loop = node.op_type == "Loop"
        # Where the carried values start among the inputs, and among the body's outputs.
        self._first_input, self._first_output = (2, 1) if self.is_loop else (0, 0)
        self._scanned = node.attributes.get_int("num_scan_inputs", 0)

    def is_well_formed(self) -> bool:
        inputs, outputs = max(len(self.node.inputs), self._first_input), len(self.node.outputs)
        carried = inputs - self._first_input - self._scanned
        return (
            len(self.body.inputs) == inputs
            and 0 <= carried <= outputs == len(self.body.outputs) - self._first_output
        )

    @property
    def carried(self) -> list[Carried]:
        initial = self.node.inputs[self._first_input : len(self.node.inputs) - self._scanned]
        before = self.body.inputs[self._first_input :]
        after = self.body.outputs[self._first_output :]
        return [Carried(*places) for places in zip(initial, before, after, self.node.outputs)]

    def at_start(self) -> Writer:
        return Writer(self.body, self.body[0] if len(self.body) else None, self.node)

    def is_inside(self, value: ir.Value) -> bool:
        return value.graph is self.body

    def returnable(self, value: ir.Value) -> ir.Value:
        """The value as one of the body's own, which its outputs must be."""
        if self.is_inside(value):
            return value
        alias = Writer(self.body, None, self.node).value("Identity", [value], value.type)
        alias.shape = value.shape
        return alias

    def collect(self, row: ir.Value, holds: Any) -> ir.Value:
        """Add an output that collects `row`: a sequence, if `holds` is a sequence type."""
        self.body.outputs.append(self.returnable(row))
        self.node.resize_outputs(len(self.node.outputs) + 1)
        self.node.outputs[-1].type = holds
        return self.node.outputs[-1]

    def remove(self, carried: set[int], collected: set[int]) -> None:
        """Remove carried and collected outputs by position. Nothing else may need them."""
        node, body, gone = self.node, self.body, carried | collected
        inputs = [v for i, v in enumerate(node.inputs, -self._first_input) if i not in carried]
        body.outputs[:] = [
            v for i, v in enumerate(body.outputs, -self._first_output) if i not in gone
        ]
        graphs.drop_dead_nodes(body)
        body.inputs[:] = [
            v for i, v in enumerate(body.inputs, -self._first_input) if i not in carried
        ]
        kept = [value for i, value in enumerate(node.outputs) if i not in gone]
        graph = node.graph
        assert graph is not None
        self.node = ir.Node(
            "",
            node.op_type,
            inputs,
            [*node.attributes.values()],
            num_outputs=len(kept),
            version=node.version,
            name=node.name,
        )
        self.node.meta.update(node.meta)
        graph.insert_after(node, self.node)
        for old, new in zip(kept, self.node.outputs):
            new.name, new.type, new.shape = old.name, old.type, old.shape
            new.meta.update(old.meta)
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        graph.remove(node, safe=True)


def loops(graph: ir.Graph, *op_types: str) -> Iterator[LoopEditor]:
    """The loops of a graph and its bodies, inner ones first."""
    for node in reversed(graphs.all_nodes(graph)):
        is_old_scan = node.op_type == "Scan" and node.version == 8
        if is_standard(node, *op_types) and node.graph is not None and not is_old_scan:
            editor = LoopEditor(node)
            if editor.is_well_formed():
                yield editor
