"""LSTM, GRU and RNN as ONNX lays them out."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onnx_fx.errors import ModelError, UnsupportedError
from onnx_fx.ops.recurrent.onnx_layout import ACTIVATIONS, SPELLINGS, gate_order
from onnx_fx.ops.recurrent.run import default_activations, recurrent
from onnx_fx.ops.registry import Function, choices, ignores, op, prepared_by


def read_activations(
    kind: str,
    /,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    **others: Any,
) -> dict[str, Any]:
    """The attributes, with one name, alpha and beta for every activation unless all are default."""
    expected = default_activations(kind) * (2 if others.get("direction") == "bidirectional" else 1)
    names = [name.lower() for name in activations]
    if kind == "RNN":  # whose default lists two, whatever the direction
        names = names[: len(expected)]
    if names in ([], expected):
        return others
    if len(names) != len(expected):
        raise ModelError(f"expected {len(expected)} activations, but found {len(names)}")
    given = iter(activation_alpha), iter(activation_beta)
    parameters = []
    for name in names:
        if name not in SPELLINGS:
            raise UnsupportedError(f"activation {name!r} is not one of {', '.join(ACTIVATIONS)}")
        defaults = ACTIVATIONS[SPELLINGS[name]]
        taken = [next(values, default) for values, default in zip(given, defaults)]
        parameters.append([*taken, 0.0, 0.0])
    alphas, betas = ([row[index] for row in parameters] for index in (0, 1))
    return others | {"activations": names, "alphas": alphas, "betas": betas}


def torch_weights(kind: str, w: Tensor, r: Tensor, b: Tensor | None) -> list[Tensor]:
    """ONNX's `W`, `R` and `B` as `recurrent` takes them."""
    order = gate_order(kind)
    weights: list[Tensor] = []
    for index in range(w.size(0)):
        parts = [w[index], r[index]]
        if b is not None:
            parts += b[index].chunk(2)
        for part in parts:
            gates = part.chunk(len(order))
            weights.append(torch.cat([gates[position] for position in order]))
    return weights


def time_major(x: Tensor | None, layout: int) -> Tensor | None:
    return x if x is None or layout == 0 else x.transpose(0, 1)


def onnx_outputs(
    results: tuple[Tensor, Tensor, Tensor], layout: int
) -> tuple[Tensor, Tensor, Tensor]:
    """What `recurrent` returns, as `Y`, `Y_h` and `Y_c`."""
    y, h, c = results
    y = y.unflatten(2, [h.size(0), h.size(2)])
    if layout == 0:
        return y.transpose(1, 2), h, c
    return y.transpose(0, 1), h.transpose(0, 1), c.transpose(0, 1)


def _recurrent_op(kind: str) -> Function:
    def define(function: Function) -> Function:
        choices(direction=("forward", "reverse", "bidirectional"), layout=(0, 1))(function)
        prepared_by(partial(read_activations, kind))(function)
        # The weights' shapes give the first, and the node's outputs the second.
        ignores("hidden_size", "output_sequence")(function)
        return op(kind)(function)

    return define


@_recurrent_op("LSTM")
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    p: Tensor | None = None,
    direction: str = "forward",
    activations: list[str] | None = None,
    alphas: list[float] | None = None,
    betas: list[float] | None = None,
    clip: float | None = None,
    input_forget: bool = False,
    layout: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    results = recurrent(
        "LSTM",
        x if layout == 0 else x.transpose(0, 1),
        torch_weights("LSTM", w, r, b),
        time_major(initial_h, layout),
        time_major(initial_c, layout),
        sequence_lens,
        p,
        direction,
        activations,
        alphas,
        betas,
        clip,
        input_forget,
    )
    return onnx_outputs(results, layout)


@_recurrent_op("GRU")
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    direction: str = "forward",
    activations: list[str] | None = None,
    alphas: list[float] | None = None,
    betas: list[float] | None = None,
    clip: float | None = None,
    linear_before_reset: bool = False,
    layout: int = 0,
) -> tuple[Tensor, Tensor]:
    results = recurrent(
        "GRU",
        x if layout == 0 else x.transpose(0, 1),
        torch_weights("GRU", w, r, b),
        time_major(initial_h, layout),
        None,
        sequence_lens,
        None,
        direction,
        activations,
        alphas,
        betas,
        clip,
        linear_before_reset=linear_before_reset,
    )
    return onnx_outputs(results, layout)[:2]


@_recurrent_op("RNN")
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    direction: str = "forward",
    activations: list[str] | None = None,
    alphas: list[float] | None = None,
    betas: list[float] | None = None,
    clip: float | None = None,
    layout: int = 0,
) -> tuple[Tensor, Tensor]:
    results = recurrent(
        "RNN",
        x if layout == 0 else x.transpose(0, 1),
        torch_weights("RNN", w, r, b),
        time_major(initial_h, layout),
        None,
        sequence_lens,
        None,
        direction,
        activations,
        alphas,
        betas,
        clip,
    )
    return onnx_outputs(results, layout)[:2]
