"""Only what the authors trained is a parameter."""

import json

import onnx
import pytest
import torch

import onnx_fx
from onnx_fx.cli import main
from tests.support import authored, families
from tests.support.cases import assert_same
from tests.support.models import run_module, run_onnxruntime
from tests.support.weights import with_weights


def misjudged(model, given, path, dynamo, folder):
    """The tensors that train, or do not, against the model's own word.

    Whatever an exporter folds, the trained tensors are those that differ in the file of a model
    whose parameters have moved.
    """
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.rand_like(parameter) * parameter.requires_grad)
    module = onnx_fx.load(path)
    moved = onnx_fx.load(families.export(model, given, folder / "moved.onnx", dynamo))
    before, after = (
        {**dict(m.named_parameters()), **dict(m.named_buffers())} for m in (module, moved)
    )
    assert list(before) == list(after) and any(tensor.requires_grad for tensor in before.values())
    return [key for key, x in before.items() if x.requires_grad == torch.equal(x, after[key])]


@pytest.mark.parametrize(
    ("family", "dynamo"), families.with_both_exporters("bloom", "gptj", "llama", "whisper")
)
def test_a_family(family, dynamo, tmp_path):
    path = families.exported(family, dynamo)
    given = families.inputs(family)
    wrong = misjudged(families.authored(family), given, path, dynamo, tmp_path)
    # DETR's authors freeze the 10 convolutions of this backbone, which no file records.
    assert len(wrong) == (10 if family == "detr" else 0), wrong
    assert all(".backbone." in key and key.endswith(".convolution.weight") for key in wrong)


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_detector(dynamo, tmp_path, capsys):
    model, given = authored.Detector(), {"x": torch.randn(1, 3, 4, 4)}
    path = families.export(model, given, tmp_path / "model.onnx", dynamo)
    module = onnx_fx.load(path)
    assert misjudged(model, given, path, dynamo, tmp_path) == []
    assert {"dfl.weight", "strides", "window"} <= module.state_dict().keys()
    assert main(["inspect", "--json", str(path)]) == 0
    guessed = json.loads(capsys.readouterr().out)["guessed_parameters"]
    assert guessed == ([] if dynamo else ["token", "logit_scale"])
    assert onnx_fx.load(path, trainable=["dfl.weight"]).dfl.weight.requires_grad

    module.strides.mul_(0.01)
    onnx_fx.save(module, tmp_path / "saved.onnx")
    feeds = [given["x"].numpy()]
    assert_same(run_module(module, feeds), run_onnxruntime(tmp_path / "saved.onnx", feeds))


def test_a_checkpoint_from_before_a_scalar_trained_loads(tmp_path):
    path = families.export(
        authored.Detector(), {"x": torch.randn(1, 3, 4, 4)}, tmp_path / "model.onnx"
    )
    module = onnx_fx.load(path)
    released = {key: x + 1 for key, x in module.state_dict().items() if key != "logit_scale"}
    module.logit_scale.data.fill_(7)
    module.load_state_dict({"token": released["token"]}, strict=False)
    assert module.logit_scale.item() == 7
    module.load_state_dict(released, strict=True, assign=True)
    module.logit_scale.data.fill_(7)
    module.load_state_dict(released, strict=True)
    assert module.token.equal(released["token"]) and module.logit_scale.item() == pytest.approx(2.6)
    with pytest.raises(RuntimeError, match="Missing.*token"):
        module.load_state_dict({key: x for key, x in released.items() if key != "token"})


ROTARY = """g (int64[n] positions, float[n, 4] x) => (float[n, 4] y) {
    column = Unsqueeze(positions, one)  counts = Cast<to = 1>(column)
    angles = Mul(counts, val_7)  waves = Cos(angles)  scaled = Mul(x, gain)  y = Mul(scaled, waves)
}"""


def test_frequencies_are_buffers_and_keep_their_precision():
    module = onnx_fx.load(with_weights(ROTARY, {"val_7": (4,), "gain": (4,), "one": [1]}))
    assert sorted(module.state_dict()) == ["gain", "weight_7"]
    assert list(dict(module.named_parameters())) == ["gain"]
    given = torch.tensor([3001, 50_001]), torch.ones(2, 4)
    expected = module(*given)
    assert module.bfloat16().weight_7.dtype == torch.float32
    torch.testing.assert_close(module(*given), expected.bfloat16(), rtol=0.02, atol=0.02)


def test_frequencies_that_meet_real_inputs_train():
    text = "g (float[n, 4] x) => (float[n, 4] y) { angles = Mul(x, val_7) y = Sin(angles) }"
    assert onnx_fx.load(with_weights(text, {"val_7": (4,)})).weight_7.requires_grad


def test_constant_nodes_train_where_the_file_has_no_other_weights():
    model = with_weights("g (float[4] x) => (float[4] y) { y = Mul(x, t) }", {"t": (4,)})
    model.producer_name, name = "pytorch", "/scale/Constant_output_0"
    model.graph.node[0].input[1] = name
    weight = model.graph.initializer.pop()
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [name], value=weight))
    assert onnx_fx.load(model).scale.Constant.requires_grad
