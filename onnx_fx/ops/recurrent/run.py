"""Run a recurrent layer whose weights are in torch's layout."""

import json

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

from onnx_fx._torch.dynamo import traces_for_inductor
from onnx_fx._torch.modes import is_exporting
from onnx_fx._torch.operators import assert_async
from onnx_fx.ops import opaque
from onnx_fx.ops.guards import guard_or_false, statically_known_true
from onnx_fx.ops.recurrent import onnx_layout
from onnx_fx.ops.recurrent.cells import Options, run_direction


def default_activations(kind: str) -> list[str]:
    if kind == "LSTM":
        return ["sigmoid", "tanh", "tanh"]
    return ["sigmoid", "tanh"] if kind == "GRU" else ["tanh"]


def check_count(lengths: Tensor, batch: int) -> None:
    if guard_or_false(lengths.numel() != batch):
        raise ValueError("sequence_lens must have one length for each sequence of the batch")


def _first_state(state: Tensor, directions: int, batch: int, hidden: int) -> Tensor:
    """The state for the whole batch, for which one row may stand."""
    is_other = guard_or_false(state.size(1) != batch)
    is_wrong = guard_or_false(state.size(0) != directions) or guard_or_false(
        state.size(2) != hidden
    )
    if is_wrong or (is_other and guard_or_false(state.size(1) != 1)):
        raise ValueError(f"a first state must have the shape [{directions}, {batch}, {hidden}]")
    return state.repeat([1, batch, 1]) if is_other else state


def recurrent(
    kind: str,
    x: Tensor,
    weights: list[Tensor],
    h: Tensor | None = None,
    c: Tensor | None = None,
    lengths: Tensor | None = None,
    peepholes: Tensor | None = None,
    direction: str = "forward",
    activations: list[str] | None = None,
    alphas: list[float] | None = None,
    betas: list[float] | None = None,
    clip: float | None = None,
    input_forget: bool = False,
    linear_before_reset: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """Run an "LSTM", a "GRU" or an "RNN" over `x`, which is `[steps, batch, features]`.

    Args:
        weights: For each direction `weight_ih` and `weight_hh`, then `bias_ih` and `bias_hh` if
            there are biases, with the gates in torch's order.
        h: The first hidden state, `[directions, batch, hidden]`; `c` is the first cell state.
        peepholes: ONNX's `P`, unchanged.
        activations: For each direction, their names. With `alphas` and `betas`, as
            `operators.read_activations` returns them.

    Returns:
        All outputs, `[steps, batch, directions * hidden]`, and the last `h` and `c`. Only an LSTM's
        `c` means anything.
    """
    directions = 2 if direction == "bidirectional" else 1
    if x.dim() != 3 or (h is not None and h.dim() != 3) or (c is not None and c.dim() != 3):
        raise ValueError("the input and the states of a recurrent layer must have rank 3")
    if lengths is not None:
        check_count(lengths, x.size(1))
    if h is None:
        h = x.new_zeros([directions, x.size(1), weights[1].size(1)])
    # torch 2.13's LSTM kernel checks no size, and writes past its buffers if one is wrong.
    if guard_or_false(x.size(2) != weights[0].size(1)):
        raise ValueError(f"the layer takes {weights[0].size(1)} features, not {x.size(2)}")
    h = _first_state(h, directions, x.size(1), weights[1].size(1))
    c = torch.zeros_like(h) if c is None else _first_state(c, directions, x.size(1), h.size(2))
    names = default_activations(kind) * directions if activations is None else activations
    functions = [
        (name, 0.0 if alphas is None else alphas[index], 0.0 if betas is None else betas[index])
        for index, name in enumerate(names)
    ]
    options = (direction, functions, clip, input_forget, linear_before_reset)
    if not torch.jit.is_scripting():
        if opaque.is_writing_onnx():
            return onnx_layout.write_node(kind, x, weights, h, c, lengths, peepholes, options)
        is_one_step = statically_known_true(x.size(0) == 1)
        if opaque.is_needed() and not is_one_step and not opaque.is_staged():
            extras = [] if peepholes is None else [peepholes]
            tensors = [x, h, c] + weights + extras
            # Other backends than inductor are chosen to need no C compiler.
            may_build = torch.compiler.is_dynamo_compiling() and traces_for_inductor()
            y, h, c = _run_opaquely(opaque.encode(kind, options, may_build), tensors, lengths)
            return y, h, c
    return _run(kind, x, weights, h, c, lengths, peepholes, options)


def _run(
    kind: str,
    x: Tensor,
    weights: list[Tensor],
    h: Tensor,
    c: Tensor,
    lengths: Tensor | None,
    peepholes: Tensor | None,
    options: Options,
) -> tuple[Tensor, Tensor, Tensor]:
    direction, activations, clip, input_forget, linear_before_reset = options
    directions = 2 if direction == "bidirectional" else 1
    names = [activation[0] for activation in activations]
    fused = names == default_activations(kind) * directions or names == ["relu"] * directions
    fused = fused and clip is None and peepholes is None and not input_forget
    fused = (
        fused
        and (linear_before_reset or kind != "GRU")
        and not statically_known_true(x.numel() == 0)
    )
    if not torch.jit.is_scripting():
        # A compiler fuses the cell of a single step. In an export the kernels would fix the length.
        fused = fused and not opaque.is_needed() and not opaque.is_staged()
        fused = fused and not (is_exporting() and not has_static_value(x.size(0)))
    if lengths is not None:
        _check_lengths(lengths, x.size(0))
        fused = fused and _all_full(lengths, x.size(0))
    if fused:
        return _run_fused(kind, x, weights, h, c, direction, names[0])

    weight_count, activation_count = len(weights) // directions, len(activations) // directions
    results = [
        run_direction(
            (
                kind,
                activations[index * activation_count : (index + 1) * activation_count],
                clip,
                input_forget,
                linear_before_reset,
            ),
            x,
            weights[index * weight_count : (index + 1) * weight_count],
            h[index],
            c[index],
            lengths,
            None if peepholes is None else peepholes[index].reshape([3, -1]),
            direction == "reverse" or index == 1,
        )
        for index in range(directions)
    ]
    return (
        torch.cat([result[0] for result in results], 2),
        torch.stack([result[1] for result in results]),
        torch.stack([result[2] for result in results]),
    )


def _check_lengths(lengths: Tensor, steps: int) -> None:
    in_range = ((lengths >= 0) & (lengths <= steps)).all()
    assert_async(in_range, "sequence_lens must lie between 0 and the number of steps")


def _all_full(lengths: Tensor, steps: int) -> bool:
    """Whether no sequence is padded. False where a trace would record the answer for good."""
    if not torch.jit.is_scripting():  # noqa: SIM102
        if is_exporting() or torch.jit.is_tracing() or lengths.is_meta:
            return False
    return bool((lengths == steps).all())


def _as_autocast(x: Tensor) -> Tensor:
    """The input in the type that the CPU's autocast would give it.

    torch 2.13 chooses oneDNN's LSTM by the input's type, and casts only afterwards. That
    raises on a CPU for which oneDNN has no 16-bit kernel. TorchScript crashes if asked the same.
    """
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only such a block)
        if x.is_cpu and x.dtype == torch.float32 and torch.is_autocast_enabled("cpu"):
            return x.to(torch.get_autocast_dtype("cpu"))
    return x


