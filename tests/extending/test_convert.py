"""`onnx_fx.convert`, as far as it needs no onnx2torch."""

import inspect
import subprocess
import sys

import pytest
import torch

import onnx_fx
from tests.support.models import parse

A, B = torch.tensor([5.0, 7.0]), torch.tensor([1.0, 2.0])


def difference(first, second, between="d"):
    model = parse("g (float[2] p, float[2] q) => (float[2] y) { d = Sub(p, q)\n y = Relu(d) }")
    sub, relu = model.graph.node
    sub.input[:] = model.graph.input[0].name, model.graph.input[1].name = first, second
    sub.output[0] = relu.input[0] = between
    return model


def parameters(module):
    return list(inspect.signature(module.forward).parameters)


@pytest.mark.parametrize("names", [("a:0", "b"), ("input_2", "input_1"), ("a", "b", "input_2")])
def test_inputs_are_numbered_by_default(names):
    module = onnx_fx.convert(difference(*names))
    assert parameters(module) == ["input_1", "input_2"]
    assert module(input_2=B, input_1=A).tolist() == [4, 5]


@pytest.mark.parametrize("names", [("A", "a"), ("input", "input_1"), ("Mask", "x", "mask")])
def test_input_names_can_be_kept(names):
    module = onnx_fx.convert(difference(*names), save_input_names=True)
    assert parameters(module) == list(names[:2])
    assert module(**dict(zip(names, (A, B)))).tolist() == [4, 5]


@pytest.mark.parametrize("name", ["torch", "self", "lambda"])
def test_a_name_that_the_code_cannot_have_is_still_a_keyword(name):
    module = onnx_fx.convert(difference(name, "b"), save_input_names=True)
    assert module(**{name: A, "b": B}).tolist() == [4, 5]


def test_a_name_to_keep_must_be_an_identifier():
    with pytest.raises(ValueError, match="a:0"):
        onnx_fx.convert(difference("a:0", "b"), save_input_names=True)


def test_a_hook_finds_a_value_by_its_onnx_name():
    module, seen = onnx_fx.convert(difference("a", "b"), attach_onnx_mapping=True), {}
    for child in module.children():
        if mapping := getattr(child, "onnx_mapping", None):
            child.register_forward_hook(lambda _, x, y, key=mapping: seen.update({key: y.tolist()}))
    module(B, A)
    assert seen == {(("a", "b"), ("d",)): [-4, -5], (("d",), ("y",)): [0, 0]}


def test_importing_leaves_onnx2torch_alone():
    code = "import sys, onnx_fx; sys.exit('onnx2torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
