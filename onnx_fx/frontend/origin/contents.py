"""The data of the file's tensors, as the module holds it now."""

from collections.abc import Iterator
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn

from onnx_fx.common import dtypes
from onnx_fx.errors import InputError
from onnx_fx.frontend import origin
from onnx_fx.frontend.layers.layout import Layout
from onnx_fx.frontend.origin import structure
from onnx_fx.frontend.read.protos import messages

_BLOCK_ELEMENTS = 1 << 20


def held_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers by the keys that layouts use."""
    return {
        f"{prefix}.{name}" if prefix else name: tensor
        for prefix, child in structure.walk(module)
        for name, tensor in structure.tensors_of(child).items()
    }


def places(model: onnx.ModelProto) -> dict[int, onnx.TensorProto]:
    """The empty tensors of a recorded model, in the order of their index."""
    tensors = [message for message in messages(model) if isinstance(message, onnx.TensorProto)]
    found = {index: t for t in tensors if (index := origin.index_of(t)) is not None}
    return dict(sorted(found.items()))


def _weight(key: str, tensor: Tensor) -> Tensor:
    if tensor.is_meta:
        raise InputError(f"{key!r} is on the meta device, so it has no values to save")
    tensor = tensor.detach()
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor  # FSDP's shards


def refuse_new_nan(record: dict[str, Any], held: dict[str, Tensor]) -> None:
    """Raise if a tensor that the file has without NaN has some now."""
    keys = [key for entry in record["tensors"] for key in entry.get("keys", ())]
    allowed = set(record.get("with_nan", keys))
    for key in keys:
        if key not in allowed and origin.has_nan(_weight(key, held[key])):
            raise InputError(
                f"{key!r} has NaN, which it did not have in the file, so nothing was written; if "
                "training diverged, lower the learning rate, and keep the weights in float32"
            )


def blocks(key: str, tensor: Tensor, dtype: ir.DataType) -> Iterator[bytes]:
    """The tensor's bytes in the file's type, a few rows at a time."""
    tensor = torch.atleast_1d(tensor)
    # Types of less than a byte are packed across rows.
    count = 1 if dtype.bitwidth < 8 else tensor.numel() // _BLOCK_ELEMENTS + 1
    for block in tensor.chunk(count):
        stored = block.to("cpu", dtypes.torch_dtype(dtype))
        narrowed = dtype in dtypes.FLOATS and stored.dtype != block.dtype
        if narrowed and (stored.isinf() != block.isinf().cpu()).any():
            raise InputError(f"{key!r} has values too large for the file's type, {dtype.name}")
        yield ir.Tensor(dtypes.to_numpy(stored.contiguous(), dtype), dtype).tobytes()


def data(
    place: onnx.TensorProto, entry: dict[str, Any], held: dict[str, Tensor]
) -> Iterator[bytes]:
    """The bytes for a place, given its entry in the record's `tensors`."""
    if "data" in entry:
        return iter([entry["data"]])
    layout = Layout(**entry)
    tensor = layout.to_file([_weight(key, held[key]) for key in layout.keys], tuple(place.dims))
    return blocks(layout.keys[0], tensor, ir.DataType(place.data_type))


def fill(model: onnx.ModelProto, record: dict[str, Any], module: nn.Module) -> None:
    """Put the module's weights into the recorded model."""
    held = held_tensors(module)
    for index, place in places(model).items():
        place.raw_data = b"".join(data(place, record["tensors"][index], held))
        place.ClearField("external_data")
