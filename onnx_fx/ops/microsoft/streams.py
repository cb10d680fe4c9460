"""The residual stream of a transformer: gates on it, and hyper-connections between several."""

import torch
from torch import Tensor

from onnx_fx.common.graphs import MICROSOFT
from onnx_fx.ops.precision import at_least_float32
from onnx_fx.ops.registry import op


@op("GatedAdd", MICROSOFT)
def gated_add(x: Tensor, y: Tensor, gate: Tensor, gate_weight: Tensor | None) -> Tensor:
    return x + y * (gate if gate_weight is None else torch.sigmoid(gate @ gate_weight))


@op("ScaledSiLU", MICROSOFT)
def scaled_silu(x: Tensor, scale: Tensor | None, alpha: float = 1.0) -> Tensor:
    wide = at_least_float32(x)
    scaled = (wide * alpha if scale is None else wide * scale.reshape([])).to(x.dtype)
    return scaled * torch.sigmoid(scaled)


def _by_branch(x: Tensor, num_branches: int) -> Tensor:
    """`[..., branches, width]`, which the streams are already unless `num_branches` is given."""
    wide = at_least_float32(x)
    return wide.unflatten(-1, [num_branches, -1]) if num_branches > 0 else wide


def _gates(mix: Tensor, streams: Tensor) -> Tensor:
    """A gate for each branch or for each feature, in any of their layouts."""
    return mix.to(streams.dtype).reshape(list(streams.shape[:-1]) + [-1])


@op("BranchwiseRMSNorm", MICROSOFT)
def branchwise_rms_norm(
    x: Tensor, scale: Tensor | None, epsilon: float = 1e-5, num_branches: int = 0
) -> Tensor:
    streams = _by_branch(x, num_branches)
    y = streams * torch.rsqrt(streams.square().mean(-1, keepdim=True) + epsilon)
    y = y if scale is None else y * scale.reshape([-1, y.size(-1)])
    return y.reshape(x.shape).to(x.dtype)


@op("HyperConnectionPreMix", MICROSOFT)
def hyper_connection_pre_mix(
    streams: Tensor, pre_mix: Tensor, num_branches: int = 0, reduction_scale: float = 1.0
) -> Tensor:
    branches = _by_branch(streams, num_branches)
    return ((branches * _gates(pre_mix, branches)).sum(-2) * reduction_scale).to(streams.dtype)


@op("HyperConnectionPostMix", MICROSOFT)
def hyper_connection_post_mix(
    streams: Tensor,
    block_output: Tensor,
    post_mix: Tensor,
    stream_mix: Tensor | None,
    num_branches: int = 0,
) -> Tensor:
    branches = _by_branch(streams, num_branches)
    mixed = branches if stream_mix is None else stream_mix.to(branches.dtype).mT @ branches
    mixed = mixed + _gates(post_mix, branches) * block_output.unsqueeze(-2)
    return mixed.reshape(streams.shape).to(streams.dtype)
