"""One direction of a recurrent layer, step by step, with every option that ONNX has."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnx_fx._torch.modes import is_exporting
from onnx_fx.ops import opaque
from onnx_fx.ops.guards import statically_known_true

# The name, alpha and beta of an activation.
Activation = tuple[str, float, float]
# Direction, the activations of all directions, clip, input_forget and linear_before_reset.
Options = tuple[str, list[Activation], float | None, bool, bool]
# The kind of layer, one direction's activations, clip, input_forget and linear_before_reset.
Cell = tuple[str, list[Activation], float | None, bool, bool]


def activate(x: Tensor, activation: Activation, clip: float | None) -> Tensor:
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


def lstm_step(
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
    i = activate(i, activations[0], clip)
    f = 1 - i if input_forget else activate(f, activations[0], clip)
    c = f * c + i * activate(g, activations[1], clip)
    if peepholes is not None:
        o = o + peepholes[1] * c
    return activate(o, activations[0], clip) * activate(c, activations[2], None), c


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
    reset, update = activate(gates, activations[0], clip).chunk(2, 1)
    if linear_before_reset:
        recalled = reset * functional.linear(h, weight[split:], bias[split:])
    else:
        recalled = functional.linear(reset * h, weight[split:], bias[split:])
    candidate = activate(projected[:, split:] + recalled, activations[1], clip)
    return candidate + update * (h - candidate)


def _step(
    cell: Cell,
    weights: tuple[Tensor, Tensor, Tensor | None],
    projected: Tensor,
    h: Tensor,
    c: Tensor,
    ended: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and the next hidden and cell states. A sequence that has ended keeps its own."""
    kind, activations, clip, input_forget, linear_before_reset = cell
    weight, bias, peepholes = weights
    new_c = c
    if kind == "GRU":
        new_h = _gru_step(projected, h, weight, bias, activations, clip, linear_before_reset)
    else:
        gates = projected + functional.linear(h, weight, bias)
        if kind == "LSTM":
            new_h, new_c = lstm_step(gates, c, peepholes, activations, clip, input_forget)
        else:
            new_h = activate(gates, activations[0], clip)
    if ended is None:
        return new_h, new_h, new_c
    return new_h.masked_fill(ended, 0), torch.where(ended, h, new_h), torch.where(ended, c, new_c)


def _all_steps(
    cell: Cell,
    weights: tuple[Tensor, Tensor, Tensor | None],
    projected: Tensor,
    h: Tensor,
    c: Tensor,
    ended: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    if not torch.jit.is_scripting():
        is_traced = is_exporting() or opaque.is_staged()
        if is_traced and not statically_known_true(projected.size(0) <= 1):
            return _all_steps_scanned(cell, weights, projected, h, c, ended)
    rows: list[Tensor] = []
    for step, row in enumerate(projected.unbind(0)):
        y, h, c = _step(cell, weights, row, h, c, None if ended is None else ended[step])
        rows.append(y)
    return torch.stack(rows) if len(rows) > 0 else h.new_zeros([0, h.size(0), h.size(1)]), h, c


@torch.jit.unused
def _all_steps_scanned(
    cell: Cell,
    weights: tuple[Tensor, Tensor, Tensor | None],
    projected: Tensor,
    h: Tensor,
    c: Tensor,
    ended: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    def advance(
        state: list[Tensor], rows: list[Tensor], held: Any
    ) -> tuple[list[Tensor], list[Tensor]]:
        over = None if ended is None else rows[1]
        y, *state = _step(cell, held, rows[0], state[0], state[1], over)
        return state, [y]

    sequences = [projected] if ended is None else [projected, ended]
    (h, c), (y,) = opaque.scan(advance, [h, c], sequences, list(weights))
    return y, h, c


def run_direction(
    cell: Cell,
    x: Tensor,
    weights: list[Tensor],
    h: Tensor,
    c: Tensor,
    lengths: Tensor | None,
    peepholes: Tensor | None,
    reverse: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output of every step, and the last hidden and cell states."""
    weight, has_bias = weights[1], len(weights) == 4
    bias = weights[3] if has_bias else weight.new_zeros([weight.size(0)])
    projected = functional.linear(
        x.flip(0) if reverse else x, weights[0], weights[2] if has_bias else None
    )
    ended: Tensor | None = None
    if lengths is not None:
        steps = torch.arange(x.size(0), device=x.device).reshape([-1, 1, 1])
        ended = (steps.flip(0) if reverse else steps) >= lengths.unsqueeze(1)
    y, h, c = _all_steps(cell, (weight, bias, peepholes), projected, h, c, ended)
    if lengths is not None:
        # The specification is silent on empty sequences; onnxruntime ends them in zeros.
        empty = (lengths == 0).unsqueeze(1)
        h, c = h.masked_fill(empty, 0), c.masked_fill(empty, 0)
    return y.flip(0) if reverse else y, h, c
