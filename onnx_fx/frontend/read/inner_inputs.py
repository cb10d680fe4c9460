"""With `inputs=`: make inner values the inputs of the file's graph.

The nodes that computed them stay, unread, until the graph is cut at its outputs. So the layers that
remain are named and judged as in the whole model.
"""

from collections.abc import Sequence

import onnx_ir as ir

from onnx_fx.common import graphs
from onnx_fx.errors import InputError, UnsupportedError
from onnx_fx.frontend.read.inference import expected_shapes
from onnx_fx.frontend.read.inlining import inlined
from onnx_fx.frontend.read.normalise import NAMED_INPUTS, find_values, normalised, values_by_name
from onnx_fx.frontend.read.schemas import find_schema, formal_at


def _type_for_readers(value: ir.Value) -> ir.TypeProtocol | None:
    """The type of another operand that must have the same one, such as a weight."""
    for node, index in value.uses():
        schema = find_schema(node)
        if schema and schema.inputs and (name := formal_at(schema.inputs, index).type_name):
            for position, other in enumerate(node.inputs):
                if other and other.type and formal_at(schema.inputs, position).type_name == name:
                    return other.type
    return None


def _input_like(
    value: ir.Value, declared: ir.Shape | None, sizes: Sequence[int | None] | None
) -> ir.Value:
    """Files often keep the inner sizes of a former batch, so of those only the names count."""
    names = [None if isinstance(size, int) else size.value for size in declared or ()]
    if sizes is not None and len(sizes) != len(names):
        names = [None] * len(sizes)
    dims = [
        name if size is None else size for size, name in zip(sizes or [None] * len(names), names)
    ]
    shape = None if sizes is None and declared is None else ir.Shape(dims)
    return ir.Value(name=value.name, type=value.type, shape=shape)


def _new_inputs(original: ir.Model, whole: ir.Graph, names: Sequence[str]) -> list[ir.Value]:
    named = find_values(whole, names, "inputs")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"inputs names {repeated[0]!r} more than once")
    front = normalised(original, names).graph
    for node in front:
        for value in node.outputs:
            value.meta.pop("expected_shape", None)
    sizes, inputs = expected_shapes(front), []
    for value, typed in zip(named, front.outputs):
        inputs.append(_input_like(typed, value.meta["expected_shape"], sizes[typed]))
        inputs[-1].type = typed.type or _type_for_readers(value)
    return inputs


def _without_functions(model: ir.Model) -> ir.Model:
    """The inlined model as one that can be written."""
    for node in graphs.all_nodes(model.graph):
        if node.version != model.opset_imports.get(node.domain) and node.op_type != "Identity":
            raise UnsupportedError(
                "inputs cannot name a value inside a function, since the functions import "
                "other opsets than the model"
            )
    for graph in graphs.all_graphs(model.graph):
        for value in [*graph.inputs, *graph.outputs]:
            value.shape = value.meta.get("expected_shape")
    model.ir_version = max(model.ir_version, 4)  # earlier, all initializers had to be inputs
    return model


def with_inputs(original: ir.Model, names: Sequence[str]) -> ir.Model:
    """The file's model, changed in place if it can be, with these values as its first inputs."""
    whole = inlined(original)
    inputs = _new_inputs(original, whole.graph, names)
    if not values_by_name(original.graph).keys() >= set(names):
        whole.metadata_props.update(original.metadata_props)
        original = _without_functions(whole)
    graph = original.graph
    values = values_by_name(graph)
    for index, name in enumerate(names):
        old = values[name]
        if old.producer() is None:
            graph.initializers.pop(name, None)
            old.const_value = None
            inputs[index] = old
            continue
        old.replace_all_uses_with(inputs[index], replace_graph_outputs=True)
        while old.name in values:
            old.name = f"{old.name}_unread"
    others = [value for value in graph.inputs if value.name not in names]
    graph.inputs.clear()
    graph.inputs.extend([*inputs, *others])
    graph.meta[NAMED_INPUTS] = tuple(names)
    return original
