"""What a module remembers of its file, as `module._origin`.

It is plain data, because pickles keep it and every later release must read them. Version 1:

- `version`: 1.
- `model`: the serialised ModelProto. A tensor whose data is elsewhere has one `external_data`
  entry, whose key is `onnx_fx` and whose value is an index into `tensors`. None if the model cannot
  be saved.
- `tensors`: the fields of a `Layout` for a tensor that the module holds, or `{"data": bytes}` for a
  large one that it does not.
- `external`: whether the file had external data.
- `borrowed`: the children, made by onnx2torch converters, whose weights have no known place.
- `guessed`: the keys of parameters that the file does not say were trained. It may be missing.
- `calls`: where the file calls each layer, as `layers/calls.py` says. Absent before 0.3.0.
- `in_training`: whether the file puts layers in training mode. Absent up to 0.2.1.
- `supplied`: the user's function for each of the file's operators that has one. It may be missing.
- `structure`: what `structure.describe` said of the module.
- `constants`: the values of the buffers outside the `state_dict`, by path. `reloading` fills in
  what earlier releases left out.
- `with_nan`: the keys of the tensors in which the file itself has NaN. Absent up to 0.2.1.
"""

from collections.abc import Iterable
from typing import Any

import onnx
import onnx_ir as ir
from torch import Tensor, nn

from onnx_fx.common import graphs
from onnx_fx.frontend.layers.layout import Layout
from onnx_fx.frontend.origin import constants, structure
from onnx_fx.frontend.read import to_proto
from onnx_fx.frontend.read.external import replace_tensors, stored_tensors
from onnx_fx.ops.registry import SUPPLIED
from onnx_fx.ops.widening import widened

VERSION = 1
# Larger tensors stay out of the ModelProto, which cannot exceed 2 GB.
_LARGEST_INLINE_BYTES = 1 << 16


def index_of(tensor: onnx.TensorProto) -> int | None:
    """Where `tensors` says how to fill this tensor, if it is empty."""
    is_empty = tensor.external_data and tensor.external_data[0].key == graphs.INTERNAL
    return int(tensor.external_data[0].value) if is_empty else None


def has_nan(tensor: Tensor) -> bool:
    """The maximum tells, without a mask of the tensor's size."""
    return tensor.is_floating_point() and tensor.numel() > 0 and bool(widened(tensor).max().isnan())


def _emptied(tensor: ir.TensorProtocol, index: int) -> ir.TensorProtocol:
    proto = onnx.TensorProto(name=tensor.name, dims=tensor.shape.numpy(), data_type=tensor.dtype)
    if tensor.doc_string:
        proto.doc_string = tensor.doc_string
    proto.external_data.add(key=graphs.INTERNAL, value=str(index))
    emptied = ir.serde.TensorProtoTensor(proto)
    emptied.metadata_props.update(tensor.metadata_props)
    return emptied


def _cut(graph: ir.Graph, like: ir.Graph) -> bool:
    """Give the file's graph the outputs of the loaded one. False if a function hides one."""
    values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    if any(output.name not in values for output in like.outputs):
        return False
    graph.sort()
    graph.meta.pop("training_info", None)  # which is about the whole graph
    graph.outputs.clear()
    for output in like.outputs:
        value = values[output.name or ""]
        value.type = value.type or output.type
        shapes = value.shape, output.shape, like.meta["declared_shapes"].get(output.name)
        value.shape = next((shape for shape in shapes if shape is not None), None)
        graph.outputs.append(value)
    graphs.drop_dead_nodes(graph)
    kept = {value.name for value in like.inputs}
    used = [value for value in graph.inputs if graphs.is_used(value) or value.name in kept]
    graph.inputs.clear()
    graph.inputs.extend(used)
    return True


def _supplied(model: ir.Model) -> dict[str, list[str]]:
    roots = [model.graph, *(function.graph for function in model.functions.values())]
    used = {(n.domain, n.op_type) for root in roots if SUPPLIED for n in graphs.all_nodes(root)}
    return {
        "::".join(filter(None, key)): [getattr(f, "__qualname__", "") for f in found.values()]
        for key, found in SUPPLIED.items()
        if key in used
    }


def record(
    module: nn.Module,
    original: ir.Model,
    held: Iterable[tuple[ir.TensorProtocol, Layout]],
    cut_like: ir.Graph | None,
    borrowed: list[str],
) -> dict[str, Any]:
    """The record for a module that was just loaded. This empties the tensors of `original`."""
    layouts = {id(tensor): layout for tensor, layout in held}
    can_save = cut_like is None or _cut(original.graph, cut_like)
    external = any(isinstance(tensor, ir.LazyTensor) for tensor in stored_tensors(original))
    tensors: list[dict[str, Any]] = []

    def move_out(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if id(tensor) in layouts:
            tensors.append(layouts[id(tensor)]._asdict())
        elif not tensor.dtype.is_string() and tensor.nbytes > _LARGEST_INLINE_BYTES:
            tensors.append({"data": tensor.tobytes()})
        else:
            return tensor
        return _emptied(tensor, len(tensors) - 1)

    if can_save:
        replace_tensors(original, move_out)
    return {
        "version": VERSION,
        "model": to_proto(original).SerializeToString() if can_save else None,
        "tensors": tensors,
        "external": external,
        "borrowed": borrowed,
        "supplied": _supplied(original),
        "structure": structure.describe(module),
        "constants": constants.snapshot(module),
        "with_nan": [key for key, tensor in module.state_dict().items() if has_nan(tensor)],
    }
