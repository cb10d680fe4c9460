"""Quantised models on the integer kernels."""

import json
import random

import numpy as np
import pytest
import torch

import onnx_fx
from onnx_fx.library import integer, library
from tests.support.cases import assert_same
from tests.support.loop_models import floats, integers
from tests.support.models import run_module, with_weights
from tests.support.products import kernels_run

pytestmark = pytest.mark.skipif(not library.lanes(), reason="this CPU has no kernels")


def _levels(rng, *shape):
    dtype = rng.choice([torch.int8, torch.uint8])
    return torch.randint(0, 256, shape, dtype=torch.uint8).view(dtype)


def test_products_of_levels_are_exact():
    rng = random.Random(0)
    for _ in range(60):
        rows, columns = rng.choice([1, 2, 7, 13, 40]), rng.choice([1, 7, 16, 33, 150])
        depth = rng.choice([1, 2, 3, 15, 16, 33, 1101])
        a, b = _levels(rng, 2, rows, depth), _levels(rng, depth, columns)
        a_zero, b_zero = a[0, 0, 0], rng.choice([b[0], b[0, 0], None])
        expected = (a.int() - a_zero) @ (b.int() - (0 if b_zero is None else b_zero))
        assert integer.takes(a, b, a_zero, b_zero)
        assert torch.equal(integer.level_matmul(a, b, a_zero, b_zero), expected)


def test_a_nan_is_not_lost_in_dynamic_quantisation():
    x, levels = torch.ones(3, 9), torch.ones(9, 4, dtype=torch.int8)
    x[1, 8] = torch.nan
    assert integer.dynamic_linear(json.dumps([]), [x, levels, levels[0], x[0, 0]]).isnan().all()


def _check(recorder, model, x, **tolerance):
    """Compare with eager mode, which other tests hold to onnxruntime. Return the kernels run."""
    module = onnx_fx.load(model)
    expected = run_module(module, [x])
    with kernels_run() as names:
        actual = run_module(torch.compile(module, backend=recorder, fullgraph=True), [x])
    assert_same(actual, expected, **tolerance)
    return names


@pytest.mark.parametrize(("depth", "channels"), [(33, ()), (64, (20,))])
def test_dynamic_quantisation(recorder, depth, channels):
    model = with_weights(
        f"""g (float[2, n, {depth}] x) => (y) {{
            a, s, z = DynamicQuantizeLinear(x)  b = MatMulInteger(a, w, z, zero)
            c = Cast<to=1>(b)  t = Mul(s, scale)  d = Mul(c, t)  e = Add(bias, d)  y = Relu(e)
        }}""",
        w=integers(128, depth, 20, low=-128, dtype=np.int8),
        zero=np.full(channels, -3, np.int8),
        scale=np.linspace(0.01, 0.02, 20, dtype=np.float32) if channels else np.float32(0.01),
        bias=floats(20),
    )
    assert _check(recorder, model, floats(2, 9, depth)) == ["bytes"]
