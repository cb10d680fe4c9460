"""How a tensor of the file is spread over the module's parameters, and the way back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from onnx_ir import DataType
from torch import Tensor

from onnx_fx.common import dtypes
from onnx_fx.errors import InputError
from onnx_fx.ops.quantisation.linear import quantize_linear


class Grid(NamedTuple):
    """How a weight is quantised: as a whole, or along `axis`."""

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int
    level_type: int  # ONNX's number for it

    def parameters(self) -> tuple[Tensor, Tensor]:
        dtype = dtypes.torch_dtype(DataType(self.level_type))
        return (
            torch.tensor(self.scales, dtype=torch.float32, device="cpu"),
            torch.tensor(self.zero_points, dtype=dtype, device="cpu"),
        )

    def levels(self, weight: Tensor) -> Tensor:
        scale, zero = self.parameters()
        kind = self.level_type
        return quantize_linear(
            weight.cpu(), scale, zero, zero.dtype, kind, 21, self.axis, y_zero_point_type=kind
        )


class Layout(NamedTuple):
    """The tensors at `keys` hold the data in turn. Pickles keep this, as a dict."""

    keys: tuple[str, ...]
    # The data is a matrix, and the module holds its transpose.
    transposed: bool = False
    # Each of the module's tensors has these of the file's equal blocks of rows, in this order.
    gates: tuple[int, ...] = ()
    # The fields of a `Grid`, if the file has integers and the module floats.
    grid: tuple[Any, ...] = ()

    def to_file(self, tensors: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        """The file's tensor. It is a view, unless gates are put back or it is quantised."""
        if self.gates:
            places = [self.gates.index(gate) for gate in range(len(self.gates))]
            return torch.cat([regroup(tensor, places) for tensor in tensors]).reshape(shape)
        (tensor,) = tensors
        if self.grid and tensor.isnan().any():
            raise InputError(f"{self.keys[0]!r} has NaN, which the file's integers cannot hold")
        tensor = tensor.reshape(shape[::-1]).t() if self.transposed else tensor.reshape(shape)
        return Grid(*self.grid).levels(tensor) if self.grid else tensor


def regroup(tensor: Tensor, order: Sequence[int]) -> Tensor:
    blocks = tensor.chunk(len(order))
    return torch.cat([blocks[index] for index in order])
