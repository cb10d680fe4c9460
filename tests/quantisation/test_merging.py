"""Writes to a quantised weight, such as the merge of an adapter, lose nothing."""

import copy
import pickle

import numpy as np
import onnx
import peft
import pytest
import torch
from torch import nn

import onnx_fx
from onnx_fx.runtime.quantised import BlockQuantisedLinear
from tests.microsoft.test_written_by_onnxruntime import expected
from tests.support.modes import compile_whole
from tests.support.quantised import Mixer, call, quantised
from tests.support.small_networks import Classifier, Encoder

FILES = [
    (Encoder, "four_bits", ["query", "up", "down"]),
    (Encoder, "dynamic_unsigned", ["query", "up", "down"]),
    (Classifier, "qdq_by_channel", ["first", "wide", "head"]),
    (Classifier, "operators", ["first", "hidden", "head"]),
    (Mixer, "qdq", ["words", "block.0", "head"]),
    (Mixer, "operators", ["words", "block.0", "head"]),
    (Encoder, "weights_in_qdq", ["query", "up", "down"]),
]
each_file = pytest.mark.parametrize(("network", "steps", "names"), FILES)


def adapted(path, names, size=0.02, **options):
    """An adapter that moves each weight by less than a step of 8 bits."""
    torch.manual_seed(0)
    if options.get("lora_bias"):  # which an embedding has no place for
        names = [name for name in names if name != "words"]
    config = peft.LoraConfig(target_modules=names, r=2, lora_alpha=2, **options)
    model = peft.get_peft_model(onnx_fx.load(path), config).eval()
    for key, weight in model.named_parameters():
        if "lora" in key:
            nn.init.normal_(weight, 0, size)
    return model


@each_file
@pytest.mark.parametrize("how", ["plain", "safe", "with a bias", "thawed, with a bias"])
@torch.no_grad()
def test_a_merged_adapter_is_kept_and_saved(network, steps, names, how, tmp_path):
    path, has_bias = quantised(network, steps), how.endswith("bias")
    model, base = adapted(path, names, lora_bias=has_bias), call(onnx_fx.load(path), network)
    model.requires_grad_(how.startswith("thawed"))
    wanted = call(model, network)
    merged = model.merge_and_unload(safe_merge=how == "safe")
    onnx_fx.save(merged, saved := tmp_path / "merged.onnx")
    onnx.checker.check_model(saved)
    again = onnx_fx.load(path)
    again.load_state_dict(merged.state_dict())
    results = [call(m, network) for m in (merged, again, onnx_fx.load(saved))]
    results.append(torch.from_numpy(expected(saved, network.feeds(0))[0]))
    assert max((y - wanted).norm() for y in results) < 0.01 * (wanted - base).norm()
    again.load_state_dict(onnx_fx.load(path).state_dict())
    assert torch.equal(call(again, network), base)


@each_file
@torch.no_grad()
def test_a_merge_that_scales_the_weight_gives_what_it_does_to_floats(network, steps, names):
    model = adapted(quantised(network, steps), names[2:], 0.3, use_dora=True)
    wanted, base = call(model, network), call(onnx_fx.load(quantised(network, steps)), network)
    # DoRA scales the layer's rounded result, so the two differ by a part of that rounding.
    assert (call(model.merge_and_unload(), network) - wanted).norm() < 0.01 * (wanted - base).norm()


@pytest.mark.parametrize(("network", "steps", "names"), FILES[2:6])
@torch.no_grad()
def test_a_change_to_a_frozen_bias_is_kept_and_saved(network, steps, names, tmp_path):
    module = onnx_fx.load(quantised(network, steps)).requires_grad_(False)
    before = call(module, network)
    module.head.bias += 1e-3
    assert module.head.residual is None
    onnx_fx.save(module, saved := tmp_path / "biased.onnx")
    for y in call(module, network), expected(saved, network.feeds(0))[0]:
        np.testing.assert_allclose(y, before + 1e-3, atol=1e-5)


@torch.no_grad()
def test_a_part_of_a_change_that_lands_on_levels_is_not_clamped_with_the_product():
    layer = onnx_fx.load(quantised(Mixer, "qdq")).block.get_submodule("0").requires_grad_(False)
    x, change = 9 * torch.randn(20, 8), torch.randn(8, 8) / 10
    change[:, :4] = -layer.weight[:, :4].sign() * 101 * layer.weight_scale
    wanted = layer(x) + x @ change.T
    layer.weight += change
    torch.testing.assert_close(layer(x), wanted)


