"""The embedding of a word by a convolution over its characters."""

import torch
from torch import Tensor
from torch.nn import functional

from onnx_fx.common.graphs import MICROSOFT
from onnx_fx.ops.registry import ignores, op


@op("WordConvEmbedding", MICROSOFT)
@ignores("char_embedding_size", "conv_window_size", "embedding_size")  # the weights' shapes
def word_conv_embedding(sequence: Tensor, w: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Words are padded with the character 0. One that starts with it has the embedding 0."""
    features = torch.conv2d(functional.embedding(sequence, c).unsqueeze(1), w, b).squeeze(3)
    last = ((sequence > 0).sum(1, True) - w.size(2)).clamp(min=0)
    beyond = torch.arange(features.size(2), device=c.device) > last
    pooled = features.masked_fill(beyond.unsqueeze(1), float("-inf")).amax(2).tanh()
    return pooled.masked_fill(sequence[:, :1] <= 0, 0)
