"""An LSTM with 8-bit weights, which quantises its input once and its state at every step."""

import json
from functools import partial

import torch
from torch import Tensor

from onnx_fx._torch.lookup import constant_result
from onnx_fx._torch.operators import assert_async
from onnx_fx.common.graphs import MICROSOFT
from onnx_fx.ops import c_kernels, opaque
from onnx_fx.ops.guards import statically_known_true
from onnx_fx.ops.quantisation.dynamic import dynamic_linear
from onnx_fx.ops.recurrent.cells import Activation, lstm_step
from onnx_fx.ops.recurrent.onnx_layout import node_attributes
from onnx_fx.ops.recurrent.operators import gate_order, read_activations
from onnx_fx.ops.recurrent.run import check_count, default_activations
from onnx_fx.ops.registry import choices, fixed, ignores, op, prepared_by

# Whether it runs in reverse, activations, clip and input_forget.
Options = tuple[bool, list[Activation], float | None, bool]


def _reversed(x: Tensor, lengths: Tensor) -> Tensor:
    """Each sequence backwards, with its padding still last."""
    steps = torch.arange(x.size(0), device=x.device).unsqueeze(1)
    sources = torch.where(steps < lengths, lengths - 1 - steps, steps)
    return x.gather(0, sources.unsqueeze(2).expand_as(x))


def _step(
    state: list[Tensor], projected: Tensor, ended: Tensor, weights: list[Tensor], options: Options
) -> list[Tensor]:
    """The state is the last output, and the hidden and cell states, which an ended row keeps."""
    row, h, c = state
    peepholes, r, r_scale, r_zero_point = weights
    parts = (projected + dynamic_linear(row, r, r_scale, r_zero_point)).chunk(4, 1)
    gates = torch.cat([parts[position] for position in gate_order("LSTM")], 1)
    new_h, new_c = lstm_step(gates, c, peepholes, options[1], options[2], options[3])
    row = new_h.masked_fill(ended, 0.0)
    return [row, torch.where(ended, h, new_h), torch.where(ended, c, new_c)]


def _all_steps(
    state: list[Tensor], projected: Tensor, ended: Tensor, weights: list[Tensor], options: Options
) -> tuple[list[Tensor], Tensor]:
    if not torch.jit.is_scripting():  # noqa: SIM102
        if opaque.is_staged() and not statically_known_true(projected.size(0) <= 1):
            return _all_steps_scanned(state, projected, ended, weights, options)
    rows = [state[0].unsqueeze(0)[:0]]
    for step in range(projected.size(0)):
        state = _step(state, projected[step], ended[step], weights, options)
        rows.append(state[0].unsqueeze(0))
    return state, torch.cat(rows)


