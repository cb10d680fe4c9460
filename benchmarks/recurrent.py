"""Recurrent layers as torch exports them, and recurrences that an exporter has unrolled."""

import io
from collections.abc import Iterator

import onnx
import torch
from torch import nn

from benchmarks.workloads import Workload
from tests.support.loop_models import floats


class _Unrolled(nn.Module):
    def __init__(self, cell: nn.Module) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        state, rows = None, []
        for row in x:
            state = self.cell(row, state)
            rows.append(state[0] if isinstance(state, tuple) else state)
        return torch.stack(rows)


def _workload(name: str, model: nn.Module, *shape: int) -> Workload:
    x, file = floats(*shape), io.BytesIO()
    torch.onnx.export(model.eval(), (torch.from_numpy(x),), file, dynamo=False)
    return Workload(name, onnx.load_from_string(file.getvalue()), [x])


def layers() -> Iterator[Workload]:
    """The names give the batch and the width."""
    torch.manual_seed(0)
    for kind in nn.GRU, nn.LSTM:
        for batch, width in (1, 64), (1, 256), (4, 200), (3, 512), (16, 128), (16, 512):
            layer = kind(width // 2, width, num_layers=2, bidirectional=batch > 3)
            yield _workload(f"{kind.__name__} {batch}x{width}", layer, 60, batch, width // 2)
    for kind, batch, width in (nn.GRUCell, 1, 128), (nn.LSTMCell, 8, 256):
        name = f"{kind.__name__} {batch}x{width}, unrolled"
        yield _workload(name, _Unrolled(kind(64, width)), 40, batch, 64)
