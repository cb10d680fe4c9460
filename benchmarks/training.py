"""A forward and a backward pass of recurrent models, at the sizes that people train."""

import io
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import onnx
import torch
from torch import nn

import onnx_fx
from benchmarks import sized_loops
from benchmarks.measures import Row, peak_bytes
from benchmarks.workloads import Workload, of_any_length
from onnx_fx.checking.timing import finishing, race
from onnx_fx.engine.targets import cpu
from tests.support import loop_models
from tests.support.cases import as_outputs, to_torch


class Layer(NamedTuple):
    """One of torch's recurrent layers, with as many features as its state has."""

    name: str
    kind: type[nn.RNNBase]
    width: int
    batch: int
    steps: int = 100


def layers() -> Iterator[Layer]:
    for kind in (nn.GRU, nn.LSTM):
        for width, batch in ((200, 1), (200, 16), (256, 8), (500, 1), (500, 16)):
            yield Layer(f"{kind.__name__} {batch}x{width}", kind, width, batch)


def loops() -> Iterator[Workload]:
    for name, (model, inputs, steps) in sized_loops.trained_loops().items():
        yield Workload(name, model, inputs(steps))


def _step(run: Callable, module: nn.Module, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    loss = next(y for y in as_outputs(run(*inputs)) if y.requires_grad).square().mean()
    leaves = [x for x in (*module.parameters(), *inputs) if x.requires_grad]
    return list(torch.autograd.grad(loss, leaves, materialize_grads=True))


def _checked_steps(module: nn.Module, inputs: list[torch.Tensor]) -> dict[str, Callable]:
    """Only the second compiled step knows of its backward pass, so that one is checked too."""
    torch.compiler.reset()
    runs = {"eager": module.train(), "compiled": torch.compile(module)}
    steps = {name: partial(_step, run, module, inputs) for name, run in runs.items()}
    expected = steps["eager"]()
    for _ in range(2):
        for ours, theirs in zip(steps["compiled"](), expected, strict=True):
            assert (ours - theirs).norm() <= 1e-4 * theirs.norm()
    return steps


def against_eager(work: Workload) -> Row:
    times = race(_checked_steps(onnx_fx.load(work.model), to_torch(work.inputs)), rounds=5)
    return {"eager ms": times["eager"] * 1e3, "compiled ×": times["eager"] / times["compiled"]}


def against_the_original(layer: Layer, device: str = "cpu") -> Row:
    torch.manual_seed(0)
    original, file = layer.kind(layer.width, layer.width), io.BytesIO()
    x = torch.randn(layer.steps, layer.batch, layer.width)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(original, (x,), file, dynamo=False)
    module, inputs = onnx_fx.load(onnx.load_from_string(file.getvalue())), [x.to(device)]
    steps = _checked_steps(module.to(device), inputs)
    steps["original"] = partial(_step, original.to(device), original, inputs)
    times = race({name: finishing(step, device) for name, step in steps.items()}, rounds=5)
    return {
        "original ms": times["original"] * 1e3,
        "× of the original": times["original"] / times["compiled"],
        "× of our eager": times["eager"] / times["compiled"],
    }


def long_loops() -> Iterator[Workload]:
    names = ("torchscript_lstm_cell_loop", "torchscript_selective_scan", "causal_pooling")
    return (of_any_length(name, 100) for name in names)


def _peak(run: Callable) -> int:
    cpu._SHARED_ARENAS.clear()  # a kernel's own memory counts too
    return peak_bytes(run)


def memory_of_a_step(work: Workload) -> Row:
    """The peak of the tensors that a step makes, and how it grows with ten times the steps."""
    module, peaks = onnx_fx.load(work.model), []
    for steps in (100, 1000):
        inputs = to_torch(loop_models.LOOPS[work.name][1](steps))
        inputs = [x.requires_grad_(x.is_floating_point()) for x in inputs]
        peaks.append({name: _peak(run) for name, run in _checked_steps(module, inputs).items()})
    row = {f"{name} MiB": peak / 2**20 for name, peak in peaks[1].items()}
    return row | {f"{name} growth": peak / peaks[0][name] for name, peak in peaks[1].items()}
