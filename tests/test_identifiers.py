import keyword

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import onnx_fx
from onnx_fx.common.identifiers import Identifiers
from tests.support.models import parse


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.text() | st.text("aA_1./", max_size=4)))
@example(["class", "self", "torch", "len", "a_1", "a", "A", "\ufb01", "fi", "taken"])
def test_any_names_become_distinct_plain_identifiers(names):
    identifiers = Identifiers(["taken"])
    given = [identifiers.new(name) for name in names]
    assert len(set(given)) == len(names)
    assert not {"self", "torch", "len", "taken", *keyword.kwlist} & set(given)
    assert all(n.isascii() and n.isidentifier() and n == n.lower().lstrip("_") for n in given)


@pytest.mark.parametrize(
    "names",
    [
        ["a_01", "a_1", "a_001", "a", "a_2", "a_0"],
        ["input", "input_1", "input.1", "input_1_1", "1", "v_1"],
        ["nonetype", "NoneType", "torch_tensor", "getitem", "output", "step", "neg", "root"],
    ],
)
def test_names_that_fx_would_renumber_stay_apart(names):
    inputs = ", ".join(f'float "{name}"' for name in names)
    outputs = ", ".join(f"y{i}" for i in range(len(names)))
    nodes = " ".join(f'y{i} = Neg("{name}")' for i, name in enumerate(names))
    module = onnx_fx.load(parse(f"g({inputs}) => ({outputs}) {{ {nodes} }}"))
    values = torch.arange(float(len(names)))
    assert torch.stack(module(*values)).tolist() == (-values).tolist()
