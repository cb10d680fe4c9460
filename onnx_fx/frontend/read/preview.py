"""Bring FlexAttention and Gradient, which refer to graphs, into forms that later stages know."""

from typing import Any

import onnx_ir as ir

from onnx_fx.common import graphs
from onnx_fx.errors import ModelError, UnsupportedError
from onnx_fx.ops.registry import is_supplied

_ATTENTION_OPSET = 23


def _found(graph: ir.Graph, domain: str, op_type: str) -> list[ir.Node]:
    nodes = graphs.all_nodes(graph)
    return [n for n in nodes if (n.domain, n.op_type) == (domain, op_type) and not is_supplied(n)]


def _insert(origin: ir.Node, domain: str, op_type: str, inputs: Any, attributes: Any) -> ir.Value:
    version = 1 if domain else _ATTENTION_OPSET
    node = ir.Node(domain, op_type, inputs, attributes, version=version, name=origin.name)
    node.meta["place"] = graphs.place(origin)
    node.outputs[0].name = f"{origin.outputs[0].name}_{op_type}"
    assert origin.graph is not None
    origin.graph.insert_before(origin, node)
    return node.outputs[0]


def _modified(node: ir.Node, name: str, value: ir.Value) -> ir.Value:
    """Move the nodes of the graph `name`, if there is one, in front of the node."""
    if name not in node.attributes:
        return value
    body, graph = node.attributes[name].as_graph(), node.graph
    assert graph is not None
    if len(body.inputs) != 1 or len(body.outputs) != 1:
        raise ModelError(f"{graphs.place(node)}: {name} must have one input and one output")
    result, inner = body.outputs.pop(), list(body)
    body.inputs[0].replace_all_uses_with(value)
    body.remove(inner)
    graph.insert_before(node, inner)
    for key in list(body.initializers):
        constant = body.initializers.pop(key)
        while constant.name in graph.initializers:
            constant.name = f"{constant.name}_{len(graph.initializers)}"
        graph.register_initializer(constant)
    return value if result is body.inputs[0] else result


def spell_out_flex_attention(graph: ir.Graph) -> bool:
    """The graph must be typed. Returns whether anything changed."""
    nodes = _found(graph, "ai.onnx.preview", "FlexAttention")
    for node in nodes:
        q, k, v = node.inputs
        assert q is not None
        plain = [a for name, a in node.attributes.items() if name not in ("score_mod", "prob_mod")]
        if not any(graphs.bodies(node)):
            result = _insert(node, "", "Attention", node.inputs, plain)
        else:
            default = q.dtype if q.dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT
            precision = ir.DataType(node.attributes.get_int("softmax_precision", default))
            scores = _insert(node, graphs.INTERNAL, "AttentionScores", [q, k], plain)
            scores.type = ir.TensorType(precision)
            weights = _insert(node, "", "Softmax", [_modified(node, "score_mod", scores)], [])
            weights = _modified(node, "prob_mod", weights)
            result = _insert(node, graphs.INTERNAL, "WeighValues", [weights, v], [])
        result.name, result.type = node.outputs[0].name, q.type
        node.outputs[0].replace_all_uses_with(result, replace_graph_outputs=True)
    if nodes:
        graphs.drop_dead_nodes(graph)
    return bool(nodes)


def _differentiated(node: ir.Node, sources: list[ir.Value], target: ir.Value) -> ir.Graph:
    """A copy of the nodes that compute `target` from `sources`."""
    copies = {value: ir.Value(name=value.name, type=value.type) for value in sources}
    inputs, needed, chosen = list(copies.values()), {target}, []
    assert node.graph is not None
    for other in reversed(node.graph):
        if any(value in needed and value not in copies for value in other.outputs):
            if other.op_type == "Gradient" or any(graphs.bodies(other)):
                raise UnsupportedError(
                    f"{graphs.place(node)}: cannot differentiate {graphs.label(other)}; "
                    "load the model without its Gradient nodes, and use torch.autograd"
                )
            needed.update(value for value in other.inputs if value is not None)
            chosen.append(other)
    nodes = []
    for other in reversed(chosen):
        operands = [value and copies.get(value, value) for value in other.inputs]
        outputs = [ir.Value(name=value.name, type=value.type) for value in other.outputs]
        parts = (other.domain, other.op_type, operands, other.attributes.values())
        nodes.append(ir.Node(*parts, outputs=outputs, version=other.version, name=other.name))
        nodes[-1].meta["place"] = f"{graphs.place(node)} > {graphs.label(other)}"
        copies = dict(zip(other.outputs, outputs)) | copies
    if target not in copies:
        raise ModelError(f"{graphs.place(node)}: y={target.name!r} does not depend on xs")
    return ir.Graph(inputs, [copies[target]], nodes=nodes)


def attach_gradient_bodies(graph: ir.Graph) -> None:
    """Gradient names values in its attributes, so this comes before anything is dropped."""
    for node in _found(graph, "ai.onnx.preview.training", "Gradient"):
        assert node.graph is not None
        values = ir.convenience.create_value_mapping(node.graph, include_subgraphs=False)
        xs, zs = (list(node.attributes.get_strings(name, [])) for name in ("xs", "zs"))
        names = [*xs, *zs, node.attributes.get_string("y", "")]
        if missing := [name for name in names if name not in values]:
            raise ModelError(f"{graphs.place(node)}: there is no value named {missing[0]!r}")
        if len({*xs, *zs}) != len(node.inputs) or len(node.outputs) != len(xs):
            raise ModelError(f"{graphs.place(node)}: xs and zs do not match its inputs and outputs")
        if unknown := node.attributes.keys() - {"xs", "zs", "y"}:
            raise UnsupportedError(
                f"{graphs.place(node)}: the attribute {min(unknown)!r} is unknown"
            )
        *sources, target = (values[name] for name in names)
        body = _differentiated(node, sources, target)
        node.domain = graphs.INTERNAL
        node.attributes.clear()
        node.attributes.add(ir.AttrGraph("body", body))
        for output, source in zip(node.outputs, sources):
            output.type = output.type or source.type
