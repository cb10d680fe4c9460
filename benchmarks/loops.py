"""What only loops are measured for: a training step, the cost of a call, and the first call."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import peft
import torch
from torch import nn

import onnx_fx
from benchmarks.measures import Row, against_eager
from benchmarks.workloads import Workload, bundled, of_any_length
from onnx_fx.checking.timing import race
from onnx_fx.compiler.routes import Route
from tests.support.cases import as_outputs, assert_same, to_torch
from tests.support.loops import taking


class Training(NamedTuple):
    name: str
    work: Workload
    has_lora: bool = False
    has_autocast: bool = False


def trainings() -> Iterator[Training]:
    """selective_scan has no layer that could take an adapter."""
    lstm, scan = map(bundled, ("lstm_cell_loop", "selective_scan"))
    yield from (Training(work.name, work) for work in (lstm, scan))
    yield Training(f"{lstm.name}, LoRA", lstm, has_lora=True)
    yield from (Training(f"{x.name}, autocast", x, has_autocast=True) for x in (lstm, scan))


def training_step(training: Training) -> Row:
    torch.compiler.reset()
    module, inputs = onnx_fx.load(training.work.model), to_torch(training.work.inputs)
    if training.has_lora:
        names = [name for name, layer in module.named_modules() if isinstance(layer, nn.Linear)]
        config = peft.LoraConfig(r=8, target_modules=names, init_lora_weights=False)
        peft.inject_adapter_in_model(config, module)
    optimiser = torch.optim.SGD(module.train().parameters(), lr=0.0)

    def step(model: Callable) -> list[torch.Tensor]:
        optimiser.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, training.has_autocast):
            result = as_outputs(model(*inputs))[0]
        result.float().square().mean().backward()
        optimiser.step()
        return [weight.grad for weight in module.parameters() if weight.grad is not None]

    steps = {"eager": partial(step, module), "compiled": partial(step, torch.compile(module))}
    with taking(Route.KERNEL, backward=Route.KERNEL):
        compiled = steps["compiled"]()
    # Eager mode adds up a weight's gradient over the steps in bfloat16, and a kernel in float32.
    for ours, theirs in zip(compiled, steps["eager"](), strict=True):
        assert (ours - theirs).norm() <= (0.1 if training.has_autocast else 1e-4) * theirs.norm()
    return against_eager(steps)


@torch.library.custom_op("onnx_fx_benchmarks::nothing", mutates_args=())
def _nothing(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(x)


_nothing.register_fake(torch.empty_like)


class _Empty(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _nothing(x)


def short_loops() -> Iterator[Workload]:
    return (of_any_length(name, 2) for name in ("biquad_filter", "torchscript_lstm_cell_loop"))


@torch.no_grad()
def cost_of_a_call(work: Workload) -> Row:
    torch.compiler.reset()
    module, inputs = onnx_fx.load(work.model), to_torch(work.inputs)
    ours = partial(torch.compile(module), *inputs)
    assert_same(as_outputs(ours()), as_outputs(module(*inputs)))
    empty = partial(torch.compile(_Empty()), torch.ones(2))
    empty()
    times = race({"ours": ours, "empty": empty})
    return {"empty operator µs": times["empty"] * 1e6, "loop µs": times["ours"] * 1e6}


_FIRST_CALL = """
import pickle, sys, time, torch, onnx_fx
model, inputs, threads = pickle.load(sys.stdin.buffer)
torch.set_num_threads(threads)
module, inputs = onnx_fx.load(model), list(map(torch.from_numpy, inputs))
compiled, start = torch.compile(module), time.perf_counter()
with torch.no_grad():
    compiled(*inputs)
print(time.perf_counter() - start)
"""


def first_call(work: Workload) -> Row:
    """In new processes: with every cache empty, and then again.

    If ONNX_FX_OTHER names a checkout of another version, that is timed too.
    """
    given = pickle.dumps((work.model, work.inputs, torch.get_num_threads()))

    def seconds(checkout: str, caches: str) -> float:
        # Inductor keeps its precompiled headers in the temporary folder.
        empty = os.environ | {"TORCHINDUCTOR_CACHE_DIR": f"{caches}/cache", "TMPDIR": caches}
        command = [sys.executable, "-c", _FIRST_CALL]
        return float(subprocess.check_output(command, input=given, env=empty, cwd=checkout))

    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        row = {name: seconds(".", ours) for name in ("cold s", "warm s")}
        if other := os.environ.get("ONNX_FX_OTHER"):
            row |= {f"other, {name}": seconds(other, theirs) for name in ("cold s", "warm s")}
    return row
