"""GatedDeltaNet and the convolution before it, for a batch or for packed requests."""

import torch
from torch import Tensor
from torch.nn import functional

from onnx_fx.common.graphs import MICROSOFT
from onnx_fx.ops.attention import share_heads
from onnx_fx.ops.linear_attention import causal_conv, linear_attention
from onnx_fx.ops.microsoft import requests
from onnx_fx.ops.precision import at_least_float32
from onnx_fx.ops.registry import choices, ignores, op
from onnx_fx.ops.sizes import read_int


@op("VarlenCausalConvWithState", MICROSOFT)
@choices(activation=("none", "silu", "swish"))
def varlen_causal_conv(
    input: Tensor,
    weight: Tensor,
    cumulative_sequence_length: Tensor,
    bias: Tensor | None,
    initial_state: Tensor,
    capture_count: Tensor | None,
    kernel_delta: Tensor | None,
    previous_mask: Tensor | None,
    activation: str = "none",
    dilation: int = 1,
    delta_offset: int = 0,
    group_size: int = 1,
    state_update_capacity: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    offsets = cumulative_sequence_length
    if initial_state.size(2) != (weight.size(2) - 1) * dilation:
        raise ValueError(f"initial_state should hold {(weight.size(2) - 1) * dilation} samples")
    samples, places, last = requests.with_histories(input, initial_state.mT, offsets)
    if kernel_delta is None and previous_mask is None:
        y = causal_conv(samples.t().unsqueeze(0), weight, bias, None, activation, dilation)[0]
        y = y[0].t()[places]
    else:
        is_plain = weight.size(2) == 2 and dilation == 1 and activation == "none" and bias is None
        if kernel_delta is None or previous_mask is None or not is_plain:
            raise ValueError("kernel_delta needs previous_mask, and two taps without other options")
        deltas = kernel_delta.narrow(1, delta_offset, 2).repeat_interleave(group_size, 2)
        previous = (weight[:, 0, 0] + deltas[:, 1]) * samples[places - 1] * previous_mask
        y = (weight[:, 0, 1] + deltas[:, 0]) * input + previous
    first, present = requests.leading(offsets, state_update_capacity, capture_count)
    return y, samples[last].mT, input[first].masked_fill(~present.unsqueeze(2), 0)


def _log_decay(
    decay: Tensor, a_log: Tensor | None, dt_bias: Tensor | None, activation: str, bound: float
) -> Tensor:
    """`decay` is `[tokens, heads, 1 or width]`."""
    if activation == "none":
        return decay
    if a_log is None or dt_bias is None:
        raise ValueError(f"gate_activation={activation} needs a_log and dt_bias")
    rate = at_least_float32(a_log).exp().unsqueeze(1)
    shifted = decay + dt_bias.reshape([decay.size(1), -1])
    if activation in ["softplus", "qwen"]:
        return -rate * functional.softplus(shifted)
    return bound * torch.sigmoid(rate * shifted)


def _unit(x: Tensor, epsilon: float) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + epsilon)


def _recur(
    tokens: list[Tensor], state: Tensor, rule: str, scale: float, outputs: int
) -> list[Tensor]:
    """`tokens` has queries, keys, values, log decays and rates, `[requests, steps, heads, width]`.

    Returns the outputs, the last state, and with 3 `outputs` the state after each step.
    """
    heads = state.size(1)
    q, k, v, decay, beta = [share_heads(x, heads, 2).flatten(2) for x in tokens]
    gate, rate = decay if "gated" in rule else None, beta if "delta" in rule else None
    return list(linear_attention(q, k, v, state, gate, rate, heads, heads, outputs, scale, rule))


def _transitions(tokens: list[Tensor], state: Tensor, rule: str, present: Tensor) -> Tensor:
    """For each request, the decays, keys and corrections from which its steps can be replayed."""
    _, keys, deltas, decay, beta = tokens
    if "delta" in rule:
        after = _recur(tokens, state, rule, 0.0, 3)[2]
        before = torch.cat([state.unsqueeze(1), after[:, :-1]], 1)
        decayed = share_heads(keys, state.size(1), 2) * decay.exp()
        deltas = beta * (deltas - (decayed.unsqueeze(3) @ before).squeeze(3))
    absent = ~present[:, :, None, None]
    return torch.cat([x.masked_fill(absent, 0).flatten(1) for x in [decay.exp(), keys, deltas]], 1)