def _run_fused(
    kind: str,
    x: Tensor,
    weights: list[Tensor],
    h: Tensor,
    c: Tensor,
    direction: str,
    activation: str,
) -> tuple[Tensor, Tensor, Tensor]:
    both = direction == "bidirectional"
    biased = len(weights) == (8 if both else 4)
    train = torch.is_grad_enabled()
    if kind == "LSTM" and not both and statically_known_true(x.size(0) == 1):
        # The kernel for sequences takes longer to start than a step takes.
        bias_ih, bias_hh = weights[2] if biased else None, weights[3] if biased else None
        h, c = torch.lstm_cell(x[0], [h[0], c[0]], weights[0], weights[1], bias_ih, bias_hh)
        return h.unsqueeze(0), h.unsqueeze(0).clone(), c.unsqueeze(0)
    if direction == "reverse":
        x = x.flip(0)
    if kind == "LSTM":
        y, h, c = torch.lstm(_as_autocast(x), [h, c], weights, biased, 1, 0.0, train, both, False)
    elif kind == "GRU":
        y, h = torch.gru(x, h, weights, biased, 1, 0.0, train, both, False)
    elif activation == "relu":
        y, h = torch.rnn_relu(x, h, weights, biased, 1, 0.0, train, both, False)
    else:
        y, h = torch.rnn_tanh(x, h, weights, biased, 1, 0.0, train, both, False)
    return y.flip(0) if direction == "reverse" else y, h, c


def _run_packed(encoded: str, tensors: list[Tensor], lengths: Tensor | None) -> list[Tensor]:
    kind, options, _ = json.loads(encoded)
    x, h, c, *weights = tensors
    peepholes = weights.pop() if len(weights) % 2 else None
    return list(_run(kind, x, weights, h, c, lengths, peepholes, options))


def _packed_shapes(encoded: str, tensors: list[Tensor]) -> list[tuple[int, ...]]:
    x, h, c = tensors[:3]
    return [(x.size(0), x.size(1), h.size(0) * h.size(2)), h.shape, c.shape]


# Tracers unroll torch's kernels over time, as they do our cells.
_run_opaquely = opaque.define("recurrent", _run_packed, _packed_shapes)
