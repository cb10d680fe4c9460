"""Against the real onnx2torch: its converters as a fallback, and its results as a peer's."""

import inspect

import pytest
import torch
from torch import nn

import onnx_fx
from tests.support.cases import CASES, assert_same, data_sets, model_path, to_torch
from tests.support.models import parse

try:
    import onnx2torch
    from onnx2torch.node_converters import registry
    from onnx2torch.utils.common import (
        OnnxMapping,
        OperationConverterResult,
        onnx_mapping_from_node,
    )
except (ImportError, RuntimeError) as error:  # torchvision raises the latter beside another torch
    pytest.skip(f"onnx2torch does not import: {error}", allow_module_level=True)

pytestmark = pytest.mark.every_torch

X = torch.tensor([1.0, 2.0])
TOP = """g (float[2] x) => (float[2] y) <float[2] w = {3, 4}> {
    [scale] s = local.Scale<shift = 1.0>(x, w)
    y = Relu(s)
}"""
IN_BODY = """g (float[2] x) => (float[2] y) <float[2] w = {3, 4}, int64 n = {2}> {
    y = Loop(n, "", x) <body = b (int64 i, bool c, float[2] s) => (bool go, float[2] t) {
        go = Identity(c)
        [scale] t = local.Scale<shift = 1.0>(s, w)
    }>
}"""


class Scale(nn.Module):
    def __init__(self, weight, shift):
        super().__init__()
        self.weight, self.shift = nn.Parameter(weight), shift

    def forward(self, x):
        return x * self.weight + self.shift


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setattr(registry, "_CONVERTER_REGISTRY", dict(registry._CONVERTER_REGISTRY))

    @registry.add_converter("Scale", 1, "local")
    def _(node, graph):
        weight = graph.initializers[node.input_values[1]].to_torch()
        mapping = OnnxMapping(node.input_values[:1], node.output_values)
        return OperationConverterResult(Scale(weight, node.attributes["shift"]), mapping)


@pytest.mark.parametrize("convert", [onnx_fx.load, onnx_fx.convert, onnx2torch.convert])
def test_a_registered_converter_serves(convert):
    assert convert(parse(TOP))(X).tolist() == [4, 9]


def test_in_a_body_the_root_owns_the_module():
    module = onnx_fx.load(parse(IN_BODY))
    assert list(module.state_dict()) == ["scale.weight"]
    assert torch.compile(module, backend="eager")(X).tolist() == [13, 37]
    module(X).sum().backward()
    assert module.scale.weight.grad.tolist() == [7, 17]


def test_its_weights_cannot_be_saved_in_the_original_graph(tmp_path):
    with pytest.raises(onnx_fx.UnsupportedError, match="'scale'"):
        onnx_fx.save(onnx_fx.load(parse(TOP)), tmp_path / "model.onnx")


def test_a_converter_sees_declared_and_inferred_shapes():
    seen = []

    @registry.add_converter("Look", 1, "local")
    def _(node, graph):
        for name in (*node.input_values, *node.output_values):
            dims = graph.value_info[name].type.tensor_type.shape.dim
            seen.append([axis.dim_param or axis.dim_value for axis in dims])
        return OperationConverterResult(nn.Identity(), onnx_mapping_from_node(node))

    onnx_fx.load(
        parse("""g (float[N, 3] x, bool c) => (float[N, 6] y) <float[N, 3] a, float[1, 6] b> {
            a = local.Look(x)
            wide = Concat<axis = 1>(a, x)
            b = local.Look(wide)
            y = If(c) <
                then_branch = t () => (float[N, 6] u) { n = Neg(b)  u = local.Look(n) },
                else_branch = e () => (float[N, 6] v) { v = Abs(b) }>
        }""")
    )
    assert seen == [["N", 3], ["N", 3], [0, 6], [1, 6], [1, 6], ["N", 6]]


def test_a_supplied_operator_comes_first():
    onnx_fx.op("Scale", "local")(lambda x, w, shift: x - shift)
    assert onnx_fx.load(parse(TOP))(X).tolist() == [0, 1]


def test_an_operator_that_neither_has_is_reported():
    with pytest.raises(onnx_fx.UnsupportedError, match="an operator .*\n.*local::Other"):
        onnx_fx.load(parse(TOP.replace("Relu", "local.Other")))


def test_the_arguments_are_the_same():
    ours, theirs = (inspect.signature(m.convert).parameters.values() for m in (onnx_fx, onnx2torch))
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs]


@pytest.mark.parametrize("save_input_names", [False, True])
def test_the_arguments_mean_the_same(save_input_names):
    model = parse(
        """g (float[1, 2] Pixels, float[1, 2] input) => (float[1, 2] y)
        <float[2, 2] w = {1, 2, 3, 4}, float[2] b = {5, 6}> {
            h = Gemm<transB = 1>(Pixels, w, b)
            r = Relu(h)
            y = Add(r, input)
        }""",
        13,
    )
    ours, theirs = (m.convert(model, save_input_names, True) for m in (onnx_fx, onnx2torch))

    def described(module):
        mappings = {getattr(child, "onnx_mapping", None) for child in module.modules()}
        return list(inspect.signature(module.forward).parameters), mappings

    assert described(ours) == described(theirs)
    feeds = dict(zip(described(theirs)[0], (X[None], -X[None])))
    assert_same(ours(**feeds), theirs(**feeds))


PEER_CASES = ("softmax_opset11", "reshape_zero_copies")


@pytest.mark.parametrize("case", [case for case in CASES if any(w in case for w in PEER_CASES)])
def test_the_results_are_the_same(case, tmp_path):
    path = tmp_path / "model.onnx"  # onnx2torch writes beside the file
    path.write_bytes(model_path(case).read_bytes())
    ours, theirs = onnx_fx.convert(path), onnx2torch.convert(path).eval()
    for inputs, _ in data_sets(case):
        assert_same(ours(*to_torch(inputs)), theirs(*to_torch(inputs)))