@op("GatedDeltaNet", MICROSOFT)
@choices(
    update_rule=("linear", "gated", "delta", "gated_delta"),
    gate_activation=("none", "softplus", "qwen", "sigmoid", "kda"),
    beta_activation=("none", "sigmoid"),
)
@ignores("chunk_size")
def gated_delta_net(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    cu_seqlens: Tensor | None,
    decay: Tensor | None,
    beta: Tensor | None,
    initial_state: Tensor | None,
    a_log: Tensor | None,
    dt_bias: Tensor | None,
    capture_count: Tensor | None,
    state_update_active: Tensor | None,
    update_rule: str = "gated_delta",
    gate_activation: str = "none",
    beta_activation: str = "none",
    gate_lower_bound: float = -5.0,
    qk_l2_norm: bool = False,
    scale: float = 0.0,
    state_update_capacity: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    if (decay is None) == ("gated" in update_rule) or (beta is None) == ("delta" in update_rule):
        raise ValueError("decay goes with the gated update rules, and beta with the delta rules")
    if key is None or value is None:
        if initial_state is None:
            raise ValueError("packed queries, keys and values need initial_state")
        _, heads, depth, width = initial_state.shape
        size = (query.size(-1) - heads * depth) // 2
        query, key, value = query.split([size, size, heads * depth], -1)
        query, key = query.unflatten(-1, [-1, width]), key.unflatten(-1, [-1, width])
        value = value.unflatten(-1, [heads, depth])
    q, k, v = [at_least_float32(x).flatten(0, -3) for x in [query, key, value]]
    if qk_l2_norm:
        epsilon = 1e-6 if gate_activation in ["sigmoid", "kda"] else 1e-12
        q, k = _unit(q, epsilon), _unit(k, epsilon)
    gate = rate = torch.zeros_like(v[:, :, :1])
    if decay is not None:
        gate = at_least_float32(decay).flatten(0, query.dim() - 3)
        gate = gate.unsqueeze(2) if gate.dim() == 2 else gate
        gate = _log_decay(gate, a_log, dt_bias, gate_activation, gate_lower_bound)
    if beta is not None:
        rate = at_least_float32(beta).reshape(rate.shape)
        rate = torch.sigmoid(rate) if beta_activation == "sigmoid" else rate
    tokens = [q, k, v, gate, rate]

    if initial_state is not None:
        state = initial_state.to(q.dtype).mT
    elif cu_seqlens is None and query.dim() == 3:
        raise ValueError("without cu_seqlens, initial_state must say how many requests there are")
    else:
        batch = query.size(0) if cu_seqlens is None else cu_seqlens.size(0) - 1
        state = q.new_zeros([batch, v.size(1), q.size(2), v.size(2)])
    if cu_seqlens is None:
        length = q.size(0) // state.size(0)
        offsets = torch.arange(state.size(0) + 1, device=q.device) * length
        batched = [x.unflatten(0, [state.size(0), length]) for x in tokens]
        y, last, _ = _recur(batched, state, update_rule, scale, 2)
    else:
        offsets, owners = cu_seqlens, requests.owners(cu_seqlens, q.size(0))
        places, present = requests.leading(offsets, read_int(offsets.diff().max()))
        # Steps whose keys and log decays are 0 leave the state as it is.
        padded = [x[places].masked_fill(~present[:, :, None, None], 0) for x in tokens]
        y, last, _ = _recur(padded, state, update_rule, scale, 2)
        y = y[owners, torch.arange(q.size(0), device=q.device) - offsets[owners]]

    update = state.new_zeros([state.size(0), 0])
    if state_update_capacity > 0:
        places, present = requests.leading(offsets, state_update_capacity, capture_count)
        present = present if state_update_active is None else present & (state_update_active != 0)
        update = _transitions([x[places] for x in tokens], state, update_rule, present)
    dtype = last.dtype if initial_state is None else initial_state.dtype
    return y.reshape(value.shape).to(query.dtype), last.mT.to(dtype), update.to(dtype)
