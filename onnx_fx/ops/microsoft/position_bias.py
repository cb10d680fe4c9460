"""T5's bias on attention scores, by the distance between a query and a key."""

import math

import torch
from torch import Tensor

from onnx_fx.common.graphs import MICROSOFT
from onnx_fx.ops.registry import op


@op("RelativePositionBias", MICROSOFT)
def relative_position_bias(
    bias_table: Tensor,
    query_length: int,
    key_length: int,
    max_distance: int,
    is_bidirectional: bool = False,
) -> Tensor:
    """The table has the shape `[buckets, heads]`, but holds its numbers head by head.

    Half of a direction's buckets have one distance each, and the others widen logarithmically.
    """
    buckets, heads = bias_table.shape
    count, device = buckets // 2 if is_bidirectional else buckets, bias_table.device
    exact = count // 2
    queries = torch.arange(query_length, device=device).unsqueeze(1)
    ahead = torch.arange(key_length, device=device) - queries
    distance = ahead.abs() if is_bidirectional else (-ahead).clamp(min=0)
    widths = (distance.clamp(min=exact).float() / exact).log() / math.log(max_distance / exact)
    far = (exact + (widths * (count - exact)).long()).clamp(max=count - 1)
    bucket = torch.where(distance < exact, distance, far)
    bucket = bucket + (ahead > 0) * count if is_bidirectional else bucket
    return bias_table.reshape([heads, buckets])[:, bucket].unsqueeze(0)
