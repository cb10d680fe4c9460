"""Small recurrent layers on the CPU, in C++. torch's kernels spend microseconds on every step.

Only compiled models come here, because building the kernel needs the compiler that they need.
"""

import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

# Past this many multiplications in a step, torch's matrix products and threads are faster.
_MOST_PER_STEP = 2**21


@functools.cache
def _kernel() -> Callable[..., None]:
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    types = ["const float*"] * 3 + ["const int64_t*"] + ["float*"] * 3 + ["int64_t"] * 6
    source = Path(__file__).with_name("steps.cpp").read_text()
    return CppPythonBindingsCodeCache.load_pybinding(types, source)


def suits(kind: str, x: Tensor, weights: list[Tensor], h: Tensor, c: Tensor, both: bool) -> bool:
    """Whether the kernel is the faster way, and every tensor is what it will take it for."""
    if x.dim() != 3 or weights[1].dim() != 2:
        return False
    rows, hidden = weights[1].shape
    shapes = [(rows, x.size(2)), (rows, hidden), (rows,), (rows,)][: len(weights) // (1 + both)]
    return (
        0 < x.size(1) * rows * hidden <= _MOST_PER_STEP
        and rows == hidden * {"LSTM": 4, "GRU": 3, "RNN": 1}[kind]
        and [tensor.shape for tensor in weights] == shapes * (1 + both)
        and not torch.is_autocast_enabled("cpu")
        and h.shape == c.shape == (1 + both, x.size(1), hidden)
        and all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in (x, h, c, *weights))
    )


def run(
    kind: str,
    x: Tensor,
    weights: list[Tensor],
    h: Tensor,
    c: Tensor,
    lengths: Tensor | None,
    direction: str,
    linear_before_reset: bool,
) -> list[Tensor]:
    """What `run.recurrent` returns, in new contiguous tensors."""
    cell = {"LSTM": 0, "GRU": 1 if linear_before_reset else 2, "RNN": 3}[kind]
    steps, (directions, batch, hidden) = x.size(0), h.shape
    h, c = (state.clone(memory_format=torch.contiguous_format) for state in (h, c))
    if lengths is None:
        ends = torch.full([batch], steps, device="cpu")
    else:
        ends = lengths.to("cpu", torch.long).reshape(batch).contiguous()
        for state in (h, c):
            state.masked_fill_((ends == 0).unsqueeze(1), 0)
    y = x.new_zeros([steps, batch, directions * hidden])
    count = len(weights) // directions
    for index in range(directions):
        weight_ih, weight_hh, *biases = weights[index * count : (index + 1) * count]
        bias_ih, bias_hh = biases or (None, weight_hh.new_zeros([weight_hh.size(0)]))
        inputs = (functional.linear(x, weight_ih, bias_ih), weight_hh, bias_hh, ends)
        outputs = (h, c, y) if index == 0 else (h[1], c[1], y[..., hidden:])
        numbers = (cell, steps, batch, hidden, y.size(2), int(index == 1 or direction == "reverse"))
        _kernel()(*(tensor.contiguous() for tensor in inputs), *outputs, *numbers)
    return [y, h, c]
