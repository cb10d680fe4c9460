"""Operators that a user supplies, and the error that lists what is missing."""

import numpy as np
import pytest
import torch
from torch import Tensor

import onnx_fx
from tests.support.ml import strings
from tests.support.models import parse

X = torch.tensor([1.0, 2.0])
NESTED = """g (float[2] x, bool flag) => (float[2] y) {
    n = Constant<value = int64 {3}>()
    [repeat] y = Loop(n, "", x) <body = b (int64 i, bool c, float[2] s) => (bool go, float[2] t) {
        go = Identity(c)
        [choose] t = If(flag) <
            then_branch = yes () => (float[2] a) { [warp] a = local.Warp<gain = 2.0>(s) },
            else_branch = no () => (float[2] b) { b = Neg(s) }>
    }>
}"""


def warp(x: Tensor, gain: float = 1.0) -> Tensor:
    return x * gain + 1


@pytest.mark.parametrize("compiled", [False, True])
def test_in_bodies(compiled):
    onnx_fx.op("Warp", domain="local")(warp)
    module = onnx_fx.load(parse(NESTED))
    run = torch.compile(module, backend="eager") if compiled else module
    assert run(X, torch.tensor(True)).tolist() == [15, 23]
    assert run(X, torch.tensor(False)).tolist() == [-1, -2]


def test_a_replacement_serves_later_loads_from_its_version_on():
    text = "g (float[2] x) => (float[2] y) { y = Relu(x) }"
    before = onnx_fx.load(parse(text, 14))
    onnx_fx.op("Relu", since=14)(warp)
    assert onnx_fx.load(parse(text, 18))(X).tolist() == [2, 3]
    assert onnx_fx.load(parse(text, 13))(X).tolist() == before(X).tolist() == [1, 2]


# Each is a node that would otherwise be folded, become size arithmetic, a layer or a direct call.
SHORTCUTS = {
    "Identity": "y = Identity(x)",
    "Add": "y = Add(two, two)",
    "Mul": "y = Mul(x, x)",
    "Shape": "y = Shape(x)",
    "Gather": "s = Shape(x)\n y = Gather(s, zero)",
    "Cast": "s = Shape(x)\n y = Cast<to = 1>(s)",
    "MatMul": "y = MatMul(x, w)",
    "Gemm": "y = Gemm(x, w)",
    "Dropout": "y = Dropout(x)",
    "SequenceAt": "s = SplitToSequence(x)\n y = SequenceAt(s, zero)",
    "SplitToSequence": "s = SplitToSequence(x)\n y = SequenceAt(s, zero)",
    "LayerNormalization": "y = LayerNormalization(x, v)",
    "Less": """y = Loop("", yes, x) <body = b (int64 i, bool c, float[2, 2] s)
        => (bool go, float[2, 2] t) { go = Less(i, two)\n t = Neg(s) }>""",
    "SequenceInsert": """e = SequenceEmpty()
        y = Loop(two, "", e) <body = b (int64 i, bool c, seq(float[2, 2]) s)
        => (bool go, seq(float[2, 2]) t) { go = Identity(c)\n t = SequenceInsert(s, x) }>""",
}


class Reached(Exception):
    pass


@pytest.mark.parametrize("op_type", SHORTCUTS)
def test_no_shortcut_bypasses_a_replacement(op_type):
    @onnx_fx.op(op_type)
    def replacement(*inputs, **attributes):
        raise Reached

    constants = """int64 two = {2}, int64 zero = {0}, bool yes = {1},
        float[2, 2] w = {1, 2, 3, 4}, float[2] v = {3, 4}"""
    module = onnx_fx.load(
        parse(f"g (float[2, 2] x) => (y) <{constants}> {{ {SHORTCUTS[op_type]} }}")
    )
    with pytest.raises(Exception) as caught:
        module(torch.ones(2, 2))
    assert Reached in (caught.type, type(caught.value.__cause__))


def test_strings_arrive_as_arrays():
    @onnx_fx.op("Shout", domain="local")
    def shout(x: np.ndarray) -> np.ndarray:
        return np.char.upper(x.astype(str))

    model = parse("""g (string[2] x) => (string[4] y) {
        loud = local.Shout(x)
        y = Concat<axis = 0>(loud, x)
    }""")
    run = torch.compile(onnx_fx.load(model), backend="eager")
    assert run(strings(["a", "b"])).tolist() == ["A", "B", "a", "b"]


def test_one_error_lists_all_that_is_missing():
    text = NESTED.replace("b = Neg(s)", "p = local.Bend(s)\n b = local.Bend(p)").replace(
        "go = Identity(c)", 'go = Identity(c)\n r = ai.onnx.ml.Normalizer<norm = "L3">(s)'
    )
    with pytest.raises(onnx_fx.UnsupportedError) as caught:
        onnx_fx.load(parse(text.replace("2.0>(s)", "2.0>(r)")))
    heading, *lines = str(caught.value).splitlines()
    assert "3 operators" in heading
    normalizer, warp_line, bend = (
        next(line for line in lines if name in line) for name in ("Normalizer", "Warp", "Bend")
    )
    assert "norm='L3' is not one of MAX, L1, L2" in normalizer
    assert "Loop 'repeat' > body > If 'choose' > then_branch > Warp 'warp'" in warp_line
    assert "@onnx_fx.op('Warp', domain='local')" in warp_line
    assert "2 nodes" in bend


def test_an_attribute_that_the_function_lacks_is_reported():
    @onnx_fx.op("Warp", domain="local")
    def plain(x: Tensor) -> Tensor:
        return x

    with pytest.raises(onnx_fx.UnsupportedError, match="'gain' is not known"):
        onnx_fx.load(parse(NESTED))
