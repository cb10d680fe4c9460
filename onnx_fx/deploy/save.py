"""The original file again, with the module's current weights."""

import inspect
import math
import os
import warnings
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from torch import nn

from onnx_fx._torch.modules import forward_hooks, uncompiled
from onnx_fx.common.hooks import returns_nothing
from onnx_fx.deploy.adapters import with_residuals
from onnx_fx.deploy.edited_constants import write_back
from onnx_fx.deploy.files import staging
from onnx_fx.errors import InputError, UnsupportedError
from onnx_fx.fallbacks import Refused
from onnx_fx.frontend import origin
from onnx_fx.frontend.origin import contents, structure
from onnx_fx.frontend.read.limits import MAX_FILE_BYTES
from onnx_fx.frontend.read.protos import messages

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
    try:
        record = with_residuals(record, module)
    except Refused as reason:
        raise UnsupportedError(f"a layer was widened, but {reason}; {_USE_EXPORT}") from reason
    if change := structure.difference(record["structure"], structure.describe(module)):
        merge = "merge adapters first with merge_and_unload(), or " if "peft" in change else ""
        raise InputError(f"save writes the original graph, but {change}; {merge}{_USE_EXPORT}")
    return record


def _check_hooks(module: nn.Module) -> None:
    """Refuse hooks that may replace a value. Others could only change one in place."""
    harmless = []
    for path, child in structure.walk(module):
        name = repr(path) if path else "the module"
        for hook in forward_hooks(child):
            if (getattr(hook, "__module__", None) or "").startswith("torch.distributed"):
                continue
            # Accelerate wraps `forward` to place tensors and to set autocast.
            own = type(child).forward
            if inspect.unwrap(hook) not in (own, own.__get__(child)) and not returns_nothing(hook):
                raise InputError(
                    f"{name} has a hook or a replaced forward that may change its results, which "
                    f"the file would lack; remove it first, or {_USE_EXPORT}"
                )
            harmless.append(name)
    for name in harmless[:1]:
        warnings.warn(
            f"{name} has a hook or a wrapped forward, which the file will lack; if it changes "
            f"results, {_USE_EXPORT}",
            stacklevel=3,
        )


def _check_training_info(model: onnx.ModelProto) -> None:
    """It is copied as it is, so it must not point at data beside the original."""
    for message in (part for info in model.training_info for part in messages(info)):
        if isinstance(message, onnx.TensorProto) and message.external_data:
            raise UnsupportedError(
                f"{message.name!r} in the file's training_info has external data; load the result "
                "of onnx.load with that field cleared"
            )


def size_in_bytes(tensor: onnx.TensorProto) -> int:
    return -(-math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth // 8)


def save(module: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write the ONNX model that `module` was loaded from, with the weights that it has now.

    The extension chooses the format, as in `onnx.save`. The weights go to `<path>.data` if the
    original had external data or if they need over 2 GB. A failure leaves existing files as they
    were, and a process that is killed leaves the old model or the new one.

    Raises:
        InputError: The module did not come from `load`, more than its weights has changed, or the
            path is a file of the Hugging Face cache.
    """
    module = unwrapped(module)
    _record_of(module)  # whose refusals say more than that of a hook
    _check_hooks(module)
    save_without_hooks(module, path)


def save_without_hooks(module: nn.Module, path: str | os.PathLike[str]) -> None:
    record = _record_of(module)
    model = onnx.ModelProto.FromString(record["model"])
    _check_training_info(model)
    write_back(model, record, module)
    held, places = contents.held_tensors(module), contents.places(model)
    contents.refuse_new_nan(record, held)
    total = len(record["model"]) + sum(
        size_in_bytes(t) + _BYTES_AROUND_TENSOR for t in places.values()
    )
    external = record["external"] or total > MAX_FILE_BYTES
    # onnx does not look for external data in the defaults of a function's attributes.
    defaults = {origin.index_of(a.t) for f in model.functions for a in f.attribute_proto}
    with staging(Path(path).absolute()) as files:
        for index, place in places.items():
            blocks = contents.data(place, record["tensors"][index], held)
            place.ClearField("external_data")
            if (
                external
                and size_in_bytes(place) >= SMALLEST_EXTERNAL_BYTES
                and index not in defaults
            ):
                files.add_external(place, size_in_bytes(place), blocks)
            else:
                place.raw_data = b"".join(blocks)
        files.commit(model)
