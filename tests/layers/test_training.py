"""Which stored tensors are parameters."""

import numpy as np
import pytest
import torch
from safetensors.torch import save as to_safetensors
from torch import nn

import onnx_fx
from tests.support.cases import assert_same
from tests.support.models import parse, run_module, run_onnxruntime
from tests.support.weights import layer_names, normal, with_weights

TRIANGLE = np.tril(np.ones((4, 4), np.float32))
POSITIVE = np.array([1, 2, 3, 4], np.float32)


def load(body, weights, **options):
    model = with_weights(f"g (float[4, 4] x) => (float[] y) {{ {body} }}", weights)
    return onnx_fx.load(model, **options)


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        ("y = Pow(x, t)", {"t": POSITIVE}),
        ("n = Neg(t) y = Pow(x, n)", {"t": POSITIVE}),
        ("y = Mul(x, t)", {"t": np.float32(0.5)}),
        ('y = Add(x, "norm.eps")', {"norm.eps": np.float32(0.5)}),
        ('y = Clip(x, "act.low")', {"act.low": np.float32(0.5)}),
        ("y = Add(x, t)", {"t": (1 - TRIANGLE) * -1e4}),
        ("y = Add(x, t)", {"t": np.where(TRIANGLE, normal(4, 4), -np.inf)}),
        ('y = Mul(x, "attn.bias")', {"attn.bias": TRIANGLE}),
        ("y = MatMul(x, t)", {"t": TRIANGLE}),
        ("y = Add(x, val_3)", {"val_3": np.zeros(4, np.float32)}),
        ('y = Resize(x, "", t)', {"t": POSITIVE[:2]}),
        ("q = QuantizeLinear(x, t) y = DequantizeLinear(q, t)", {"t": POSITIVE}),
        ("c = Sub(x, m) y = Div(c, s)", {"m": (4,), "s": POSITIVE}),
        ("e = Add(t, t) r = Sqrt(e) y = Mul(x, r)", {"t": POSITIVE}),
        ("c = Less(x, t) y = Where(c, x, x)", {"t": (4,)}),
        ('y = Mul(x, "rope.inv_freq")', {"rope.inv_freq": (4,)}),
        (
            "s = Shape(x) f = Cast<to=1>(s) m = Mul(f, t) i = Cast<to=7>(m) y = Expand(t, i)",
            {"t": np.array([1, 0.5], np.float32)},
        ),
    ],
)
def test_does_not_train(body, weights):
    assert not list(load(body, weights).parameters())


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        ("y = Mul(x, t)", {"t": (4,)}),
        ("y = Mul(x, gain)", {"gain": np.ones(4, np.float32)}),
        ('y = Mul(x, "block.alpha")', {"block.alpha": np.float32(0.5)}),
        ('y = Mul(x, "affine.w_0")', {"affine.w_0": (1,)}),
        ('y = MatMul(x, "fc.weight")', {"fc.weight": np.eye(4, dtype=np.float32)}),
        ("y = Gemm(x, t, val_2)", {"t": (4, 4), "val_2": np.zeros(4, np.float32)}),
        ("y = Gemm(x, t, forget)", {"t": (4, 4), "forget": TRIANGLE[1]}),
        ("w = MatMul(a, b) y = MatMul(x, w)", {"a": (4, 2), "b": (2, 4)}),
        (
            "s = Mul(v, v) n = ReduceSum(s) r = Sqrt(n) w = Div(v, r) y = MatMul(x, w)",
            {"v": (4, 4)},
        ),
        ("h = Cast<to=1>(t) y = MatMul(x, h)", {"t": normal(4, 4).astype(np.float16)}),
    ],
)
def test_trains(body, weights):
    module = load(body, weights)
    module(torch.randn(4, 4)).square().sum().backward()
    assert [bool(p.grad.any()) for p in module.parameters()] == [True] * len(weights)


def test_a_weight_that_is_quantised_in_the_graph_trains():
    body = "q = QuantizeLinear(w, s) d = DequantizeLinear(q, s) y = MatMul(x, d)"
    assert list(load(body, {"w": (4, 4), "s": POSITIVE / 9}).state_dict()) == ["linear.weight"]


