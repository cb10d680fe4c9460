"""SmolLM2-135M through `from_pretrained`. docs/generating.md says how to make its two folders."""

import ctypes
import gc
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

import onnx_fx
from benchmarks.measures import peak_bytes
from onnx_fx.checking.reference import Reference
from onnx_fx.checking.timing import race
from tests.support import builder

FOLDERS = Path.home() / ".cache" / "onnx_fx_models"
SENTENCE = "The quick brown fox jumps over the lazy dog, and then it runs back into the woods."
_HEAD_SIZE = 64


class Step(NamedTuple):
    """A call with `length` new tokens after `past` cached ones."""

    name: str
    folder: Path
    past: int
    length: int


def _folder(name: str) -> Path:
    if not (FOLDERS / name).is_dir():
        raise SystemExit(f"{FOLDERS / name} is missing; docs/generating.md says how to make it")
    return FOLDERS / name


def steps() -> Iterator[Step]:
    for name in "smollm2_int4", "smollm2_f32":
        yield Step(f"{name}, a token after 64", _folder(name), 64, 1)
        yield Step(f"{name}, a prompt of 128", _folder(name), 0, 128)


def small_steps() -> Iterator[Step]:
    """A Llama with random weights, of 4 layers that are 256 wide."""
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
    for precision in "int4", "fp32":
        if not (folder := FOLDERS / f"small_llama_{precision}").exists():
            with mock.patch.dict(builder.FAMILIES["llama"][1], sizes, initializer_range=0.05):
                builder.build("llama", precision, folder)
        yield Step(f"small Llama, {precision}, a token after 64", folder / "onnx", 64, 1)


def _onnxruntime(step: Step, ids: torch.Tensor) -> Callable[[], np.ndarray]:
    session = Reference(step.folder / "model.onnx").session
    names = {port.name for port in session.get_inputs()}
    outputs = [port.name.replace("present", "past_key_values") for port in session.get_outputs()]

    def feeds(start: int, end: int, cache: dict) -> dict:
        given = {"input_ids": ids[:, start:end].numpy(), "attention_mask": np.ones([1, end], int)}
        given |= {"position_ids": np.arange(start, end)[None]} | cache
        return {name: given[name] for name in names}

    shape = 1, session.get_inputs()[-1].shape[1], 0, _HEAD_SIZE
    cache = dict.fromkeys(outputs, np.zeros(shape, np.float32))
    if step.past:
        cache = dict(zip(outputs, session.run(None, feeds(0, step.past, cache))))
    given = feeds(step.past, step.past + step.length, cache)
    return lambda: session.run(None, given)[0]


def _ours(step: Step, ids: torch.Tensor, compiled: bool) -> Callable[[], torch.Tensor]:
    model = onnx_fx.from_pretrained(step.folder)
    cache = model(ids[:, : step.past]).cache if step.past else None
    if compiled:
        model.compile()

    def run() -> torch.Tensor:
        logits = model(ids[:, step.past :], cache=cache).logits
        if cache is not None:
            cache.crop(-step.length)
        return logits

    return run


def _tokens(folder: Path, text: str) -> torch.Tensor:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids


@torch.no_grad()
def against_onnxruntime(step: Step) -> dict[str, float]:
    """All contestants compute the logits of every new token, and extend the cache."""
    torch.compiler.reset()
    ids = _tokens(step.folder, SENTENCE * 10 if "smollm2" in step.name else "w3 w4 w5 " * 50)
    ids = ids[:, : step.past + step.length]
    theirs = _onnxruntime(step, ids)
    ours = {name: _ours(step, ids, name == "compiled") for name in ("eager", "compiled")}
    expected = torch.from_numpy(theirs())
    for run in ours.values():
        # With 4 bits onnxruntime rounds activations, and a value near a tie may go either way.
        error = (run() - expected).norm() / expected.norm()
        assert error < (0.1 if "int4" in step.name else 1e-4), error
    times = race({"onnxruntime": theirs, **ours})
    ratios = {f"{name} ×": times["onnxruntime"] / times[name] for name in ours}
    return {"onnxruntime ms": times["onnxruntime"] * 1e3} | ratios


def tuning() -> Iterator[Step]:
    yield Step("smollm2_int4, LoRA of rank 8", _folder("smollm2_int4"), 0, 0)


def _resident(field: str) -> float:
    status = Path(f"/proc/{os.getpid()}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) / 1024


def _settled() -> float:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return _resident("VmRSS")


def memory_of_a_step(step: Step) -> dict[str, float]:
    """How far forward and backward on one sentence raise the tensors' and the resident memory.

    The second also counts the holes that glibc's allocator leaves between tensors.
    """
    import peft

    import onnx_fx.pretrained.assembling  # so that its libraries do not count as the model

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=8)
    ids, start = _tokens(step.folder, SENTENCE), _settled()
    base = onnx_fx.from_pretrained(step.folder)
    loaded = _settled() - start
    weights = sum(tensor.nbytes for tensor in base.state_dict().values()) / 2**20
    model = peft.get_peft_model(base, config).train()
    row = {"weights MiB": weights, "loaded MiB": loaded}

    def train(tokens: torch.Tensor) -> None:
        model(tokens, labels=tokens).loss.backward()
        model.zero_grad()

    for title in "", "checkpointed, ":
        train(ids[:, :8])  # builds kernels, and loads libraries
        before = _settled()
        Path(f"/proc/{os.getpid()}/clear_refs").write_text("5")  # resets the peak
        train(ids)
        row[f"{title}resident MiB"] = _resident("VmHWM") - before
        row[f"{title}tensors MiB"] = peak_bytes(lambda: train(ids)) / 2**20
        model.activation_checkpointing_enable()
    return row
