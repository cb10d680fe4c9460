"""Quantised models under torch.compile."""

import numpy as np
import pytest
import torch

import onnx_fx
from tests.support import real_models
from tests.support.arrays import Draw
from tests.support.cases import assert_same, data_sets, model_path, to_torch
from tests.support.models import parse, run_module, run_onnxruntime, run_reference

pytestmark = pytest.mark.slow


def test_integer_products_stay_exact():
    model = parse("""
        products (uint8[N, 40, H, W] x, int8[3, 40, 3, 3] wide, int8[40, 1, 3, 3] narrow, uint8 z)
        => (int32[N, 3, H, W] dense, int32[N, 40, ?, ?] depthwise) {
            dense = ConvInteger<pads = [1, 1, 1, 1]>(x, wide, z)
            depthwise = ConvInteger<group = 40>(x, narrow, z)
        }""")
    draw = Draw()
    feeds = {"x": draw.levels(np.uint8, 2, 40, 5, 6), "wide": draw.levels(np.int8, 3, 40, 3, 3)}
    feeds |= {"narrow": draw.levels(np.int8, 40, 1, 3, 3), "z": np.array(7, np.uint8)}
    run = torch.compile(onnx_fx.load(model), fullgraph=True)
    assert_same(run_module(run, feeds), run_reference(model, feeds))


def test_straight_through_gradients():
    case = "reported/conv_between_quantize_pairs"
    module, ((x,), expected) = onnx_fx.load(model_path(case)), to_torch(data_sets(case)[0])
    y = torch.compile(module, fullgraph=True)(x.requires_grad_())
    assert_same([y], expected)
    assert_same(*(torch.autograd.grad(result.sum(), x) for result in (y, module(x))))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_minilm_int8(dtype):
    path, feeds = real_models.path("minilm_int8"), real_models.feeds("minilm_int8", 1)
    run = torch.compile(onnx_fx.load(path).to(dtype), fullgraph=True, backend="aot_eager")
    (actual,), (expected,) = run_module(run, feeds), run_onnxruntime(path, feeds)
    assert np.corrcoef(actual.flatten(), expected.flatten())[0, 1] > (
        0.99 if dtype.itemsize == 4 else 0.98
    )
