"""Bring a model into the one form that later stages see.

Afterwards there are no functions, no Constant nodes (they are initializers), no initializers among
the inputs and no dead nodes. Nodes are sorted and know their opset (`node.version`) and their place.
Values have a dtype wherever ONNX can infer one.
"""

from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes import common as passes

from onnx_fx import graphs
from onnx_fx.errors import InputError


def normalise(model: ir.Model, outputs: Sequence[str] | None) -> None:
    passes.RemoveInitializersFromInputsPass()(model)
    if model.functions:
        passes.InlinePass()(model)
    model.graph.sort()
    for node in graphs.all_nodes(model.graph):
        node.version = model.opset_imports[node.domain]
        if node.op_type == "Constant" and not node.domain:
            _make_initializer(node)
    graphs.mark_places(model.graph)
    passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    if outputs is not None:
        _cut(model.graph, outputs)
    graphs.drop_dead_nodes(model.graph)


def _make_initializer(node: ir.Node) -> None:
    graph, (output,) = node.graph, node.outputs
    tensor = ir.convenience.get_const_tensor(output)
    assert graph is not None and tensor is not None
    value = ir.val(output.name, tensor.dtype, ir.Shape(tensor.shape), const_value=tensor)
    graph.register_initializer(value)
    output.replace_all_uses_with(value, replace_graph_outputs=True)
    graph.remove(node, safe=True)


def _cut(graph: ir.Graph, names: Sequence[str]) -> None:
    values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    if missing := [name for name in names if name not in values]:
        raise InputError(f"the main graph has no value named {missing[0]!r}")
    graph.outputs[:] = [values[name] for name in names]
    graphs.drop_dead_nodes(graph)
    graph.inputs[:] = [value for value in graph.inputs if graphs.is_used(value)]
