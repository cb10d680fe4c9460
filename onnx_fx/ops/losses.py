"""Classification losses."""

import torch
from torch import Tensor

from onnx_fx.ops.activations import log_softmax
from onnx_fx.ops.precision import at_least_float32
from onnx_fx.ops.registry import choices, op

_REDUCTIONS = ("none", "sum", "mean")


@op("NegativeLogLikelihoodLoss", since=12)
@choices(reduction=_REDUCTIONS)
def negative_log_likelihood(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    # torch's own loss gives `weight` no gradient, and always ignores some label.
    if ignore_index is None:
        ignored = torch.zeros_like(target, dtype=torch.bool)
    else:
        ignored = target == ignore_index
    labels = target.long().masked_fill(ignored, 0)
    losses = -at_least_float32(input.gather(1, labels.unsqueeze(1)).squeeze(1))
    weights = torch.ones_like(losses) if weight is None else at_least_float32(weight[labels])
    weights = weights.masked_fill(ignored, 0)
    losses = losses.masked_fill(ignored, 0) * weights
    if reduction == "sum":
        losses = losses.sum()
    elif reduction == "mean":
        # Without weights ONNX spells it with ReduceMean, whose mean of nothing is 0.
        is_plain = weight is None and ignore_index is None
        losses = losses.sum() / (weights.sum().clamp(min=1) if is_plain else weights.sum())
    return losses.to(input.dtype)


@op("SoftmaxCrossEntropyLoss", since=12)
@choices(reduction=_REDUCTIONS)
def softmax_cross_entropy(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor]:
    log_prob = log_softmax(at_least_float32(scores), 1)
    loss = negative_log_likelihood(log_prob, labels, weights, ignore_index, reduction)
    return loss.to(scores.dtype), log_prob.to(scores.dtype)
