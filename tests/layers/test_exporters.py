"""A model that torch exports comes back with its authors' layers, names and gradients."""

import pytest
import torch
from torch import nn

import onnx_fx
from tests.support import real_models
from tests.support.cases import to_torch
from tests.support.weights import layer_names


class Authored(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4)
        self.convs = nn.Sequential(nn.Conv1d(4, 6, 3, padding=1), nn.PReLU(6), nn.GroupNorm(2, 6))
        self.up = nn.ConvTranspose1d(6, 4, 2, stride=2)
        self.instance = nn.InstanceNorm1d(4, affine=True)
        self.rnn = nn.LSTM(4, 3, bidirectional=True)
        self.norm = nn.LayerNorm(6)
        self.head = nn.Linear(6, 2, bias=False)
        self.gain = nn.Parameter(torch.empty(2))
        for parameter in self.parameters():
            nn.init.normal_(parameter)

    def forward(self, ids):
        x = self.instance(self.up(self.convs(self.embed(ids).transpose(1, 2))))
        return self.head(self.norm(self.rnn(x.permute(2, 0, 1))[0])) * self.gain


def assert_same_gradients(ours, theirs, **tolerance):
    expected = {name: p.grad for name, p in theirs.named_parameters() if p.grad is not None}
    actual = {name: p.grad for name, p in ours.named_parameters()}
    torch.testing.assert_close(actual, expected, **tolerance)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options",
    [
        {"dynamo": False, "opset_version": 13},
        {"dynamo": False, "opset_version": 17, "do_constant_folding": False},
        pytest.param({"dynamo": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_authored_model(options, tmp_path):
    authored, ids = Authored().eval(), torch.randint(9, [2, 5])
    torch.onnx.export(authored, (ids,), tmp_path / "model.onnx", **options)
    module = onnx_fx.load(tmp_path / "model.onnx")
    assert layer_names(module) == layer_names(authored)
    for model in (module, authored):
        model(ids).square().sum().backward()
    assert_same_gradients(module, authored, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_minilm():
    from transformers import AutoModel

    module = onnx_fx.load(real_models.path("minilm"))
    layers = layer_names(module)
    assert [layers.count(name) for name in ("Linear", "LayerNorm", "Embedding")] == [36, 13, 3]
    assert sum(parameter.numel() for parameter in module.parameters()) == 22_565_376
    assert module.encoder.layer[0].intermediate.dense.weight.shape == (1536, 384)
    authored = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    feeds = {name: to_torch(feed) for name, feed in real_models.feeds("minilm", 1).items()}
    direction = torch.randn(3, 29, 384) * feeds["attention_mask"].unsqueeze(2)
    for hidden in (module(**feeds), authored(**feeds).last_hidden_state):
        (hidden * direction).sum().backward()
    assert_same_gradients(module, authored, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layers", "elements"),
    [
        ("basic_pitch", 9, 35_734),
        ("ch_PP-OCRv4_det_infer", 67, 1_171_593),
        ("ch_PP-OCRv4_rec_infer", 58, 2_688_509),
        ("ch_ppocr_mobile_v2.0_cls_infer", 89, 129_356),
        ("kokoro", 196, 81_150_349),
        ("magika", 3, 784_214),
        ("minilm_int8", 13, 30_720),
        ("piper", 169, 15_650_457),
        ("silero_vad", 12, 462_594),
        ("silero_vad_op18_ifless", 14, 462_594),
        ("silero_vad_v6", 6, 243_585),
    ],
)
def test_real_model(name, layers, elements):
    module = onnx_fx.load(real_models.path(name))
    assert len(layer_names(module)) == layers
    assert sum(parameter.numel() for parameter in module.parameters()) == elements
