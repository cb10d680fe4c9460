import numpy as np
import pytest
import torch

import onnx_fx
from tests.neural.support import draw, ints, normal, pick, versions
from tests.support.cases import assert_same
from tests.support.models import check_node, node_model, run_module, run_reference

OPSETS = (1, 11, 22)


def _window(rng):
    rank = pick(rng, 1, 1, 2, 2, 2, 3, 3, 4)
    attributes = {
        "auto_pad": pick(rng, "NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"),
        "strides": draw(rng, 1, 3, rank),
        "dilations": draw(rng, 1, 2, rank),
        "group": pick(rng, 1, 1, 2, 3),
    }
    if attributes["auto_pad"] == "NOTSET":
        attributes["pads"] = pick(rng, draw(rng, 0, 2, rank) * 2, draw(rng, 0, 2, 2 * rank))
    kernel = draw(rng, 1, 3, rank)
    if rng.random() < 0.5:
        attributes["kernel_shape"] = kernel
    return kernel, draw(rng, 5, 7, rank), attributes


@pytest.mark.parametrize("seed", range(60))
def test_conv(seed):
    rng = np.random.default_rng(seed)
    kernel, sizes, attributes = _window(rng)
    group = attributes["group"]
    bias = pick(rng, None, normal(3 * group))
    inputs = [normal(2, 2 * group, *sizes), normal(3 * group, 2, *kernel), bias]
    if "SAME" in attributes["auto_pad"] and max(attributes["dilations"]) > 1:
        attributes["oracle"] = run_reference  # onnxruntime refuses
    check_node("Conv", inputs, pick(rng, *OPSETS), constant=pick(rng, (), (1, 2)), **attributes)


@pytest.mark.parametrize("seed", range(80))
def test_conv_transpose(seed):
    rng = np.random.default_rng(seed)
    kernel, sizes, attributes = _window(rng)
    group, strides = attributes["group"], attributes["strides"]
    if rng.random() < 0.5:
        attributes["output_padding"] = [int(rng.integers(stride)) for stride in strides]
    if attributes["auto_pad"] != "VALID" and rng.random() < 0.3:
        attributes.pop("pads", None)
        attributes["output_shape"] = [
            (size - 1) * stride + (width - 1) * dilation + 1 - int(rng.integers(4))
            for size, stride, width, dilation in zip(
                sizes, strides, kernel, attributes["dilations"]
            )
        ]
    bias = pick(rng, None, normal(3 * group))
    inputs = [normal(2, 2 * group, *sizes), normal(2 * group, 3, *kernel), bias]
    constant = pick(rng, (), (1, 2))
    check_node("ConvTranspose", inputs, pick(rng, *OPSETS), constant=constant, **attributes)


@pytest.mark.parametrize("seed", range(12))
def test_col2im(seed):
    rng = np.random.default_rng(seed)
    rank = 1 + seed % 3
    image, block = np.array(draw(rng, 5, 7, rank)), np.array(draw(rng, 1, 3, rank))
    strides, dilations, pads = (
        draw(rng, 1, 2, rank),
        draw(rng, 1, 2, rank),
        draw(rng, 0, 2, 2 * rank),
    )
    positions = (image + pads[:rank] + pads[rank:] - (block - 1) * dilations - 1) // strides + 1
    inputs = [normal(2, 2 * block.prod(), positions.prod()), ints(*image), ints(*block)]
    attributes = {"strides": strides, "dilations": dilations, "pads": pads}
    check_node("Col2Im", inputs, 18, oracle=run_reference, **attributes)


@pytest.mark.parametrize(("op_type", "opset"), versions("DeformConv"))
@pytest.mark.parametrize(("group", "offset_group"), [(1, 1), (2, 1), (1, 2), (2, 4)])
def test_deform_conv(op_type, opset, group, offset_group):
    offset, mask = normal(2, offset_group * 12, 3, 5, scale=2), normal(2, offset_group * 6, 3, 5)
    inputs = [normal(2, 4, 5, 6), normal(6, 4 // group, 2, 3), offset, normal(6), mask]
    geometry = {"pads": [1, 2, 0, 1], "strides": [2, 1], "dilations": [1, 2]}
    check_node(op_type, inputs, opset, group=group, offset_group=offset_group, **geometry)


@pytest.mark.parametrize("rank", [1, 3])
def test_deform_conv_with_whole_offsets_is_a_shifted_conv(rank):
    x, w = normal(2, 2, *[5] * rank), normal(3, 2, *[2] * rank)
    offset = np.zeros([2, 2**rank, rank] + [4] * rank, np.float32)
    offset[:, :, 0] = 1
    model, feeds = node_model("DeformConv", [x, w, offset.reshape([2, -1] + [4] * rank)], 22)
    shifted = np.concatenate([x[:, :, 1:], np.zeros_like(x[:, :, :1])], 2)
    expected = run_reference(*node_model("Conv", [shifted, w], 22))
    assert_same(run_module(onnx_fx.load(model), feeds), expected)


def test_kernel_shape_that_contradicts_the_weight_is_refused():
    model, feeds = node_model("Conv", [normal(1, 1, 5), normal(1, 1, 3)], 22, kernel_shape=[2])
    with pytest.raises((ValueError, onnx_fx.Error), match="kernel_shape"):
        onnx_fx.load(model)(*map(torch.from_numpy, feeds.values()))
