"""Find the first node whose result differs from onnxruntime's.

Both sides run a copy of the graph in which every value is an output. If the first node to differ
holds bodies, each becomes such a model in turn, and runs trip by trip on onnxruntime's values.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnx_fx import graphs
from onnx_fx.checking.comparing import Tolerance, compare, outputs_of
from onnx_fx.checking.reference import Reference
from onnx_fx.errors import Error
from onnx_fx.identifiers import Identifiers
from onnx_fx.loading import load
from onnx_fx.read import Source, read
from onnx_fx.read.maps import restore_map
from onnx_fx.runtime.module import OnnxModule

# For all loops together.
_MAX_TRIPS = 2000

Known = dict[ir.Value, Any]


def _captures(graph: ir.Graph) -> list[ir.Value]:
    inside = set(graphs.all_graphs(graph))
    read = (value for node in graphs.all_nodes(graph) for value in node.inputs if value)
    return list(dict.fromkeys(value for value in read if value.graph not in inside))


def _value_of(value: ir.Value | None, known: Known) -> Any:
    return known[value] if value in known else graphs.constant(value)


class _Watched:
    """A graph as a model of its own, whose outputs are all the values that are used."""

    def __init__(self, graph: ir.Graph, model: ir.Model) -> None:
        captures = _captures(graph)
        self.inputs = [*graph.inputs, *(value for value in captures if value.const_value is None)]
        self.outputs = [v for node in graph for v in node.outputs if graphs.is_used(v)]
        proto = ir.serde.serialize_graph(graph)
        for name in ("input", "output", "value_info"):
            proto.ClearField(name)
        proto.name = "watched"
        proto.input.extend(map(ir.serde.serialize_value, self.inputs))
        proto.output.extend(onnx.ValueInfoProto(name=value.name) for value in self.outputs)
        for declared in proto.input:
            restore_map(declared.type)
        for value in captures:
            if value.const_value is not None:
                proto.initializer.append(ir.serde.serialize_tensor(value.const_value))
                proto.initializer[-1].name = value.name or ""
        imports = [onnx.helper.make_opsetid(*pair) for pair in model.opset_imports.items()]
        whole = onnx.ModelProto(graph=proto, opset_import=imports)
        whole.ir_version = max(model.ir_version, 4)  # before which weights had to be inputs
        self.reference = Reference(whole, optimise=False)
        self.module: OnnxModule = load(whole)


def _loop_trips(node: ir.Node, body: ir.Graph, known: Known) -> Iterator[list[Any]]:
    given = [_value_of(value, known) for value in node.inputs]
    count, go_on, *state = given + [None] * (2 - len(given))
    step_dims, go_on_dims = ([1] * len(value.shape or []) for value in body.inputs[:2])
    for step in range(_MAX_TRIPS if count is None else count.item()):
        if go_on is not None and not go_on.item():
            return
        yield [np.full(step_dims, step, np.int64), np.ones(go_on_dims, bool), *state]
        go_on, *state = (_value_of(value, known) for value in body.outputs[: len(state) + 1])


def _scan_trips(node: ir.Node, body: ir.Graph, known: Known) -> Iterator[list[Any]]:
    if (node.version or 9) < 9:  # which has a batch axis
        return
    given = [_value_of(value, known) for value in node.inputs]
    count = node.attributes["num_scan_inputs"].as_int()
    axes, directions = (
        node.attributes.get_ints(f"scan_input_{name}", [0] * count)
        for name in ("axes", "directions")
    )
    state, scanned = given[:-count], zip(given[-count:], axes, directions)
    for rows in zip(*(np.moveaxis(x, axis, 0)[:: -1 if back else 1] for x, axis, back in scanned)):
        yield [*state, *map(np.array, rows)]
        state = [_value_of(value, known) for value in body.outputs[: len(state)]]


def _calls(node: ir.Node, known: Known) -> Iterator[tuple[ir.Graph, list[Any]]]:
    """Each run of a body, with its inputs. The caller adds the run's values to `known`."""
    bodies = dict(graphs.bodies(node))
    if node.op_type == "If":
        taken = _value_of(node.inputs[0], known).item()
        yield bodies["then_branch" if taken else "else_branch"], []
    elif node.op_type == "SequenceMap":
        given = [_value_of(value, known) for value in node.inputs]
        for index in range(len(given[0])):
            yield bodies["body"], [x[index] if isinstance(x, list) else x for x in given]
    else:
        trips = _loop_trips if node.op_type == "Loop" else _scan_trips
        yield from ((bodies["body"], inputs) for inputs in trips(node, bodies["body"], known))


class _Search:
    def __init__(self, model: ir.Model, tolerance: Tolerance) -> None:
        self._watched = cache(lambda graph: _Watched(graph, model))
        self._tolerance = tolerance
        self._known: Known = {}
        self._trips = 0
        # A body may reuse outer names, which it cannot once it is a model. Nodes keep their place.
        values = [
            value
            for graph in graphs.all_graphs(model.graph)
            for value in [*graph.inputs, *graph.initializers.values()]
            + [output for node in graph for output in node.outputs if output.name]
        ]
        names = Identifiers(value.name or "" for value in values)
        for value in values:
            value.name = names.new(value.name)

    def in_graph(self, graph: ir.Graph, inputs: list[Any]) -> str | None:
        self._known.update(zip(graph.inputs, inputs))
        if not len(graph):
            return None
        watched = self._watched(graph)
        feeds = {value.name or "": self._known[value] for value in watched.inputs}
        self._known.update(zip(watched.outputs, watched.reference.run(feeds)))
        for value, ours in zip(watched.outputs, outputs_of(watched.module, feeds)):
            node = value.producer()
            if node and compare(ours, self._known[value], self._tolerance).problem:
                return self._in_bodies(node) or graphs.place(node)
        return None

    def _in_bodies(self, node: ir.Node) -> str | None:
        if node.domain or node.op_type not in graphs.CONTROL_FLOW:
            return None
        try:
            for body, inputs in _calls(node, self._known):
                self._trips += 1
                if self._trips > _MAX_TRIPS:
                    break
                if place := self.in_graph(body, inputs):
                    return place
        except Error:
            pass  # not every body can stand alone, and then the node that holds it is the answer
        return None


def first_difference(source: Source, inputs: list[Any], tolerance: Tolerance) -> str | None:
    """The place of the node. None if none differs alone, or if the copy cannot run."""
    model = read(source, None)[1]
    try:
        return _Search(model, tolerance).in_graph(model.graph, inputs)
    except Error:
        return None
