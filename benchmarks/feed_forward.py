"""The measurements that only feed-forward models have."""

import ctypes
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial

import torch
from torch.utils.flop_counter import FlopCounterMode

import onnx_fx
from benchmarks import measures
from benchmarks.language import Step
from benchmarks.measures import Row
from benchmarks.workloads import Workload
from onnx_fx.checking.timing import race
from onnx_fx.library import toolchain
from tests.support.cases import assert_same, to_torch

_SUMS, _STEPS = 12, 10**6
_PEAK = """
typedef float Floats __attribute__((vector_size(4 * {lanes})));
__attribute__((visibility("default"))) float peak(float seed) {{
    Floats sums[{sums}], factor = (Floats){{0}} + seed, total = {{0}};
    for (int i = 0; i < {sums}; i++) sums[i] = factor + (float)i;
    for (int step = 0; step < {steps}; step++)
        _Pragma("GCC unroll 12") for (int i = 0; i < {sums}; i++) sums[i] = sums[i] * factor + 1;
    for (int i = 0; i < {sums}; i++) total += sums[i];
    for (int i = 1; i < {lanes}; i++) total[0] += total[i];
    return total[0];
}}
"""


@functools.cache
def _peak_flops() -> float:
    """What all threads can do in multiply-adds on registers."""
    lanes = toolchain.this_processor().vector_bytes // 4
    source = _PEAK.format(lanes=lanes, sums=_SUMS, steps=_STEPS)
    peak = toolchain.load(toolchain.Build(False).library("", [source])).peak
    seconds = race({"peak": partial(peak, ctypes.c_float(0.5))})["peak"]
    return 2 * lanes * _SUMS * _STEPS * torch.get_num_threads() / seconds


def with_share_of_peak(work: Workload) -> Row:
    """The share counts the multiplications of the file's products and direct convolutions."""
    row = measures.against_onnxruntime(work)
    # With gradients, attention is the two products that the counter knows.
    with torch.enable_grad(), FlopCounterMode(display=False) as counter:
        onnx_fx.load(work.model)(*to_torch(work.inputs))
    seconds = row["onnxruntime ms"] / row["compiled ×"] / 1e3
    return row | {"share of peak": counter.get_total_flops() / seconds / _peak_flops()}


def training_against_transformers(work: Workload) -> Row:
    """Both sides are in eval mode, since the file has no Dropout."""
    from transformers import AutoModel

    torch.compiler.reset()
    ids, mask, types = to_torch(work.inputs)
    ours = onnx_fx.load(work.model)
    theirs = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def step(model: torch.nn.Module, forward: Callable[[], torch.Tensor]) -> torch.Tensor:
        model.zero_grad()
        (loss := forward().square().mean()).backward()
        torch.optim.SGD(model.parameters(), lr=0.0).step()
        return loss.detach()

    row = {}
    for mode, wrap in ("eager", lambda model: model), ("compiled", torch.compile):
        original = partial(wrap(theirs), input_ids=ids, attention_mask=mask, token_type_ids=types)
        steps = {
            "theirs": partial(step, theirs, lambda run=original: run()[0]),
            "ours": partial(step, ours, partial(wrap(ours), ids, mask, types)),
        }
        assert_same([steps["ours"]()], [steps["theirs"]()], rtol=1e-3)
        times = race(steps)
        row[f"{mode} ms"] = times["ours"] * 1e3
        row[f"{mode} ×"] = times["theirs"] / times["ours"]
    return row


_PROMPT_AND_TOKENS = """
import os, sys, torch, onnx_fx
torch.set_grad_enabled(False)
clock = lambda: sum(os.times()[:4])
start, module = clock(), onnx_fx.load(sys.argv[1])
loaded, compiled = clock(), torch.compile(module)
past = [torch.zeros(1, 3, 0, 64) for _ in range(60)]
for first, end in (0, 64), (64, 65), (65, 66), (66, 67):
    positions = torch.arange(first, end)[None]
    given = {"input_ids": positions + 100, "position_ids": positions}
    given["attention_mask"], cache = torch.ones(1, end, dtype=torch.long), iter(past)
    _, *past = compiled(*(given[n] if n in given else next(cache) for n in module.input_names))
print(loaded - start, clock() - loaded)
"""


def compile_time_of_a_decoder(step: Step) -> Row:
    """Processor time in a new process that finds every cache empty."""
    command = [sys.executable, "-c", _PROMPT_AND_TOKENS, str(step.folder / "model.onnx")]
    with tempfile.TemporaryDirectory() as folder:
        empty = {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache", "TMPDIR": folder}
        printed = subprocess.check_output(command, env=os.environ | empty)
    return dict(zip(("load s", "compile s"), map(float, printed.split())))
