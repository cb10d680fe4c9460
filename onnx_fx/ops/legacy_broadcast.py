"""Elementwise operators before opset 7, where an attribute says how operands line up."""

from torch import Tensor

from onnx_fx.ops import arithmetic, logic
from onnx_fx.ops.registry import op


def _aligned(b: Tensor, a: Tensor, broadcast: bool, axis: int | None) -> Tensor:
    """`b`, with its first axis under `axis` of `a`. Without an axis, their last axes meet."""
    if not broadcast or axis is None:
        return b
    following = (a.dim() - axis if axis >= 0 else -axis) - b.dim()
    if following < 0 and b.numel() != 1:
        raise ValueError(f"cannot broadcast {b.shape} to {a.shape} from axis {axis}")
    return b.reshape(list(b.shape) + [1 for _ in range(following)])


@op("Add")
def add(a: Tensor, b: Tensor, broadcast: bool = False, axis: int | None = None) -> Tensor:
    return arithmetic.add(a, _aligned(b, a, broadcast, axis))


@op("Sub")
def sub(a: Tensor, b: Tensor, broadcast: bool = False, axis: int | None = None) -> Tensor:
    return arithmetic.sub(a, _aligned(b, a, broadcast, axis))


@op("Mul")
def mul(a: Tensor, b: Tensor, broadcast: bool = False, axis: int | None = None) -> Tensor:
    return a * _aligned(b, a, broadcast, axis)


@op("Div")
def div(a: Tensor, b: Tensor, broadcast: bool = False, axis: int | None = None) -> Tensor:
    return arithmetic.div(a, _aligned(b, a, broadcast, axis))


@op("Pow")
def power(a: Tensor, b: Tensor, broadcast: bool = False, axis: int | None = None) -> Tensor:
    return arithmetic.power(a, _aligned(b, a, broadcast, axis))


@op("And")
def logical_and(a: Tensor, b: Tensor, broadcast: bool = False, axis: int | None = None) -> Tensor:
    return a & _aligned(b, a, broadcast, axis)


@op("Or")
def logical_or(a: Tensor, b: Tensor, broadcast: bool = False, axis: int | None = None) -> Tensor:
    return a | _aligned(b, a, broadcast, axis)


@op("Xor")
def logical_xor(a: Tensor, b: Tensor, broadcast: bool = False, axis: int | None = None) -> Tensor:
    return a ^ _aligned(b, a, broadcast, axis)


@op("Equal")
def equal(a: Tensor, b: Tensor, broadcast: bool = False, axis: int | None = None) -> Tensor:
    return a == _aligned(b, a, broadcast, axis)


@op("Less")
def less(a: Tensor, b: Tensor, broadcast: bool = False, axis: int | None = None) -> Tensor:
    return logic.less(a, _aligned(b, a, broadcast, axis))


@op("Greater")
def greater(a: Tensor, b: Tensor, broadcast: bool = False, axis: int | None = None) -> Tensor:
    return logic.greater(a, _aligned(b, a, broadcast, axis))
