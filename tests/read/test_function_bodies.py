"""Operators without a definition run by their function bodies, and new versions are noticed."""

import sys

import numpy as np
import onnx
import pytest
import torch

import onnx_fx
from onnx_fx import backend
from onnx_fx.ops import registry, versions
from tests.support.cases import assert_same
from tests.support.models import check_model, check_node, node_model, parse, run_module
from tests.support.node_suite import as_numpy, check_outputs, node_tests

X = np.linspace(-3, 3, 24, dtype=np.float32).reshape(2, 3, 4)


@pytest.fixture(autouse=True)
def _without_onnx2torch(monkeypatch):
    """Another test may have imported it, and its converters would then serve."""
    monkeypatch.delitem(sys.modules, "onnx2torch.node_converters.registry", raising=False)


@pytest.fixture
def forget(monkeypatch):
    return lambda *names: [monkeypatch.delitem(registry.BUILT_IN, ("", name)) for name in names]


@pytest.mark.parametrize(
    ("test", "names"),
    [
        ("elu_default", ["Elu"]),  # an attribute's default
        ("elu", ["Elu"]),
        ("clip_default_max", ["Clip"]),  # an omitted input
        ("gelu_tanh_2", ["Gelu"]),  # a body that depends on an attribute
        ("layer_normalization_3d_axis1_epsilon", ["LayerNormalization"]),  # and on a type
        ("hardswish", ["HardSwish", "HardSigmoid"]),  # a body within a body
        ("sce_mean_weight_ii", ["SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"]),
        ("affine_grid_2d", ["AffineGrid"]),  # a body with branches
    ],
)
def test_node_test_passes_without_the_definition(test, names, forget, pytestconfig):
    forget(*names)
    case = node_tests(pytestconfig)[f"test_{test}"]
    inputs, expected = case.data_sets[0]
    check_outputs(case, backend.prepare(case.model).run(as_numpy(inputs)), expected)


def test_bodies_in_branches_and_in_a_row(forget):
    forget("Elu")
    model = parse("""g (float[2, 3, 4] x, bool c) => (float[2, 3, 4] y) {
        a = Elu<alpha = 2.0>(x)
        b = Elu<alpha = 3.0>(a)
        y = If(c) <then_branch = t () => (float[2, 3, 4] p) { p = Elu(b) },
                   else_branch = e () => (float[2, 3, 4] q) { q = Neg(a) }>
    }""")
    for condition in (True, False):
        check_model(model, {"x": X, "c": np.array(condition)})
    assert list(onnx_fx.load(model).output_names) == ["y"]


def test_unknown_attribute_is_refused(forget):
    forget("Elu")
    with pytest.raises(onnx_fx.UnsupportedError, match="Elu"):
        onnx_fx.load(node_model("Elu", [X], 18, beta=2.0)[0])


def test_installed_opsets_are_reviewed():
    """When this fails, read the changes of the new opset, and then raise `REVIEWED`."""
    for schema in onnx.defs.get_all_schemas():
        assert schema.since_version <= versions.REVIEWED[schema.domain]


class TestAnOpsetNewerThanTheReviewedOne:
    """The real changes of opset 13 and later stand in for future ones."""

    @pytest.fixture(autouse=True)
    def _reviewed_up_to_12(self, monkeypatch):
        monkeypatch.setitem(versions.REVIEWED, "", 12)

    def test_new_types_alone_change_nothing(self):
        check_node("Sin", [X], 22)

    def test_changed_operator_runs_by_its_body(self, monkeypatch):
        monkeypatch.setitem(versions.REVIEWED, "", 19)
        monkeypatch.setitem(registry.BUILT_IN, ("", "Gelu"), {1: torch.relu})  # an older meaning
        check_node("Gelu", [X], 20)

    @pytest.mark.parametrize(("name", "inputs"), [("Hardmax", [X]), ("Unsqueeze", [X, [0]])])
    def test_changed_operator_without_a_body_is_refused(self, name, inputs):
        model, _ = node_model(name, inputs, 13, constant=[1])
        with pytest.raises(onnx_fx.UnsupportedError, match=f"{name} .opset 13.*changed since"):
            onnx_fx.load(model)

    def test_supplied_definition_runs(self):
        onnx_fx.op("Hardmax")(lambda x: -x)
        model, feeds = node_model("Hardmax", [X], 13)
        assert_same(run_module(onnx_fx.load(model), feeds), [-X])
