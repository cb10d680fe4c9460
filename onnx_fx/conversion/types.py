"""ONNX's types as Python annotations and as descriptions of a model's inputs and outputs."""

from typing import Any, Optional

import numpy as np
import onnx_ir as ir
from torch import Tensor

from onnx_fx.runtime.signature import Port


def _python_type(onnx_type: Any) -> Any:
    if isinstance(onnx_type, ir.OptionalType):
        return Optional[_python_type(onnx_type.elem_type)]  # noqa: UP045 (fx cannot print `|`)
    if isinstance(onnx_type, ir.SequenceType):
        return list[Tensor]
    return np.ndarray if onnx_type and onnx_type.dtype == ir.DataType.STRING else Tensor


def python_type_of(value: ir.Value) -> Any:
    return _python_type(value.type)


def port(value: ir.Value, identifier: str = "") -> Port:
    optional = isinstance(value.type, ir.OptionalType)
    held = value.type.elem_type if value.type and optional else value.type
    shape = value.shape
    return Port(
        name=value.name or "",
        identifier=identifier,
        kind="sequence" if isinstance(held, ir.SequenceType) else "tensor",
        optional=optional,
        dtype=None if value.dtype is None else value.dtype.name,
        shape=None if shape is None else tuple(n if isinstance(n, int) else n.value for n in shape),
    )
