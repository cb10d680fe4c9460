"""Parse any accepted kind of source."""

import os
from pathlib import Path
from typing import IO

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnx_fx.errors import ModelError

Source = str | os.PathLike[str] | bytes | IO[bytes] | onnx.ModelProto | ir.Model


def describe(source: Source) -> str:
    """What messages call the model."""
    return Path(source).name if isinstance(source, str | os.PathLike) else "the model"


def parse(source: Source) -> ir.Model:
    try:
        if isinstance(source, ir.Model):
            return source.clone()
        if isinstance(source, onnx.ModelProto):
            return ir.from_proto(source)
        if isinstance(source, str | os.PathLike):
            return ir.load(Path(source).absolute(), format="protobuf")
        data = source if isinstance(source, bytes) else source.read()
        return ir.from_proto(onnx.load_model_from_string(data))
    except DecodeError as error:
        raise ModelError(f"{describe(source)} is not an ONNX model: {error}") from error