@each_file
@pytest.mark.parametrize("has_bias", [False, True])
@torch.no_grad()
def test_unmerging_gives_the_file_back(network, steps, names, has_bias):
    model = adapted(quantised(network, steps), names, lora_bias=has_bias)
    model.merge_adapter()
    model.unmerge_adapter()
    wanted = onnx_fx.load(quantised(network, steps)).state_dict()
    torch.testing.assert_close(dict(model.unload().state_dict()), dict(wanted))


@pytest.mark.slow
@pytest.mark.parametrize(("network", "steps", "names"), FILES[::4])
@pytest.mark.parametrize("has_bias", [False, True])
@torch.no_grad()
def test_a_widened_model_is_copied_scripted_compiled_and_exported(
    network, steps, names, has_bias, tmp_path
):
    merged = adapted(quantised(network, steps), names, lora_bias=has_bias).merge_and_unload()
    wanted, feeds = call(merged, network), network.feeds(0)
    copies = pickle.loads(pickle.dumps(merged)), copy.deepcopy(merged)
    for run in *copies, torch.jit.script(merged), compile_whole(merged):
        torch.testing.assert_close(call(run, network), wanted)
    onnx_fx.export(merged, tuple(map(torch.from_numpy, feeds.values())), tmp_path / "m.onnx")
    np.testing.assert_allclose(expected(tmp_path / "m.onnx", feeds)[0], wanted, atol=1e-5)


WRITES = {
    "row": lambda w: w[1].fill_(0.37),
    "data": lambda w: w.data[:, 2:4].mul_(1.01),
    "slice of a slice": lambda w: w[1:][0, 3:].add_(0.001),
    "transpose": lambda w: w.T[2].copy_(torch.linspace(-9, 9, len(w))),
    "flat": lambda w: w.view(-1).__setitem__(5, 0.1),
    "rows in turn": lambda w: [row.add_(i) for i, row in enumerate(w[:3])],
    "chunk": lambda w: nn.init.constant_(w.chunk(2)[1], 0.2),
    "out": lambda w: torch.add(w[0], 1, out=w[1]),
    "foreach": lambda w: torch._foreach_mul_([w], 1.5),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize(
    ("network", "steps", "name"), [(*f[:2], f[2][1]) for f in FILES[:2] + FILES[4:5]]
)
def test_a_write_to_a_slice_takes_effect(network, steps, name, write):
    layer = onnx_fx.load(quantised(network, steps)).get_submodule(name).requires_grad_(False)
    plain, x = layer.weight.clone(), torch.eye(layer.in_features)
    before = layer(x) - plain.T
    write(plain)
    write(layer.weight)
    torch.testing.assert_close(layer.weight.clone(), plain)
    torch.testing.assert_close(layer(x) - plain.T, before, rtol=0, atol=0.02)
    with pytest.raises(ValueError, match="read-only"):
        layer.weight.numpy()[0] = 1


@pytest.mark.parametrize("steps", ["four_bits", "dynamic_unsigned", "weights_in_qdq"])
def test_what_the_levels_can_hold_does_not_widen_a_layer(steps):
    layer = onnx_fx.load(quantised(Encoder, steps)).up
    before = copy.deepcopy(layer.state_dict())
    layer.weight = layer.weight.clone()
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    layer.weight[:2].zero_()
    assert layer.residual is None
    assert torch.equal(layer(torch.randn(32))[:2], layer.bias[:2])


def test_a_packed_weight_takes_only_finite_values_and_does_not_train():
    layer, weight = BlockQuantisedLinear(40, 3, bits=2, block_size=16), torch.randn(3, 40)
    layer.weight = weight
    torch.testing.assert_close(layer(torch.eye(40)), weight.T)
    with pytest.raises(onnx_fx.InputError, match="finite"):
        layer.weight.fill_(torch.nan)
    with pytest.raises(RuntimeError, match="adapter"):
        layer.weight.requires_grad = True


def test_a_frozen_weight_of_a_qdq_layer_thaws():
    layer = onnx_fx.load(quantised(Mixer, "qdq")).head
    weight = layer.weight.requires_grad_(False)
    assert isinstance(layer.weight, nn.Parameter) and not layer.weight.requires_grad
    layer.weight += 0.0
    layer.weight.requires_grad = True
    assert layer.weight is weight
