"""One direction of a recurrent layer, step by step, with every option that ONNX has."""

import torch
from torch import Tensor
from torch.nn import functional

# The name, alpha and beta of an activation.
Activation = tuple[str, float, float]


def _activate(x: Tensor, activation: Activation, clip: float | None) -> Tensor:
    name, alpha, beta = activation
    if clip is not None:
        x = x.clamp(-clip, clip)
    if name == "sigmoid":
        return x.sigmoid()
    if name == "tanh":
        return x.tanh()
    if name == "relu":
        return x.relu()
    if name == "affine":
        return alpha * x + beta
    if name == "leakyrelu":
        return functional.leaky_relu(x, alpha)
    if name == "thresholdedrelu":
        return x.masked_fill(x <= alpha, 0)
    if name == "scaledtanh":
        return alpha * (beta * x).tanh()
    if name == "hardsigmoid":
        return (alpha * x + beta).clamp(0, 1)
    if name == "elu":
        return functional.elu(x, alpha)
    if name == "softsign":
        return functional.softsign(x)
    if name == "softplus":
        return functional.softplus(x)
    raise ValueError(f"unknown activation {name}")


def _lstm_step(
    gates: Tensor,
    c: Tensor,
    peepholes: Tensor | None,
    activations: list[Activation],
    clip: float | None,
    input_forget: bool,
) -> tuple[Tensor, Tensor]:
    i, f, g, o = gates.chunk(4, 1)
    if peepholes is not None:
        i, f = i + peepholes[0] * c, f + peepholes[2] * c
    i = _activate(i, activations[0], clip)
    f = 1 - i if input_forget else _activate(f, activations[0], clip)
    c = f * c + i * _activate(g, activations[1], clip)
    if peepholes is not None:
        o = o + peepholes[1] * c
    return _activate(o, activations[0], clip) * _activate(c, activations[2], None), c


def _gru_step(
    projected: Tensor,
    h: Tensor,
    weight: Tensor,
    bias: Tensor,
    activations: list[Activation],
    clip: float | None,
    linear_before_reset: bool,
) -> Tensor:
    split = 2 * h.size(1)
    gates = projected[:, :split] + functional.linear(h, weight[:split], bias[:split])
    reset, update = _activate(gates, activations[0], clip).chunk(2, 1)
    if linear_before_reset:
        recalled = reset * functional.linear(h, weight[split:], bias[split:])
    else:
        recalled = functional.linear(reset * h, weight[split:], bias[split:])
    candidate = _activate(projected[:, split:] + recalled, activations[1], clip)
    return candidate + update * (h - candidate)


def run_direction(
    kind: str,
    x: Tensor,
    weights: list[Tensor],
    h: Tensor,
    c: Tensor,
    lengths: Tensor | None,
    peepholes: Tensor | None,
    reverse: bool,
    activations: list[Activation],
    clip: float | None,
    input_forget: bool,
    linear_before_reset: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output of every step, and the last hidden and cell states."""
    weight, has_bias = weights[1], len(weights) == 4
    bias = weights[3] if has_bias else weight.new_zeros([weight.size(0)])
    inputs = functional.linear(x, weights[0], weights[2] if has_bias else None).unbind(0)
    rows: list[Tensor] = []
    for count in range(len(inputs)):
        step = len(inputs) - 1 - count if reverse else count
        new_c = c
        if kind == "GRU":
            new_h = _gru_step(inputs[step], h, weight, bias, activations, clip, linear_before_reset)
        else:
            gates = inputs[step] + functional.linear(h, weight, bias)
            if kind == "LSTM":
                new_h, new_c = _lstm_step(gates, c, peepholes, activations, clip, input_forget)
            else:
                new_h = _activate(gates, activations[0], clip)
        if lengths is None:
            h, c = new_h, new_c
            rows.append(new_h)
        else:
            ended = (lengths <= step).unsqueeze(1)
            h, c = torch.where(ended, h, new_h), torch.where(ended, c, new_c)
            rows.append(new_h.masked_fill(ended, 0))
    if lengths is not None:
        # The specification is silent on empty sequences; onnxruntime ends them in zeros.
        empty = (lengths == 0).unsqueeze(1)
        h, c = h.masked_fill(empty, 0), c.masked_fill(empty, 0)
    if reverse:
        rows.reverse()
    y = torch.stack(rows) if len(rows) > 0 else h.new_zeros([0, h.size(0), h.size(1)])
    return y, h, c
