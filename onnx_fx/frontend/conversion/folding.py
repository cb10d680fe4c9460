"""Run operators at load: on small constants, and to rearrange sizes."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from torch import Tensor

from onnx_fx.common import dtypes
from onnx_fx.frontend.conversion.attributes import definition, signature_of
from onnx_fx.frontend.conversion.binder import bind, returns_several
from onnx_fx.frontend.conversion.scope import Scope
from onnx_fx.frontend.conversion.symbols import (
    MAX_SCALARS,
    Constant,
    Scalars,
    Symbol,
    as_scalars,
    simplest,
)
from onnx_fx.ops.registry import is_standard

# The most elements that a folded node may read or produce.
MAX_FOLDED = 1024

# Operators that only move the elements of their first input, or for Concat of all inputs.
MOVING = (
    *("Concat", "Expand", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze"),
    *("Tile", "Transpose", "Unsqueeze"),
)
_FOLDED = (
    *MOVING,
    *("Abs", "Add", "And", "Cast", "CastLike", "Ceil", "ConstantOfShape", "Div", "Equal", "Floor"),
    *("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min", "Mod", "Mul", "Neg", "Not"),
    *("Or", "Pow", "Range", "Reciprocal", "ReduceProd", "ReduceSum", "Shape", "Size", "Sqrt"),
    *("Sub", "Where", "Xor"),
)


class Evaluator(Scope):
    """A scope that gives the binder real values in place of nodes."""

    def __init__(self) -> None:
        self.pinned = True

    def tensor(self, symbol: Symbol) -> Any:
        assert isinstance(symbol, Constant)
        return symbol.value()

    def dtype(self, dtype: ir.DataType) -> Any:
        return dtypes.torch_dtype(dtype)

    def device(self) -> Any:
        return "cpu"


def _largest_result(node: ir.Node, arrays: list[np.ndarray]) -> float:
    if node.op_type == "Range":
        start, limit, delta = (float(array.item()) for array in arrays)
        return abs((limit - start) / delta)
    if node.op_type == "ConstantOfShape":
        return math.prod(arrays[0].ravel().tolist())
    if node.op_type in ("Expand", "Tile"):
        return math.prod(arrays[1].ravel().tolist()) * arrays[0].size
    if node.op_type == "Concat":
        return sum(array.size for array in arrays)
    if node.op_type in MOVING:
        return arrays[0].size * (arrays[1].size if node.op_type == "Gather" else 1)
    if node.op_type in ("ReduceProd", "ReduceSum", "CastLike"):
        return arrays[0].size
    return math.prod(np.broadcast_shapes(*(array.shape for array in arrays)))


def _evaluate(node: ir.Node, inputs: list[Symbol]) -> list[Any] | None:
    """The results, or None if they would be large or the node fails.

    A node that fails is left for run time: it may be in a branch that is never taken.
    """
    function = definition(node)
    assert function is not None
    arrays = [symbol.array for symbol in inputs if isinstance(symbol, Constant)]
    try:
        if not _largest_result(node, arrays) <= MAX_FOLDED:
            return None
        args, kwargs = bind(Evaluator(), node, inputs, signature_of(function))
        results = function(*args, **kwargs)
    except (RuntimeError, ValueError, IndexError, TypeError, ArithmeticError):
        return None
    return list(results) if returns_several(node, function) else [results]


def fold(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> list[Symbol] | None:
    to = node.outputs[0].dtype
    if not is_standard(node, *_FOLDED) or to == ir.DataType.STRING:
        return None
    if node.op_type == "CastLike" and to is not None and to not in dtypes.FLOATS:
        inputs = [inputs[0], Constant(np.empty(0, to.numpy()))]
    given = [symbol for symbol in inputs if symbol is not None]
    if not all(
        isinstance(symbol, Constant) and symbol.dtype != ir.DataType.STRING for symbol in given
    ):
        return None
    results = _evaluate(node, inputs)
    if results is None or not all(isinstance(result, Tensor) for result in results):
        return None
    return [
        Constant(dtypes.to_numpy(result, output.dtype), "constant")
        for result, output in zip(results, node.outputs)
    ]


def rearrange(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> list[Symbol] | None:
    """Move scalars by running the operator on their positions."""
    if not is_standard(node, *MOVING):
        return None
    data_count = len(inputs) if node.op_type == "Concat" else 1
    if not all(symbol is None or isinstance(symbol, Constant) for symbol in inputs[data_count:]):
        return None
    items: list[Any] = []
    positions: list[Symbol] = []
    for symbol in inputs[:data_count]:
        if (part := as_scalars(symbol)) is None:
            return None
        positions.append(
            Constant(len(items) + np.arange(part.items.size).reshape(part.items.shape))
        )
        items.extend(part.items.flat)
        dtype = part.dtype
    results = _evaluate(node, positions + inputs[data_count:])
    if results is None or any(result.numel() > MAX_SCALARS for result in results):
        return None
    pool = np.array(items, dtype=object)
    return [simplest(Scalars(pool[r.numpy().ravel()].reshape(r.shape), dtype)) for r in results]
