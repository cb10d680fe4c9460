"""Write an edited constant back to the tensor of the file that it came from.

Conversion folds constants, so a buffer may stand for no tensor, or for only some reads of one.
Whether an edit carries over is therefore tried: the file must load to the edited module.
"""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from torch import Tensor, nn

from onnx_fx.common.identifiers import Identifiers
from onnx_fx.errors import InputError
from onnx_fx.frontend.origin import constants, contents
from onnx_fx.frontend.reloading import named_tensors, reloaded, values_of, with_all_constants


def _source(model: onnx.ModelProto, path: str, before: np.ndarray) -> onnx.TensorProto | None:
    """The tensor that has the buffer's old values. Of several, the one that has its name."""
    alike = [
        (name, tensor)
        for name, tensor in named_tensors(model)
        if tuple(tensor.dims) == before.shape and constants.is_unchanged(values_of(tensor), before)
    ]
    named = [t for name, t in alike if Identifiers().new(name) == path.rpartition(".")[2]]
    return next(iter(named or [tensor for _, tensor in alike]), None)


def _write(tensor: onnx.TensorProto, path: str, values: Tensor) -> None:
    raw = b"".join(contents.blocks(path, values.detach(), ir.DataType(tensor.data_type)))
    for field in ("float_data", "double_data", "int32_data", "int64_data", "uint64_data"):
        tensor.ClearField(field)
    tensor.raw_data = raw


def write_back(model: onnx.ModelProto, record: dict[str, Any], module: nn.Module) -> None:
    """Change the recorded model as the module's constants were changed, or raise `InputError`."""
    record = with_all_constants(module, record)
    if not (edited := constants.edited(module, record)):
        return
    sources = {path: _source(model, path, record["constants"][path]) for path in edited}
    before = reloaded(model, record, module)
    for path, tensor in sources.items():
        if tensor is None or tuple(tensor.dims) != edited[path].shape:
            raise _refusal([path], "the file has no tensor of its shape and its old values")
        _write(tensor, path, edited[path])
    after = reloaded(model, record, module)
    # The module was perhaps loaded with options, under which its constants are fewer.
    changed = {
        path
        for path, old in before["constants"].items()
        if not np.array_equal(old, after["constants"].get(path, ()), equal_nan=True)
    }
    if before["structure"] != after["structure"] or changed != edited.keys():
        raise _refusal(list(edited), "the file also uses it in ways that the edit did not reach")


def _refusal(paths: list[str], reason: str) -> InputError:
    return InputError(
        f"the constant {' or '.join(map(repr, paths))} was edited, but {reason}; "
        "use onnx_fx.export(module, args, path), which writes any module"
    )
