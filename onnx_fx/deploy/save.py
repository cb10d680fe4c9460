"""The original file again, with the module's current weights."""

import math
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn

from onnx_fx import dtypes, origin
from onnx_fx._torch.modules import forward_hooks, uncompiled
from onnx_fx.deploy.files import staging
from onnx_fx.errors import InputError, UnsupportedError
from onnx_fx.layers.layout import Layout
from onnx_fx.origin import structure
from onnx_fx.read.limits import MAX_FILE_BYTES
from onnx_fx.read.protos import messages

_BLOCK_ELEMENTS = 1 << 20
SMALLEST_EXTERNAL_BYTES = 1024
# Room for the lengths that protobuf writes around a tensor's data, at any depth.
_BYTES_AROUND_TENSOR = 512
_USE_EXPORT = "use onnx_fx.export(module, args, path), which writes any module"


def unwrapped(module: Any) -> Any:
    """The module inside the wrappers of torch.compile, DistributedDataParallel and peft."""
    while isinstance(module, nn.Module):
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            module = module.module
        elif (inner := uncompiled(module)) is not module:
            module = inner
        elif type(module).__module__ == "peft.peft_model":
            module = module.get_base_model()  # type: ignore[operator]
        else:
            break
    return module


def _record_of(module: Any) -> dict[str, Any]:
    record = vars(module).get("_origin") if isinstance(module, nn.Module) else None
    if record is None:
        raise InputError(
            f"save takes a module from onnx_fx.load, not a {type(module).__name__}; {_USE_EXPORT}"
        )
    if record["version"] > origin.VERSION:
        raise UnsupportedError("a later release of onnx_fx made this module; upgrade to save it")
    if record["model"] is None:
        raise UnsupportedError(f"the module was cut at a value inside a function; {_USE_EXPORT}")
    for path in record.get("borrowed", ()):
        raise UnsupportedError(
            f"an onnx2torch converter made the weights of {path!r}; {_USE_EXPORT}"
        )
    if change := structure.difference(record["structure"], structure.describe(module)):
        merge = "merge adapters first with merge_and_unload(), or " if "peft" in change else ""
        raise InputError(f"save writes the original graph, but {change}; {merge}{_USE_EXPORT}")
    return record


def _warn_of_hooks(module: nn.Module) -> None:
    for path, child in structure.walk(module):
        hooks = forward_hooks(child)
        if any(not getattr(h, "__module__", "").startswith("torch.distributed") for h in hooks):
            warnings.warn(
                f"{repr(path) if path else 'the module'} has a hook or a replaced forward, which "
                f"the file will lack; if it changes results, {_USE_EXPORT}",
                stacklevel=3,
            )
            return


def _weight(key: str, tensor: Tensor) -> Tensor:
    if tensor.is_meta:
        raise InputError(f"{key!r} is on the meta device, so it has no values to save")
    tensor = tensor.detach()
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor  # FSDP's shards


def _blocks(key: str, tensor: Tensor, dtype: ir.DataType) -> Iterator[bytes]:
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


def _data(place: onnx.TensorProto, entry: dict[str, Any], held: dict[str, Any]) -> Iterator[bytes]:
    if "data" in entry:
        return iter([entry["data"]])
    layout = Layout(**entry)
    tensor = layout.to_file([_weight(key, held[key]) for key in layout.keys], tuple(place.dims))
    return _blocks(layout.keys[0], tensor, ir.DataType(place.data_type))


def _size(tensor: onnx.TensorProto) -> int:
    return -(-math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth // 8)


def save(module: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write the ONNX model that `module` was loaded from, with the weights that it has now.

    The weights go to `<path>.data` if the original had external data or if they need over 2 GB.
    A failure leaves existing files as they were.

    Raises:
        InputError: The module did not come from `load`, or more than its weights has changed.
    """
    module = unwrapped(module)
    record = _record_of(module)
    _warn_of_hooks(module)
    held = {
        f"{prefix}.{name}" if prefix else name: tensor
        for prefix, child in structure.walk(module)
        for name, tensor in structure.tensors_of(child).items()
    }
    model = onnx.ModelProto.FromString(record["model"])
    places = [
        (message, index)
        for message in messages(model)
        if isinstance(message, onnx.TensorProto) and (index := origin.index_of(message)) is not None
    ]
    total = len(record["model"]) + sum(_size(place) + _BYTES_AROUND_TENSOR for place, _ in places)
    external = record["external"] or total > MAX_FILE_BYTES
    # onnx does not look for external data in the defaults of a function's attributes.
    defaults = {origin.index_of(a.t) for f in model.functions for a in f.attribute_proto}
    with staging(Path(path).absolute()) as files:
        for place, index in sorted(places, key=lambda pair: pair[1]):
            blocks = _data(place, record["tensors"][index], held)
            place.ClearField("external_data")
            if external and _size(place) >= SMALLEST_EXTERNAL_BYTES and index not in defaults:
                files.add_external(place, _size(place), blocks)
            else:
                place.raw_data = b"".join(blocks)
        files.commit(model)
