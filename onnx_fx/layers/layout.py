"""How a tensor of the file is spread over the module's parameters, and the way back."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    """The tensors at `keys` hold the data in turn. Pickles keep this, as a dict."""

    keys: tuple[str, ...]
    # The data is a matrix, and the module holds its transpose.
    transposed: bool = False
    # Each of the module's tensors has these of the file's equal blocks of rows, in this order.
    gates: tuple[int, ...] = ()

    def to_file(self, tensors: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        """The file's tensor. It is a view, unless gates are put back."""
        if self.gates:
            places = [self.gates.index(gate) for gate in range(len(self.gates))]
            return torch.cat([regroup(tensor, places) for tensor in tensors]).reshape(shape)
        (tensor,) = tensors
        return tensor.reshape(shape[::-1]).t() if self.transposed else tensor.reshape(shape)


def regroup(tensor: Tensor, order: Sequence[int]) -> Tensor:
    blocks = tensor.chunk(len(order))
    return torch.cat([blocks[index] for index in order])
