"""The inputs that a user gives: in memory, as an .npz file, or as a test data folder."""

import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from onnx_fx.backend import to_numpy, to_torch
from onnx_fx.checking.reference import Feeds
from onnx_fx.errors import InputError
from onnx_fx.runtime.module import OnnxModule
from onnx_fx.runtime.signature import Port, bind

Inputs = Mapping[str, Any] | Sequence[Any] | os.PathLike[str]


def _read_value(path: Path, port: Port) -> Any:
    data = path.read_bytes()
    if port.optional:
        optional = onnx.OptionalProto.FromString(data)
        # onnx 1.19 cannot read an absent one that has an element type.
        is_present = any(field.name.endswith("_value") for field, _ in optional.ListFields())
        return numpy_helper.to_optional(optional) if is_present else None
    if port.kind == "sequence":
        return numpy_helper.to_list(onnx.SequenceProto.FromString(data))
    if port.kind == "map":
        return numpy_helper.to_dict(onnx.MapProto.FromString(data))
    return numpy_helper.to_array(onnx.TensorProto.FromString(data), str(path.parent))


def _read_folder(folder: Path, ports: Sequence[Port]) -> list[Any]:
    if (count := len(list(folder.glob("input_*.pb")))) != len(ports):
        raise InputError(
            f"{str(folder)!r} has {count} files input_N.pb, and the model has {len(ports)} inputs"
        )
    return [_read_value(folder / f"input_{index}.pb", port) for index, port in enumerate(ports)]


def _read(path: Path, ports: Sequence[Port]) -> list[Any]:
    try:
        if path.is_dir():
            folders = sorted(path.glob("test_data_set_*")) or [path]
            return [_read_folder(folder, ports) for folder in folders]
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            arrays = dict(archive)
    except zipfile.BadZipFile as error:
        raise InputError(f"{str(path)!r} is not an .npz file or a test data folder") from error
    except (OSError, ValueError, TypeError, KeyError, DecodeError) as error:
        raise InputError(f"the inputs in {str(path)!r} cannot be read: {error}") from error
    # These are the names that `np.savez` gives to arrays that have none.
    by_position = list(arrays) == [f"arr_{index}" for index in range(len(arrays))]
    return [list(arrays.values()) if by_position else arrays]


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    return np.asarray(value) if isinstance(value, np.ndarray) else value


def _feeds(module: OnnxModule, values: Any) -> Feeds:
    """Checked and converted as in a call of the module, so that both sides get the same."""
    ports = module._inputs
    names, items = ([*values], [*values.values()]) if isinstance(values, Mapping) else ([], values)
    try:
        tensors = to_torch(to_numpy(list(items), None))
    except (TypeError, ValueError) as error:
        raise InputError(f"the inputs must be arrays or tensors: {error}") from error
    bound = bind(module, ports, () if names else tuple(tensors), dict(zip(names, tensors)))
    return {port.name: _plain(to_numpy(x, port.dtype)) for port, x in zip(ports, bound)}


def data_sets(module: OnnxModule, inputs: Inputs) -> list[Feeds]:
    if isinstance(inputs, str | os.PathLike):
        return [_feeds(module, values) for values in _read(Path(inputs), module._inputs)]
    return [_feeds(module, inputs if isinstance(inputs, Mapping | Sequence) else [inputs])]
