"""Turn any accepted kind of source into a ModelProto that is ours to change."""

import codecs
import os
from collections.abc import Callable
from pathlib import Path
from typing import IO

import onnx
import onnx_ir as ir
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError

from onnx_fx.errors import InputError, ModelError
from onnx_fx.frontend.read.external import GIT_LFS, GIT_LFS_ADVICE, stored_tensors
from onnx_fx.frontend.read.limits import MAX_FILE_BYTES, MAX_NESTING

Source = str | os.PathLike[str] | bytes | IO[bytes] | onnx.ModelProto | ir.Model
# For the location of some external data, the model file beside which it lies.
Home = Callable[[str], Path | None]

# The offset and bytes by which other formats announce themselves.
_OTHER_FORMATS = (
    (0, GIT_LFS, GIT_LFS_ADVICE),
    (4, b"ORTM", "it is in onnxruntime's own format; load the .onnx file that it was made from"),
    (4, b"TFL3", "it is a TensorFlow Lite model; convert it to ONNX first"),
    (0, b"PK\x03\x04", "it is a zip archive or a PyTorch checkpoint; unpack or export it first"),
    (0, b"\x1f\x8b", "it is compressed with gzip; unpack it first"),
    (257, b"ustar", "it is a tar archive; unpack it first"),
    (0, b"GGUF", "it is a GGUF model; export the model to ONNX first"),
    (0, b"\x89HDF", "it is an HDF5 (Keras) file; convert it to ONNX first"),
    (0, b"\x80", "it looks like a Python pickle; export the model to ONNX first"),
    (7, b'\x00{"', "it is a safetensors file, which has weights but no graph"),
)


class _NoSuchFile(ModelError, FileNotFoundError):
    pass


def _path_of(source: Source) -> Path | None:
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    return Path(os.fsdecode(name)).absolute() if isinstance(name, str | os.PathLike) else None


def describe(source: Source) -> str:
    """What messages call the model."""
    path = _path_of(source)
    return path.name if path else "the model"


def _other_format(data: bytes) -> str | None:
    if not data:
        return "it is empty; the download or the export may have failed"
    for offset, magic, advice in _OTHER_FORMATS:
        if data.startswith(magic, offset):
            return advice
    text = data[:1024].lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if text.startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
        return "it is an HTML or XML page; the download probably gave an error page or a preview"
    if text.startswith((b"<", b"{", b"ir_version")):
        return (
            "it is text; if it is a model in one of ONNX's text formats, pass the result of "
            "onnx.load(path, format=...)"
        )
    return None


def format_of(path: Path) -> str:
    """The format that ONNX's own tools expect of a file with this extension."""
    return onnx.serialization.registry.get_format_from_file_extension(path.suffix) or "protobuf"


def _parse_file(path: Path) -> onnx.ModelProto:
    """The binary format comes first, since 0.1.0 wrote it under any extension."""
    data, kind = _read_file(path), format_of(Path(path.name.lower()))
    try:
        return _parse(data)
    except ModelError:
        if kind not in ("json", "textproto") or not data.strip():
            raise
    try:
        proto = onnx.load_model_from_string(data.removeprefix(codecs.BOM_UTF8), kind)
    except (json_format.Error, text_format.Error, ValueError, RecursionError) as error:
        raise ModelError(f"not an ONNX model as {kind}: {str(error)[:300]}") from error
    if not proto.HasField("graph"):
        raise ModelError("not an ONNX model: it has no graph")
    return proto


def _parse(data: bytes) -> onnx.ModelProto:
    try:
        proto = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        reason = f"it is cut short, damaged, or nests bodies more than {MAX_NESTING} deep"
        raise ModelError(f"not an ONNX model: {_other_format(data) or reason}") from error
    if not proto.HasField("graph"):
        raise ModelError(f"not an ONNX model: {_other_format(data) or 'it has no graph'}")
    return proto


def _read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size <= MAX_FILE_BYTES:
                return file.read()
            reason = "it is over 2 GB, and a model that large keeps its weights as external data"
            raise ModelError(f"not an ONNX model: {_other_format(file.read(1024)) or reason}")
    except FileNotFoundError as error:
        raise _NoSuchFile(f"there is no file {str(path)!r}") from error
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot be read: {error}") from error


def _from_ir(model: ir.Model) -> tuple[onnx.ModelProto, Home]:
    tensors = list(stored_tensors(model))
    names = [tensor.name for tensor in tensors]
    try:
        proto = ir.to_proto(model)
    except ir.serde.SerdeError as error:
        raise ModelError(f"onnx_ir cannot serialise it: {error}") from error
    finally:
        # Serialising names each tensor after its value.
        for tensor, name in zip(tensors, names):
            if tensor.name != name:
                tensor.name = name
    homes = {
        os.fspath(tensor.location): Path(tensor.base_dir, "model.onnx").absolute()
        for tensor in tensors
        if isinstance(tensor, ir.ExternalTensor)
    }
    return proto, homes.get


def to_own_proto(source: Source) -> tuple[onnx.ModelProto, Home]:
    if isinstance(source, ir.Model):
        return _from_ir(source)
    path = _path_of(source)
    if isinstance(source, onnx.ModelProto):
        proto = onnx.ModelProto()
        proto.CopyFrom(source)
    elif isinstance(source, str | os.PathLike):
        proto = _parse_file(Path(source))
    elif isinstance(source, bytes | bytearray | memoryview):
        proto = _parse(bytes(source))
    elif hasattr(source, "read") and isinstance(source.read(0), bytes):
        proto = _parse(source.read())
    else:
        raise InputError(
            "the source must be a path, bytes, a file opened with 'rb', a ModelProto or an "
            f"onnx_ir.Model, not {type(source).__name__}"
        )
    return proto, lambda location: path
