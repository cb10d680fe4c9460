"""What the packages from `onnx-fx code --out` import.

Users keep those packages, so the names here stay. Operators go by the stable names that pickles
use. Bodies are plain modules, which a user may edit in any way, so loops run just as written.
"""

from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor, nn

from onnx_fx._torch.dynamo import graph_break
from onnx_fx.common.frames import eager_frame, not_a_frame
from onnx_fx.loops.reference import run_as_written
from onnx_fx.loops.spec import LoopCall, Values
from onnx_fx.pickles import resolve
from onnx_fx.runtime.constants import Change, Constants, ExactConstants, for_model
from onnx_fx.runtime.gradient import Gradient
from onnx_fx.runtime.qdq import (
    QDQBatchNorm1d,
    QDQBatchNorm2d,
    QDQBatchNorm3d,
    QDQConv1d,
    QDQConv2d,
    QDQConv3d,
    QDQConvTranspose1d,
    QDQConvTranspose2d,
    QDQConvTranspose3d,
    QDQEmbedding,
    QDQInstanceNorm1d,
    QDQInstanceNorm2d,
    QDQInstanceNorm3d,
    QDQLayerNorm,
    QDQLinear,
)
from onnx_fx.runtime.quantised import BlockQuantisedLinear, DequantisedLinear, DynamicInt8Linear
from onnx_fx.runtime.recurrent import GRU, LSTM, RNN
from onnx_fx.runtime.signature import Port, bind, has_strings
from onnx_fx.runtime.strings import OnCodes, OnHost, hidden, revealed
from onnx_fx.runtime.switched import SwitchedBatchNorm, SwitchedDropout

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "BlockQuantisedLinear",
    "Constants",
    "Converted",
    "DequantisedLinear",
    "DynamicInt8Linear",
    "ExactConstants",
    "Gradient",
    "If",
    "Loop",
    "OnCodes",
    "OnHost",
    "Port",
    "QDQBatchNorm1d",
    "QDQBatchNorm2d",
    "QDQBatchNorm3d",
    "QDQConv1d",
    "QDQConv2d",
    "QDQConv3d",
    "QDQConvTranspose1d",
    "QDQConvTranspose2d",
    "QDQConvTranspose3d",
    "QDQEmbedding",
    "QDQInstanceNorm1d",
    "QDQInstanceNorm2d",
    "QDQInstanceNorm3d",
    "QDQLayerNorm",
    "QDQLinear",
    "SwitchedBatchNorm",
    "SwitchedDropout",
    "hidden",
    "operators",
    "read",
]


def operators(**names: str) -> SimpleNamespace:
    return SimpleNamespace(**{short: resolve(stable) for short, stable in names.items()})


def read(beside: str, name: str) -> dict[str, Any]:
    """A file of tensors and plain data in the package's folder."""
    return torch.load(Path(beside).with_name(name), weights_only=True)


class Converted(nn.Module):
    """Takes and checks its inputs as a loaded module does."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    _fixed_buffers: tuple[str, ...] = ()

    def _apply(self, fn: Change, recurse: bool = True) -> Self:
        return super()._apply(for_model(self, fn), recurse)

    @not_a_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        results = super().__call__(*bind(self, self.inputs, args, kwargs))
        return revealed(results) if has_strings(self.outputs) else results


class If(nn.Module):
    def __init__(self, then_branch: nn.Module, else_branch: nn.Module) -> None:
        super().__init__()
        self.then_branch, self.else_branch = then_branch, else_branch

    @not_a_frame
    def forward(self, condition: Tensor | bool, captured: Values) -> Values:
        return self.then_branch(*captured) if condition else self.else_branch(*captured)


class Loop(nn.Module):
    """Has the arguments of `runtime.control.Loop`."""

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    @eager_frame
    def forward(
        self,
        count: Tensor | int | None,
        start: Tensor | bool,
        state: Values,
        scanned: Values,
        captured: Values,
        empties: Values,
    ) -> Values:
        graph_break("a loop in an editable package runs in Python")
        return run_as_written(self.body, LoopCall(count, start, state, scanned, captured, empties))
