"""Which files `from_pretrained` takes, and what it says of those that it cannot use."""

import shutil

import huggingface_hub
import onnx
import pytest

import onnx_fx
from onnx_fx.pretrained.folder import find
from tests.support.pretrained import EXPORTED, check_generation, original, prompts

MERGED, FIRST, LATER = "decoder_model_merged", "decoder_model", "decoder_with_past_model"


def folder_of(root, *stems):
    for stem in stems:
        (root / stem).parent.mkdir(exist_ok=True)
        (root / f"{stem}.onnx").touch()
    return root


@pytest.mark.parametrize(
    ("stems", "file_name", "expected"),
    [
        (["onnx/model", "onnx/model_q4"], None, ["onnx/model"]),
        (["onnx/model", "onnx/model_q4"], "model_q4.onnx", ["onnx/model_q4"]),
        (["cpu/phi"], None, ["cpu/phi"]),
        (["cpu/model", "cuda/model"], "cpu/model.onnx", ["cpu/model"]),
        ([MERGED, FIRST, LATER, "encoder_model"], None, [MERGED, "encoder_model"]),
        ([FIRST, LATER], f"{LATER}.onnx", [FIRST, LATER]),
        (
            [f"{FIRST}_q", f"{LATER}_q", "encoder_model_q"],
            None,
            [f"{FIRST}_q", f"{LATER}_q", "encoder_model_q"],
        ),
        (
            [f"{MERGED}_q", MERGED, "encoder_model"],
            f"{MERGED}_q.onnx",
            [f"{MERGED}_q", "encoder_model"],
        ),
    ],
)
def test_the_choice_of_files(tmp_path, stems, file_name, expected):
    found = find(folder_of(tmp_path, *stems), file_name)
    files = filter(None, [found.decoder, found.decoder_with_past, found.encoder])
    assert [*files] == [f"{stem}.onnx" for stem in expected]


@pytest.mark.parametrize(
    ("stems", "file_name", "message"),
    [
        ([], None, "no .onnx file"),
        (["model_q4", "model_q8"], None, "needs file_name; it has model_q4.onnx, model_q8.onnx"),
        (["model"], "other.onnx", "no files named 'other.onnx'"),
        (["model"], None, "neither config.json nor genai_config.json"),
    ],
)
def test_a_folder_that_does_not_serve(tmp_path, stems, file_name, message):
    with pytest.raises(onnx_fx.InputError, match=message):
        onnx_fx.from_pretrained(folder_of(tmp_path, *stems), file_name=file_name)


def test_inputs_without_a_role_are_named(tmp_path):
    shutil.copytree(EXPORTED / "gpt2", tmp_path, dirs_exist_ok=True)
    model = onnx.load(tmp_path / "model.onnx")
    for name in "pixel_values", "past_memory":
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, 1, ["batch", 3]))
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(onnx_fx.UnsupportedError, match="pixel_values, past_memory have no known"):
        onnx_fx.from_pretrained(tmp_path)


def test_a_decoder_without_a_past_still_generates(tmp_path):
    shutil.copytree(
        EXPORTED / "t5",
        tmp_path,
        ignore=lambda *_: [f"{MERGED}.onnx", f"{LATER}.onnx"],
        dirs_exist_ok=True,
    )
    model = onnx_fx.from_pretrained(tmp_path)
    check_generation(model, original("t5 merged"), prompts(model))


def test_only_the_chosen_files_of_a_repository_are_fetched(monkeypatch, tmp_path):
    names = ["config.json", "model.safetensors", "onnx/model.onnx", "onnx/model.onnx_data"]
    names, fetched = [*names, "onnx/model_q4.onnx"], []
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: tmp_path)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: names)
    monkeypatch.setattr(
        huggingface_hub,
        "hf_hub_download",
        lambda _, file, **__: fetched.append(file) or tmp_path / file,
    )
    folder = find("owner/name", None)
    folder.fetch(folder.decoder)
    assert sorted(fetched) == ["config.json", "onnx/model.onnx", "onnx/model.onnx_data"]
