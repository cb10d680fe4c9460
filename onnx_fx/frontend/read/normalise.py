"""Bring a model into the one form that later stages see.

Afterwards there are no functions, no Constant nodes (they are initializers), no initializers among
the inputs and no dead nodes. Nodes fit their schemas, are sorted, and know their opset
(`node.version`) and their place. inference.py says what the types and shapes of values promise.
"""

import difflib
from collections.abc import Sequence

import onnx_ir as ir

from onnx_fx.common import graphs
from onnx_fx.errors import InputError, ModelError
from onnx_fx.frontend.read import preview
from onnx_fx.frontend.read.function_bodies import expand_function_bodies
from onnx_fx.frontend.read.inference import infer
from onnx_fx.frontend.read.inlining import inlined
from onnx_fx.frontend.read.schemas import check_nodes

# In the `meta` of a file's graph: the inputs that `inputs=` names, which no cut drops.
NAMED_INPUTS = "named_inputs"


def normalised(original: ir.Model, outputs: Sequence[str] | None) -> ir.Model:
    model = inlined(original)
    graph = model.graph
    try:
        graph.sort()
    except ValueError as error:
        raise ModelError(f"the graph has a cycle, at or before {_first_early(graph)}") from error
    preview.attach_gradient_bodies(graph)
    if outputs is not None:
        _cut(graph, outputs, original.graph.meta.get(NAMED_INPUTS, ()))
    graphs.drop_dead_nodes(graph)
    check_nodes(graph)
    # By name, since rewrites replace the values.
    ports = [*graph.inputs, *graph.outputs]
    graph.meta["declared_shapes"] = {v.name: v.meta.get("expected_shape") for v in ports}
    infer(graph)
    if preview.spell_out_flex_attention(graph):
        infer(graph)
    expand_function_bodies(graph)
    return model


def _first_early(graph: ir.Graph) -> str:
    """The place of a node that reads a value before it is produced."""
    nodes = list(graph.all_nodes())
    position = {node: index for index, node in enumerate(nodes)}
    for node in nodes:
        producers = [value.producer() for value in node.inputs if value is not None]
        if any(position[producer] >= position[node] for producer in producers if producer):
            return graphs.place(node)
    return "a body that reads its own node's output"


def values_by_name(graph: ir.Graph) -> dict[str, ir.Value]:
    produced = [value for node in graph for value in node.outputs]
    return {v.name: v for v in [*graph.initializers.values(), *produced, *graph.inputs] if v.name}


def find_values(graph: ir.Graph, names: Sequence[str], option: str) -> list[ir.Value]:
    """The values of the main graph that an option of `load` names."""
    is_list = isinstance(names, Sequence) and not isinstance(names, str)
    if not (is_list and names and all(isinstance(name, str) for name in names)):
        raise InputError(f"{option} must be a list of one or more names, not {names!r}")
    values = values_by_name(graph)
    for name in names:
        if name in values:
            continue
        if any(name in values_by_name(body) for body in graphs.all_graphs(graph)):
            raise InputError(f"{name!r} is inside a body; {option} must be in the main graph")
        similar = difflib.get_close_matches(name, values)
        advice = f"; similar names are {similar}" if similar else ""
        raise InputError(f"there is no value named {name!r}{advice}")
    return [values[name] for name in names]


def _cut(graph: ir.Graph, names: Sequence[str], kept: Sequence[str]) -> None:
    outputs = find_values(graph, names, "outputs")
    graph.outputs.clear()
    graph.outputs.extend(outputs)
    graphs.drop_dead_nodes(graph)
    used = [value for value in graph.inputs if graphs.is_used(value) or value.name in kept]
    graph.inputs.clear()
    graph.inputs.extend(used)
