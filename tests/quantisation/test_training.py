"""Straight-through gradients."""

import numpy as np
import pytest
import torch
from onnx import numpy_helper

import onnx_fx
from tests.support.arrays import Draw
from tests.support.cases import as_outputs, assert_same, data_sets, model_path, to_torch
from tests.support.models import parse, run_reference
from tests.support.modes import compile_whole

# With a scale of 0.5 and a zero point of 3, uint8 covers -1.5 to 126.
X = np.float32([[-9, -1.8, -1.7, 0.2], [0.25, 126.2, 126.3, np.inf]])
INSIDE = np.float32([[0, 0, 1, 1], [1, 1, 0, 0]])


def pair(between, outputs="float[] y", domain=""):
    return parse(
        f"""pair (float[2, 4] x) => ({outputs})
        <float s = {{0.5}}, uint8 z = {{3}}, int64[1] flat = {{-1}},
         uint8[1, 4] row = {{1, 2, 3, 4}}> {{
            q = {domain}QuantizeLinear(x, s, z)
            {between}
            y = {domain}DequantizeLinear(r, s, z)
        }}""",
        21,
    )


def forward_and_gradient(run, x):
    x = torch.as_tensor(x).clone().requires_grad_()
    outputs = as_outputs(run(x))
    sum(y.sum() for y in outputs if y.is_floating_point()).backward()
    return outputs, x.grad


@pytest.mark.parametrize(
    "between",
    [
        "r = Identity(q)",
        "t = Transpose(q) r = Reshape(t, flat)",
        "r = Cast<to = 2>(q)",
        "a, b = Split<axis = 1, num_outputs = 2>(q) r = Concat<axis = 0>(b, a)",
        "r = Concat<axis = 0>(row, q)",
        "shape = Shape(q) t = Flatten<axis = 0>(q) r = Reshape(t, shape)",
    ],
)
def test_the_gradient_passes_inside_the_range(between):
    model, x = pair(between), X.clip(max=1e6)
    outputs, gradient = forward_and_gradient(onnx_fx.load(model), x)
    assert_same(outputs, run_reference(model, {"x": x}), rtol=0, atol=0)
    assert_same(gradient, INSIDE)


def test_several_readers_and_an_integer_output():
    between = "r = Transpose(q) twice = Add(s, s) other = DequantizeLinear(q, twice, z)"
    model, x = pair(between, "float[] y, float[] other, uint8[] r"), X.clip(max=1e6)
    outputs, gradient = forward_and_gradient(onnx_fx.load(model), x)
    assert_same(outputs, run_reference(model, {"x": x}), rtol=0, atol=0)
    assert_same(gradient, 3 * INSIDE)


def test_a_body_that_dequantises_an_outer_value():
    model = parse("""
        outer (float[2, 4] x) => (float[2, 4] y) <float s = {0.5}, uint8 z = {3}, bool go = {1}> {
            q = QuantizeLinear(x, s, z)
            y = If(go) <
                then_branch = a () => (float[2, 4] u) { u = DequantizeLinear(q, s, z) },
                else_branch = b () => (float[2, 4] v) { v = Neg(x) }>
        }""")
    assert_same(forward_and_gradient(onnx_fx.load(model), X)[1], INSIDE)


@pytest.mark.parametrize("domain", ["", "com.microsoft."])
@pytest.mark.parametrize("prepare", [torch.jit.script, lambda m: compile_whole(m, "aot_eager")])
def test_scripted_and_compiled(domain, prepare):
    module = onnx_fx.load(pair("r = Transpose(q)", domain=domain))
    outputs, gradient = forward_and_gradient(prepare(module), X)
    assert_same(outputs, [np.float32([[-1.5, -1.5, -1.5, 0], [0, 126, 126, 126]]).T], 0, 0)
    assert_same(gradient, INSIDE)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_other_dtypes(dtype):
    module = onnx_fx.load(pair("r = Identity(q)")).to(dtype)
    (y,), gradient = forward_and_gradient(
        module, torch.tensor([[-9, 0.3, 2.1, 200]] * 2, dtype=dtype)
    )
    assert y.dtype == dtype
    assert y[0].tolist() == [-1.5, 0.5, 2, 126]
    assert gradient[0].tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize(("level_type", "limit"), [(22, 7), (17, 448), (23, 6)])
def test_the_range_of_small_types(level_type, limit):
    model = parse(
        f"""small (float[2] x) => (float[2] y) <float s = {{1}}> {{
            q = QuantizeLinear<output_dtype = {level_type}>(x, s)
            y = DequantizeLinear(q, s)
        }}""",
        23,
    )
    (y,), gradient = forward_and_gradient(onnx_fx.load(model), np.float32([1.01, limit + 1]))
    assert y.tolist() == [1, limit]
    assert gradient.tolist() == [1, 0]


def test_a_dynamic_range_clamps_nothing():
    model = parse(
        """dynamic (float[N] x) => (float[N] y) {
        q, s, z = DynamicQuantizeLinear(x)
        y = DequantizeLinear(q, s, z)
    }""",
        21,
    )
    x = Draw().floats(9)
    outputs, gradient = forward_and_gradient(onnx_fx.load(model), x)
    assert_same(outputs, run_reference(model, {"x": x}), rtol=0, atol=0)
    assert_same(gradient, np.ones_like(x))


def loss_before_and_after(module, parameters, x, target):
    optimiser, losses = torch.optim.Adam(parameters, 0.03), []
    for _ in range(60):
        optimiser.zero_grad()
        loss = (module(x) - target).square().mean()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses[0], losses[-1]


def test_float_weights_train_and_their_scales_do_not():
    model = parse("""linear (float[N, 4] x) => (float[N, 3] y)
        <float[3] s = {0.02, 0.03, 0.04}, int8[3] z = {0, 0, 0}> {
            q = QuantizeLinear(w, s, z)
            rounded = DequantizeLinear(q, s, z)
            y = MatMul(x, rounded)
        }""")
    model.graph.initializer.append(numpy_helper.from_array(Draw().floats(4, 3, size=0.3), "w"))
    module, x = onnx_fx.load(model).train(), torch.randn(32, 4)
    assert [weight.numel() for weight in module.parameters()] == [12]
    before, after = loss_before_and_after(module, module.parameters(), x, x @ torch.rand(4, 3))
    assert after < before / 50


def test_a_layer_trains_through_a_quantised_convolution():
    case = "reported/conv_between_quantize_pairs"
    (x,), (target,) = to_torch(data_sets(case)[0])
    module = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 1), onnx_fx.load(model_path(case)))
    before, after = loss_before_and_after(module, module.parameters(), x, target)
    assert after < before / 4
