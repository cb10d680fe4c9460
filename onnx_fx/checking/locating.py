"""Find the first node whose result differs from onnxruntime's.

Both sides run a copy of the graph in which every value is an output. If the first node to differ
holds bodies, each becomes such a model in turn, and runs trip by trip on onnxruntime's values.
"""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from onnx_fx.checking.comparing import Tolerance, compare, outputs_of
from onnx_fx.checking.exact_reference import exact_form
from onnx_fx.checking.reference import Reference
from onnx_fx.common import graphs
from onnx_fx.common.identifiers import Identifiers
from onnx_fx.errors import Error
from onnx_fx.frontend.loading import load
from onnx_fx.frontend.read import Source, read
from onnx_fx.frontend.read.maps import restore_map
from onnx_fx.runtime.module import OnnxModule

# For all loops together.
_MAX_TRIPS = 2000

Known = dict[ir.Value, Any]


class Culprit(NamedTuple):
    place: str
    # Whether it matches on onnxruntime's own operands, and so only magnifies earlier differences.
    magnifies: bool = False


def _read_from_outside(nodes: list[ir.Node]) -> list[ir.Value]:
    bodies = [
        g for node in nodes for _, body in graphs.bodies(node) for g in graphs.all_graphs(body)
    ]
    inside, made = set(bodies), {value for node in nodes for value in node.outputs}
    read = [value for node in itertools.chain(nodes, *bodies) for value in node.inputs if value]
    return [v for v in dict.fromkeys(read) if v.graph not in inside and v not in made]


def _value_of(value: ir.Value | None, known: Known) -> Any:
    return known[value] if value in known else graphs.constant(value)


class _Watched:
    """Nodes as a model of their own, whose outputs are all the values that are used."""

    def __init__(self, nodes: list[ir.Node], model: ir.Model) -> None:
        self.inputs: list[ir.Value] = []
        self.outputs = [value for node in nodes for value in node.outputs if graphs.is_used(value)]
        proto = onnx.GraphProto(name="watched", node=map(ir.serde.serialize_node, nodes))
        proto.output.extend(onnx.ValueInfoProto(name=value.name) for value in self.outputs)
        for value in _read_from_outside(nodes):
            if value.const_value is None:
                self.inputs.append(value)
                proto.input.append(ir.serde.serialize_value(value))
                restore_map(proto.input[-1].type)
            else:
                proto.initializer.append(ir.serde.serialize_tensor(value.const_value))
                proto.initializer[-1].name = value.name or ""
        imports = [onnx.helper.make_opsetid(*pair) for pair in model.opset_imports.items()]
        whole = onnx.ModelProto(graph=proto, opset_import=imports)
        whole.ir_version = max(model.ir_version, 4)  # before which weights had to be inputs
        exact = exact_form(whole)
        self.reference = Reference(exact.model if exact else whole, optimise=False)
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
        self._watched = cache(lambda graph: _Watched(list(graph), model))
        self._model, self._tolerance = model, tolerance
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

    def _differing(self, watched: _Watched) -> ir.Node | None:
        feeds = {value.name or "": self._known[value] for value in watched.inputs}
        self._known.update(zip(watched.outputs, watched.reference.run(feeds)))
        for value, ours in zip(watched.outputs, outputs_of(watched.module, feeds)):
            if compare(ours, self._known[value], self._tolerance).problem:
                return value.producer()
        return None

    def in_graph(self, graph: ir.Graph, inputs: list[Any]) -> Culprit | None:
        self._known.update(zip(graph.inputs, inputs))
        node = self._differing(self._watched(graph)) if len(graph) else None
        if node is None:
            return None
        # Not every node or body can stand alone, and then no more is known.
        with suppress(Error):
            if self._differing(_Watched([node], self._model)) is None:
                return Culprit(graphs.place(node), magnifies=True)
            if inner := self._in_bodies(node):
                return inner
        return Culprit(graphs.place(node))

    def _in_bodies(self, node: ir.Node) -> Culprit | None:
        if node.domain or node.op_type not in graphs.CONTROL_FLOW:
            return None
        for body, inputs in _calls(node, self._known):
            self._trips += 1
            if self._trips > _MAX_TRIPS:
                break
            if culprit := self.in_graph(body, inputs):
                return culprit
        return None


def first_difference(source: Source, inputs: list[Any], tolerance: Tolerance) -> Culprit | None:
    """None if no value of the copy differs, or if the copy cannot run."""
    model = read(source, None)[1]
    try:
        return _Search(model, tolerance).in_graph(model.graph, inputs)
    except Error:
        return None
