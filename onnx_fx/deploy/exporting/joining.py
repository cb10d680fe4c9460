"""Put the graphs of the unedited models back where the trace left them out."""

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common

from onnx_fx.common import graphs
from onnx_fx.deploy.exporting.opaque_values import is_opaque
from onnx_fx.deploy.exporting.piece import Piece
from onnx_fx.deploy.exporting.tracing import Trace
from onnx_fx.errors import UnsupportedError


def _forget_shapes(graph: ir.Graph, keep_numbers: bool) -> None:
    """Runtimes plan memory by these notes, which were true only of the sizes that were seen."""
    for body in graphs.all_graphs(graph):
        for node in body:
            for value in node.outputs:
                value.shape = value.shape if value.is_graph_output() else None
        for value in [*body.inputs, *body.outputs] if body is not graph else []:
            if value.shape is not None and not value.is_initializer():
                kept = [n if keep_numbers and isinstance(n, int) else None for n in value.shape]
                value.shape = ir.Shape(kept)


class Joiner:
    """`entering` has the graph's value for each thing that enters the piece."""

    def __init__(self, piece: Piece, trace: Trace) -> None:
        self._piece, self._trace, self._graph = piece, trace, trace.model.graph
        self._leaving = list(self._graph.outputs)
        traced = iter(self._graph.inputs)
        self.entering = [
            next(traced) if item.stand_in is None else ir.Value() for item in piece.entering
        ]
        self._wholes = {id(x.stand_in): value for x, value in zip(piece.entering, self.entering)}
        self._weights: dict[int, ir.Value] = {}

    def value(self, source: Any) -> ir.Value | None:
        """The value that leaves the piece, unless it is a list or absent."""
        if is_opaque(source):
            return self._wholes[id(source)]
        return self._leaving[source] if isinstance(source, int) else None

    def _add(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        self._graph.append(node := ir.node(op_type, inputs, attributes))
        return node.outputs[0]

    def _argument(self, source: Any, port: ir.Value) -> ir.Value:
        value, kind = self.value(source), port.type
        if value is not None and is_opaque(source):
            if value.type is None and value in self.entering[: len(self._piece.positions)]:
                value.type, value.shape = kind, port.shape
            if isinstance(value.type, ir.OptionalType):
                return value
        present = kind.elem_type if isinstance(kind, ir.OptionalType) else kind
        if source is None:
            return self._add("Optional", type=ir.TypeAndShape(present, None))
        if value is None and source:
            value = self._add("SequenceConstruct", *map(self.value, source))
        elif value is None:
            value = self._add("SequenceEmpty", dtype=port.dtype)
        return value if present is kind else self._add("Optional", value)

    def _splice(self, original: ir.Graph, sources: list[Any], results: Iterator[ir.Value]) -> None:
        graph = original.clone()
        outputs = [ir.node("Identity", [value]) for value in graph.outputs]
        graph.outputs.clear()
        for port, source in zip(graph.inputs, sources):
            port.replace_all_uses_with(self._argument(source, port))
        for weight in list(graph.initializers.values()):
            del graph.initializers[weight.name or ""]
            shared = self._weights.setdefault(id(weight.const_value), weight)
            if shared is not weight:  # the model is called more than once
                weight.replace_all_uses_with(shared)
                continue
            while weight.name in self._graph.initializers:
                weight.name = f"{weight.name}_2"
            self._graph.register_initializer(weight)
        nodes = list(graph)
        graph.remove(nodes)
        for node in nodes:
            for value in node.outputs:
                value.shape = None
        self._graph.extend(nodes)
        for node, declared, result in zip(outputs, original.outputs, results):
            if result.type is None:
                result.type, result.shape = declared.type, declared.shape
            # Identity does not take maps, so the node only served to follow the value.
            (made,) = node.inputs
            node.resize_inputs(0)
            assert made is not None
            made.type = made.type or result.type
            result.replace_all_uses_with(made)
            self._wholes = {key: made if v is result else v for key, v in self._wholes.items()}
            self._shapes[made] = result.shape

    def _output(self, source: Any, name: str) -> ir.Value:
        value = self.value(source)
        assert value is not None
        shape = self._shapes.get(value)
        if value.producer() is None or value.is_graph_output():
            kind, value = value.type, self._add("Identity", value)
            value.type = kind
        value.name, value.shape = name, shape
        return value

    def join(self, originals: list[ir.Model], inputs: list[str], outputs: list[str]) -> ir.Model:
        """`originals` has the model of each call."""
        model, graph, count = self._trace.model, self._graph, len(self._piece.positions)
        self._shapes = {value: value.shape for value in [*self._leaving, *self.entering]}
        graph.outputs.clear()
        _forget_shapes(graph, keep_numbers=True)
        graph.inputs.clear()
        results = iter(self.entering[count:])
        for original, sources in zip(originals, self._trace.arguments):
            self._splice(original.graph, sources, results)
            model.ir_version = max(model.ir_version, original.ir_version)
            model.opset_imports.update(original.opset_imports)
            model.metadata_props.update(original.metadata_props)
        for value, name in zip(self.entering, inputs):
            if value.type is None:
                raise UnsupportedError(f"the argument {name!r} is no tensor, and no model takes it")
            value.name = name
            graph.inputs.append(value)
        sources = [source for source in self._trace.results if source is not None]
        for source, name in zip(sources, outputs):
            graph.outputs.append(self._output(source, name))
        graph.sort()
        common.RemoveUnusedNodesPass()(model)
        return model
