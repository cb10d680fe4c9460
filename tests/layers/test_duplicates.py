"""Equal tensors that an exporter stored once are separate parameters, and real ties stay tied."""

import copy

import pytest
import torch
from torch import nn

import onnx_fx
from tests.support import families
from tests.support.cases import assert_same
from tests.support.models import run_module, run_onnxruntime
from tests.support.weights import change_weights, with_weights

X = torch.linspace(-1, 1, 24).reshape(2, 3, 4)


class Untrained(nn.Module):
    def __init__(self):
        super().__init__()
        block = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 4))
        self.blocks = nn.Sequential(block, copy.deepcopy(block))
        self.twice, self.tied = nn.Linear(4, 4), nn.Linear(4, 4)
        self.norm, self.tied_norm = nn.LayerNorm(4), nn.LayerNorm(4)
        self.tied.weight, self.tied_norm.weight = self.twice.weight, self.norm.weight
        self.statistics = nn.ModuleList(nn.BatchNorm1d(3) for _ in range(2))
        self.gain, self.other_gain = (nn.Parameter(torch.full([4], 0.5)) for _ in range(2))
        for layer in self.twice, self.tied:
            nn.init.constant_(layer.bias, 0.1)

    def forward(self, x):
        x = self.statistics[0](self.norm(self.twice(self.twice(self.blocks(x))))) * self.gain
        return self.statistics[1](self.tied_norm(self.tied(x))) * self.other_gain


def after_a_step(module):
    target = torch.cos(7 * X)
    (module(X) - target).square().mean().backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    return module(X)


@pytest.mark.parametrize("dynamo", [False, True])
def test_an_untrained_model_trains_as_its_original_does(dynamo, tmp_path):
    torch.manual_seed(0)
    model = Untrained()
    module = onnx_fx.load(families.export(model, {"x": X}, tmp_path / "model.onnx", dynamo))
    assert len([*module.parameters()]) == len([*model.parameters()])
    assert {"blocks.1.0.weight", "blocks.1.1.bias", "other_gain"} < module.state_dict().keys()
    assert module.statistics[0].running_var is not module.statistics[1].running_var
    torch.testing.assert_close(after_a_step(module), after_a_step(model), rtol=1e-4, atol=1e-4)

    onnx_fx.save(module, tmp_path / "saved.onnx")
    assert_same(run_onnxruntime(tmp_path / "saved.onnx", [X.numpy()]), run_module(module, [X]))
    saved = onnx_fx.load(tmp_path / "saved.onnx").state_dict()
    torch.testing.assert_close(saved, module.state_dict(), rtol=0, atol=0)


def test_the_zero_biases_of_folded_norms(tmp_path):
    layers = [nn.Conv1d(3, 3, 1, bias=False), nn.BatchNorm1d(3), nn.Tanh()]
    first, second = nn.Sequential(*layers), nn.Sequential(nn.Conv1d(3, 3, 1, bias=False), layers[1])
    path = families.export(nn.Sequential(first, second), {"x": X}, tmp_path / "model.onnx")
    convolutions = [m for m in onnx_fx.load(path).modules() if isinstance(m, nn.Conv1d)]
    assert len({layer.bias for layer in convolutions} - {None}) == 2


@pytest.mark.parametrize("alias", ["lm_head.weight", "decoder.embed.weight"])
def test_one_trained_tensor_under_two_names_stays_one(alias):
    text = f"""g (int64[n] i) => (float[n, 5] y) {{
        "{alias}" = Identity("encoder.embed.weight")  h = Gather("encoder.embed.weight", i)
        y = Gemm<transB = 1>(h, "{alias}") }}"""
    module = onnx_fx.load(with_weights(text, {"encoder.embed.weight": (5, 4)}))
    assert list(module.state_dict()) == ["encoder.embed.weight"]


@pytest.mark.parametrize("prefix", ["", "0."])
def test_a_checkpoint_from_when_they_were_one_loads(prefix, tmp_path, monkeypatch):
    path = families.export(Untrained(), {"x": X}, tmp_path / "model.onnx")
    with monkeypatch.context() as patch:
        patch.setattr("onnx_fx.frontend.layers.separating.find_duplicates", lambda _: [])
        merged = onnx_fx.load(path)
    change_weights(merged)
    module, checkpoint = onnx_fx.load(path), merged.state_dict(prefix=prefix)
    assert len(checkpoint) < len(module.state_dict())
    change_weights(module)
    (nn.Sequential(module) if prefix else module).load_state_dict(checkpoint, assign=True)
    torch.testing.assert_close(module(X), merged(X))
    assert len({x.data_ptr() for x in module.parameters()}) == len([*module.parameters()])
