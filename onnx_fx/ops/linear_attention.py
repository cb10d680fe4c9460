"""Layers that carry a state of fixed size from token to token."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from onnx_fx._torch.modes import is_exporting
from onnx_fx.ops import opaque
from onnx_fx.ops.attention import share_heads
from onnx_fx.ops.convolution import conv
from onnx_fx.ops.guards import statically_known_true
from onnx_fx.ops.precision import at_least_float32
from onnx_fx.ops.registry import choices, ignores, op


def _step(options: str, state: Tensor, token: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The next state, and the token's output."""
    q, k, v, retention, beta = token
    if "gated" in options:
        state = state * retention.mT
    if "delta" in options:
        v = beta * (v - k @ state)
    state = torch.addcmul(state, k.mT, v)
    return state, q @ state


def _recur(options: str, tensors: list[Tensor], unused: Tensor | None) -> list[Tensor]:
    """The outputs, the last state, and with the option "states" the state after every token.

    Sequences are `[batch, tokens, heads, rows, width]`, where only a query has several rows.
    """
    state, sequences = tensors[0], [x.unbind(1) for x in tensors[1:]]
    # Both lists start with an entry that is cut off again, because there may be no tokens.
    outputs = [state.new_zeros([state.size(0), state.size(1), tensors[1].size(3), state.size(3)])]
    states = [state]
    for index in range(tensors[1].size(1)):
        state, output = _step(options, state, [tokens[index] for tokens in sequences])
        outputs.append(output)
        if "states" in options:
            states.append(state)
    return [torch.stack(outputs, 1)[:, 1:], state, torch.stack(states, 1)[:, 1:]]


@torch.jit.unused
def _recur_scanned(options: str, tensors: list[Tensor]) -> list[Tensor]:
    def advance(
        state: list[Tensor], token: list[Tensor], _: object
    ) -> tuple[list[Tensor], list[Tensor]]:
        new_state, output = _step(options, state[0], token)
        return [new_state], [output, new_state] if "states" in options else [output]

    (state,), rows = opaque.scan(advance, tensors[:1], [x.transpose(0, 1) for x in tensors[1:]], [])
    return [rows[0].transpose(0, 1), state, rows[-1].transpose(0, 1)]


def _recurred_shapes(options: str, tensors: list[Tensor]) -> list[tuple[int, ...]]:
    state, query = tensors[:2]
    kept = query.size(1) if "states" in options else 0
    batch, *rest = state.shape
    return [(*query.shape[:-1], state.size(3)), state.shape, (batch, kept, *rest)]


_recur_opaquely = opaque.define("linear_attention", _recur, _recurred_shapes)


def _by_head(x: Tensor, heads: int) -> Tensor:
    return at_least_float32(x).unflatten(2, [heads, 1, x.size(2) // heads])


@op("LinearAttention", since=27)
@choices(update_rule=("linear", "gated", "delta", "gated_delta"))
@ignores("chunk_size")
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_state: Tensor | None,
    decay: Tensor | None,
    beta: Tensor | None,
    kv_num_heads: int,
    q_num_heads: int,
    output_count: int = 2,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    if (decay is None) == ("gated" in update_rule) or (beta is None) == ("delta" in update_rule):
        raise ValueError("decay goes with the gated update rules, and beta with the delta rules")
    heads = v_num_heads if v_num_heads > 0 else kv_num_heads
    width = query.size(2) // q_num_heads
    q = _by_head(query, q_num_heads) * (1 / math.sqrt(width) if scale == 0 else scale)
    q = share_heads(q, heads, 2) if v_num_heads > 0 else q.squeeze(3).unflatten(2, [heads, -1])
    k, v = share_heads(_by_head(key, kv_num_heads), heads, 2), _by_head(value, heads)
    if past_state is None:
        state, state_dtype = q.new_zeros([q.size(0), heads, width, v.size(4)]), query.dtype
    else:
        state, state_dtype = past_state.to(q.dtype), past_state.dtype
    retention = k if decay is None else _by_head(decay, heads).exp()
    rate = k if beta is None else _by_head(beta, beta.size(2))
    tensors = [state, q, k, v, retention, rate]
    results = _run(update_rule + " states" if output_count > 2 else update_rule, tensors)
    y, state, states = results
    return y.flatten(2).to(query.dtype), state.to(state_dtype), states.to(state_dtype)


def _run(options: str, tensors: list[Tensor]) -> list[Tensor]:
    if not torch.jit.is_scripting():
        several = not statically_known_true(tensors[1].size(1) <= 1)
        if several and is_exporting():
            return _recur_scanned(options, tensors)
        if several and opaque.is_needed():
            return _recur_opaquely(options, tensors, None)
    return _recur(options, tensors, None)


@op("CausalConvWithState", since=27)
@choices(activation=("none", "silu", "swish"))
def causal_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past_state: Tensor | None = None,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    history = (weight.size(2) - 1) * dilation
    if past_state is None:
        past_state = input.new_zeros([input.size(0), input.size(1), history])
    if past_state.size(2) != history:
        raise ValueError(f"past_state should hold {history} samples, not {past_state.size(2)}")
    if statically_known_true(input.size(2) == 0):
        return input, past_state
    samples = torch.cat([past_state, input], 2)
    y = conv(samples, weight, bias, dilations=[dilation], group=weight.size(0))
    return y if activation == "none" else functional.silu(y), samples[:, :, input.size(2) :]
