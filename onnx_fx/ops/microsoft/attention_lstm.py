"""AttnLSTM: an LSTM whose input at each step includes what its last output found in a memory."""

import json
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from onnx_fx._torch.modes import is_exporting
from onnx_fx.common.graphs import MICROSOFT
from onnx_fx.ops import opaque
from onnx_fx.ops.recurrent.cells import Activation, lstm_step
from onnx_fx.ops.recurrent.operators import read_activations, torch_weights
from onnx_fx.ops.recurrent.run import default_activations
from onnx_fx.ops.registry import choices, ignores, op, prepared_by

# The activations, clip and input_forget.
Cell = tuple[list[Activation], float | None, bool]


def _step(
    cell: Cell, state: list[Tensor], rows: list[Tensor], held: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """The next hidden, cell and attention states, and the output, by Bahdanau's attention."""
    h, c, attended = state
    projected, ended = rows[0], rows[1] > 0
    weight, peepholes, query_weight, keys, v, padding, memory = held[:7]
    gates = projected + functional.linear(torch.cat([attended, h], 1), weight)
    h, c = lstm_step(gates, c, peepholes, cell[0], cell[1], cell[2])
    scores = torch.tanh(keys + (h @ query_weight).unsqueeze(1)) @ v + padding
    attended = (scores.softmax(1).unsqueeze(1) @ memory).squeeze(1)
    if len(held) > 7:
        attended = torch.cat([h, attended], 1) @ held[7]
    after = [torch.where(ended, old, new) for old, new in zip(state, [h, c, attended])]
    return after, [h.masked_fill(ended, 0)]


def _all_steps(cell: Cell, tensors: list[Tensor]) -> list[Tensor]:
    """`tensors` has the three states, the two inputs with a row for each step, and the rest."""
    state, outputs = tensors[:3], [tensors[0]]  # the first is cut off, as there may be no steps
    for projected, ended in zip(tensors[3].unbind(0), tensors[4].unbind(0)):
        state, rows = _step(cell, state, [projected, ended], tensors[5:])
        outputs.append(rows[0])
    return [torch.stack(outputs)[1:], state[0], state[1]]


_all_steps_opaquely = opaque.define(
    "attention_lstm",
    lambda cell, tensors, _: _all_steps(json.loads(cell), tensors),
    lambda _, tensors: [
        (tensors[3].size(0), *tensors[0].shape),
        tensors[0].shape,
        tensors[1].shape,
    ],
)


@torch.jit.unused
def _all_steps_scanned(cell: Cell, tensors: list[Tensor]) -> list[Tensor]:
    state, rows = opaque.scan(partial(_step, cell), tensors[:3], tensors[3:5], tensors[5:])
    return [rows[0], state[0], state[1]]


def _run(cell: Cell, tensors: list[Tensor]) -> list[Tensor]:
    if not torch.jit.is_scripting():
        if is_exporting() or opaque.is_staged():
            return _all_steps_scanned(cell, tensors)
        if opaque.is_needed():
            return _all_steps_opaquely(opaque.encode(*cell), tensors, None)
    return _all_steps(cell, tensors)


def _beyond(like: Tensor, count: int, lengths: Tensor | None, batch: int, value: float) -> Tensor:
    """`[batch, count]`, with `value` beyond each entry's length and 0 before it."""
    zeros = like.new_zeros([batch, count])
    if lengths is None:
        return zeros
    return zeros.masked_fill(torch.arange(count, device=like.device) >= lengths.unsqueeze(1), value)


@op("AttnLSTM", MICROSOFT)
@choices(direction=("forward", "reverse", "bidirectional"))
@prepared_by(partial(read_activations, "LSTM"))
@ignores("hidden_size")
def attention_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    sequence_lens: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    p: Tensor | None,
    qw: Tensor,
    mw: Tensor,
    v: Tensor,
    m: Tensor,
    memory_seq_lens: Tensor | None,
    aw: Tensor | None,
    direction: str = "forward",
    activations: list[str] | None = None,
    alphas: list[float] | None = None,
    betas: list[float] | None = None,
    clip: float | None = None,
    input_forget: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    steps, batch, width = x.shape
    count, hidden = 2 if direction == "bidirectional" else 1, r.size(2)
    names = default_activations("LSTM") * count if activations is None else activations
    functions = [
        (name, 0.0 if alphas is None else alphas[index], 0.0 if betas is None else betas[index])
        for index, name in enumerate(names)
    ]
    weights = torch_weights("LSTM", w, r, w.new_zeros([count, 8 * hidden]) if b is None else b)
    ended = _beyond(x, steps, sequence_lens, batch, 1.0).t().unsqueeze(2)
    padding = _beyond(x, m.size(1), memory_seq_lens, batch, float("-inf"))
    memory = m.masked_fill(padding.unsqueeze(2) < 0, 0)
    results: list[list[Tensor]] = []
    for index in range(count):
        weight_ih, weight_hh, bias_ih, bias_hh = weights[4 * index : 4 * index + 4]
        reverse = direction == "reverse" or index == 1
        state = [
            x.new_zeros([batch, hidden]) if initial_h is None else initial_h[index],
            x.new_zeros([batch, hidden]) if initial_c is None else initial_c[index],
            x.new_zeros([batch, w.size(2) - width]),
        ]
        rows = [functional.linear(x, weight_ih[:, :width], bias_ih + bias_hh).to(x.dtype), ended]
        rows = [row.flip(0) if reverse else row for row in rows]
        held = [
            torch.cat([weight_ih[:, width:], weight_hh], 1),
            x.new_zeros([3, hidden]) if p is None else p[index].reshape([3, hidden]),
            qw[index],
            (memory @ mw[index]).to(x.dtype),
            v[index],
            padding,
            memory,
        ]
        if aw is not None:
            held.append(aw[index])
        cell = (functions[3 * index : 3 * index + 3], clip, input_forget)
        y, h, c = _run(cell, state + rows + held)
        results.append([y.flip(0) if reverse else y, h, c])
    return (
        torch.stack([result[0] for result in results], 1),
        torch.stack([result[1] for result in results]),
        torch.stack([result[2] for result in results]),
    )
