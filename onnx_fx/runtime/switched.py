"""Operators that follow `train()` and `eval()`, for nodes that torch's own layers do not fit."""

import torch
from torch import Tensor, nn

from onnx_fx.ops.normalisation import old_batch_norm_with_statistics
from onnx_fx.ops.random import STREAM, dropout_with_mask, new_stream
from onnx_fx.pickles import pickled_as


@pickled_as("SwitchedBatchNorm")
class SwitchedBatchNorm(nn.Module):
    """BatchNormalization with all its outputs. It is given its tensors, and changes none."""

    __constants__ = ["epsilon", "momentum"]

    def __init__(self, epsilon: float, momentum: float) -> None:
        super().__init__()
        self.epsilon, self.momentum = epsilon, momentum

    def forward(
        self, x: Tensor, scale: Tensor, b: Tensor, mean: Tensor, var: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        return old_batch_norm_with_statistics(
            x, scale, b, mean, var, self.epsilon, not self.training, self.momentum
        )


@pickled_as("SwitchedDropout")
class SwitchedDropout(nn.Module):
    """Dropout that is given its ratio, and returns its mask too."""

    random_stream: Tensor | None

    def __init__(self, seed: int | None = None) -> None:
        super().__init__()
        self.seed = seed
        stream = None if seed is None else torch.from_numpy(new_stream(seed))
        self.register_buffer(STREAM, stream, persistent=False)

    def forward(self, data: Tensor, ratio: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return dropout_with_mask(data, ratio, self.training, self.random_stream)
