"""Built libraries, through `Session.run`, against onnxruntime and `torch.compile`."""

import pickle
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import onnx
import torch
from torch import nn

import onnx_fx
from benchmarks import networks, workloads
from benchmarks.measures import Row, in_onnxruntime
from benchmarks.workloads import Workload
from onnx_fx.checking.timing import race
from tests.support.cases import assert_same, to_torch

_FIRST_RESULT = """
import pickle, sys
folder, model = sys.argv[1:]
sys.path.insert(0, folder)
feeds = pickle.load(open(folder + "/feeds", "rb"))
if model:
    import onnxruntime
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
else:
    from built import Session
    session = Session(1)
session.run(None, feeds)
print(next(x.split()[1] for x in open("/proc/self/status") if x.startswith("VmHWM")))
"""


def _perceptron() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def models() -> Iterator[Workload]:
    yield next(workloads.small_calls())
    yield networks.exported("perceptron", _perceptron, 1, 64)
    for layer in nn.GRU, nn.LSTM:
        make = partial(layer, 128, 256, 2, bidirectional=True)
        for batch in 1, 16:
            yield networks.exported(f"{layer.__name__.lower()}_{batch}x100", make, 100, batch, 128)
    yield from islice(workloads.feed_forward(), 3)
    yield from islice(networks.networks(), 3)
    yield from networks.integers_and_trees()


def _start_up(folder: str, model: Path | str) -> tuple[float, int]:
    """The seconds from starting Python to the first result, and the peak of its memory."""
    found = []
    for _ in range(3):
        start, command = time.perf_counter(), [sys.executable, "-c", _FIRST_RESULT, folder, model]
        peak = subprocess.run(command, check=True, capture_output=True).stdout
        found.append((time.perf_counter() - start, int(peak)))
    return min(found)


@torch.no_grad()
def against_onnxruntime(work: Workload, with_compiled: bool = False) -> Row:
    """The axes that the file leaves free are free in the library, and fixed in `torch.compile`."""
    module, runs = onnx_fx.load(work.model), {"onnxruntime": in_onnxruntime(work)}
    feeds = dict(zip(module.input_names, work.inputs))
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        onnx_fx.build(module, Path(folder, "built"))
        seconds = time.perf_counter() - start
        session = runpy.run_path(f"{folder}/built/__init__.py")["Session"](torch.get_num_threads())
        if not isinstance(model := work.model, Path):
            onnx.save(model, model := Path(folder, "model.onnx"))
        Path(folder, "feeds").write_bytes(pickle.dumps(feeds))
        theirs, ours = _start_up(folder, model), _start_up(folder, "")
    runs["built"] = partial(session.run, None, feeds)
    assert_same(runs["built"](), runs["onnxruntime"](), rtol=1e-3, atol=work.tolerance)
    if with_compiled:
        torch.compiler.reset()
        runs["compiled"] = partial(torch.compile(module), *to_torch(work.inputs))
    times = race(runs)
    reference = times.pop("onnxruntime")
    return {
        "onnxruntime ms": reference * 1e3,
        **{f"{name} ×": reference / x for name, x in times.items()},
        "start-up ×": theirs[0] / ours[0],
        "peak memory": ours[1] / theirs[1],
        "build s": seconds,
    }
