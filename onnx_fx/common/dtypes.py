"""ONNX element types as torch holds them, and arrays to tensors and back."""

from typing import Any

import numpy as np
import torch
from onnx_ir import DataType

from onnx_fx.errors import UnsupportedError

_NATIVE = {
    DataType.BOOL: torch.bool,
    DataType.INT8: torch.int8,
    DataType.INT16: torch.int16,
    DataType.INT32: torch.int32,
    DataType.INT64: torch.int64,
    DataType.UINT8: torch.uint8,
    DataType.UINT16: torch.uint16,
    DataType.UINT32: torch.uint32,
    DataType.UINT64: torch.uint64,
    DataType.FLOAT16: torch.float16,
    DataType.FLOAT: torch.float32,
    DataType.DOUBLE: torch.float64,
    DataType.COMPLEX64: torch.complex64,
    DataType.COMPLEX128: torch.complex128,
}
# NumPy knows these only through ml_dtypes, so they cross as raw bits.
_BY_BITS = {
    DataType.BFLOAT16: torch.bfloat16,
    DataType.FLOAT8E4M3FN: torch.float8_e4m3fn,
    DataType.FLOAT8E4M3FNUZ: torch.float8_e4m3fnuz,
    DataType.FLOAT8E5M2: torch.float8_e5m2,
    DataType.FLOAT8E5M2FNUZ: torch.float8_e5m2fnuz,
    DataType.FLOAT8E8M0: torch.float8_e8m0fnu,
}
# torch cannot compute with less than a byte, so these are held unpacked, by value.
_WIDENED = {
    DataType.INT4: DataType.INT8,
    DataType.INT2: DataType.INT8,
    DataType.UINT4: DataType.UINT8,
    DataType.UINT2: DataType.UINT8,
    DataType.FLOAT4E2M1: DataType.FLOAT,
    DataType.FLOAT6E2M3: DataType.FLOAT,
    DataType.FLOAT6E3M2: DataType.FLOAT,
}
_TO_TORCH = _NATIVE | _BY_BITS
_FROM_TORCH = {value: key for key, value in _TO_TORCH.items()}
# The types that torch can hold.
HELD = frozenset(_TO_TORCH | _WIDENED)

# The types that `.half()`, `.bfloat16()`, `.float()` and `.double()` change.
FLOATS = frozenset({DataType.FLOAT16, DataType.BFLOAT16, DataType.FLOAT, DataType.DOUBLE})

# ONNX's type numbers as attributes of a module, which is where TorchScript can read constants.
FLOAT16 = int(DataType.FLOAT16)
BFLOAT16 = int(DataType.BFLOAT16)
FLOAT = int(DataType.FLOAT)
DOUBLE = int(DataType.DOUBLE)
STRING = int(DataType.STRING)
INT4 = int(DataType.INT4)
UINT4 = int(DataType.UINT4)
INT2 = int(DataType.INT2)
UINT2 = int(DataType.UINT2)
FLOAT4E2M1 = int(DataType.FLOAT4E2M1)
FLOAT6E2M3 = int(DataType.FLOAT6E2M3)
FLOAT6E3M2 = int(DataType.FLOAT6E3M2)


def torch_dtype(dtype: DataType) -> torch.dtype:
    """The dtype of the tensors that hold values of this ONNX type."""
    held_as = _TO_TORCH.get(_WIDENED.get(dtype, dtype))
    if held_as is None:
        raise UnsupportedError(f"torch has no tensors of type {dtype.name}")
    return held_as


def onnx_dtype(dtype: torch.dtype) -> DataType:
    return _FROM_TORCH[dtype]


def from_numpy(array: Any) -> torch.Tensor | np.ndarray:
    """A tensor with its own copy of the data. Strings stay in NumPy, as `str` objects."""
    array = np.asarray(array)
    if array.dtype.kind in "OSU":
        text = [
            item.decode() if isinstance(item, bytes) else item for item in array.ravel().tolist()
        ]
        return np.array(text, dtype=object).reshape(array.shape)
    dtype = DataType.from_numpy(array.dtype)
    if dtype in _BY_BITS:
        return torch.from_numpy(array.view(f"i{array.itemsize}").copy()).view(_BY_BITS[dtype])
    return torch.from_numpy(array.astype(_WIDENED.get(dtype, dtype).numpy(), order="C"))


def to_numpy(tensor: torch.Tensor, declared: DataType | None = None) -> np.ndarray:
    """The tensor as an array. `declared` restores a type that is held widened."""
    tensor = tensor.detach().cpu()
    dtype = onnx_dtype(tensor.dtype)
    if dtype in _BY_BITS:
        bits = torch.int16 if tensor.element_size() == 2 else torch.int8
        return tensor.view(bits).numpy().view(dtype.numpy())
    array = tensor.numpy()
    return array.astype(declared.numpy()) if declared in _WIDENED else array
