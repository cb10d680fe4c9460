"""Rows that never meet are found, and shares of them give what the whole gives."""

import numpy as np
import pytest
import torch

import onnx_fx
from onnx_fx.engine.language import indices
from onnx_fx.engine.targets import cuda
from tests.cuda.emulator import emulating
from tests.support.cases import assert_same
from tests.support.loop_models import floats, integers
from tests.support.loops import as_written, in_one_kernel
from tests.support.models import parse, run_module

_SCAN = """
    g (float[T, B, 4] x, float[B, 4] h0, float[4, 4] w, int64[B] picks)
        => (float[T, B, 4] y, {also})
    <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[2] flat = {{-1, 4}}> {{
      {before}
      h, y = Scan(h0, given, x) <num_scan_inputs = 2,
          body = step (float[B, 4] a, float[B, 4] r, float[B, 4] s)
          => (float[B, 4] b, float[B, 4] row) {{
        p = MatMul(a, w)  {mixing}  q = Add(m, r)  b = Tanh(q)  row = Add(b, s)
      }}>
      {after}
    }}"""
_PLAIN = {"before": "given = Identity(x)", "mixing": "m = Identity(p)", "after": ""}
_PLAIN |= {"also": "float[B, 4] h"}

# What differs from the plain model, and whether its rows then stay apart.
_MODELS = {
    "plain": ({}, True),
    "rows merged with steps": (
        {"before": "f = Reshape(x, flat) k = MatMul(f, w) n = Shape(x) given = Reshape(k, n)"},
        True,
    ),
    "inputs read across rows": ({"before": "given = Gather<axis = 1>(x, picks)"}, True),
    "a result without rows": ({"also": "float[4, 4] v", "after": "v = Neg(w)"}, True),
    "a mean over rows": ({"mixing": "u = ReduceMean(p, zero) m = Sub(p, u)"}, False),
    "state read across rows": ({"mixing": "m = Gather(p, picks)"}, False),
    "rows summed at the end": ({"also": "float[1, 4] v", "after": "v = ReduceSum(h, zero)"}, False),
}


@pytest.mark.parametrize("name", _MODELS)
def test_shares_give_what_the_whole_gives(name, monkeypatch):
    changes, are_apart = _MODELS[name]
    model, found, find_rows = parse(_SCAN.format(**_PLAIN | changes)), [], cuda.find_rows

    def watched(program):
        rows = find_rows(program)
        found.append(rows and indices.typical(rows.size))
        return rows

    monkeypatch.setattr(cuda, "find_rows", watched)
    eager = as_written(onnx_fx.load(model))
    with emulating(sanitiser=None):
        run = in_one_kernel(onnx_fx.load(model))
        # Shares of three rows, and then more shares of one row than there are blocks.
        for batch in (6, 11):
            inputs = [floats(5, batch, 4), floats(batch, 4), floats(4, 4), integers(batch, batch)]
            assert_same(run_module(run, inputs), run_module(eager, inputs))
    assert found == ([6, 11] if are_apart else [None, None])


def test_each_row_draws_on_its_own_position():
    model = parse("""
        g (float[T] clock, float[6] h0) => (float[6] h)
        <float zero = {0}, float one = {1}, float six = {6}> {
          h = Scan(h0, clock) <num_scan_inputs = 1,
              body = step (float[6] a, float t) => (float[6] b) {
            end = Add(t, six)  i = Range(zero, six, one)  p = Mul(a, i)  b = Add(p, end)
          }>
        }""")
    with emulating() as device:
        actual = run_module(
            in_one_kernel(onnx_fx.load(model)), [np.float32([0, 0]), np.ones(6, "f")]
        )
    assert_same(actual, [(torch.arange(6.0) + 6) * torch.arange(6.0) + 6])
    assert device.blocks == [2]