def test_a_large_tensor_that_does_not_train_is_a_buffer():
    module = load("y = MatMul(x, t)", {"t": np.eye(4, 400, dtype=np.float32)})
    assert list(module.state_dict()) == ["t"] and not list(module.parameters())


def test_layers_train_behind_an_integer_output():
    text = "g (float[4, 4] x) => (int64[4, 1] y) { m = MatMul(x, w) y = ArgMax<axis=1>(m) }"
    assert onnx_fx.load(with_weights(text, {"w": (4, 3)})).linear.weight.requires_grad


def test_trainable_adds_what_the_rule_leaves_out():
    module = load("y = Pow(x, p)", {"p": np.float32(3)}, trainable=["p"])
    module(torch.full([4, 4], torch.e)).mean().backward()
    assert module.p.grad.item() == pytest.approx(torch.e**3)


@pytest.mark.parametrize("trainable", [["q"], ["x"], "p"])
def test_trainable_refuses_other_names(trainable):
    with pytest.raises(onnx_fx.InputError, match="trainable"):
        load("y = Pow(x, p)", {"p": np.float32(3)}, trainable=trainable)


SHARED = {
    "one layer twice": ("a = Gemm(x, w, b) y = Gemm(a, w, b)", ["Linear"]),
    "two biases": ("a = Gemm(x, w, b) y = Gemm(a, w, c)", ["Linear"]),
    "one bias": ("a = Gemm(x, w, b) y = Gemm(a, v, b)", ["Linear", "Linear"]),
    "transposed": ("a = MatMul(x, w) y = Gemm<transB=1>(a, w)", ["Linear"]),
    "plain reader": ("a = MatMul(x, w) y = Mul(a, w)", ["Linear"]),
    "tied embedding": (
        "i = ArgMax<keepdims=0>(x) e = Gather(w, i) t = Transpose(w) y = MatMul(e, t)",
        ["Embedding"],
    ),
    "convolutions": (
        "u = Unsqueeze(x, zero) a = Conv(u, k) y = Conv<strides=[2]>(a, k)",
        ["Conv1d"],
    ),
}


@pytest.mark.parametrize(("body", "layers"), SHARED.values(), ids=SHARED)
def test_a_weight_used_twice_is_one_parameter(body, layers, tmp_path):
    weights = {"w": (4, 4), "v": (4, 4), "b": (4,), "c": (4,), "k": (4, 4, 2), "zero": [0]}
    model = with_weights(f"g (float[4, 4] x) => (float[] y) {{ {body} }}", weights)
    module, feeds = onnx_fx.load(model), {"x": normal(4, 4)}
    used = {name for node in model.graph.node for name in node.input} & {*"wvbck"}
    assert layer_names(module) == layers
    assert len(module.state_dict()) == len(list(module.parameters())) == len(used)
    to_safetensors(module.state_dict())
    assert_same(run_module(module, feeds), run_onnxruntime(model, feeds))
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    onnx_fx.save(module, tmp_path / "saved.onnx")
    assert_same(run_module(module, feeds), run_onnxruntime(tmp_path / "saved.onnx", feeds))


@pytest.mark.parametrize(
    ("constant", "call", "count"),
    [
        ("value = float[2] {2, 3}", "local.F", 1),
        ("value_floats = [2.0, 3.0]", "local.F", 1),
        ("value: tensor = @t", "local.F<t = float[2] {2, 3}>", 2),
        ("value_floats: floats = @t", "local.F<t = [2.0, 3.0]>", 0),
    ],
)
def test_weights_of_a_function_called_twice(constant, call, count, tmp_path):
    model = parse(f"""g (float[2] x) => (float[2] y) {{ a = {call}(x) y = {call}(a) }}
        <domain: "local", opset_import: ["" : 18]>
        F <t> (x) => (y) {{ w = Constant<{constant}>() y = Mul(x, w) }}""")
    module, feeds = onnx_fx.load(model), {"x": normal(2)}
    assert len(module.state_dict()) == count
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    onnx_fx.save(module, tmp_path / "saved.onnx")
    assert_same(run_module(module, feeds), run_onnxruntime(tmp_path / "saved.onnx", feeds))
