"""Files that torch exported for a batch of 1."""

import onnx
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import onnx_fx
from tests.support import authored, families
from tests.support.exporting import check_export
from tests.support.models import run_onnxruntime


def in_onnxruntime(path, *values):
    return torch.from_numpy(run_onnxruntime(path, [x.numpy() for x in values])[0])


@pytest.mark.parametrize(("family", "dynamo"), families.with_both_exporters("llama", "swin", "vit"))
def test_a_family_gives_what_its_authors_model_gives_a_batch(family, dynamo, tmp_path):
    path, given = families.exported(family, dynamo), families.inputs(family, 3)
    module = onnx_fx.load(path, dynamic_batch=True, blocks=True)
    assert list(module.state_dict()) == list(onnx_fx.load(path).state_dict())
    expected, used = (
        families.authored(family)(*given.values()),
        [given[n] for n in module.input_names],
    )
    onnx_fx.save(module, tmp_path / "saved.onnx")
    for actual in (module(*used), in_onnxruntime(tmp_path / "saved.onnx", *used)):
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.batch, self.group = nn.BatchNorm2d(4), nn.GroupNorm(2, 4)
        self.attention = nn.MultiheadAttention(4, 2)

    def forward(self, x):
        x = self.group(self.batch(x)).flatten(2).permute(2, 0, 1)
        return self.attention(x, x, x)[0].mean(0)


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_training_sees_the_whole_batch(dynamo, tmp_path):
    model, x = families.as_if_trained(Normalised()), torch.randn(5, 4, 3, 3)
    path = families.export(model, {"x": x[:1]}, tmp_path / "model.onnx", dynamo)
    module = onnx_fx.load(path, dynamic_batch=True)
    for each in (module, model):
        each.train()(x).square().sum().backward()
    torch.testing.assert_close(module.batch.running_mean, model.batch.running_mean)
    torch.testing.assert_close(module.group.weight.grad, model.group.weight.grad)


def test_a_block_takes_any_batch_by_itself():
    module = onnx_fx.load(authored.hybrid_file(dynamic=False), dynamic_batch=True, blocks=True)
    x = torch.randn(4, 17, 8)
    torch.testing.assert_close(module.blocks[1](x), authored.hybrid().blocks[1](x))


def test_a_new_head_is_exported_with_a_free_batch_and_the_modules_names(tmp_path):
    module = onnx_fx.load(authored.hybrid_file(dynamic=False), dynamic_batch=True, blocks=True)
    module.head, x = nn.Linear(8, 2), authored.images(3)
    module.blocks[0] = checkpoint_wrapper(module.blocks[0])
    onnx_fx.export(module, x[:1], path := tmp_path / "tuned.onnx")
    torch.testing.assert_close(in_onnxruntime(path, x), module(x))
    assert onnx.load(path).graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    onnx_fx.load(path).load_state_dict(module.state_dict(), strict=True)


def test_a_failure_on_another_batch_suggests_the_option():
    module = onnx_fx.load(authored.hybrid_file(dynamic=False))
    with pytest.raises(
        RuntimeError, match=r"(?s)batch of 1 for 'image'.* has 3.*dynamic_batch=True"
    ):
        module(authored.images(3))
    with pytest.raises(RuntimeError) as caught:
        module(torch.randn(1, 4, 8, 8))
    assert "dynamic_batch" not in str(caught.value)


def test_export_frees_a_fixed_size_that_is_not_the_examples(tmp_path):
    path = families.export(authored.Residual(3), {"x": authored.images(1)}, tmp_path / "model.onnx")
    batches = [[authored.images(count).numpy()] for count in (2, 3)]
    check_export(onnx_fx.load(path), batches, tmp_path / "out.onnx")
