"""Run a recurrent layer whose weights are in torch's layout."""

import json
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from onnx_fx.ops.recurrent.cells import Activation, run_direction
from onnx_fx.ops.tracing import certainly

# Direction, activations, clip, input_forget and linear_before_reset.
Options = tuple[str, list[Activation], float | None, bool, bool]


def default_activations(kind: str) -> list[str]:
    if kind == "LSTM":
        return ["sigmoid", "tanh", "tanh"]
    return ["sigmoid", "tanh"] if kind == "GRU" else ["tanh"]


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
    if h is None:
        h = x.new_zeros([directions, x.size(1), weights[1].size(1)])
    if c is None:
        c = torch.zeros_like(h)
    names = default_activations(kind) * directions if activations is None else activations
    functions = [
        (name, 0.0 if alphas is None else alphas[index], 0.0 if betas is None else betas[index])
        for index, name in enumerate(names)
    ]
    options = (direction, functions, clip, input_forget, linear_before_reset)
    if not torch.jit.is_scripting():  # noqa: SIM102
        if _is_traced():
            extras = [] if peepholes is None else [peepholes]
            tensors = [x, h, c] + weights + extras
            y, h, c = _opaque(kind, _encode(options), tensors, lengths)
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
    fused = fused and (linear_before_reset or kind != "GRU") and not certainly(x.numel() == 0)
    if lengths is not None:
        in_range = ((lengths >= 0) & (lengths <= x.size(0))).all()
        torch._assert_async(in_range, "sequence_lens must lie between 0 and the number of steps")
        fused = fused and _all_full(lengths, x.size(0))
    if fused:
        return _run_fused(kind, x, weights, h, c, direction, names[0])

    weight_count, activation_count = len(weights) // directions, len(activations) // directions
    results = [
        run_direction(
            kind,
            x,
            weights[index * weight_count : (index + 1) * weight_count],
            h[index],
            c[index],
            lengths,
            None if peepholes is None else peepholes[index].reshape([3, -1]),
            direction == "reverse" or index == 1,
            activations[index * activation_count : (index + 1) * activation_count],
            clip,
            input_forget,
            linear_before_reset,
        )
        for index in range(directions)
    ]
    return (
        torch.cat([result[0] for result in results], 2),
        torch.stack([result[1] for result in results]),
        torch.stack([result[2] for result in results]),
    )


def _all_full(lengths: Tensor, steps: int) -> bool:
    """Whether no sequence is padded. False where a trace would record the answer for good."""
    if not torch.jit.is_scripting():  # noqa: SIM102
        if torch.compiler.is_exporting() or torch.jit.is_tracing() or lengths.is_meta:
            return False
    return bool((lengths == steps).all())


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
    if direction == "reverse":
        x = x.flip(0)
    if kind == "LSTM":
        y, h, c = torch.lstm(x, [h, c], weights, biased, 1, 0.0, train, both, False)
    elif kind == "GRU":
        y, h = torch.gru(x, h, weights, biased, 1, 0.0, train, both, False)
    elif activation == "relu":
        y, h = torch.rnn_relu(x, h, weights, biased, 1, 0.0, train, both, False)
    else:
        y, h = torch.rnn_tanh(x, h, weights, biased, 1, 0.0, train, both, False)
    return y.flip(0) if direction == "reverse" else y, h, c


# Tracers unroll torch's kernels as well as our cells over time. They get one opaque operator, whose
# backward pass runs the layer again.


@torch.jit.unused
def _is_traced() -> bool:
    if torch.compiler.is_exporting():
        return False
    return torch.compiler.is_compiling() or get_proxy_mode() is not None


@torch.compiler.assume_constant_result
def _encode(options: Options) -> str:
    return json.dumps(options)


def _run_packed(
    kind: str, options: str, tensors: list[Tensor], lengths: Tensor | None
) -> list[Tensor]:
    x, h, c, *weights = tensors
    peepholes = weights.pop() if len(weights) % 2 else None
    with torch.autocast(x.device.type, enabled=False):
        return list(_run(kind, x, weights, h, c, lengths, peepholes, json.loads(options)))


def _fresh(tensors: list[Tensor]) -> list[Tensor]:
    """An operator's results must alias nothing, and have the strides that its fake promises."""
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


@torch.library.custom_op("onnx_fx::recurrent", mutates_args=())
def _opaque(kind: str, options: str, tensors: list[Tensor], lengths: Tensor | None) -> list[Tensor]:
    return _fresh(_run_packed(kind, options, tensors, lengths))


@_opaque.register_fake
def _opaque_shapes(
    kind: str, options: str, tensors: list[Tensor], lengths: Tensor | None
) -> list[Tensor]:
    x, h, c = tensors[:3]
    shapes = [(x.size(0), x.size(1), h.size(0) * h.size(2)), h.shape, c.shape]
    return [x.new_empty(shape) for shape in shapes]


@torch.library.custom_op("onnx_fx::recurrent_backward", mutates_args=())
def _gradients(
    kind: str, options: str, tensors: list[Tensor], lengths: Tensor | None, grads: list[Tensor]
) -> list[Tensor]:
    pull_back = torch.func.vjp(lambda given: _run_packed(kind, options, given, lengths), tensors)[1]
    return _fresh(pull_back(grads)[0])


@_gradients.register_fake
def _gradient_shapes(
    kind: str, options: str, tensors: list[Tensor], lengths: Tensor | None, grads: list[Tensor]
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.kind, ctx.options, tensors, lengths = inputs
    ctx.save_for_backward(lengths, *tensors)


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[None, None, list[Tensor], None]:
    lengths, *tensors = ctx.saved_tensors
    return None, None, _gradients(ctx.kind, ctx.options, tensors, lengths, grads), None


_opaque.register_autograd(_backward, setup_context=_remember)
