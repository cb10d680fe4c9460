"""Operators that onnx_fx lacks, from the converters that were registered with onnx2torch.

Whoever registered one has imported onnx2torch, so it is never imported here.
"""

import sys
from typing import Any

import onnx
import onnx_ir as ir
from torch import nn

from onnx_fx.common import graphs
from onnx_fx.common.identifiers import Identifiers
from onnx_fx.errors import ModelError
from onnx_fx.frontend.conversion.audit import BORROWED, is_missing
from onnx_fx.frontend.read.corrections import Dims
from onnx_fx.frontend.read.inference import expected_shapes
from onnx_fx.runtime.module import OnnxModule


def _converter(node: ir.Node) -> Any:
    registry = sys.modules.get("onnx2torch.node_converters.registry")
    if registry is None or not is_missing(node) or any(graphs.bodies(node)):
        return None
    try:
        return registry.get_converter(node.op_type, node.version, node.domain)
    except NotImplementedError:
        return None


def _declaration(value: ir.Value, sizes: Dims) -> onnx.ValueInfoProto:
    """With the sizes that the file implies, and the file's names for those that it leaves open."""
    assert value.graph is not None
    declared = value.graph.meta.get("declared_shapes", {}).get(value.name)
    declared = value.meta.get("expected_shape") if declared is None else declared
    if sizes is not None:
        names = declared if declared is not None and len(declared) == len(sizes) else sizes
        declared = ir.Shape([name if n is None else n for n, name in zip(sizes, names)])
    return ir.serde.serialize_value(ir.Value(name=value.name, type=value.type, shape=declared))


def _as_onnx2torch(
    graph: ir.Graph, values: dict[str | None, ir.Value], shapes: dict[ir.Value, Dims]
) -> Any:
    """The graph as converters expect it. What a body reads from outside is declared in it."""
    proto = ir.serde.serialize_graph(graph)
    made = [value for node in graph for value in node.outputs if value.name]
    inner = [v for v in dict.fromkeys([*values.values(), *made]) if v not in graph.inputs]
    for field, listed in (
        (proto.input, graph.inputs),
        (proto.output, graph.outputs),
        (proto.value_info, [value for value in inner if value not in graph.outputs]),
    ):
        del field[:]
        field.extend(_declaration(value, shapes.get(value)) for value in listed)
    for name, value in values.items():
        if value.graph is not graph and value.const_value is not None:
            proto.initializer.append(ir.serde.serialize_tensor(value.const_value))
            proto.initializer[-1].name = name or ""
    return sys.modules["onnx2torch.onnx_graph"].OnnxGraph(proto)


def borrow(main: ir.Graph) -> None:
    """Have the converters make their modules, and leave each node the inputs that its own takes."""
    shapes: dict[ir.Value, Dims] = {}
    for graph in graphs.all_graphs(main):
        converters = [_converter(node) for node in graph]
        if not any(converters):
            continue
        values = {value.name: value for node in graph for value in node.inputs if value}
        shapes = shapes or expected_shapes(main)
        theirs = _as_onnx2torch(graph, values, shapes)
        for node, converter, their_node in zip(graph, converters, theirs.nodes.values()):
            if converter is None:
                continue
            node.meta[BORROWED], mapping = converter(their_node, theirs)
            if unknown := [name for name in mapping.inputs if name and name not in values]:
                raise ModelError(f"{graphs.place(node)}: its converter asks for {unknown[0]!r}")
            inputs = [values[name] if name else None for name in mapping.inputs]
            while inputs and inputs[-1] is None:
                inputs.pop()
            node.resize_inputs(len(inputs))
            for index, value in enumerate(inputs):
                node.replace_input_with(index, value)


def install(graph: ir.Graph, root: nn.Module) -> list[str]:
    """Make the modules children of the root, and their nodes calls of layers.

    Returns the names of those with weights, of which nobody knows the place in the file.
    """
    names = Identifiers([*dir(root), *dir(OnnxModule), *root._modules, "meta", "shape_env"])
    paths: dict[nn.Module, str] = {}
    for node in graphs.all_nodes(graph):
        if (module := node.meta.get(BORROWED)) is None:
            continue
        if module not in paths:
            paths[module] = names.new(node.name or node.op_type)
            root.add_module(paths[module], module)
        node.domain, node.op_type = graphs.INTERNAL, "Layer"
        node.attributes.clear()
        node.attributes.add(ir.AttrString("path", paths[module]))
    return [path for module, path in paths.items() if module.state_dict()]
