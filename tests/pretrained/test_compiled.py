"""Decoders under `torch.compile`: prompts and tokens are programs, which write the cache."""

import functools

import peft
import pytest
import torch

import onnx_fx
from onnx_fx.compiler.routes import Route
from tests.support import builder
from tests.support.cases import assert_same, to_torch
from tests.support.loops import in_one_kernel, sources, taking
from tests.support.models import run_onnxruntime
from tests.support.pretrained import check_generation, prompts, slow

EXACT = "accuracy_level=1"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @functools.cache
    def build(family, precision, *options):
        return builder.build(family, precision, tmp_path_factory.mktemp(family), *options)

    return build


def feeds(module, past, mask=None):
    generator = torch.Generator().manual_seed(past)
    caches = torch.randn(len(module.input_names) - 2, 1, 2, past, 16, generator=generator)
    mask = torch.ones(1, past + 1, dtype=torch.long) if mask is None else mask
    return [torch.tensor([[7]]), mask, *caches]


@pytest.mark.parametrize("family", ["qwen3", *slow("llama")])
@torch.no_grad()
def test_onnxruntimes_results_with_its_rounding(built, family):
    path = built(family, "int4") / "model.onnx"
    module = onnx_fx.load(path)
    compiled = in_one_kernel(module)
    for past in 5, 0, 40:
        inputs = feeds(module, past)
        expected = run_onnxruntime(path, [x.numpy() for x in inputs])
        assert_same(list(compiled(*inputs)), expected, 1e-3, 1e-3)
    assert not torch.allclose(module(*inputs)[0], to_torch(expected)[0], atol=1e-2)


@pytest.mark.parametrize(
    ("family", "precision", "adapts"),
    [
        ("llama", "int4", True),
        ("gemma2", "fp32", False),
        *(
            pytest.param(x, "fp32", False, marks=pytest.mark.slow)
            for x in ("qwen3", "phi3", "lfm2")
        ),
    ],
)
def test_generation_needs_few_programs(built, family, precision, adapts):
    folder = built(family, precision, EXACT)
    eager, model = (onnx_fx.from_pretrained(folder) for _ in range(2))
    for each in (eager, model) * adapts:
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False)
        peft.inject_adapter_in_model(config, each.eval()).eval()
    model.compile()
    with taking(Route.KERNEL), sources() as programs:
        for length in 5, 9:
            check_generation(model, eager, prompts(model, [length]), tokens=70)
    assert len(programs) <= 6


@pytest.mark.slow
@torch.no_grad()
def test_a_padded_cache_and_a_position_past_the_table(built):
    module = onnx_fx.load(built("llama", "int4", EXACT) / "model.onnx")
    compiled, padded = in_one_kernel(module), feeds(module, 3, torch.tensor([[1, 1, 0, 0]]))
    torch.testing.assert_close(compiled(*padded), module(*padded), rtol=1e-4, atol=1e-4)
    with pytest.raises(IndexError):
        compiled(*feeds(module, 128))
