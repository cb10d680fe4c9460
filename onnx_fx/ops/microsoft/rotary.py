"""onnxruntime's rotary embeddings."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnx_fx.common.graphs import MICROSOFT
from onnx_fx.ops import attention
from onnx_fx.ops.registry import choices, fixed, ignores, op, prepared_by


@op("RotaryEmbedding", MICROSOFT)
@choices(scale=[1.0])
@ignores("scale", "is_packed_batching")
@fixed("cos_cache", "sin_cache")
def rotary_embedding(
    input: Tensor,
    position_ids: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    if position_ids.dim() < 2:  # where the sequence starts
        steps = torch.arange(input.size(-2), device=input.device)
        position_ids = (position_ids.reshape([]) + steps).unsqueeze(0)
    if num_heads == 0 and input.dim() == 3:
        num_heads = input.size(2) // (2 * cos_cache.size(1))
    return attention.rotary_embedding(
        input,
        cos_cache.to(input.dtype),
        sin_cache.to(input.dtype),
        position_ids,
        interleaved=interleaved,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )


def _name_streams(mrope_section: list[int], mrope_layout: int = 0, **others: Any) -> dict[str, Any]:
    """Say for each angle which of the three positions it follows: time, height or width."""
    _, height, width = mrope_section
    if min(mrope_section) < 0 or sum(mrope_section) > 1 << 16:
        raise ValueError(f"mrope_section={mrope_section} does not count the angles of a head")
    streams = np.repeat(np.arange(3), mrope_section)
    if mrope_layout == 1:
        streams[:] = 0
        streams[1 : 3 * height : 3], streams[2 : 3 * width : 3] = 1, 2
    return others | {"streams": streams}


@op("MRotaryEmbedding", MICROSOFT)
@choices(mrope_layout=(0, 1), is_packed_batching=[0])
@prepared_by(_name_streams)
@ignores("is_packed_batching")
@fixed("cos_cache", "sin_cache")
def multimodal_rotary_embedding(
    input: Tensor,
    position_ids: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    streams: Tensor,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    if num_heads == 0 and input.dim() == 3:
        num_heads = input.size(2) // (2 * cos_cache.size(1))
    rows = position_ids.index_select(0, streams).movedim(0, -1)
    columns = torch.arange(streams.size(0), device=streams.device)
    cos, sin = cos_cache[rows, columns] * scale, sin_cache[rows, columns] * scale
    cos, sin = cos.to(input.dtype), sin.to(input.dtype)
    return attention.rotary_embedding(
        input, cos, sin, None, interleaved, num_heads, rotary_embedding_dim
    )
