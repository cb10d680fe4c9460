"""FlexAttention and Gradient, which refer to graphs."""

import numpy as np
import onnx
import pytest
import torch

import onnx_fx
from tests.neural.support import floats, normal
from tests.support.cases import assert_same
from tests.support.models import node_model, run_module, run_onnxruntime


def _parse(text):
    imports = '"" : 23, "ai.onnx.preview" : 1, "ai.onnx.preview.training" : 1'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {text}")


def test_flex_attention_reads_outer_values():
    module = onnx_fx.load(
        _parse("""g (float[2,4,3,5] q, float[2,2,6,5] k, float[2,2,6,5] v, float[3,6] bias) => (y) {
            y = ai.onnx.preview.FlexAttention <
                scale = 0.3,
                score_mod = m (float[?,?,?,?] s) => (float[?,?,?,?] t) { t = Add(s, bias) },
                prob_mod = m (float[?,?,?,?] s) => (float[?,?,?,?] t) { t = Neg(s) }
            > (q, k, v)
        }""")
    )
    inputs = [normal(2, 4, 3, 5), normal(2, 2, 6, 5), normal(2, 2, 6, 5, seed=1), normal(3, 6)]
    (y,) = run_onnxruntime(*node_model("Attention", inputs, 23, scale=0.3))
    for run in (module, torch.compile(module, backend="eager", fullgraph=True)):
        assert_same(run_module(run, inputs), [-y])


def _gradient(call):
    return _parse(f"""g (float[2] a, float[2] b, float[2] other) => (float[2] da, float[2] db)
        <float[2] w = {{2, 3}}> {{
            h = Mul(a, w)
            s = Sin(h)
            y = Mul(s, b)
            {call}
        }}""")


A, B, OTHER, W = floats(0.1, 0.2), floats(5, 7), floats(1, -1), floats(2, 3)
GRADIENT = "ai.onnx.preview.training.Gradient"


def test_gradient():
    module = onnx_fx.load(_gradient(f'da, db = {GRADIENT} <xs = ["a", "b"], y = "y"> (a, b)'))
    assert_same(run_module(module, [A, B, OTHER]), [W * np.cos(A * W) * B, np.sin(A * W)])


def test_gradient_of_an_inner_value_at_another_point():
    call = f'da = {GRADIENT} <xs = ["h"], zs = ["b"], y = "y"> (other, a) db = Identity(y)'
    actual = run_module(onnx_fx.load(_gradient(call)), [A, B, OTHER])
    assert_same(actual, [np.cos(OTHER) * A, np.sin(A * W) * B])


def test_gradient_of_an_unknown_value_is_refused():
    with pytest.raises(onnx_fx.ModelError, match="no value named 'loss'"):
        onnx_fx.load(_gradient(f'da, db = {GRADIENT} <xs = ["a", "b"], y = "loss"> (a, b)'))


def test_gradient_of_a_gradient_is_refused():
    first = f'da = {GRADIENT} <xs = ["a"], zs = ["b"], y = "y"> (a, b)'
    second = f'db = {GRADIENT} <xs = ["a"], zs = ["b"], y = "da"> (a, b)'
    with pytest.raises(onnx_fx.UnsupportedError, match=r"torch\.autograd"):
        onnx_fx.load(_gradient(f"{first} {second}"))
