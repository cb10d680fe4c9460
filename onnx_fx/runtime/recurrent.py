# mypy: disable-error-code="arg-type, list-item"
"""LSTM, GRU and RNN with the parameters of torch's layers, which dynamo refuses to compile."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from onnx_fx.compiler.operator_kernels import in_kernel
from onnx_fx.ops.opaque import SHORTCUTS
from onnx_fx.ops.recurrent.operators import gate_order
from onnx_fx.ops.recurrent.run import default_activations, recurrent
from onnx_fx.pickles import pickled_as

SHORTCUTS["recurrent"] = in_kernel


class Recurrent(nn.Module):
    """One layer. Inputs are `[steps, batch, features]`, states `[directions, batch, hidden]`."""

    __constants__ = [
        *("kind", "input_size", "hidden_size", "bias", "direction", "activations", "alphas"),
        *("betas", "clip", "input_forget", "linear_before_reset", "has_peepholes", "bidirectional"),
    ]
    kind: str
    is_pure = is_recurrent = True

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        direction: str = "forward",
        activations: Sequence[str] = (),
        alphas: Sequence[float] = (),
        betas: Sequence[float] = (),
        clip: float | None = None,
        input_forget: bool = False,
        linear_before_reset: bool = True,
        peepholes: bool = False,
        device: Any = None,
    ) -> None:
        super().__init__()
        directions = 2 if direction == "bidirectional" else 1
        self.kind = type(self).__name__
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        self.direction, self.clip, self.has_peepholes = direction, clip, peepholes
        self.bidirectional = directions == 2
        self.activations = tuple(activations or default_activations(self.kind) * directions)
        self.alphas = tuple(alphas or [0.0] * len(self.activations))
        self.betas = tuple(betas or [0.0] * len(self.activations))
        self.input_forget, self.linear_before_reset = input_forget, linear_before_reset

        def add(name: str, wanted: bool, *shape: int) -> None:
            bound = hidden_size**-0.5
            values = torch.empty(shape, device=device).uniform_(-bound, bound) if wanted else None
            self.register_parameter(name, None if values is None else nn.Parameter(values))

        rows = len(gate_order(self.kind)) * hidden_size
        for suffix, runs in (("l0", True), ("l0_reverse", directions == 2)):
            add(f"weight_ih_{suffix}", runs, rows, input_size)
            add(f"weight_hh_{suffix}", runs, rows, hidden_size)
            add(f"bias_ih_{suffix}", runs and bias, rows)
            add(f"bias_hh_{suffix}", runs and bias, rows)
        add("peepholes", peepholes, directions, 3 * hidden_size)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        if all(weight.is_cuda for weight in self.parameters()):
            self._flatten_weights()
        return self

    def _flatten_weights(self) -> None:
        """Have torch's own layer put them in one chunk, or cuDNN copies them at every call."""
        sizes = self.input_size, self.hidden_size
        twin = getattr(nn, self.kind)(
            *sizes, bias=self.bias, bidirectional=self.bidirectional, device="meta"
        )
        own = {name: self._parameters.get(name) for name, _ in twin.named_parameters()}
        if all(type(weight) is nn.Parameter for weight in own.values()):
            for name, weight in own.items():
                setattr(twin, name, weight)
            twin.flatten_parameters()

    def extra_repr(self) -> str:
        direction = "" if self.direction == "forward" else f", direction={self.direction!r}"
        return f"{self.input_size}, {self.hidden_size}{direction}"

    def _run(
        self, x: Tensor, h: Tensor | None, c: Tensor | None, lengths: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        weights = [self.weight_ih_l0, self.weight_hh_l0]
        if self.bias:
            weights += [self.bias_ih_l0, self.bias_hh_l0]
        if self.bidirectional:
            weights += [self.weight_ih_l0_reverse, self.weight_hh_l0_reverse]
            if self.bias:
                weights += [self.bias_ih_l0_reverse, self.bias_hh_l0_reverse]
        return recurrent(
            self.kind,
            x,
            weights,
            h,
            c,
            lengths,
            self.peepholes,
            self.direction,
            list(self.activations),
            list(self.alphas),
            list(self.betas),
            self.clip,
            self.input_forget,
            self.linear_before_reset,
        )


@pickled_as("LSTM")
class LSTM(Recurrent):
    def forward(
        self,
        x: Tensor,
        h: Tensor | None = None,
        c: Tensor | None = None,
        lengths: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """All outputs, `[steps, batch, directions * hidden]`, and the last `h` and `c`."""
        return self._run(x, h, c, lengths)


@pickled_as("GRU")
class GRU(Recurrent):
    def forward(
        self, x: Tensor, h: Tensor | None = None, lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """All outputs, `[steps, batch, directions * hidden]`, and the last `h`."""
        return self._run(x, h, None, lengths)[:2]


@pickled_as("RNN")
class RNN(Recurrent):
    forward = GRU.forward
