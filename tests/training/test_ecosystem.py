"""Other libraries take a loaded module as they take any other."""

import copy
import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import peft
import pytest
import torch
from safetensors import torch as safetensors
from torch import nn

import onnx_fx
from tests.support import authored, small_networks
from tests.support.cases import assert_same, to_torch
from tests.support.models import run_module, run_onnxruntime
from tests.support.weights import change_weights, normal, with_weights
from tests.training import ranks

RECURRENT = """g (float[T, N, 4] x) => (float[T, N, 4] y)
    <int64 zero = {0}, bool yes = {1}> {
    dims = Shape(x) count = Gather(dims, zero) first = Gather(x, zero) start = Mul(first, gain)
    last, y = Loop(count, yes, start) <body = b (int64 i, bool c, float[N, 4] h)
        => (bool d, float[N, 4] next, float[N, 4] row) {
            d = Identity(c) item = Gather(x, i)
            q = Gemm<transB=1>(h, "query.weight", "query.bias")
            v = Gemm<transB=1>(item, "value.weight")
            s = Add(q, v) next = Tanh(s) row = Identity(next) }> }"""


def recurrent_model():
    weights = {"query.weight": normal(4, 4) / 3, "query.bias": (4,), "value.weight": (4, 4)}
    return with_weights(RECURRENT, weights | {"gain": (4,)})


def by_hand(weights, x):
    h, rows = x[0] * weights["gain"], []
    for item in x:
        q = nn.functional.linear(h, weights["query.weight"], weights["query.bias"])
        rows.append(h := torch.tanh(q + item @ weights["value.weight"].T))
    return torch.stack(rows)


@pytest.fixture(params=["encoder", "loop"])
def subject(request, tmp_path):
    """A module with layers named `query` and `value`, and feeds for it."""
    if request.param == "loop":
        return onnx_fx.load(recurrent_model()), {"x": normal(20, 2, 4)}
    path = small_networks.export(small_networks.Encoder, tmp_path / "encoder.onnx")
    return onnx_fx.load(path), small_networks.Encoder.feeds(1)


def fit(module, feeds, optimiser, steps=20):
    """The share of the loss that is left."""
    inputs, losses = {name: to_torch(x) for name, x in feeds.items()}, []

    def closure():
        optimiser.zero_grad()
        losses.append(module(**inputs).square().mean())
        losses[-1].backward()
        return losses[-1]

    for _ in range(steps):
        optimiser.step(closure)
    return losses[-1].item() / losses[0].item()


def test_lora_trains_merges_and_saves(subject, tmp_path):
    module, feeds = subject
    before, path = copy.deepcopy(module.state_dict()), tmp_path / "merged.onnx"
    adapted = peft.get_peft_model(module, peft.LoraConfig(r=2, target_modules=["query", "value"]))
    trainable = [p for p in adapted.parameters() if p.requires_grad]
    assert len(trainable) == 4
    assert fit(adapted.train(), feeds, torch.optim.AdamW(trainable, 0.02)) < 0.98
    expected = run_module(adapted.eval(), feeds)
    torch.compiler.reset()
    assert_same(run_module(torch.compile(adapted, backend="eager"), feeds), expected)
    with pytest.raises(onnx_fx.InputError, match="merge_and_unload"):
        onnx_fx.save(adapted, path)

    merged = adapted.merge_and_unload()
    changed = {key for key, value in merged.state_dict().items() if not value.equal(before[key])}
    assert changed == {"query.weight", "value.weight"}
    assert_same(run_module(merged, feeds), expected)
    onnx_fx.save(merged, path)
    assert_same(run_onnxruntime(path, feeds), expected)


def test_an_adapter_is_saved_and_loaded_alone(tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["query"], init_lora_weights=False)
    adapted, feeds = peft.get_peft_model(onnx_fx.load(recurrent_model()), config), [normal(5, 2, 4)]
    adapted.save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(onnx_fx.load(recurrent_model()), tmp_path)
    assert_same(run_module(again, feeds), run_module(adapted, feeds), 0, 0)


@pytest.mark.parametrize(
    "optimiser",
    [
        lambda weights: torch.optim.SGD(weights, 0.3, momentum=0.9),
        lambda weights: torch.optim.AdamW(weights, 0.1, fused=True),
        lambda weights: torch.optim.LBFGS(weights, max_iter=2, line_search_fn="strong_wolfe"),
    ],
    ids=["SGD", "fused AdamW", "LBFGS"],
)
def test_optimisers(optimiser):
    module = onnx_fx.load(recurrent_model())
    assert fit(module, {"x": normal(20, 2, 4)}, optimiser(module.parameters())) < 0.7


@pytest.mark.parametrize("steps", [3, 16, 40])
def test_functional_call_and_grad(steps):
    module, x = onnx_fx.load(recurrent_model()), torch.randn(steps, 2, 4)
    weights = {name: torch.randn_like(p) / 3 for name, p in module.named_parameters()}

    def loss(run):
        return lambda weights, x: run(weights, x).square().sum()

    def call(weights, x):
        return torch.func.functional_call(module, weights, (x,))

    def derived(run):
        gradient = torch.func.grad(loss(run))
        per_sample = torch.vmap(gradient, (None, 1))(weights, x.unsqueeze(2))
        tangent = torch.func.jvp(run, (weights, x), (weights, x))[1]
        return run(weights, x), gradient(weights, x), per_sample, tangent

    torch.testing.assert_close(derived(call), derived(by_hand), rtol=1e-4, atol=1e-4)


def test_safetensors(subject, tmp_path):
    (module, feeds), path = subject, tmp_path / "weights.safetensors"
    fresh = copy.deepcopy(module)
    change_weights(module)
    safetensors.save_file(module.state_dict(), path)
    fresh.load_state_dict(safetensors.load_file(path))
    assert_same(run_module(fresh, feeds), run_module(module, feeds), 0, 0)


@pytest.mark.skipif(sys.platform == "win32", reason="gloo names no loopback interface there")
def test_two_processes_end_with_the_weights_of_one(tmp_path):
    onnx.save(recurrent_model(), tmp_path / "model.onnx")
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    shutil.copy(authored.hybrid_file(), tmp_path / "hybrid.onnx")
    command = [sys.executable, "-m", "tests.training.ranks", tmp_path]
    processes = [
        subprocess.Popen([*command, str(rank)], cwd=Path(__file__).parents[2], env=env)
        for rank in range(ranks.RANKS)
    ]
    try:
        assert [process.wait(600) for process in processes] == [0] * ranks.RANKS
    finally:
        for process in processes:
            process.kill()

    alone = onnx_fx.load(tmp_path / "model.onnx")
    ranks.train(alone, ranks.batches())
    for name in ranks.WRAPPERS:
        for rank in range(ranks.RANKS):
            saved = onnx_fx.load(tmp_path / f"{name}_{rank}.onnx")
            torch.testing.assert_close(saved.state_dict(), alone.state_dict())

    alone = onnx_fx.load(tmp_path / "hybrid.onnx")
    ranks.train(alone, ranks.images())
    saved = onnx_fx.load(tmp_path / "fsdp_by_block_0.onnx")
    torch.testing.assert_close(saved.state_dict(), alone.state_dict(), rtol=1e-4, atol=1e-4)
