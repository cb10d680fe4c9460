"""An fx graph as plain records, for pickles.

fx itself pickles the generated source and traces it again, which loses `node.meta`, needs our
functions at their old paths, and fails on any that looks at its arguments.
"""

from dataclasses import dataclass
from typing import Any

from torch import fx

from onnx_fx.pickles import name_of, pickled_as, resolve, torch_path

# A node's op, name, target, args, kwargs, type and meta.
Record = tuple[str, str, Any, Any, Any, Any, dict[str, Any]]

# What passes note of an example's values. `torch.save` cannot pickle it.
_EXAMPLES = ("example_value", "tensor_meta", "val")


@pickled_as("Node")
@dataclass
class _Reference:
    position: int


def to_records(graph: fx.Graph) -> list[Record]:
    references: dict[fx.Node, Any] = {node: _Reference(i) for i, node in enumerate(graph.nodes)}
    records = []
    for node in graph.nodes:
        target = node.target
        if node.op == "call_function":
            target = name_of(target) or torch_path(target) or target
        args, kwargs = fx.map_arg((node.args, node.kwargs), references.__getitem__)
        meta = {key: value for key, value in node.meta.items() if key not in _EXAMPLES}
        records.append((node.op, node.name, target, args, dict(kwargs), node.type, meta))
    return records


def from_records(records: list[Record]) -> fx.Graph:
    graph = fx.Graph()
    nodes: list[fx.Node] = []

    def linked(value: Any) -> Any:
        return nodes[value.position] if isinstance(value, _Reference) else value

    for op, name, target, args, kwargs, annotation, meta in records:
        if op == "call_function" and isinstance(target, str):
            target = resolve(target)
        args, kwargs = fx.node.map_aggregate((args, kwargs), linked)
        nodes.append(graph.create_node(op, target, args, kwargs, name, annotation))
        nodes[-1].meta.update(meta)
    return graph
