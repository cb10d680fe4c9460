"""Models that do not generate, against the originals that optimum exported."""

import copy
import functools
import json
import pickle
import shutil

import numpy as np
import onnx
import onnxruntime
import peft
import PIL.Image
import pytest
import torch
import transformers
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import nn

import onnx_fx
from tests.support import builder
from tests.support.pretrained import EXPORTED, slow

ROOT = EXPORTED / "tasks"
DRAW = torch.Generator().manual_seed(0)
MASK = torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
TEXT = {"input_ids": torch.randint(3, 96, [2, 6], generator=DRAW) * MASK, "attention_mask": MASK}
PAIRS = TEXT | {"token_type_ids": (torch.arange(6) > 2) * MASK}
IMAGES = {"pixel_values": torch.randn(2, 3, 16, 16, generator=DRAW)}
SOUNDS = {"input_values": torch.randn(2, 160, generator=DRAW)}
BOXES = [
    {"class_labels": torch.tensor([i]), "boxes": torch.tensor([[0.5, 0.4, 0.2, 0.3]])}
    for i in (0, 2)
]
SPANS = {"start_positions": torch.tensor([1, 0]), "end_positions": torch.tensor([4, 9])}
# The inputs, the targets, and the pipeline's name.
TASKS = {
    "embedding": (PAIRS, {}, "feature-extraction"),
    "sequence": (TEXT, {"labels": torch.tensor([2, 0])}, "text-classification"),
    "reranker": (PAIRS, {"labels": torch.tensor([0.3, 1.0])}, "text-classification"),
    "token": (TEXT, {"labels": torch.where(MASK == 1, TEXT["input_ids"] % 2, -100)}, "ner"),
    # A graph does not say which row of its embedding is padding, so that row would train.
    "answer": (TEXT | {"input_ids": TEXT["input_ids"] + (1 - MASK)}, SPANS, None),
    "masked": (TEXT, {"labels": torch.where(MASK == 1, TEXT["input_ids"], -100)}, "fill-mask"),
    "image": (IMAGES, {"labels": torch.tensor([1, 2])}, "image-classification"),
    "detection": (IMAGES, {"labels": BOXES}, "object-detection"),
    "ctc": (
        SOUNDS,
        {"labels": torch.tensor([[4, 9, 4], [7, 5, -100]])},
        "automatic-speech-recognition",
    ),
}


def load(task):
    return onnx_fx.from_pretrained(ROOT / task)


