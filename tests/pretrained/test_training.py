"""Losses, adapters, `Trainer` and saving."""

import shutil

import onnx
import peft
import pytest
import torch
import transformers

import onnx_fx
from tests.support.pretrained import (
    EXPORTED,
    LAYOUTS,
    batch_with_labels,
    check_generation,
    generate,
    load,
    original,
    prompts,
    slow,
)

TARGETS = {
    "llama": ["q_proj", "v_proj"],
    "gpt2": ["c_attn"],
    "t5": ["q", "v"],
    "whisper": ["v_proj"],
}
TASKS = {"llama": "CAUSAL_LM", "gpt2": "CAUSAL_LM", "t5": "SEQ_2_SEQ_LM", "whisper": None}


def with_lora(layout):
    family = LAYOUTS[layout][0]
    options = {"target_modules": TARGETS[family], "task_type": TASKS[family]}
    return peft.get_peft_model(load(layout), peft.LoraConfig(init_lora_weights=False, **options))


def reloaded(model, layout, folder):
    model.save_pretrained(folder)
    return onnx_fx.from_pretrained(folder, file_name=LAYOUTS[layout][1])


@pytest.mark.parametrize("layout", ["llama", "t5 separate", *slow("gpt2", "t5 merged", "whisper")])
def test_a_step_of_training_is_the_originals_and_is_saved(layout, tmp_path):
    """So every weight that several files hold, or that is tied, is one parameter."""
    models, losses = [load(layout), original(layout)], []
    for model in models:
        losses.append(model(**batch_with_labels(model)).loss)
        losses[-1].backward()
        torch.optim.SGD(model.parameters(), 0.01).step()
    torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-4)
    for ours in models[0], reloaded(models[0], layout, tmp_path):
        check_generation(ours, models[1], prompts(ours))
    source = EXPORTED / LAYOUTS[layout][0] / "config.json"
    assert (tmp_path / "config.json").read_bytes() == source.read_bytes()


def test_saving_other_weights_leaves_the_model_alone(tmp_path):
    model = load("llama")
    before = {key: x.clone() for key, x in model.state_dict().items()}
    halved = {key: x / 2 for key, x in before.items()}
    model.save_pretrained(tmp_path, state_dict=halved)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(onnx_fx.from_pretrained(tmp_path).state_dict(), halved)


def test_decoders_that_differ_generate_but_do_not_train(tmp_path):
    shutil.copytree(EXPORTED / "t5", tmp_path, dirs_exist_ok=True)
    later = onnx.load(path := tmp_path / "decoder_with_past_model.onnx")
    weight = next(x for x in later.graph.initializer if x.name.startswith("onnx::MatMul"))
    weight.raw_data = (2 * onnx.numpy_helper.to_array(weight)).tobytes()
    onnx.save(later, path)
    model = onnx_fx.from_pretrained(tmp_path, file_name="decoder_model.onnx")
    assert generate(model, prompts(model)).shape == (2, 9)
    with pytest.raises(onnx_fx.UnsupportedError, match="two decoders differ in 1 weights"):
        model(**batch_with_labels(model)).loss.backward()


@pytest.mark.parametrize("layout", ["whisper", *slow("llama", "gpt2", "t5 separate")])
def test_adapters_reach_every_token_and_are_saved(layout, tmp_path):
    model = with_lora(layout).eval()
    inputs = prompts(model)
    expected = generate(model, inputs, use_cache=False)
    assert generate(model, inputs).equal(expected)
    with model.disable_adapter():
        assert not generate(model, inputs).equal(expected)
    assert generate(reloaded(model.get_base_model(), layout, tmp_path), inputs).equal(expected)
    assert generate(model.merge_and_unload(), inputs).equal(expected)


def test_the_originals_adapter_fits(tmp_path):
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    theirs = peft.get_peft_model(original("llama"), config).eval()
    theirs.save_pretrained(tmp_path)
    check_generation(
        peft.PeftModel.from_pretrained(load("llama"), tmp_path), theirs, prompts(theirs)
    )


@pytest.mark.parametrize("kind", [peft.PrefixTuningConfig, peft.PromptTuningConfig])
def test_learned_prompts(kind):
    gradients = []
    for base in load("llama"), original("llama"):
        torch.manual_seed(0)
        model = peft.get_peft_model(base, kind(task_type="CAUSAL_LM", num_virtual_tokens=2)).eval()
        model(**batch_with_labels(model)).loss.backward()
        gradients.append([weight.grad for weight in model.parameters() if weight.requires_grad])
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("layout", ["llama", *slow("t5 merged")])
def test_checkpointing_saves_memory_and_changes_no_gradient(layout):
    model, counts, gradients = with_lora(layout).train(), [], []
    for _ in range(2):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, to=saved: to.append(x) or x, lambda x: x
        ):
            loss = model(**batch_with_labels(model)).loss
        gradients.append(
            torch.autograd.grad(loss, [w for w in model.parameters() if w.requires_grad])
        )
        counts.append(len(saved))
        model.gradient_checkpointing_enable()
    torch.testing.assert_close(*gradients)
    assert counts[1] < counts[0] / 2


def test_trainer_trains_as_the_original_and_resumes(tmp_path):
    batch, losses = batch_with_labels(load("llama")), []
    rows = [{name: value[i] for name, value in batch.items()} for i in (0, 1, 0, 1)]

    def trainer(model, folder):
        options = {"max_steps": 2, "save_steps": 1, "learning_rate": 0.01, "optim": "sgd"}
        options |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
        options |= {"gradient_checkpointing": True, "label_smoothing_factor": 0.1}
        settings = transformers.TrainingArguments(
            str(folder), use_cpu=True, report_to=[], **options
        )
        return transformers.Trainer(model, settings, train_dataset=rows)

    checkpoint = str(tmp_path / "0" / "checkpoint-1")
    runs = (load("llama"), None), (original("llama"), None), (load("llama"), checkpoint)
    for number, (model, start) in enumerate(runs):
        trainer(model, tmp_path / str(number)).train(resume_from_checkpoint=start)
        losses.append(model.eval()(**batch).loss.item())
    losses.append(onnx_fx.from_pretrained(tmp_path / "0" / "checkpoint-2")(**batch).loss.item())
    assert losses == pytest.approx([losses[1]] * 4, rel=1e-4)
    assert losses[0] < load("llama")(**batch).loss
