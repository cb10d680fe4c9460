"""The loops on a GPU, beside eager mode, one CPU thread of onnxruntime, and two yardsticks."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch

import onnx_fx
from benchmarks import measures
from benchmarks.workloads import Workload
from onnx_fx.backend import require_device, to_torch, without_tf32
from onnx_fx.checking.timing import finishing, race
from tests.cuda.support import BENCHMARKS, benchmark
from tests.support.cases import as_outputs, assert_same

DEVICE = "cuda"


def loops() -> Iterator[Workload]:
    """Each as its case has it, and at batches of 1 and 64."""
    require_device(DEVICE)
    for name in BENCHMARKS:
        yield Workload(name, *benchmark(name))
        for batch in (1, 64) if name == "keras_rnn_loop" else (64,):
            yield Workload(f"{name} x{batch}", *benchmark(name, batch=batch))


def training_loops() -> Iterator[Workload]:
    return (work for work in loops() if work.name.startswith(("lstm", "selective")))


def _milliseconds(runs: dict[str, Callable[[], object]]) -> measures.Row:
    times = race({name: finishing(run, DEVICE) for name, run in runs.items()})
    return {name: seconds * 1e3 for name, seconds in times.items()}


def _yardsticks(work: Workload, x: torch.Tensor) -> measures.Row:
    """NaN where there is none, as most files and all Triton kernels fix their batch."""
    from benchmarks import gpu_limits  # which needs Triton

    row = dict.fromkeys(["onnxruntime ms", "Triton ms", "cuDNN ms"], math.nan)
    if work.name in BENCHMARKS or work.name.startswith("keras"):
        row["onnxruntime ms"] = race({"": measures.in_onnxruntime(work)})[""] * 1e3
    if work.name in gpu_limits.LOOPS:
        row["Triton ms"] = min(_milliseconds(gpu_limits.checked_kernels(work.name)).values())
    if work.name.startswith("lstm"):
        layer = torch.nn.LSTM(x.size(2), x.size(2)).to(DEVICE)
        row |= _milliseconds({"cuDNN ms": partial(layer, x)})
    return row


@torch.no_grad()
def against_yardsticks(work: Workload) -> measures.Row:
    torch.compiler.reset()
    module, inputs = onnx_fx.load(work.model), to_torch(work.inputs, DEVICE)
    expected = as_outputs(module(*to_torch(work.inputs)))
    models = {"eager ms": module.to(DEVICE), "compiled ms": torch.compile(module)}
    with without_tf32(DEVICE):
        for model in models.values():
            assert_same(as_outputs(model(*inputs)), expected, rtol=1e-3, atol=1e-3)
        row = _milliseconds({name: partial(model, *inputs) for name, model in models.items()})
        row["compiled ×"] = row["eager ms"] / row["compiled ms"]
        return row | _yardsticks(work, inputs[0])


def training_step(work: Workload) -> measures.Row:
    torch.compiler.reset()
    module, inputs = onnx_fx.load(work.model).to(DEVICE).train(), to_torch(work.inputs, DEVICE)
    leaves = [*module.parameters()] or [inputs[0].requires_grad_()]

    def gradients(model: Callable) -> tuple[torch.Tensor, ...]:
        loss = as_outputs(model(*inputs))[0].square().mean()
        return torch.autograd.grad(loss, leaves, materialize_grads=True)

    models = {"eager": module, "compiled": torch.compile(module)}
    steps = {name: finishing(partial(gradients, model), DEVICE) for name, model in models.items()}
    with without_tf32(DEVICE):
        assert_same(steps["compiled"](), steps["eager"](), rtol=1e-3, atol=1e-5)
        return measures.against_eager(steps)
