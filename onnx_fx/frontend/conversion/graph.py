"""The one walk that converts a graph, and through control flow calls itself for the bodies."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir
import torch
from torch import Tensor, fx, nn

from onnx_fx.common import dtypes, graphs
from onnx_fx.errors import Error
from onnx_fx.frontend.conversion import (
    binder,
    control,
    folding,
    scalar_math,
    shapes,
    strings,
    structural,
    torch_calls,
)
from onnx_fx.frontend.conversion.axes import declared_axes, note_axes
from onnx_fx.frontend.conversion.names import is_named, local_name
from onnx_fx.frontend.conversion.pinned_dtypes import is_float, is_pinned, mark_pinned, reads_pinned
from onnx_fx.frontend.conversion.scope import Scope, python_type
from onnx_fx.frontend.conversion.symbols import Constant, Symbol
from onnx_fx.frontend.conversion.types import port, python_type_of
from onnx_fx.ops.registry import is_fixed, is_standard
from onnx_fx.runtime.module import OnnxModule

# Each returns None for a node that it leaves to the next. The operator's function takes the rest.
_WAYS = (
    structural.pass_on,
    strings.call_on_strings,
    folding.fold,
    shapes.track,
    folding.rearrange,
    scalar_math.compute,
    torch_calls.call_torch,
)


class _Converter:
    def __init__(self) -> None:
        # Keyed by value, not by name: sibling bodies reuse names.
        self._symbols: dict[ir.Value, Symbol] = {}

    def graph(self, scope: Scope, graph: ir.Graph, inputs: Sequence[Symbol]) -> list[Symbol]:
        self._symbols.update(zip(graph.inputs, inputs))
        for node in graph:
            scope.place, scope.hint = graphs.place(node), local_name(node.outputs[0])
            scope.pinned = is_pinned(node)
            try:
                results = self._node(scope, node, read := self._read(scope, node, node.inputs))
            except Error as error:
                if any(graphs.bodies(node)) and str(error).startswith(graphs.place(node)):
                    raise
                raise type(error)(f"{graphs.place(node)}: {error}") from error
            self._symbols.update(zip(node.outputs, results))
            for value, result in zip(node.outputs, results):
                if isinstance(result, fx.Node) and result.op.startswith("call"):
                    result.meta["onnx_value"] = value.name
                    result.meta.setdefault("is_named", is_named(value))
            if isinstance(results[0], fx.Node):
                note_axes(node, read, results[0], scope.root.owned)
        scope.pinned = False
        return self._read(scope, graph, graph.outputs)

    def _read(
        self, scope: Scope, reader: ir.Node | ir.Graph, values: Sequence[ir.Value | None]
    ) -> list[Symbol]:
        """The values' symbols, with floats in the dtype that the reader computes in."""
        symbols = [self._symbol(value) for value in values]
        for index, (value, symbol) in enumerate(zip(values, symbols)):
            if value is None or value.dtype is None or not is_float(value):
                continue
            pinned = reads_pinned(reader, index)
            if not isinstance(symbol, fx.Node):
                # These become tensors on demand, in the dtype of the node that is being converted.
                symbols[index] = scope.pin(symbol) if pinned and not scope.pinned else symbol
            elif pinned is not None and pinned != is_pinned(value):
                symbols[index] = scope.recast(symbol, value.dtype, pinned)
        return symbols

    def _symbol(self, value: ir.Value | None) -> Symbol:
        if value is None:
            return None
        if value not in self._symbols and value.const_value is not None:
            self._symbols[value] = Constant(value.const_value.numpy(), local_name(value))
        return self._symbols[value]

    def _node(self, scope: Scope, node: ir.Node, inputs: list[Symbol]) -> list[Symbol]:
        if is_standard(node, *graphs.CONTROL_FLOW) or graphs.is_gradient(node):
            return control.call_control(scope, node, inputs, self.graph)
        for way in _WAYS:
            if (results := way(scope, node, inputs)) is not None:
                return results
        return binder.call_operator(scope, node, inputs)


def _output(scope: Scope, symbol: Symbol) -> fx.Node | None:
    node = scope.value(scope.listed(symbol))
    if node is not None and node.op == "get_attr" and python_type(node) is Tensor:
        return scope.call(torch.clone, node)  # or the caller could change the model through it
    return node


def _scales(graph: ir.Graph) -> set[str]:
    """The keys of stored tensors that operators read only as scales or the like."""
    reads = [
        (node.attributes["path"].as_string(), is_fixed(*use))
        for node in graphs.all_nodes(graph)
        if (node.domain, node.op_type) == (graphs.INTERNAL, "Weight")
        for use in node.outputs[0].uses()
    ]
    return {key for key, _ in reads} - {key for key, fixed in reads if not fixed}


def to_module(graph: ir.Graph, tree: nn.Module) -> OnnxModule:
    scope = Scope(tree)
    inputs = [scope.parameter(value.name, python_type_of(value)) for value in graph.inputs]
    for value, node in zip(graph.inputs, inputs):
        node.meta.update(onnx_value=value.name, axes=declared_axes(value))
        if value.dtype in dtypes.FLOATS:
            scope.dtype(value.dtype)  # stores the buffer that a call's float inputs follow
    fixed_buffers = tuple(sorted(mark_pinned(graph) | _scales(graph)))
    symbols = _Converter().graph(scope, graph, inputs)
    count = len(scope.graph.nodes)
    outputs = [_output(scope, symbol) for symbol in symbols]
    for node in list(scope.graph.nodes)[count:]:
        node.meta["is_result"] = True  # so it is in no block, whichever node came last
    scope.finish(outputs[0] if len(outputs) == 1 else tuple(outputs))
    input_ports = tuple(
        replace(port(value, node.name), exact=is_pinned(value))
        for value, node in zip(graph.inputs, inputs)
    )
    output_ports = tuple(map(port, graph.outputs))
    return OnnxModule(scope.graph, tree, input_ports, output_ports, fixed_buffers).eval()
