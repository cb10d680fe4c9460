"""Gradients pass through every quantised operator, and are those of the float operator."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

import onnx_fx
from tests.microsoft.test_quantised import lstm_inputs
from tests.support.arrays import Draw
from tests.support.cases import as_outputs, assert_same
from tests.support.microsoft import microsoft_model
from tests.support.models import run_module, run_onnxruntime, with_weights
from tests.support.modes import compile_whole
from tests.support.quantised import gradients, quantised
from tests.support.small_networks import Classifier, Encoder, Tagger

X = Draw().floats(2, 4, 4, 4).clip(-1, 1)
LEVELS = Draw(1).levels(np.uint8, 4, 4)
TENSORS = {
    "s": np.float32(0.0171),
    "z": np.uint8(128),
    "w": LEVELS,
    "ws": np.float32(0.0023),
    "k": LEVELS.reshape(4, 4, 1, 1),
    "fw": (LEVELS - np.float32(128)) * np.float32(0.0023),
    "fk": (LEVELS - np.float32(128)).reshape(4, 4, 1, 1) * np.float32(0.0023),
    "bias": np.int32([900, -3000, 0, 70]),
    "fine": np.float32(1 / 256),
    "wide": np.float32(0.0317),
    "none": np.uint8(0),
    "flat": np.int64([-1, 4]),
    "pads": np.int64([0, 0, 1, 0, 0, 0, 0, 2]),
    "twice": np.float32([1, 1, 2, 2]),
    "mask": X > 0,
}
MS, BACK = "com.microsoft.", " y = DequantizeLinear(r, s, z)"
FINE = " y = DequantizeLinear(r, fine)"
SUMS = " c = Cast<to=1>(sums) joint = Mul(s, ws) y = Mul(c, joint)"
TURNED = "t = Transpose<perm=[0, 3, 1, 2]>(x) {} y = Transpose<perm=[0, 2, 3, 1]>(p)"
# Each model of the levels `q` of `x`, with the float model that it stands for.
CASES = {
    f"r = QLinearConv(q, s, z, k, ws, z, s, z, bias){BACK}": "y = Conv(x, fk)",
    f"r = {MS}QLinearConv<channels_last=1>(q, s, z, k, ws, z, s, z){BACK}": TURNED.format(
        "p = Conv(t, fk)"
    ),
    f"r = QLinearMatMul(q, s, z, w, ws, z, s, z){BACK}": "y = MatMul(x, fw)",
    "r = QLinearMatMul(q, s, z, q, s, z, wide, z) y = DequantizeLinear(r, wide, z)": (
        "y = MatMul(x, x)"
    ),
    f"a = Reshape(q, flat) y = {MS}QGemm<alpha=0.5, transB=1>(a, s, z, w, ws, z, bias)": (
        "a = Reshape(x, flat) y = Gemm<alpha=0.5, transB=1>(a, fw)"
    ),
    f"r = {MS}QLinearAdd(q, s, z, w, ws, z, s, z){BACK}": "y = Add(x, fw)",
    f"r = {MS}QLinearMul(q, s, z, q, s, z, s, z){BACK}": "y = Mul(x, x)",
    f"r = {MS}QLinearSigmoid(q, s, z, s, z){BACK}": "y = Sigmoid(x)",
    f"r = {MS}QLinearLeakyRelu<alpha=0.3>(q, s, z, s, z){BACK}": "y = LeakyRelu<alpha=0.3>(x)",
    f"r = {MS}QLinearSoftmax<opset=11, axis=2>(q, s, z, fine, none){FINE}": (
        "f = Flatten<axis=2>(x) p = Softmax(f) n = Shape(x) y = Reshape(p, n)"
    ),
    f"r = {MS}QLinearConcat<axis=1>(s, z, q, s, z, q, ws, z){BACK}": (
        "h = Div(ws, s) p = Mul(x, h) y = Concat<axis=1>(x, p)"
    ),
    f"r = {MS}QLinearWhere(mask, q, s, z, w, ws, z, s, z){BACK}": "y = Where(mask, x, fw)",
    f"r = {MS}QLinearGlobalAveragePool<channels_last=1>(q, s, z, wide, z){BACK}": TURNED.format(
        "m = Div(s, wide) u = Mul(t, m) p = GlobalAveragePool(u)"
    ),
    f"r = {MS}QLinearAveragePool<kernel_shape=[3, 3]>(q, s, z, s, z){BACK}": (
        "y = AveragePool<kernel_shape=[3, 3]>(x)"
    ),
    f"r = {MS}NhwcMaxPool<kernel_shape=[2, 1]>(q){BACK}": TURNED.format(
        "p = MaxPool<kernel_shape=[2, 1]>(t)"
    ),
    f"r = Pad(q, pads, z){BACK}": "y = Pad(x, pads)",
    f"r = Max(q, z){BACK}": "y = Relu(x)",
    f"r = Where(mask, q, z){BACK}": "y = Relu(x)",
    f'r = Resize<mode="linear">(q, "", twice){BACK}': 'y = Resize<mode="linear">(x, "", twice)',
    "c = Cast<to=1>(q) y = Mul(c, s)": "y = Identity(x)",
    "i = Cast<to=6>(q) j = Cast<to=6>(z) d = Sub(i, j) y = DequantizeLinear(d, s)": (
        "y = Identity(x)"
    ),
    "p = MatMulInteger(q, w, z, z) d = Add(p, bias) j = Mul(s, ws) y = DequantizeLinear(d, j)": (
        "y = MatMul(x, fw)"
    ),
    f"sums = ConvInteger(q, k, z, z){SUMS}": "y = Conv(x, fk)",
    f"sums = MatMulInteger(q, w, z, z){SUMS}": "y = MatMul(x, fw)",
    "sums = MatMulInteger(q, q, z, z) joint = Mul(s, s) y = DequantizeLinear(sums, joint)": (
        "y = MatMul(x, x)"
    ),
    f"y = {MS}MatMulIntegerToFloat(q, w, s, ws, z, z)": "y = MatMul(x, fw)",
    f"v = Identity(w) u = Transpose(v) y = {MS}DynamicQuantizeMatMul(x, u, ws, z)": (
        "u = Transpose(fw) y = MatMul(x, u)"
    ),
}


def model_of(body):
    text = f"g (float[2, 4, 4, 4] x) => (float[] y) {{ q = QuantizeLinear(x, s, z) {body} }}"
    return with_weights(text, **TENSORS)


def with_gradient(run, x):
    x = torch.tensor(x, requires_grad=True)
    y = as_outputs(run(x))[0]
    (y * torch.arange(y.numel()).sin().view_as(y)).sum().backward()
    return y.detach(), x.grad.flatten()


@pytest.mark.parametrize("body", CASES)
def test_each_operator(body):
    module, (wanted,) = onnx_fx.load(model_of(body)), run_onnxruntime(model_of(body), [X])
    y, gradient = with_gradient(module, X)
    assert_same([y], [wanted], rtol=0, atol=0.018)  # a tie may round to either level
    assert (abs(y.numpy() - wanted) > 1e-5).mean() < 0.02
    assert_same(run_module(module, [X]), [y], rtol=1e-6, atol=1e-6)
    expected = with_gradient(onnx_fx.load(model_of(CASES[body])), X)[1]
    assert (gradient - expected).norm() < 0.25 * expected.norm()
    assert run_module(module.half(), [X.astype(np.float16)])[0].dtype == torch.float16


@pytest.mark.parametrize(
    ("network", "steps", "key"),
    [
        (Encoder, "fuse dynamic", "norms.1.weight"),
        (Classifier, "dynamic_unsigned", "first.bias"),
        (Tagger, "dynamic_by_channel", "head.bias"),
    ],
)
def test_dynamic_models_train_in_the_direction_of_their_originals(network, steps, key):
    paths = quantised(network), quantised(network, steps)
    wanted, ours = (gradients(onnx_fx.load(path), network) for path in paths)
    assert all(gradient.any() for gradient in ours.values())
    assert torch.cosine_similarity(ours[key], wanted[key], 0) > 0.99


def test_the_input_of_quantised_attention():
    arrays = {"w": Draw().levels(np.uint8, 4, 12), "b": Draw().floats(12), **TENSORS}
    arrays["w"], head = Draw().levels(np.uint8, 4, 12), "g (float[2, 5, 4] x) => (float[] y)"
    arrays["fw"] = (arrays["w"] - np.float32(128)) * arrays["ws"]
    bodies = (
        "q, a, c = DynamicQuantizeLinear(x) "
        f'y = {MS}QAttention<num_heads=2>(q, w, b, a, ws, "", c, z)',
        f"y = {MS}Attention<num_heads=2>(x, fw, b)",
    )
    modules = [onnx_fx.load(with_weights(f"{head} {{ {body} }}", **arrays)) for body in bodies]
    ours, wanted = (with_gradient(module, Draw().floats(2, 5, 4))[1] for module in modules)
    assert (ours - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.parametrize("prepare", [None, torch.jit.script, "aot_eager"])
def test_the_input_of_a_quantised_lstm(prepare):
    inputs = lstm_inputs(2, (20,))
    options = {"hidden_size": 5, "direction": "bidirectional", "constant": range(1, 12)}
    model, _ = microsoft_model("DynamicQuantizeLSTM", inputs, **options)
    module, original = onnx_fx.load(model), onnx.ModelProto.FromString(model.SerializeToString())
    node = original.graph.node[0]
    node.op_type, node.domain = "LSTM", ""
    del node.input[8:]
    for tensor, levels, scales in zip(original.graph.initializer, inputs[1:3], inputs[8::2]):
        weight = ((levels - np.float32(125)) * scales[:, None]).transpose(0, 2, 1)
        tensor.CopyFrom(numpy_helper.from_array(weight, tensor.name))
    run = (
        compile_whole(module, prepare)
        if isinstance(prepare, str)
        else (prepare or (lambda m: m))(module)
    )
    ours, wanted = (with_gradient(m, inputs[0])[1] for m in (run, onnx_fx.load(original)))
    assert (ours - wanted).norm() < 0.02 * wanted.norm()


def test_a_loop_multiplies_the_levels_of_many_steps_at_once():
    model = with_weights(
        f"""g (float[T, N, 4] x, float[N, 4] h) => (float[N, 4] last) {{
            last = Scan<num_scan_inputs=1, body = b (float[N, 4] state, float[N, 4] row)
                => (float[N, 4] next) {{
                q, s, c0 = DynamicQuantizeLinear(row) sums = MatMulInteger(q, w, c0, z) {SUMS}
                total = Add(state, y) next = Tanh(total)
            }}>(h, x)
        }}""",
        **{name: TENSORS[name] for name in ("w", "ws", "z")},
    )
    feeds = [Draw().floats(20, 2, 4), Draw().floats(2, 4)]
    with warnings.catch_warnings(action="error"):
        assert_same(run_module(onnx_fx.load(model), feeds), run_onnxruntime(model, feeds))
        layer, x = (
            next(m for m in onnx_fx.load(model).modules() if hasattr(m, "levels")),
            torch.randn(3, 2, 4),
        )
        assert torch.equal(torch.vmap(layer)(x), torch.stack([*map(layer, x)]))
