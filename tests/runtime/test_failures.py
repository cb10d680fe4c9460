"""A failure while running names the ONNX node."""

import pickle

import pytest
import torch

import onnx_fx
from tests.support.models import parse

NESTED = """g(int64 n, bool c, float[2] x, float[?] z) => (y) {
    [decode] y = Loop(n, "", x) <body = body(int64 i, bool go, float[2] s) => (go, t) {
        [choose] t = If(c) <
            then_branch = a() => (r) { u = Neg(s)  [sum] v = Add(u, z)  r = Relu(v) },
            else_branch = b() => (o) { o = local.Check(s) }> }> }"""


class Refusal(Exception):
    pass


@pytest.fixture
def nested():
    @onnx_fx.op("Check", domain="local")
    def check(x):
        raise Refusal("no")

    return onnx_fx.load(parse(NESTED))


def test_the_path_through_bodies(nested):
    with pytest.raises(RuntimeError) as caught:
        nested(torch.tensor(2), torch.tensor(True), torch.ones(2), torch.ones(3))
    error, place = caught.value, "Loop 'decode' > body > If 'choose' > then_branch > Add 'sum'"
    assert isinstance(error, onnx_fx.Error)
    assert type(error.__cause__) is RuntimeError
    assert str(error) == f"{place}: {error.__cause__}"
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_other_exceptions_keep_their_type(nested):
    with pytest.raises(Refusal) as caught:
        nested(torch.tensor(2), torch.tensor(False), torch.ones(2), torch.ones(2))
    assert caught.value.__notes__[0].endswith("else_branch > Check 'o'")


def test_an_index_error_is_still_one():
    text = "g(seq(float) s, int64 i) => (y) { [pick] t = SequenceAt(s, i)  y = Neg(t) }"
    with pytest.raises(IndexError, match="^SequenceAt 'pick': "):
        onnx_fx.load(parse(text))([torch.ones(2)], torch.tensor(5))


def test_a_failure_in_a_layer():
    text = """g(float[1, 2] x) => (y) <float[2, 2] w = {1, 2, 3, 4}> {
        t = Relu(x)  [project] y = MatMul(t, w) }"""
    with pytest.raises(RuntimeError, match="^MatMul 'project': "):
        onnx_fx.load(parse(text))(torch.ones(1, 3))


def test_a_failure_in_the_models_hook_has_no_node(nested):
    nested.register_forward_pre_hook(lambda *_: int("hook"))
    with pytest.raises(ValueError, match="^invalid literal"):
        nested(torch.tensor(0), torch.tensor(True), torch.ones(2), torch.ones(2))
