"""Whatever `load` forgives, `export` writes as a valid file."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx_fx
from tests.support.cases import UNTIDY, assert_same
from tests.support.exporting import Wrapper, check_export, edited, model_and_inputs, wrapped
from tests.support.models import parse, run_module, run_onnxruntime
from tests.support.weights import normal, with_weights

QUICK = {
    "untidy/default_opset_used_but_not_imported",
    "untidy/layer_norm_before_opset17_float16_input_float32_scale",
    "untidy/operators_used_before_their_opset",
    "untidy/retired_experimental_operators",
}
ROUTES = {"bare": lambda module: module, "wrapped": wrapped}
X = np.float32([[1, -2], [3, 4]])
HEAD = "g (float[n, 2] x, bool c) => "
FORGIVEN = {
    "nodes out of order": "(float[n, 2] y) { y = Neg(h) h = Relu(x) }",
    "a wrong inner type": "(float[n, 2] y) <int64[7] h> { h = Relu(x) y = Neg(h) }",
    "a wrong output type": "(int64[n] y) { y = Neg(x) }",
    "an attribute of another opset": "(float[n, 1] y) { y = ReduceMax<axes = [1]>(x) }",
    "a split without a count": "(float[n, 1] y, float[n, 1] z) { y, z = Split<axis = 1>(x) }",
    "a retired operator": "(float[n, 2] y) { y = Affine<alpha = 2.0>(x) }",
    "a branch that returns an outer value": """(float[n, 2] y) { h = Relu(x)
        y = If(c) <then_branch = t () => (float[n, 2] h) {},
                   else_branch = e () => (float[n, 2] q) { q = Neg(x) }> }""",
    "a body that hides an outer name": """(float[n, 2] y) { h = Relu(x)
        y = If(c) <then_branch = t () => (float[n, 2] p) <float h = {5}> { p = Add(x, h) },
                   else_branch = e () => (float[n, 2] q) { q = Neg(h) }> }""",
    "a function with another opset": """(float[n, 2] y) { y = local.F(x) }
        <domain: "local", opset_import: ["" : 11]> F (a) => (b) { b = Softmax<axis = 0>(a) }""",
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "exported.onnx"


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[] if case in QUICK else [pytest.mark.slow]) for case in UNTIDY],
)
def test_untidy_case(case, route, path):
    module, inputs = model_and_inputs(case)
    tolerance = 1e-2 if "float16" in case else 1e-3
    check_export(ROUTES[route](module), inputs, path, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("fault", FORGIVEN)
def test_forgiven_fault(fault, path):
    module = onnx_fx.load(parse(HEAD + FORGIVEN[fault]))
    check_export(module, [[X, np.array(True)], [X[:1], np.array(False)]], path)
    onnx.checker.check_model(path, full_check=True)


def any_rank():
    text = "g (float[] x) => (float[] y) { h = MatMul(x, head) y = Relu(h) }"
    return onnx_fx.load(with_weights(text, {"head": (4, 4)}))


def with_new_layer(module):
    module.head = nn.Linear(4, 3)
    return module


def with_head(module):
    return Wrapper(lambda m, head, x: head(m(x / 2)), module, nn.Linear(4, 3))


@pytest.mark.parametrize("edit", [lambda m: m, with_head, with_new_layer, edited])
def test_input_without_a_rank_keeps_none(edit, path):
    module = edit(any_rank())
    onnx_fx.export(module, torch.randn(2, 4), path)
    for x in normal(4), normal(3, 4), normal(2, 3, 4):
        assert_same(run_onnxruntime(path, [x]), run_module(module, [x]))


def test_rank_is_fixed_where_traced_code_depends_on_it(path):
    module = Wrapper(lambda m, x: m(x) * x.dim(), any_rank())
    check_export(module, [[normal(2, 4)], [normal(3, 4)]], path)
    with pytest.raises(Exception, match="Invalid rank"):
        run_onnxruntime(path, [normal(2, 3, 4)])