@torch.jit.unused
def _all_steps_scanned(
    state: list[Tensor], projected: Tensor, ended: Tensor, weights: list[Tensor], options: Options
) -> tuple[list[Tensor], Tensor]:
    def advance(
        before: list[Tensor], rows: list[Tensor], held: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        after = _step(before, rows[0], rows[1], held, options)
        return after, after[:1]

    state, (y,) = opaque.scan(advance, state, [projected, ended], weights)
    return state, y


def _run_direction(tensors: list[Tensor], lengths: Tensor, options: Options) -> list[Tensor]:
    x, h, c, bias, peepholes, w, w_scale, w_zero_point, r, r_scale, r_zero_point = tensors
    reverse, steps = options[0], torch.arange(x.size(0), device=x.device)[:, None, None]
    # Steps past the longest sequence have no say in the input's range.
    x = x.masked_fill(steps >= lengths.max(), 0.0)
    x = _reversed(x, lengths) if reverse else x
    projected = dynamic_linear(x, w, w_scale, w_zero_point) + bias
    ended, weights = steps >= lengths.unsqueeze(1), [peepholes, r, r_scale, r_zero_point]
    state, y = _all_steps([h, h, c], projected, ended, weights, options)
    h, c, empty = state[1], state[2], (lengths == 0).unsqueeze(1)
    y = _reversed(y, lengths) if reverse else y
    return [y, h.masked_fill(empty, 0.0), c.masked_fill(empty, 0.0)]


@constant_result
def _encode(options: Options) -> str:
    return json.dumps(options)


def _run_encoded(options: str, tensors: list[Tensor], lengths: Tensor | None) -> list[Tensor]:
    assert lengths is not None
    return _run_direction(tensors, lengths, json.loads(options))


def _shapes(options: str, tensors: list[Tensor]) -> list[tuple[int, ...]]:
    x, h = tensors[:2]
    return [(x.size(0), *h.shape), h.shape, h.shape]


_run_opaquely = opaque.define("quantised_lstm", _run_encoded, _shapes)


def _run(tensors: list[Tensor], lengths: Tensor, options: Options) -> list[Tensor]:
    if not torch.jit.is_scripting():  # noqa: SIM102
        if opaque.is_needed() and not opaque.is_staged():
            if c_kernels.needs_gradient(*tensors):  # its backward pass takes only floats
                tensors = [x if x.is_floating_point() else x.float() for x in tensors]
            return _run_opaquely(_encode(options), tensors, lengths)
    return _run_direction(tensors, lengths, options)


def _of_direction(given: Tensor | None, index: int, x: Tensor, shape: list[int]) -> Tensor:
    return x.new_zeros(shape) if given is None else given[index].to(x.dtype).reshape(shape)


@op("DynamicQuantizeLSTM", MICROSOFT)
@choices(direction=("forward", "reverse", "bidirectional"))
@prepared_by(partial(read_activations, "LSTM"))
@ignores("hidden_size")
@fixed("w_scale", "r_scale")
def dynamic_quantize_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    sequence_lens: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    p: Tensor | None,
    w_scale: Tensor,
    w_zero_point: Tensor,
    r_scale: Tensor,
    r_zero_point: Tensor,
    direction: str = "forward",
    activations: list[str] | None = None,
    alphas: list[float] | None = None,
    betas: list[float] | None = None,
    clip: float | None = None,
    input_forget: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Unlike LSTM's, `w` and `r` have the gates on their last axis."""
    batch, hidden = x.size(1), r.size(1)
    if sequence_lens is None:
        sequence_lens = x.new_zeros([batch], dtype=torch.int64) + x.size(0)
    check_count(sequence_lens, batch)
    in_range = ((sequence_lens >= 0) & (sequence_lens <= x.size(0))).all()
    assert_async(in_range, "sequence_lens must lie between 0 and the number of steps")
    directions = 2 if direction == "bidirectional" else 1
    functions = [(name, 0.0, 0.0) for name in default_activations("LSTM") * directions]
    if activations is not None and alphas is not None and betas is not None:
        functions = [(activations[j], alphas[j], betas[j]) for j in range(3 * directions)]
    if not torch.jit.is_scripting():  # noqa: SIM102
        if opaque.is_writing_onnx():
            inputs = [x, w, r, b, sequence_lens.int(), initial_h, initial_c, p]
            inputs += [w_scale, w_zero_point, r_scale, r_zero_point]
            layer = (direction, functions, clip, input_forget, False)
            y, h, c = torch.onnx.ops.symbolic_multi_out(
                f"{MICROSOFT}::DynamicQuantizeLSTM",
                inputs,
                node_attributes("LSTM", int(hidden), layer),
                dtypes=[x.dtype] * 3,
                shapes=[(x.size(0), directions, batch, hidden), *[(directions, batch, hidden)] * 2],
                version=1,
            )
            return y, h, c
    results: list[list[Tensor]] = []
    for i in range(directions):
        tensors = [
            x,
            _of_direction(initial_h, i, x, [batch, hidden]),
            _of_direction(initial_c, i, x, [batch, hidden]),
            _of_direction(b, i, x, [2, 4 * hidden]).sum(0),
            _of_direction(p, i, x, [3, hidden]),
        ]
        tensors += [w[i], w_scale[i], w_zero_point[i], r[i], r_scale[i], r_zero_point[i]]
        options = (
            direction == "reverse" or i == 1,
            functions[3 * i : 3 * i + 3],
            clip,
            input_forget,
        )
        results.append(_run(tensors, sequence_lens.long(), options))
    return (
        torch.stack([result[0] for result in results], 1),
        torch.stack([result[1] for result in results]),
        torch.stack([result[2] for result in results]),
    )
