"""Which values depend on the inputs' data, and which a gradient can reach."""

from collections import defaultdict

import onnx_ir as ir

from onnx_fx.common import dtypes, graphs
from onnx_fx.ops.registry import is_standard

SHAPE_READERS = ("Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike")
_FLAT = ("Bernoulli", "Ceil", "Floor", "Hardmax", "Round", "Sign")


def static_values(graph: ir.Graph) -> set[ir.Value]:
    """The values that follow from stored tensors, sizes and loop counters alone."""
    found: set[ir.Value] = set()
    for current in graphs.all_graphs(graph):
        found.update(current.initializers.values())
        for node in current:
            if is_standard(node, "Loop"):
                found.update(node.attributes["body"].as_graph().inputs[:1])
            elif is_standard(node, "Shape", "Size") or (
                not any(graphs.bodies(node)) and all(v is None or v in found for v in node.inputs)
            ):
                found.update(node.outputs)
    return found


def initial_states(node: ir.Node) -> list[ir.Value | None]:
    """What a loop or a recurrent operator starts from."""
    if is_standard(node, "Loop"):
        return list(node.inputs[2:])
    if is_standard(node, "Scan"):
        return list(node.inputs[: -node.attributes["num_scan_inputs"].as_int()])
    return list(node.inputs[5:7]) if is_standard(node, "LSTM", "GRU", "RNN") else []


def _handovers(graph: ir.Graph) -> dict[ir.Value, list[ir.Value | None]]:
    """For the outputs of control flow and the inputs of bodies, the values that they take on."""
    found: dict[ir.Value, list[ir.Value | None]] = defaultdict(list)
    for node in graphs.all_nodes(graph):
        for _, body in graphs.bodies(node):
            is_loop = node.op_type == "Loop"
            results, states = body.outputs[1 if is_loop else 0 :], initial_states(node)
            carried = body.inputs[2 if is_loop else 0 :][: len(states)]
            pairs = [*zip(node.outputs, results), *zip(node.outputs, states)]
            for value, taken in [*pairs, *zip(body.inputs, node.inputs), *zip(carried, results)]:
                found[value].append(taken)
    return found


def _differentiable_inputs(node: ir.Node) -> list[ir.Value | None]:
    if is_standard(node, *SHAPE_READERS, *_FLAT):
        return []
    return list(node.inputs[:1] if is_standard(node, "CastLike") else node.inputs)


def reached_by_gradients(graph: ir.Graph) -> set[ir.Value]:
    """The float values on which a float output depends smoothly."""
    handovers = _handovers(graph)
    found: set[ir.Value] = set()
    seen: set[ir.Node] = set()
    pending: list[ir.Value | None] = list(graph.outputs)
    # A search may return only tokens, but its decoder was trained through its logits.
    searched = (graphs.INTERNAL, "NextLogits")
    pending += [n.inputs[0] for n in graphs.all_nodes(graph) if (n.domain, n.op_type) == searched]
    while pending:
        value = pending.pop()
        if value is None or value in found:
            continue
        if value.dtype not in (None, ir.DataType.UNDEFINED, *dtypes.FLOATS):
            continue
        found.add(value)
        node = value.producer()
        if value in handovers:
            pending.extend(handovers[value])
        elif node is not None and node not in seen:
            seen.add(node)
            pending.extend(_differentiable_inputs(node))
    return found
