"""CDist, MurmurHash3, Inverse, CropAndResize, and the operators of optimised Stable Diffusion."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import onnx_fx
from tests.support.arrays import Draw
from tests.support.cases import assert_same, to_torch
from tests.support.models import check_model, node_model, run_module
from tests.support.modes import check_in_modes

draw = Draw()
floats = draw.floats


def node(name, inputs, **options):
    return node_model(name, inputs, 1, domain="com.microsoft", **options)


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean"])
def test_cdist(metric):
    check_in_modes(*node("CDist", [floats(3, 5), floats(4, 5)], metric=metric))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_cdist_of_close_rows_far_from_the_origin(dtype):
    far = 1e3 if dtype == np.float32 else 1e9
    rows = to_torch(floats(4, 5).astype(dtype) + dtype(far)).requires_grad_()
    distances = onnx_fx.load(node("CDist", [rows.detach().numpy()] * 2, metric="euclidean")[0])
    result = distances(rows, rows)
    assert_same(result.detach(), (rows[:, None] - rows).norm(dim=2).detach())
    assert torch.autograd.grad(result.sum(), rows)[0].isfinite().all()


def test_inverse():
    check_in_modes(*node("Inverse", [floats(2, 3, 3) + 3 * np.eye(3, dtype=np.float32)]))
    model, feeds = node("Inverse", [np.zeros((2, 2), np.float32)])
    assert not run_module(onnx_fx.load(model), feeds)[0].isfinite().any()


TEXTS = np.array([["", "a", "ab", "abc"], ["abcd", "été", "日本語のテキスト", "ba"]], object)
KEYS = [np.array([[3, -1, 0]]).astype(t) for t in ("i4", "u4", "i8", "u8", "f4", "f8")]


@pytest.mark.parametrize("options", [{}, {"positive": 0, "seed": -5}])
@pytest.mark.parametrize("keys", [TEXTS, *KEYS], ids=lambda keys: keys.dtype.name)
def test_murmur_hash3(keys, options):
    check_model(*node("MurmurHash3", [keys], **options))


def test_murmur_hash3_of_numbers_is_one_graph():
    check_in_modes(*node("MurmurHash3", [KEYS[2]]), modes=["compiled"])


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("size", [(1, 1), (3, 4), (7, 14)])
def test_crop_and_resize(mode, size):
    boxes = np.vstack([draw.rng.uniform(-0.2, 1.2, (20, 4)), [[0, 0, 1, 1], [0.3, 0.1, 1, 1]]])
    images = draw.rng.integers(0, 2, len(boxes), np.int32)
    inputs = [floats(2, 3, 6, 8), boxes.astype(np.float32), images, np.int32(size)]
    options = {"mode": mode, "extrapolation_value": 9.0, "constant": [3]}
    modes = ["eager", "scripted", "compiled"] if size == (3, 4) else ["eager"]
    check_in_modes(*node("CropAndResize", inputs, **options), modes=modes)


# onnxruntime has no CPU kernels for the rest, so torch's layers say what they compute.


def check(name, inputs, expected, **options):
    model, feeds = node(name, inputs, outputs=len(expected), **options)
    check_in_modes(model, feeds, oracle=lambda *_: expected)


def group_norm(images, gamma, beta):
    return functional.group_norm(to_torch(images), 2, to_torch(gamma), to_torch(beta), 1e-3)


@pytest.mark.parametrize(("activation", "channels_last"), [(0, 1), (1, 0)])
def test_group_norm(activation, channels_last):
    x, gamma, beta = floats(2, 4, 3, 5), floats(4), floats(4)
    y = group_norm(x, gamma, beta)
    y = functional.silu(y) if activation else y
    if channels_last:
        x, y = np.moveaxis(x, 1, 3).copy(), y.movedim(1, 3)
    options = {"activation": activation, "channels_last": channels_last, "epsilon": 1e-3}
    check("GroupNorm", [x, gamma, beta], [y], groups=2, **options)


@pytest.mark.parametrize("shape", [(2, 3, 5, 4), (2, 1, 1, 4), (2, 4)])
def test_skip_group_norm(shape):
    x, gamma, beta, skip, bias = floats(2, 3, 5, 4), floats(4), floats(4), floats(*shape), floats(4)
    total = x + (skip[:, None, None] if skip.ndim == 2 else skip) + bias
    y = functional.silu(group_norm(np.moveaxis(total, 3, 1), gamma, beta)).movedim(1, 3)
    options = {"groups": 2, "activation": 1, "epsilon": 1e-3}
    check("SkipGroupNorm", [x, gamma, beta, skip, bias], [y, total], **options)


def test_skip_group_norm_of_a_float16_sum_that_overflows():
    x, ones = draw.rng.uniform(4e4, 6e4, (1, 3, 5, 4)).astype(np.float16), np.ones(4, np.float32)
    y = group_norm(np.moveaxis(2 * x.astype(np.float32), 3, 1), ones, ones).movedim(1, 3)
    model, feeds = node("SkipGroupNorm", [x, ones, ones, x], groups=2, activation=0)
    assert_same(run_module(onnx_fx.load(model), feeds), [y.half()], 1e-2, 1e-2)


def test_nhwc_conv():
    x, w, b = floats(2, 4, 6, 7), floats(6, 2, 3, 2), floats(6)
    y = functional.conv2d(*to_torch([x, w, b]), (2, 1), (1, 0), groups=2).movedim(1, 3)
    inputs = [np.moveaxis(x, 1, 3).copy(), np.moveaxis(w, 1, 3).copy(), b]
    options = {"group": 2, "kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 0]}
    check("NhwcConv", inputs, [y], constant=[1, 2], **options)


def test_bias_split_gelu_and_bias_add():
    x, bias, skip = floats(2, 3, 8), floats(8), floats(2, 3, 8)
    total = to_torch(x + bias)
    check("BiasSplitGelu", [x, bias], [total[..., :4] * functional.gelu(total[..., 4:])])
    check("BiasAdd", [x, bias, skip], [x + bias + skip])
