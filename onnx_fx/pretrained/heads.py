"""Write a linear layer that took the place of the file's own, such as a head for other labels."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common
from torch import nn

from onnx_fx.common import dtypes, graphs
from onnx_fx.frontend.origin import contents, structure
from onnx_fx.frontend.read.protos import to_proto

Record = dict[str, Any]


def _forget_shapes(graph: ir.Graph, changed: ir.Value) -> None:
    """What follows from a value of another width may have another last axis too."""
    reached = {changed}
    for node in graph:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    for value in reached - {changed}:
        is_kept = value.is_graph_output() and value.shape
        value.shape = ir.Shape([*value.shape[:-1], None]) if is_kept else None  # type: ignore[index]


def _with_layer(record: Record, path: str, layer: nn.Linear) -> Record:
    """The record of a file that has this layer. The same one if the file has no place for it."""
    calls = record.get("calls", {}).get(path, [])
    if (
        len(calls) != 1
        or len(calls[0]["nodes"]) != 1
        or "in_features" not in record["structure"][path]
    ):
        return record
    model = ir.serde.deserialize_model(onnx.ModelProto.FromString(record["model"]))
    graph = model.graph
    (source, kind, _) = calls[0]["inputs"][0]
    (result, *_) = calls[0]["outputs"][0]
    values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    if source not in values or result not in values or not kind:
        return record
    dtype, old, stored = ir.DataType(kind), values[result], {}
    for name, tensor in layer.named_parameters():
        data = tensor.detach().t().to("cpu", dtypes.torch_dtype(dtype)).contiguous()
        stored[name] = ir.val(f"{path}.{name}", const_value=ir.tensor(dtypes.to_numpy(data, dtype)))
    scope = f"/{path.replace('.', '/')}"
    nodes = [ir.node("MatMul", [values[source], stored["weight"]], name=f"{scope}/MatMul")]
    if "bias" in stored:
        nodes.append(ir.node("Add", [stored["bias"], *nodes[0].outputs], name=f"{scope}/Add"))
    graph.insert_after(old.producer(), nodes)  # type: ignore[arg-type]
    (new,) = nodes[-1].outputs
    new.name, new.type = old.name, old.type
    new.shape = old.shape and ir.Shape([*old.shape[:-1], layer.out_features])
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    graphs.drop_dead_nodes(graph)
    for value in stored.values():
        while value.name in graph.initializers:
            value.name = f"{value.name}_"
        graph.register_initializer(value)
    _forget_shapes(graph, new)
    model.ir_version = max(model.ir_version, 4)
    common.NameFixPass()(model)
    kept = contents.places(proto := to_proto(model))
    tensors: list[Record] = [
        entry if i in kept else {"data": b""} for i, entry in enumerate(record["tensors"])
    ]
    if any(key.startswith(f"{path}.") for entry in tensors for key in entry.get("keys", ())):
        return record  # other nodes read the old weights
    facts = record["structure"] | {path: structure.describe(layer)[""]}
    return record | {"model": proto.SerializeToString(), "tensors": tensors, "structure": facts}


@contextmanager
def with_new_layers(module: nn.Module) -> Iterator[None]:
    """Meanwhile the module's file has each `nn.Linear` that replaced another kind or size."""
    record = edited = vars(module)["_origin"]
    for path, layer in structure.walk(module):
        before = record["structure"].get(path)
        is_new = type(layer) is nn.Linear and before and record["model"] is not None
        if is_new and structure.difference({"": before}, structure.describe(layer)):
            edited = _with_layer(edited, path, layer)  # type: ignore[arg-type]
    vars(module)["_origin"] = edited
    try:
        yield
    finally:
        vars(module)["_origin"] = record
