"""While it compiles, a model may hold a sequence as one tensor. Nobody else may see that."""

import numpy as np
import pytest
import torch
from torch import Tensor

import onnx_fx
from tests.support.cases import assert_same
from tests.support.loop_models import floats
from tests.support.models import parse, run_module, run_onnxruntime

_APPEND = """
    count = Shape<end = 1>(x)  none = SequenceEmpty()
    rows = Loop(count, , none) <body = step (int64 t, bool on, seq(float[2]) before)
        => (bool go, seq(float[2]) after) {
      go = Identity(on)  xt = Gather(x, t)  after = SequenceInsert(before, xt)
    }>"""
SOURCES = {"split": "rows = SplitToSequence<keepdims = 0>(x)", "loop": _APPEND}


def _compiled(model, **options):
    torch.compiler.reset()
    return torch.compile(onnx_fx.load(model), backend="eager", dynamic=True, **options)


@pytest.mark.parametrize("source", SOURCES)
def test_an_optional_sequence_is_returned_as_a_list(source):
    model = parse(f"""
        g (float[T, 2] x, bool wanted) => (optional(seq(float[2])) y) {{
          {SOURCES[source]}
          y = If(wanted) <
            then_branch = a () => (optional(seq(float[2])) some) {{ some = Optional(rows) }},
            else_branch = b () => (optional(seq(float[2])) other) {{
              fewer = SequenceErase(rows)  other = Optional(fewer)
            }}>
        }}""")
    compiled = _compiled(model)
    for wanted in (True, False):
        inputs = [floats(3, 2), np.array(wanted)]
        assert_same(run_module(compiled, inputs), run_onnxruntime(model, inputs))


@pytest.mark.parametrize("source", SOURCES)
def test_a_supplied_operator_gets_a_list(source):
    @onnx_fx.op("Twice", domain="local")
    def twice(rows: list[Tensor]) -> Tensor:
        return torch.stack(rows + rows)

    model = parse(
        f"g (float[T, 2] x) => (float[M, 2] y) {{ {SOURCES[source]} y = local.Twice(rows) }}"
    )
    x = floats(3, 2)
    assert_same(run_module(_compiled(model), [x]), [np.concatenate([x, x])])


@pytest.mark.parametrize("edit", ["SequenceErase(rows, at)", "SequenceInsert(rows, x, at)"])
def test_a_list_is_changed_at_a_position_that_is_a_size(edit):
    model = parse(f"""
        g (float[T, 2] x) => (seq(float[T, 2]) y) <int64 three = {{3}}> {{
          minus = Neg(x)  square = Mul(x, x)  rows = SequenceConstruct(minus, square, x)
          count = Size(x)  at = Mod(count, three)  y = {edit}
        }}""")
    compiled = _compiled(model, fullgraph=True)
    for inputs in ([floats(3, 2)], [floats(4, 2)]):
        assert_same(run_module(compiled, inputs), run_onnxruntime(model, inputs))


def test_a_list_is_read_at_a_position_that_is_data_in_one_graph():
    model = parse("""
        g (float[T, 2] x, int64 at) => (float[T, 2] y) {
          minus = Neg(x)  rows = SequenceConstruct(minus, x)  y = SequenceAt(rows, at)
        }""")
    compiled = _compiled(model, fullgraph=True)
    for at in (0, 1, -2):
        inputs = [floats(3, 2), np.array(at)]
        assert_same(run_module(compiled, inputs), run_onnxruntime(model, inputs))
