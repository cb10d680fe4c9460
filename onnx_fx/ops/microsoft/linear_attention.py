"""onnxruntime's forms of the layers that carry a state of fixed size, and their gates."""

import torch
from torch import Tensor
from torch.nn import functional

from onnx_fx.common.graphs import MICROSOFT
from onnx_fx.ops import linear_attention as standard
from onnx_fx.ops.attention import share_heads
from onnx_fx.ops.precision import at_least_float32
from onnx_fx.ops.registry import choices, ignores, op

# Attributes that only onnxruntime's CUDA kernels take, with the values that leave them off.
_CUDA_ONLY = {
    "input_channel_offset": [0],
    "input_channels": [0],
    "state_channels_last": [-1],
    "state_length": [0],
    "state_update_capacity": [0],
    "state_window": [0],
}


@op("CausalConvWithState", MICROSOFT)
@choices(activation=("none", "silu", "swish"), ndim=[1], **_CUDA_ONLY)
@ignores("ndim", *_CUDA_ONLY)
def causal_conv_with_state(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past_state: Tensor | None = None,
    activation: str = "none",
    dilation: int = 1,
    channels_last: bool = False,
) -> tuple[Tensor, Tensor]:
    if not channels_last:
        return standard.causal_conv(input, weight, bias, past_state, activation, dilation)
    if past_state is not None:
        past_state = past_state.flatten(2).mT
    y, state = standard.causal_conv(
        input.flatten(2).mT, weight, bias, past_state, activation, dilation
    )
    channels = list(input.shape[2:])
    return y.mT.unflatten(2, channels), state.mT.unflatten(2, channels)


@op("LinearAttention", MICROSOFT)
@choices(update_rule=("linear", "gated", "delta", "gated_delta"), state_window=[0])
@ignores("chunk_size", "state_window")
def linear_attention_with_shared_keys(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_state: Tensor | None,
    decay: Tensor | None,
    beta: Tensor | None,
    kv_num_heads: int,
    q_num_heads: int,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
) -> tuple[Tensor, Tensor]:
    """`kv_num_heads` counts the states. Queries and keys may have fewer heads, which they share."""
    width = query.size(2) // q_num_heads
    heads = max(q_num_heads, kv_num_heads)
    query = share_heads(query.unflatten(2, [q_num_heads, width]), heads, 2).flatten(2)
    key = share_heads(key.unflatten(2, [key.size(2) // width, width]), kv_num_heads, 2).flatten(2)
    y, state, _ = standard.linear_attention(
        query, key, value, past_state, decay, beta, kv_num_heads, heads, 2, scale, update_rule
    )
    return y, state


@op("LinearAttentionGate", MICROSOFT)
def linear_attention_gate(
    a: Tensor, dt_bias: Tensor, decay_scale: Tensor, b: Tensor | None, output_count: int
) -> tuple[Tensor, Tensor]:
    if b is None and output_count > 1:
        raise ValueError("the output beta needs the input b")
    decay = (decay_scale * functional.softplus(at_least_float32(a) + dt_bias)).to(a.dtype)
    return decay, decay if b is None else torch.sigmoid(b)


@op("GatedRMSNorm", MICROSOFT)
@choices(activation=("silu", "swish", "sigmoid"))
def gated_rms_norm(
    x: Tensor, scale: Tensor, gate: Tensor, activation: str = "silu", epsilon: float = 1e-5
) -> Tensor:
    groups = at_least_float32(x).unflatten(-1, [x.size(-1) // scale.size(0), scale.size(0)])
    normalised = groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + epsilon) * scale
    gate = at_least_float32(gate)
    gate = torch.sigmoid(gate) if activation == "sigmoid" else functional.silu(gate)
    return (normalised.flatten(-2) * gate).to(x.dtype)
