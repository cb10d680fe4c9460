"""Load the graph that a module remembers once more, to learn what its constants should be."""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn

from onnx_fx.common import dtypes
from onnx_fx.frontend import origin
from onnx_fx.frontend.loading import load
from onnx_fx.frontend.origin import constants, contents
from onnx_fx.frontend.read.protos import messages
from onnx_fx.runtime.block import Block


def reloaded(model: onnx.ModelProto, record: dict[str, Any], module: nn.Module) -> dict[str, Any]:
    """The record of a module that is made like this one, from the model and with its weights."""
    whole = onnx.ModelProto()
    whole.CopyFrom(model)
    contents.fill(whole, record, module)
    has_blocks = any(isinstance(child, Block) for child in module.modules())
    return vars(load(whole, blocks=has_blocks))["_origin"]


def named_tensors(model: onnx.ModelProto) -> list[tuple[str, onnx.TensorProto]]:
    """The numeric tensors that the record holds itself, with the names of their values."""
    found = []
    for message in messages(model):
        if isinstance(message, onnx.GraphProto):
            found += [(tensor.name, tensor) for tensor in message.initializer]
        elif isinstance(message, onnx.NodeProto) and message.op_type == "Constant":
            found += [(message.output[0], a.t) for a in message.attribute if a.HasField("t")]
    return [(n, t) for n, t in found if origin.index_of(t) is None and t.data_type != t.STRING]


def values_of(tensor: onnx.TensorProto) -> Tensor:
    return torch.as_tensor(dtypes.from_numpy(ir.serde.TensorProtoTensor(tensor).numpy()))


def _first_values(module: nn.Module, record: dict[str, Any]) -> dict[str, np.ndarray]:
    """What the constants were at load, by the file. An empty array where the file has nothing."""
    model = onnx.ModelProto.FromString(record["model"])
    fresh = reloaded(model, record, module)["constants"]
    # An earlier release may have kept a tensor that is folded today, or named it otherwise.
    stored = [constants.as_array(values_of(tensor)) for _, tensor in named_tensors(model)]
    known, found = [*fresh.values(), *stored], {}
    for path, now in constants.of(module).items():
        if path in fresh and fresh[path].shape == now.shape:
            found[path] = fresh[path]
        else:
            found[path] = next((x for x in known if constants.is_unchanged(now, x)), np.empty(0))
    return found


def with_all_constants(module: nn.Module, record: dict[str, Any]) -> dict[str, Any]:
    """The record, with the first values of the constants that it lacks.

    Pickles of 0.1.0 have no record of their constants, and those of 0.2 none of their blocks'.
    """
    recorded = record.get("constants", {})
    if constants.of(module).keys() <= recorded.keys():
        return record
    found = _first_values(module, record) | recorded
    if all(values.size for values in found.values()):  # or else the edit may yet be taken back
        record["constants"] = found
    return record | {"constants": found}
