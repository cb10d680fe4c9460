"""The loops on a GPU beside eager mode and three yardsticks, and the packed product."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

import onnx_fx
from benchmarks import measures, training
from benchmarks.workloads import Workload
from onnx_fx.backend import require_device, to_torch, without_tf32
from onnx_fx.checking.timing import finishing, race
from onnx_fx.ops.quantisation.blockwise import dequantise_blocks
from tests.cuda.support import BENCHMARKS, benchmark, wide_rnn
from tests.support.cases import as_outputs, assert_same

DEVICE = "cuda"


def loops() -> Iterator[Workload]:
    """Each as its case has it, and at batches of 1 and 64."""
    require_device(DEVICE)
    for name in BENCHMARKS:
        yield Workload(name, *benchmark(name))
        for batch in (1, 64) if name == "keras_rnn_loop" else (64,):
            yield Workload(f"{name} x{batch}", *benchmark(name, batch=batch))
    yield Workload("RNN of width 1024 x8", *wide_rnn(1024, steps=256, batch=8))


def training_loops() -> Iterator[Workload]:
    return (work for work in loops() if work.name.startswith(("lstm", "selective", "keras", "RNN")))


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
        steps["compiled"]()  # only later steps save anything for the backward pass
        assert_same(steps["compiled"](), steps["eager"](), rtol=1e-3, atol=1e-5)
        return measures.against_eager(steps)


def layers() -> Iterator[training.Layer]:
    require_device(DEVICE)
    for kind in (torch.nn.GRU, torch.nn.LSTM):
        for width, batch in ((64, 32), (128, 32), (256, 1), (256, 32), (512, 32)):
            yield training.Layer(f"{kind.__name__} {batch}x{width}", kind, width, batch)


def against_cudnn(layer: training.Layer) -> measures.Row:
    with without_tf32(DEVICE):
        return training.against_the_original(layer, DEVICE)


class Weight(NamedTuple):
    name: str
    columns: int
    depth: int


def weights() -> Iterator[Weight]:
    """Those of a language model of 8 billion parameters."""
    require_device(DEVICE)
    return (Weight(f"{n} x {k}", n, k) for n, k in ((4096, 4096), (14336, 4096), (4096, 14336)))


@torch.no_grad()
def packed_product(weight: Weight) -> measures.Row:
    """One row in float16 times 16 weights in turn, which no cache holds. Blocks have 32 levels."""
    _, columns, depth = weight
    x, runs = torch.randn(1, depth, device=DEVICE).half(), {"float16": [], "4 bits": []}
    for _ in range(16):
        levels = torch.randint(256, [columns, depth // 32, 16], dtype=torch.uint8, device=DEVICE)
        packed = levels, torch.rand(columns, depth // 32, device=DEVICE).half() / 256, None, None
        dense = dequantise_blocks(*packed, depth, 32, 4).half()
        product = torch.ops.onnx_fx.block_product.default
        runs["float16"].append(partial(functional.linear, x, dense))
        runs["4 bits"].append(partial(product, x, False, *packed, columns, depth, 32, 4))
        assert_same(runs["4 bits"][-1](), runs["float16"][-1](), rtol=1e-2, atol=1e-2)
    ways = {}
    for name, calls in runs.items():
        ways[f"{name} µs"] = call_all = lambda calls=calls: [call() for call in calls]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            call_all()
        ways[f"{name}, graph µs"] = graph.replay
    return {name: time * 1e3 / 16 for name, time in _milliseconds(ways).items()}
