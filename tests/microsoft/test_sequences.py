"""Operators on sequences of tokens and frames, and the forerunners of some of ONNX's."""

import numpy as np
import pytest
import torch

import onnx_fx
from tests.support.arrays import Draw
from tests.support.cases import assert_same, to_torch
from tests.support.microsoft import microsoft_model
from tests.support.models import run_module, run_onnxruntime
from tests.support.modes import compile_whole


@pytest.mark.parametrize("size", [1, 2, 3, 9])
@pytest.mark.parametrize("length", [2, 8])
def test_ngram_repeat_block(check_operator, size, length):
    draw = Draw()
    inputs = [draw.rng.integers(0, 3, (6, length)), draw.floats(6, 5)]
    check_operator("NGramRepeatBlock", inputs, ngram_size=size)


@pytest.mark.parametrize("shape", [(1, 1), (1, 6), (6, 1), (5, 17), (17, 5), (1, 9, 9)])
@pytest.mark.parametrize("ties", [False, True])
def test_time_warping(check_operator, shape, ties):
    costs = Draw().floats(*shape)
    check_operator("DynamicTimeWarping", [costs.round() if ties else costs])


@pytest.mark.parametrize("options", [{"size": 3}, {"size": 2, "dim": 1, "step": 3}])
def test_unfold(check_operator, options):
    check_operator("UnfoldTensor", [Draw().floats(2, 7, 5)], **options)


@pytest.mark.parametrize("predicts", [False, True])
@pytest.mark.parametrize("sizes", [{}, {"min_ngram_size": 2, "max_ngram_size": 5}])
def test_bifurcation(predicts, sizes):
    rng, found = np.random.default_rng(0), set()
    for _ in range(25):
        source, start = rng.integers(0, 3, rng.integers(1, 9)), rng.integers(0, 2)
        predicted = np.append(source[start:], 1)
        predicted[rng.integers(len(predicted))] = 2
        inputs = [source, rng.integers(0, 3, 3), np.array([start]), *[predicted] * predicts]
        model, feeds = microsoft_model("BifurcationDetector", inputs, outputs=2, **sizes)
        assert_same(
            run_module(onnx_fx.load(model), feeds), expected := run_onnxruntime(model, feeds)
        )
        found.add(expected[1].item())
    assert len(found) > 3


def attention_lstm(direction="forward", given="", **options):
    draw, count = Draw(), 2 if direction == "bidirectional" else 1
    attended = 7 if "aw" in given else 6
    shapes = {
        "x": (5, 3, 2),
        "w": (count, 16, 2 + attended),
        "r": (count, 16, 4),
        "b": (count, 32),
        "lengths": np.array([5, 2, 4], np.int32),
        "h": (count, 3, 4),
        "c": (count, 3, 4),
        "p": (count, 12),
        "qw": (count, 4, 5),
        "mw": (count, 6, 5),
        "v": (count, 5),
        "m": (3, 8, 6),
        "memory_lengths": np.array([3, 8, 1], np.int32),
        "aw": (count, 10, 7),
    }
    wanted = f"x w r qw mw v m {given}".split()
    inputs = [
        None if name not in wanted else draw.floats(*x, size=0.6) if isinstance(x, tuple) else x
        for name, x in shapes.items()
    ]
    options |= {"direction": direction, "hidden_size": 4}
    return microsoft_model("AttnLSTM", inputs, outputs=3, **options)


EVERYTHING = "b lengths h c p memory_lengths aw"


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("given", ["", "b h aw", EVERYTHING])
def test_attention_lstm(check_model, direction, given):
    check_model(*attention_lstm(direction, given))


def test_attention_lstm_with_other_gates(check_model):
    options = {"activations": ["HardSigmoid", "Softsign", "Tanh"], "clip": 0.8, "input_forget": 1}
    options |= {"activation_alpha": [0.3], "activation_beta": [0.4]}
    check_model(*attention_lstm("forward", EVERYTHING, **options))


def test_attention_lstm_compiles_and_exports_with_its_loop():
    model, feeds = attention_lstm("bidirectional", EVERYTHING)
    module, inputs = onnx_fx.load(model), to_torch(list(feeds.values()))
    expected = run_onnxruntime(model, feeds)
    assert_same(run_module(torch.export.export(module, tuple(inputs)).module(), feeds), expected)
    floats = [x.requires_grad_() for x in inputs if x.is_floating_point()]
    runs = module, compile_whole(module)
    eager, compiled = (torch.autograd.grad(run(*inputs)[0].square().sum(), floats) for run in runs)
    assert_same(compiled, eager)


@pytest.mark.parametrize(("bidirectional", "farthest"), [(0, 128), (1, 128), (1, 40)])
def test_relative_position_bias(bidirectional, farthest):
    """onnxruntime has no CPU kernel, so this is T5's own layer, as its optimiser stores it."""
    t5 = pytest.importorskip("transformers.models.t5.modeling_t5")
    sizes = {"d_model": 4, "d_kv": 2, "num_heads": 3, "relative_attention_max_distance": farthest}
    config = t5.T5Config(**sizes, is_decoder=not bidirectional)
    layer = t5.T5Attention(config, True, 0).requires_grad_(False)
    inputs = [
        layer.relative_attention_bias.weight.t().reshape(32, 3).numpy(),
        *np.array([150, 150]),
    ]
    options = {"max_distance": farthest, "is_bidirectional": bidirectional}
    model, feeds = microsoft_model("RelativePositionBias", inputs, **options)
    assert_same(run_module(onnx_fx.load(model), feeds), [layer.compute_bias(150, 150)])


def test_word_embedding(check_operator):
    draw = Draw()
    words = np.array([[1, 2, 3, 4, 5], [3, 0, 0, 0, 0], [6, 0, 2, 0, 0], [4, 4, 1, 0, 0]], np.int32)
    weights = [draw.floats(6, 1, 2, 3), draw.floats(6), draw.floats(7, 3)]
    check_operator("WordConvEmbedding", [words, *weights], embedding_size=6, conv_window_size=2)


def test_an_empty_word_has_zeros():
    """onnxruntime leaves its row unwritten."""
    draw = Draw()
    weights = [draw.floats(6, 1, 2, 3), draw.floats(6), draw.floats(7, 3)]
    model, feeds = microsoft_model("WordConvEmbedding", [np.zeros((1, 4), np.int32), *weights])
    assert_same(run_module(onnx_fx.load(model), feeds), [np.zeros((1, 6), np.float32)])


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge"])
def test_pad(check_operator, mode):
    inputs = [Draw().floats(3, 4), np.array([[1, 2, 0, -1]]), np.array([0.5], np.float32)]
    check_operator("Pad", inputs, mode=mode, constant=[1])


def test_unique(check_operator):
    check_operator("Unique", [np.array([2, 1, 1, 3, 4, 3], np.float32)], outputs=3)


def test_products_of_16_bits_wrap(check_operator):
    draw = Draw()
    check_operator(
        "MatMulInteger16", [draw.levels(np.int16, 2, 3, 90), draw.levels(np.int16, 90, 4)]
    )


def test_transposed_convolution_with_pads_as_an_input(check_operator):
    draw = Draw()
    inputs = [
        draw.floats(1, 4, 3, 5),
        draw.floats(4, 3, 3, 2),
        np.array([1, 0, 2, 1]),
        draw.floats(6),
    ]
    options = {"group": 2, "strides": [2, 2], "output_padding": [1, 0], "dilations": [1, 2]}
    check_operator("ConvTransposeWithDynamicPads", inputs, constant=[2], **options)
