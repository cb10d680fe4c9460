"""Networks after onnxruntime's quantisers. Each file is written once."""

from collections.abc import Iterator
from itertools import islice

import onnx
import torch
from onnxruntime.quantization import QuantType, quant_pre_process
from torch import nn

from benchmarks.language import FOLDERS
from benchmarks.networks import networks
from benchmarks.workloads import Workload
from tests.microsoft.test_written_by_onnxruntime import STEPS
from tests.support.loop_models import floats

# Where onnxruntime saturates its sums of 8-bit products, it is far from the model as written.
_TOLERANCE = 0.5


def _after(step: str, work: Workload, name: str, **options: object) -> Workload:
    if not (path := FOLDERS / f"{name}.onnx").exists():
        quant_pre_process(
            work.model, prepared := FOLDERS / "prepared.onnx", skip_symbolic_shape=True
        )
        names = [port.name for port in onnx.load(prepared).graph.input]
        STEPS[step](prepared, path, lambda _: dict(zip(names, work.inputs)), **options)
        prepared.unlink()
    return Workload(name, path, work.inputs, _TOLERANCE)


def static_networks() -> Iterator[Workload]:
    for work in islice(networks(), 2):
        # With signed activations, onnxruntime multiplies floats on x86.
        yield _after("qdq_by_channel", work, f"{work.name}_qdq", activation_type=QuantType.QUInt8)
        yield _after("operators", work, f"{work.name}_qoperator")


def dynamic_lstms() -> Iterator[Workload]:
    """Two layers of 256, which are given their state and return it."""
    state = [floats(2, 1, 256) / 4] * 2
    if not (path := FOLDERS / "lstm.onnx").exists():
        FOLDERS.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        example = torch.zeros(3, 1, 80), tuple(map(torch.from_numpy, state))
        options = {"input_names": ["x", "h", "c"], "dynamic_axes": {"x": {0: "frames"}}}
        torch.onnx.export(nn.LSTM(80, 256, 2), example, path, dynamo=False, **options)
    for frames in 1, 150:
        work = _after("dynamic", Workload("", path, [floats(frames, 1, 80), *state]), "lstm_int8")
        yield work._replace(name=f"lstm_int8_{frames}")
