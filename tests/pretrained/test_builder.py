"""Tiny models from onnxruntime-genai's builder, against onnxruntime and against their originals."""

import shutil

import numpy as np
import onnxruntime_genai as genai
import peft
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import onnx_fx
from tests.support import builder
from tests.support.cases import assert_same
from tests.support.pretrained import batch_with_labels, check_generation, generate, prompts, slow

PROMPT = [5, 17, 33, 8, 71, 12, 40]


def genai_logits(folder, tokens):
    """Those after the prompt and after each further token, from the tool's own runtime."""
    model = genai.Model(str(folder))
    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=64)
    generator, logits = genai.Generator(model, settings), []
    for chunk in [PROMPT, *([token] for token in tokens)]:
        generator.append_tokens(np.int32(chunk))
        logits.append(generator.get_output("logits")[0, -1].copy())
    return np.stack(logits)


def check_against_genai(model, folder):
    inputs = {"input_ids": torch.tensor([PROMPT])}
    result = generate(model, inputs, 24, return_dict_in_generate=True, output_logits=True)
    expected = genai_logits(folder, result.sequences[0, len(PROMPT) : -1].tolist())
    assert_same(torch.cat(result.logits), expected, 1e-3, 1e-3)


# At the builder's own accuracy level onnxruntime rounds activations, and eager mode does not.
EXACT = "int4", "accuracy_level=1"


@pytest.mark.parametrize("precision", [("fp32",), EXACT], ids=["float32", "int4"])
@pytest.mark.parametrize("family", builder.FAMILIES)
def test_onnxruntimes_logits(built, family, precision):
    folder = built(family, *precision)
    check_against_genai(onnx_fx.from_pretrained(folder), folder)


@pytest.mark.parametrize(
    "family", ["gemma2", "lfm2", *slow("llama", "qwen3", "gpt_oss", "qwen3_5")]
)
def test_the_originals_beams_on_a_left_padded_batch(built, family):
    model = onnx_fx.from_pretrained(built(family, "fp32"))
    check_generation(model, builder.original(family), prompts(model), num_beams=2)


def test_whisper_gives_the_originals_tokens_and_loss(built):
    models = onnx_fx.from_pretrained(built("whisper", "fp32")), builder.original("whisper")
    inputs, labels = {"input_features": torch.randn(2, 80, 3000)}, torch.tensor([[5, 9], [8, 2]])
    check_generation(*models, inputs, num_beams=2)
    torch.testing.assert_close(*(model(**inputs, labels=labels).loss for model in models))


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_padding_anywhere_changes_nothing(built, family):
    model, ids = (
        onnx_fx.from_pretrained(built(family, "fp32")),
        torch.tensor([PROMPT, PROMPT[::-1]]),
    )
    mask = torch.tensor([[1, 1, 0, 0, 1, 0, 1], [0, 0, 0, 1, 1, 1, 1]])
    start = model(ids[:, :3], mask[:, :3])
    logits = torch.cat([start.logits, model(ids[:, 3:], mask, cache=start.cache).logits], 1)
    for row, is_token in enumerate(mask.bool()):
        alone = model(ids[row, is_token].unsqueeze(0)).logits[0]
        torch.testing.assert_close(logits[row, is_token], alone, rtol=1e-4, atol=1e-4)
    with pytest.raises(onnx_fx.InputError, match="consecutive"):
        model(ids, position_ids=torch.tensor([[0, 1, 2, 0, 1, 2, 3]]))


@pytest.mark.parametrize("family", ["llama", *slow("gpt_oss", "qwen3_5")])
def test_qlora_is_saved_for_the_tools_runtime(built, family, tmp_path):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    model = peft.get_peft_model(onnx_fx.from_pretrained(built(family, *EXACT)), config).train()
    model.gradient_checkpointing_enable()
    batch, optimiser, losses = (
        batch_with_labels(model),
        torch.optim.Adam(model.parameters(), 0.01),
        [],
    )
    for _ in range(3):
        optimiser.zero_grad()
        losses.append(model(**batch).loss)
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < 0.9 * losses[0]
    model.get_base_model().save_pretrained(tmp_path)
    check_against_genai(model.eval(), tmp_path)


@pytest.mark.parametrize(
    ("family", "has_config"), [("llama", False), ("llama", True), ("lfm2", False), ("qwen3", False)]
)
def test_lora_finds_its_targets(built, family, has_config, tmp_path):
    folder = shutil.copytree(built(family, *EXACT), tmp_path / "onnx")
    if has_config:
        builder.original(family).config.save_pretrained(folder)
    model = onnx_fx.from_pretrained(folder)
    tuned = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    tuned(**batch_with_labels(model)).loss.backward()
    trained = [x for name, x in tuned.named_parameters() if "lora_B" in name and "attn" in name]
    assert trained and all(weight.grad.any() for weight in trained)
    assert model.config.model_type == family


@pytest.mark.parametrize(
    ("family", "backend"),
    [("llama", "aot_eager")]
    + [pytest.param(name, "inductor", marks=pytest.mark.slow) for name in builder.FAMILIES],
)
def test_any_lengths_take_two_graphs(built, family, backend):
    torch.compiler.reset()
    eager, model = (onnx_fx.from_pretrained(built(family, *EXACT)) for _ in range(2))
    model.compile(backend=(counter := CompileCounterWithBackend(backend)))
    for length, tokens in (5, 4), (40, 70), (2, 3):
        check_generation(model, eager, prompts(model, [length]), tokens=tokens)
    assert counter.frame_count == 2


@pytest.mark.slow
@torch.no_grad()
def test_equal_layers_compile_with_a_cache_that_is_written_in_place(monkeypatch, tmp_path):
    monkeypatch.setitem(builder.FAMILIES, "deep", ("LlamaForCausalLM", {"num_hidden_layers": 6}))
    model = onnx_fx.from_pretrained(builder.build("deep", "int4", tmp_path, EXACT[1]))
    expected = model(ids := torch.tensor([PROMPT]))
    torch.compiler.reset()
    model.compile()
    actual = model(ids)
    assert_same(actual.logits, expected.logits.numpy(), 1e-3, 1e-3)
    assert_same(actual.cache.layers[4].keys, expected.cache.layers[4].keys.numpy(), 1e-3, 1e-3)
