"""The C program that decodes a token of a quantised model under `torch.compile`."""

import functools

import peft
import pytest
import torch

import onnx_fx
from onnx_fx.runtime import tokens
from tests.support import builder
from tests.support.cases import assert_same, to_torch
from tests.support.models import run_onnxruntime
from tests.support.pretrained import check_generation, prompts, slow

EXACT = "accuracy_level=1"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @functools.cache
    def build(family, *options):
        return builder.build(family, "int4", tmp_path_factory.mktemp(family), *options)

    return build


@pytest.fixture(params=["eager", *slow("inductor")])
def backend(request, monkeypatch):
    """The program is the same whatever compiles the rest."""
    torch.compiler.reset()
    if request.param != "inductor":
        monkeypatch.setattr(tokens, "is_inductor", bool)
    return request.param


@pytest.fixture
def runs(monkeypatch):
    """For each call of a program, whether it took it."""
    taken, run = [], tokens.Program.run

    def noted(*args):
        results = run(*args)
        taken.append(results is not None)
        return results

    monkeypatch.setattr(tokens.Program, "run", noted)
    return taken


def feeds(module, past, mask=None):
    generator = torch.Generator().manual_seed(past)
    caches = torch.randn(len(module.input_names) - 2, 1, 2, past, 16, generator=generator)
    mask = torch.ones(1, past + 1, dtype=torch.long) if mask is None else mask
    return [torch.tensor([[7]]), mask, *caches]


@pytest.mark.parametrize("family", ["qwen3", *slow("llama")])
@torch.no_grad()
def test_onnxruntimes_results_with_its_rounding(built, family, backend, runs):
    path = built(family) / "model.onnx"
    module = onnx_fx.load(path)
    compiled = torch.compile(module, backend=backend, fullgraph=True)
    for past in 5, 0, 40:
        inputs = feeds(module, past)
        expected = run_onnxruntime(path, [x.numpy() for x in inputs])
        assert_same(list(compiled(*inputs)), expected, 1e-3, 1e-3)
    assert runs == [True] * 3
    assert not torch.allclose(module(*inputs)[0], to_torch(expected)[0], atol=1e-2)


@pytest.mark.slow
def test_generate_writes_the_cache_in_place(built, backend, runs):
    eager, model = (onnx_fx.from_pretrained(built("llama", EXACT)) for _ in range(2))
    model.compile(backend=backend)
    check_generation(model, eager, prompts(model, [5]), tokens=70)
    assert runs == [True] * 69


@torch.no_grad()
def test_changes_take_effect_at_the_next_call(built, backend, runs):
    module = onnx_fx.load(built("llama", EXACT) / "model.onnx", blocks=True)
    compiled, inputs, layer = (
        torch.compile(module, backend=backend),
        feeds(module, 3),
        module.model.layers[1],
    )

    def check(is_program):
        runs.clear()
        torch.testing.assert_close(compiled(*inputs), module(*inputs), rtol=1e-4, atol=1e-4)
        assert any(runs) == is_program and (module._token_route.refusal is None) == is_program

    check(True)
    layer.mlp.up_proj.scales.data.mul_(2)
    check(True)
    layer.input_layernorm.weight.data = torch.randn(64)
    layer.attn.o_proj.levels = layer.attn.o_proj.levels.flip(0)
    check(True)
    with layer.mlp.up_proj.register_forward_hook(lambda _, x, y: -y):
        check(False)
    check(True)
    peft.inject_adapter_in_model(
        peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False), module
    )
    check(False)


@pytest.mark.slow
@torch.no_grad()
def test_other_calls_take_the_usual_route(built, backend, runs):
    module = onnx_fx.load(built("llama", EXACT) / "model.onnx")
    compiled, padded = (
        torch.compile(module, backend=backend),
        feeds(module, 3, torch.tensor([[1, 1, 0, 0]])),
    )
    torch.testing.assert_close(compiled(*padded), module(*padded), rtol=1e-4, atol=1e-4)
    with pytest.raises(IndexError):
        compiled(*feeds(module, 128))  # past the table of angles
    assert runs == [False, False]
