"""Weights that a file stores as integers."""

import pickle

import numpy as np
import onnx
import pytest
import torch
from ml_dtypes import int4
from onnx import numpy_helper

import onnx_fx
from onnx_fx.frontend.layers import quantised
from tests.support.cases import assert_same, data_sets, model_path, to_torch
from tests.support.models import run_module, run_onnxruntime, run_reference
from tests.support.weights import normal, with_weights

PAIR = "q = QuantizeLinear(x, step) a = DequantizeLinear(q, step)"
LEVELS = np.arange(-6, 6).reshape(4, 3)
FEEDS = {"x": np.abs(normal(5, 4))}


def model_of(levels, *, first=PAIR, scale=0.1, zero=None, options="", more=""):
    zero_point = {} if zero is None else {"z": np.asarray(zero, levels.dtype)}
    text = f"""g (float[N, 4] x) => (float[] y) <float step = {{0.02}}> {{ {first} {more}
        d = DequantizeLinear{options}({", ".join(["w", "s", *zero_point])}) y = MatMul(a, d) }}"""
    return with_weights(text, {"w": levels, "s": np.asarray(scale, "f"), **zero_point}, 21)


def stored(path):
    return {t.name: numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}


def test_the_bundled_model_recovers_and_saves_what_it_learnt(tmp_path):
    case = "reported/conv_between_quantize_pairs"
    module, (inputs, _) = onnx_fx.load(model_path(case)), data_sets(case)[0]
    target = module(*to_torch(inputs)).detach()
    with torch.no_grad():
        module.wq.weight.mul_(0.5)
    optimiser, losses = torch.optim.Adam(module.parameters(), 0.02), []
    for _ in range(40):
        optimiser.zero_grad()
        loss = (module(*to_torch(inputs)) - target).square().mean()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 4
    onnx_fx.save(module, tmp_path / "tuned.onnx")
    assert_same(run_module(module, inputs), run_onnxruntime(tmp_path / "tuned.onnx", inputs))


@pytest.mark.parametrize(
    "model",
    [
        model_of(LEVELS.astype(np.int8)),
        model_of(LEVELS.astype(int4)),
        model_of(LEVELS.astype(np.int32) * 1000, scale=1e-4),
        model_of((LEVELS + 99).astype(np.uint8), scale=[0.1, 0.2, 0.3], zero=[90, 99, 110]),
        model_of(LEVELS.astype(np.int16), scale=[0.1, 0.2, 0.3, 0.4], options="<axis = 0>"),
    ],
    ids=["int8", "int4", "int32", "uint8 by column", "int16 by row"],
)
def test_integers_train_straight_through_and_are_put_back(model, tmp_path):
    path, module = tmp_path / "saved.onnx", pickle.loads(pickle.dumps(onnx_fx.load(model)))
    assert list(module.state_dict()) == ["linear.weight"]
    assert_same(run_module(module, FEEDS), run_reference(model, FEEDS))
    onnx_fx.save(module, path)
    before = numpy_helper.to_array(next(t for t in model.graph.initializer if t.name == "w"))
    np.testing.assert_array_equal(stored(path)["w"], before, strict=True)

    x = to_torch(FEEDS["x"])
    module(x).sum().backward()
    assert_same(
        module.linear.weight.grad.T, ((x / 0.02).round() * 0.02).sum(0)[:, None].expand(4, 3)
    )
    with torch.no_grad():
        module.linear.weight.T.add_(torch.randn(4, 3) * torch.tensor([1, 1, 100]))
    onnx_fx.save(module, path)
    assert stored(path)["w"].dtype == before.dtype
    assert_same(run_module(module, FEEDS), run_reference(onnx.load(path), FEEDS))


def test_a_model_that_quantises_only_weights_trains_those_that_are_named():
    model = model_of(LEVELS.astype(np.int8), first="a = Identity(x)")
    assert not list(onnx_fx.load(model).parameters())
    assert_same(onnx_fx.load(model, trainable=["w"]).linear.weight.T, np.float32(LEVELS * 0.1))


def test_a_large_model_trains_those_that_are_named(monkeypatch):
    monkeypatch.setattr(quantised, "_MOST_BYTES", LEVELS.size - 1)
    model = model_of(LEVELS.astype(np.int8))
    assert not list(onnx_fx.load(model).parameters())
    assert onnx_fx.load(model, trainable=["w"]).linear.weight.requires_grad


@pytest.mark.parametrize(
    "model",
    [
        model_of(LEVELS.astype(np.int32) + 2**25),
        model_of(LEVELS.astype(np.int8), scale=0),
        model_of(LEVELS.astype(np.int8), scale=np.ones((2, 3)), options="<axis=0, block_size=2>"),
        model_of(
            LEVELS.astype(np.int8),
            first=PAIR.replace("a =", "b ="),
            more="f = Cast<to=1>(w) m = ReduceMax(f) a = Mul(b, m)",
        ),
    ],
    ids=["too fine", "no scale", "blocks", "another reader"],
)
def test_integers_that_floats_cannot_stand_for_stay(model):
    module = onnx_fx.load(model)
    assert not list(module.parameters())
    assert_same(run_module(module, FEEDS), run_reference(model, FEEDS))


def test_nan_is_not_saved_as_a_level(tmp_path):
    module = onnx_fx.load(model_of(LEVELS.astype(np.int8)))
    torch.nn.init.constant_(module.linear.weight, torch.nan)
    with pytest.raises(onnx_fx.InputError, match="NaN"):
        onnx_fx.save(module, tmp_path / "saved.onnx")
