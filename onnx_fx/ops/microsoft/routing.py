"""The router that DeepSeek-V3 and its relatives have in front of their experts."""

import torch
from torch import Tensor

from onnx_fx.common.graphs import MICROSOFT
from onnx_fx.ops import sorting
from onnx_fx.ops.precision import at_least_float32, narrowed
from onnx_fx.ops.registry import op


def _among_best(scores: Tensor, count: int) -> Tensor:
    places = sorting.top_k(scores, min(count, scores.size(1)), 1)[1]
    return torch.zeros_like(scores, dtype=torch.bool).scatter(1, places, True)


@op("MoEGroupRouter", MICROSOFT)
def moe_group_router(
    logits: Tensor,
    expert_bias: Tensor,
    projection_weight: Tensor | None,
    top_k: int,
    n_group: int = 1,
    topk_group: int = 1,
    group_topk: int = 2,
    router_sentinel: float = -10000.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """The log weights of the best experts of the best groups, all scores, and all weights."""
    wide = at_least_float32(logits).reshape([-1, logits.size(-1)])
    if projection_weight is not None:
        wide = wide @ projection_weight.to(wide.dtype).t()
    weights = torch.sigmoid(wide)
    scores = weights + expert_bias
    groups = scores.detach().unflatten(1, [n_group, -1])
    is_open = _among_best(groups.topk(min(group_topk, groups.size(2)))[0].sum(2), topk_group)
    eligible = groups.masked_fill(~is_open.unsqueeze(2), float("-inf")).flatten(1)
    routed = torch.where(
        _among_best(eligible, top_k), weights.clamp(min=1e-20).log(), router_sentinel
    )
    return (
        narrowed(routed, logits.dtype),
        scores.to(expert_bias.dtype),
        weights.to(expert_bias.dtype),
    )
