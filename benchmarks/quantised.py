"""Networks after onnxruntime's quantisers. Each file is written once."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import onnx
import torch
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from torch import nn

from benchmarks.language import FOLDERS
from benchmarks.networks import networks
from benchmarks.workloads import Workload
from tests.support.loop_models import floats


class _Sample(quantization.CalibrationDataReader):
    def __init__(self, feeds: dict[str, np.ndarray]) -> None:
        self._left = [feeds]

    def get_next(self) -> dict[str, np.ndarray] | None:
        return self._left.pop() if self._left else None


def _write_static(work: Workload, form: QuantFormat, path: Path) -> None:
    prepared = path.with_suffix(".prepared")
    quantization.quant_pre_process(work.model, prepared, skip_symbolic_shape=True)
    names = [port.name for port in onnx.load(prepared).graph.input]
    # With signed activations, onnxruntime would multiply floats on x86.
    options = {"per_channel": True, "activation_type": QuantType.QUInt8, "quant_format": form}
    quantization.quantize_static(prepared, path, _Sample(dict(zip(names, work.inputs))), **options)
    prepared.unlink()


def static_networks() -> Iterator[Workload]:
    for work in islice(networks(), 2):
        for form in QuantFormat.QDQ, QuantFormat.QOperator:
            if not (path := FOLDERS / f"{work.name}_{form.name.lower()}.onnx").exists():
                _write_static(work, form, path)
            yield Workload(path.stem, path, work.inputs)


def dynamic_lstms() -> Iterator[Workload]:
    """Two layers of 256, which are given their state and return it."""
    state = [floats(2, 1, 256) / 4] * 2
    if not (path := FOLDERS / "lstm_int8.onnx").exists():
        FOLDERS.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        example = torch.zeros(3, 1, 80), tuple(map(torch.from_numpy, state))
        options = {"input_names": ["x", "h", "c"], "dynamic_axes": {"x": {0: "frames"}}}
        source = FOLDERS / "lstm.onnx"
        torch.onnx.export(nn.LSTM(80, 256, 2), example, source, dynamo=False, **options)
        quantization.quantize_dynamic(source, path)
    for frames in 1, 150:
        yield Workload(f"lstm_int8_{frames}", path, [floats(frames, 1, 80), *state])
