"""Networks after onnxruntime's quantisers. Each file is written once, beside its float original."""

import runpy
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from torch import nn

import onnx_fx
from benchmarks import measures
from benchmarks.language import FOLDERS
from benchmarks.measures import Row
from benchmarks.networks import networks
from benchmarks.workloads import Workload
from onnx_fx.checking.timing import race
from tests.support.cases import to_torch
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


@torch.no_grad()
def against_onnxruntime(work: Workload) -> Row:
    """On x86 without VNNI, onnxruntime saturates its sums unless it is told to be `exact`."""
    torch.compiler.reset()
    module, inputs = onnx_fx.load(work.model), to_torch(work.inputs)
    feeds, options = dict(zip(module.input_names, work.inputs)), onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.x64quantprecision", "1")
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder:
        onnx_fx.build(module, Path(folder, "built"), inputs=feeds)
        session = runpy.run_path(f"{folder}/built/__init__.py")["Session"](torch.get_num_threads())
    original = Path(str(work.model).rpartition("_")[0] + ".onnx")
    runs = {
        "exact": partial(onnxruntime.InferenceSession(work.model, options).run, None, feeds),
        "compiled": partial(torch.compile(module), *inputs),
        "built": partial(session.run, None, feeds),
        "our floats": partial(torch.compile(onnx_fx.load(original)), *inputs),
    }
    # A level that rounds the other way moves all after it, most of all with random weights.
    for name in "compiled", "built":
        pair = [np.ravel(runs[which]()[0]) for which in (name, "exact")]
        assert np.corrcoef(pair)[0, 1] > 0.9
    times = race({"onnxruntime": measures.in_onnxruntime(work), **runs})
    reference = times.pop("onnxruntime")
    return {"onnxruntime ms": reference * 1e3} | {f"{n} ×": reference / x for n, x in times.items()}