def original(task):
    (name,) = json.loads((ROOT / task / "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(ROOT / task).eval()


shared = functools.cache(load)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def in_onnxruntime(path, inputs):
    session = onnxruntime.InferenceSession(path)
    feeds = {given.name: inputs[given.name].numpy() for given in session.get_inputs()}
    return torch.from_numpy(session.run(None, feeds)[0])


def with_tokeniser(task, folder):
    shutil.copytree(ROOT / task, folder, dirs_exist_ok=True)
    builder.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("task", TASKS)
def test_the_originals_results_and_step_of_training(task, tmp_path):
    (inputs, targets, _), models = TASKS[task], (load(task), original(task))
    ours, theirs = (model(**inputs, **targets) for model in models)
    assert task in ("embedding", "detection") or type(ours) is type(theirs)
    close(dict(ours), {name: theirs[name] for name in ours})
    assert ("loss" in ours) == bool(targets)
    for model, result in zip(models, (ours, theirs)):
        result[0].square().mean().sqrt().backward()
        torch.optim.SGD(model.parameters(), 1e-3 if task == "ctc" else 0.05).step()
    models[0].save_pretrained(tmp_path)
    after = models[0](**inputs)[0]
    close(in_onnxruntime(tmp_path / "model.onnx", inputs), after)
    assert not after.allclose(shared(task)(**inputs)[0], atol=1e-2)
    if task not in ("ctc", "detection"):  # the exporter folds some of their weights together
        close(after, models[1](**inputs)[0])


def _tools(task):
    if task in ("image", "detection"):
        kind = "ViT" if task == "image" else "Yolos"
        processor = getattr(transformers, f"{kind}ImageProcessorPil")(
            size={"height": 16, "width": 16}
        )
        pixels = np.random.default_rng(0).integers(256, size=(20, 20, 3), dtype=np.uint8)
        return {"image_processor": processor}, PIL.Image.fromarray(pixels)
    words = builder.tokenizer()
    if task == "ctc":
        extractor = transformers.Wav2Vec2FeatureExtractor()
        return {"tokenizer": words, "feature_extractor": extractor}, SOUNDS["input_values"][
            0
        ].numpy()
    words.mask_token = "w95"
    return {"tokenizer": words}, "w5 w9 w95 w40"


def _rounded(result):
    if isinstance(result, dict):
        return {key: _rounded(value) for key, value in result.items()}
    if isinstance(result, list):
        return [*map(_rounded, result)]
    return (
        pytest.approx(float(result), abs=1e-3)
        if isinstance(result, float | np.floating)
        else result
    )


@pytest.mark.parametrize("task", [task for task in TASKS if TASKS[task][2]])
def test_pipelines(task, caplog):
    tools, given = _tools(task)
    options = {"threshold": 0.0} if task == "detection" else {}
    transformers.logging.enable_propagation()
    try:
        ours, theirs = (
            transformers.pipeline(TASKS[task][2], model, device="cpu", **tools)(given, **options)
            for model in (shared(task), original(task))
        )
    finally:
        transformers.logging.disable_propagation()
    assert ours and ours == _rounded(theirs) and "not supported" not in caplog.text


@pytest.mark.parametrize("task", ["answer", *slow("sequence", "image")])
def test_trainer_trains_and_evaluates_as_the_original(task, tmp_path):
    batch, losses = TASKS[task][0] | TASKS[task][1], []
    rows = [{name: value[i] for name, value in batch.items()} | {"id": i} for i in (0, 0)]
    options = {"max_steps": 2, "learning_rate": 0.05, "optim": "sgd", "report_to": []}
    options |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    for number, model in enumerate([load(task), original(task)]):
        if number:  # an export has no dropout, and the original's loss is a mean too
            model.train, model.accepts_loss_kwargs = lambda *_: None, False
        settings = transformers.TrainingArguments(
            str(tmp_path / str(number)), use_cpu=True, **options
        )
        trainer = transformers.Trainer(model, settings, train_dataset=rows, eval_dataset=rows)
        trainer.train()
        losses.append(trainer.evaluate()["eval_loss"])
    saved = onnx_fx.from_pretrained(tmp_path / "0" / "checkpoint-2")
    losses.append(saved(**{name: value[:1] for name, value in batch.items()}).loss.item())
    assert losses == pytest.approx([losses[1]] * 3, rel=1e-3)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("sequence", {"task_type": "SEQ_CLS"}),
        ("embedding", {"task_type": "FEATURE_EXTRACTION"}),
        ("token", {"task_type": "TOKEN_CLS", "target_modules": ["v_lin", "lin1"]}),
        ("answer", {"task_type": "QUESTION_ANS", "target_modules": ["q_lin"]}),
        ("image", {"modules_to_save": ["classifier"], "target_modules": ["query"]}),
    ],
)
def test_adapters_and_trained_heads_are_saved(task, options, tmp_path):
    (inputs, targets, _), config = TASKS[task], peft.LoraConfig(init_lora_weights=False, **options)
    model = peft.get_peft_model(load(task), config)
    model(**inputs, **targets)[0].mean().backward()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    assert all(weight.grad is not None for weight in trained)
    torch.optim.SGD(trained, 0.5).step()
    expected = model(**inputs)[0]
    model.get_base_model().save_pretrained(tmp_path / "beside")
    model.save_pretrained(tmp_path / "adapter")
    close(peft.PeftModel.from_pretrained(load(task), tmp_path / "adapter")(**inputs)[0], expected)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    for folder in "beside", "merged":
        close(in_onnxruntime(tmp_path / folder / "model.onnx", inputs), expected)


def test_learned_prompts():
    results = []
    for base in load("sequence"), original("sequence"):
        torch.manual_seed(0)
        config = peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2)
        results.append(peft.get_peft_model(base, config).eval()(**TEXT).logits)
    close(*results)


@pytest.mark.parametrize("variant", ["model", "model_quantized"])
@pytest.mark.parametrize(
    ("task", "path"), [("sequence", "classifier.out_proj"), ("token", "classifier")]
)
def test_a_classifier_gets_other_labels(task, path, variant, tmp_path):
    source = shutil.copytree(ROOT / task, tmp_path / "source")
    # With signed weights, onnxruntime's sums saturate on some processors.
    quantize_dynamic(
        source / "model.onnx", source / "model_quantized.onnx", weight_type=QuantType.QUInt8
    )
    model = onnx_fx.from_pretrained(source, file_name=f"{variant}.onnx")
    model.config.id2label = dict(enumerate("abcde"))
    for attempt in lambda: model(**TEXT), lambda: model.save_pretrained(tmp_path / "early"):
        with pytest.raises(onnx_fx.InputError, match=r"5 labels.*new nn.Linear"):
            attempt()
    model.set_submodule(path, nn.Linear(16, 5))
    result = model(**TEXT, labels=torch.full_like(TASKS[task][1]["labels"], 4))
    result.loss.backward()
    assert model.get_submodule(path).weight.grad.any()
    model.save_pretrained(tmp_path / "tuned")
    onnx.checker.check_model(file := tmp_path / "tuned" / f"{variant}.onnx", full_check=True)
    close(in_onnxruntime(file, TEXT), result.logits)
    again = onnx_fx.from_pretrained(tmp_path / "tuned")
    assert again.config.id2label[4] == "e" and again.config.label2id["e"] == 4
    assert again.state_dict().keys() == model.state_dict().keys()


