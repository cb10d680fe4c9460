"""Check that a stored tensor holds what it declares, and make sparse ones dense."""

import math

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, numpy_helper

from onnx_fx.errors import ModelError, UnsupportedError
from onnx_fx.frontend.read.limits import MAX_RANK

_KNOWN_TYPES = frozenset(ir.DataType) - {ir.DataType.UNDEFINED}
_NUMBER_FIELDS = ("float_data", "double_data", "int32_data", "int64_data", "uint64_data")
# Strides are counted in 64 bits, even where a size of 0 leaves nothing to store.
_MAX_EXTENT = 2**58


def _element_count(name: str, dims: list[int]) -> int:
    if len(dims) > MAX_RANK:
        raise UnsupportedError(f"the tensor {name!r} has more than {MAX_RANK} axes")
    if min(dims, default=0) < 0 or math.prod(filter(None, dims)) > _MAX_EXTENT:
        raise ModelError(f"the tensor {name!r} has the impossible shape {dims}")
    return math.prod(dims)


def _stored_and_needed(tensor: TensorProto, count: int) -> tuple[int, int, str]:
    dtype = ir.DataType(tensor.data_type)
    if dtype == ir.DataType.STRING:
        return len(tensor.string_data), count, "strings"
    byte_count = -(-count * dtype.bitwidth // 8)
    if tensor.HasField("raw_data"):
        return len(tensor.raw_data), byte_count, "bytes"
    field = onnx.helper.tensor_dtype_to_field(tensor.data_type)
    if wrong := [name for name in _NUMBER_FIELDS if name != field and getattr(tensor, name)]:
        raise ModelError(f"the tensor {tensor.name!r} is of type {dtype.name} but has {wrong[0]}")
    stored = len(getattr(tensor, field))
    if dtype.bitwidth in (2, 4):
        return stored, byte_count, "bytes"
    return stored, count * (2 if "COMPLEX" in dtype.name else 1), "numbers"


def check_tensor(tensor: TensorProto) -> None:
    name, dims = tensor.name, list(tensor.dims)
    if tensor.data_type not in _KNOWN_TYPES:
        raise ModelError(f"the tensor {name!r} has the unknown element type {tensor.data_type}")
    count = _element_count(name, dims)
    if tensor.data_location == TensorProto.EXTERNAL:
        if tensor.data_type == TensorProto.STRING:
            raise ModelError(f"the tensor {name!r} holds strings, which cannot be external data")
        return
    stored, needed, unit = _stored_and_needed(tensor, count)
    if stored != needed:
        raise ModelError(
            f"the tensor {name!r} holds {stored} {unit}, but its shape {dims} needs {needed}"
        )
    try:
        for text in tensor.string_data:
            text.decode()
        # With the right length, only these can still be unreadable.
        if not count or "FLOAT6" in ir.DataType(tensor.data_type).name:
            ir.serde.deserialize_tensor(tensor).numpy()
    except (ValueError, AssertionError) as error:
        raise ModelError(f"the tensor {name!r} has invalid data: {error}") from error


def dense_bytes(sparse: onnx.SparseTensorProto) -> int:
    for part in (sparse.values, sparse.indices):
        check_tensor(part)
        if part.data_location == TensorProto.EXTERNAL:
            raise UnsupportedError(f"the sparse tensor {sparse.values.name!r} has external data")
    itemsize = ir.DataType(sparse.values.data_type).numpy().itemsize
    return _element_count(sparse.values.name, list(sparse.dims)) * itemsize


def dense(sparse: onnx.SparseTensorProto) -> TensorProto:
    """Call `dense_bytes` first, which checks the parts."""
    name, dims = sparse.values.name, tuple(sparse.dims)
    values, indices = map(numpy_helper.to_array, (sparse.values, sparse.indices))
    array = np.full(math.prod(dims), "" if values.dtype == object else 0, values.dtype)
    try:
        if indices.dtype.kind != "i" or values.shape != indices.shape[:1]:
            raise ValueError("there must be one integer index for each value")
        coordinates, sizes = (indices.T, dims) if indices.ndim == 2 else ([indices], [array.size])
        if values.size:
            array[np.ravel_multi_index(tuple(coordinates), sizes)] = values
    except (ValueError, IndexError, TypeError) as error:
        raise ModelError(f"the sparse tensor {name!r} has invalid indices: {error}") from error
    return numpy_helper.from_array(array.reshape(dims), name)
