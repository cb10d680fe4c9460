"""What an ONNX value is while its graph is converted.

A plain `fx.Node` is a tensor, list or optional at run time. The other forms stay out of tensors
until an operator needs one, so that sizes remain integers that torch can trace symbolically.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from onnx_ir import DataType
from torch import fx

from onnx_fx.common import dtypes

# Longer integer vectors are data, not sizes.
MAX_SCALARS = 64
INTEGRAL_FLOATS = (DataType.FLOAT, DataType.DOUBLE)
SCALAR_TYPES = (DataType.INT64, DataType.INT32, DataType.BOOL, *INTEGRAL_FLOATS)
# Above this, float32 skips integers.
_MAX_INTEGRAL_FLOAT = 2**24
# Arithmetic that would overflow on sizes as large as this is given code that wraps around.
LARGE_SIZE = 2**16

Scalar = int | bool | fx.Node


@dataclass(eq=False)
class Constant:
    """A value known at load. It becomes a buffer only if some operator needs it as a tensor."""

    array: np.ndarray
    name: str | None = None
    pinned: bool = False  # keeps its dtype under `.half()`

    @property
    def dtype(self) -> DataType:
        return (
            DataType.STRING
            if self.array.dtype.kind in "OSU"
            else DataType.from_numpy(self.array.dtype)
        )

    def value(self) -> torch.Tensor | np.ndarray:
        return dtypes.from_numpy(self.array)


@dataclass(eq=False)
class Scalars:
    """A small array of Python integers or booleans, each a literal or a node.

    With a float dtype they are whole numbers, as when an exporter casts a size to compare it.
    """

    items: np.ndarray
    dtype: DataType


@dataclass(eq=False)
class Quotients:
    """Integral floats divided by integral floats. Rounding them to integers needs no floats."""

    numerators: Scalars
    denominators: Scalars

    @property
    def dtype(self) -> DataType:
        return self.numerators.dtype


@dataclass(eq=False)
class IntList:
    """A vector of Python integers whose length is known only at run time, such as a shape."""

    node: fx.Node
    dtype: DataType
    shape_of: fx.Node | None = None


Symbol = fx.Node | Constant | Scalars | Quotients | IntList | None


def scalars(items: Any, dtype: DataType = DataType.INT64) -> Scalars:
    return Scalars(np.array(items, dtype=object), dtype)


def as_scalars(symbol: Symbol) -> Scalars | None:
    if isinstance(symbol, Scalars):
        return symbol
    if not isinstance(symbol, Constant):
        return None
    array, dtype = symbol.array, symbol.dtype
    if dtype not in SCALAR_TYPES or array.size > MAX_SCALARS:
        return None
    if dtype in INTEGRAL_FLOATS:
        integral = (np.abs(array) <= _MAX_INTEGRAL_FLOAT) & (array == np.trunc(array))
        if not integral.all() or np.signbit(array[array == 0]).any():
            return None
        array = array.astype(np.int64)
    return Scalars(array.astype(object), dtype)


def simplest(symbol: Scalars) -> Scalars | Constant:
    if any(isinstance(item, fx.Node) for item in symbol.items.flat):
        return symbol
    return Constant(symbol.items.astype(symbol.dtype.numpy()))


def magnitude(symbol: Any) -> int:
    """How large integers are likely to get, which tells where arithmetic may overflow."""
    if isinstance(symbol, Scalars | list):
        items = symbol if isinstance(symbol, list) else symbol.items.flat
        return max(map(magnitude, items), default=0)
    if isinstance(symbol, IntList):
        return magnitude(symbol.node)
    if isinstance(symbol, fx.Node):
        return symbol.meta.get("magnitude", LARGE_SIZE)
    return abs(int(symbol))


def with_magnitude(node: fx.Node, operation: str, operands: Sequence[Any]) -> fx.Node:
    """Record the magnitude of a node that applies an ONNX operator to the operands."""
    combine: Any = {"Mul": math.prod, "Add": sum, "Sub": sum}.get(operation, max)
    node.meta["magnitude"] = combine(map(magnitude, operands))
    return node


def literals(symbol: Symbol) -> list[Any] | None:
    """The elements of a constant."""
    return symbol.array.ravel().tolist() if isinstance(symbol, Constant) else None