def test_a_quantised_gemm_has_its_authors_name_and_takes_its_former_keys(tmp_path):
    quantize_dynamic(ROOT / "sequence" / "model.onnx", tmp_path / "model.onnx")
    module = onnx_fx.load(tmp_path / "model.onnx")
    state = {key: x + 1 for key, x in module.state_dict().items()}
    module.load_state_dict(
        {k.replace("out_proj", "out_proj.Transposed"): x for k, x in state.items()}
    )
    assert module.classifier.out_proj.scales.equal(state["classifier.out_proj.scales"])


def test_a_new_last_layer_brings_its_labels():
    model = load("reranker")
    model.classifier = nn.Linear(16, 4)
    result = model(**PAIRS, labels=torch.tensor([3, 0]))
    close(result.loss, nn.functional.cross_entropy(result.logits, torch.tensor([3, 0])))
    assert model.config.num_labels == 4


@pytest.mark.parametrize("task", ["masked", "token", "embedding"])
def test_the_graph_tells_the_task_where_the_architecture_does_not(task, tmp_path):
    shutil.copytree(ROOT / task, tmp_path, dirs_exist_ok=True)
    settings = json.loads((tmp_path / "config.json").read_text())
    settings["architectures"] = ["BertForSequenceClassification"]
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert type(onnx_fx.from_pretrained(tmp_path)) is type(shared(task))


def test_sounds_of_unequal_length_in_a_graph_without_a_mask():
    mask = (torch.arange(160) < torch.tensor([[160], [90]])).long()
    batch = SOUNDS | TASKS["ctc"][1] | {"attention_mask": mask}
    ours, theirs = (model(**batch) for model in (shared("ctc"), original("ctc")))
    close((ours.loss, ours.logits[:, :10]), (theirs.loss, theirs.logits[:, :10]))
    assert not ours.logits[1, 10:].argmax(1).any()


def test_a_decoder_embeds_with_padding_on_the_left(built):
    model = onnx_fx.from_pretrained(built("gemma2", "fp32", "exclude_lm_head=true"))
    inputs = {name: value.flip(1) for name, value in TEXT.items()}
    ours, theirs = (
        x(**inputs).last_hidden_state for x in (model, builder.original("gemma2").model)
    )
    close(ours[MASK.flip(1) == 1], theirs[MASK.flip(1) == 1])


@pytest.mark.parametrize(
    ("task", "keywords", "message"),
    [
        ("embedding", {"output_hidden_states": True}, "output_hidden_states"),
        ("embedding", {"labels": MASK}, "labels"),
        ("embedding", {"position_ids": MASK}, "position_ids"),
        ("embedding", {"input_ids": None}, "needs input_ids"),
        ("answer", {"start_positions": MASK[0]}, "start_positions and end_positions"),
        ("detection", {"pixel_mask": torch.zeros(2, 16, 16)}, "would not skip the padding"),
    ],
)
def test_what_the_graph_cannot_do_is_refused(task, keywords, message):
    with pytest.raises(onnx_fx.InputError, match=message):
        shared(task)(**TASKS[task][0] | keywords)


def test_copies_other_dtypes_and_compiling():
    model = shared("reranker")
    expected = model(TEXT["input_ids"], MASK).logits
    close(pickle.loads(pickle.dumps(model))(**TEXT, return_dict=False), (expected,))
    graphs, compiled = [], copy.deepcopy(model).double()
    compiled.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    close(compiled(**TEXT).logits, expected.double())
    assert len(graphs) == 1


def test_the_first_module_of_a_sentence_transformer(tmp_path):
    import sentence_transformers
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    folder, encoders = with_tokeniser("embedding", tmp_path / "source"), []
    for first in onnx_fx.from_pretrained(folder), Transformer(str(folder)):
        modules = [first, Pooling(16, include_prompt=False)]
        encoders.append(sentence_transformers.SentenceTransformer(modules=modules, device="cpu"))
    encoders[0].save(str(tmp_path / "saved"), create_model_card=False)
    options = {"device": "cpu", "trust_remote_code": True, "local_files_only": True}
    encoders.append(sentence_transformers.SentenceTransformer(str(tmp_path / "saved"), **options))
    texts = ["w5 w9", "w7 " * 50, "w4"]
    ours, theirs, again = (encoder.encode(texts, prompt="w3 w8 ") for encoder in encoders)
    close([ours, again], [theirs, theirs])
    assert encoders[0][0].get_word_embedding_dimension() == 16


def test_saving_keeps_the_users_tokeniser_and_copies_no_private_file(tmp_path):
    source, target = with_tokeniser("sequence", tmp_path / "source"), tmp_path / "saved"
    (source / "notes.txt").write_text("private")
    words, model = builder.tokenizer(), onnx_fx.from_pretrained(source)
    words.mask_token = "w9"
    words.save_pretrained(target)
    model.save_pretrained(target)
    assert transformers.AutoTokenizer.from_pretrained(target).mask_token == "w9"
    assert not (target / "notes.txt").exists()
    onnx_fx.from_pretrained(with_tokeniser("token", tmp_path / "other")).save_pretrained(target)
    name = "tokenizer_config.json"
    assert (target / name).read_bytes() == (tmp_path / "other" / name).read_bytes()
