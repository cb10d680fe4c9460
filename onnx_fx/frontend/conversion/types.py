"""ONNX's types as Python annotations and as descriptions of a model's inputs and outputs."""

from typing import Any, Optional

import numpy as np
import onnx_ir as ir
from torch import Tensor

from onnx_fx.frontend.read.maps import as_map
from onnx_fx.runtime.signature import Port


def _scalar_type(number: int) -> type:
    name = next((dtype.name for dtype in ir.DataType if dtype == number), "")
    return str if name == "STRING" else int if "INT" in name else float


def _python_type(onnx_type: Any) -> Any:
    if isinstance(onnx_type, ir.OptionalType):
        return Optional[_python_type(onnx_type.elem_type)]  # noqa: UP045 (fx cannot print `|`)
    if isinstance(onnx_type, ir.SequenceType):
        holds_maps = as_map(onnx_type.elem_type) is not None
        return list[_python_type(onnx_type.elem_type) if holds_maps else Tensor]  # type: ignore[misc]
    if (mapping := as_map(onnx_type)) is not None:
        key, value = mapping.key_type, mapping.value_type.tensor_type.elem_type
        return dict[_scalar_type(key), _scalar_type(value)]  # type: ignore[misc]
    return np.ndarray if onnx_type and onnx_type.dtype == ir.DataType.STRING else Tensor


def python_type_of(value: ir.Value) -> Any:
    return _python_type(value.type)


def _kind(onnx_type: Any) -> str:
    if isinstance(onnx_type, ir.OpaqueType):
        return "opaque" if as_map(onnx_type) is None else "map"
    return "sequence" if isinstance(onnx_type, ir.SequenceType) else "tensor"


def port(value: ir.Value, identifier: str = "") -> Port:
    optional = isinstance(value.type, ir.OptionalType)
    assert value.graph is not None
    declared = value.graph.meta["declared_shapes"].get(value.name)
    shape = value.shape if declared is None else declared
    return Port(
        name=value.name or "",
        identifier=identifier,
        kind=_kind(value.type.elem_type if value.type and optional else value.type),
        optional=optional,
        dtype=value.dtype.name if value.dtype else None,
        shape=None if shape is None else tuple(n if isinstance(n, int) else n.value for n in shape),
    )
