"""MoE and QMoE."""

import numpy as np
import pytest
import torch

import onnx_fx
from tests.support.arrays import Draw
from tests.support.cases import assert_same, to_torch
from tests.support.microsoft import microsoft_model
from tests.support.models import run_module, run_onnxruntime
from tests.support.modes import compile_whole

EXPERTS, HIDDEN, INNER = 4, 32, 64
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
CLAMPED = SWIGLU | {"activation_alpha": 1.7, "activation_beta": 1.0, "swiglu_limit": 0.8}


def float_operands(gated):
    draw, first = Draw(), INNER * (1 + gated)
    return [
        *(draw.floats(2, 5, HIDDEN), draw.floats(10, EXPERTS)),
        *(draw.floats(EXPERTS, first, HIDDEN, size=0.2), draw.floats(EXPERTS, first)),
        *(draw.floats(EXPERTS, HIDDEN, INNER, size=0.2), draw.floats(EXPERTS, HIDDEN)),
    ]


def packed_operands(bits, block=0, has_zeros=False):
    draw, (x, logits, _, first_bias, _, second_bias) = Draw(), float_operands(True)
    inputs, zeros = [x, logits], []
    for columns, depth, bias in (2 * INNER, HIDDEN, first_bias), (HIDDEN, INNER, second_bias):
        shape = (EXPERTS, columns, depth // block) if block else (EXPERTS, columns)
        levels = draw.levels(np.uint8, EXPERTS, columns, depth * bits // 8)
        inputs += [levels, draw.scales(*shape, size=0.5**bits), bias]
        zeros.append(draw.levels(np.uint8, *shape[:-1], -(-shape[-1] * bits // 8)))
    return [*inputs, None, None, None, *zeros] if has_zeros else inputs


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"activation_type": "gelu", "k": 2},
        {"activation_type": "silu", "k": 3, "normalize_routing_weights": 1},
        {"activation_type": "identity", "k": 4},
        SWIGLU,
        CLAMPED | {"k": 2},
    ],
)
def test_float_experts(check_operator, attributes):
    check_operator("MoE", float_operands("swiglu_fusion" in attributes), **attributes)


@pytest.mark.parametrize(("bits", "block"), [(4, 0), (8, 0), (4, 16), (4, 32)])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_packed_experts(check_operator, bits, block, has_zeros):
    options = (
        CLAMPED | {"expert_weight_bits": bits, "k": 2} | ({"block_size": block} if block else {})
    )
    check_operator("QMoE", packed_operands(bits, block, has_zeros), **options)


@pytest.mark.parametrize("normalises", [0, 1])
def test_router_weights_give_the_shares(check_operator, normalises):
    inputs = [*packed_operands(4), *[None] * 6, Draw(1).scales(10, EXPERTS, size=1)]
    check_operator("QMoE", inputs, k=2, normalize_routing_weights=normalises, **SWIGLU)


def test_the_layouts_of_the_gate_agree():
    """onnxruntime runs only the interleaved one on a CPU."""
    x, logits, first, bias, *second = inputs = float_operands(True)
    expected = run_onnxruntime(*microsoft_model("MoE", inputs, **CLAMPED))
    gate, linear = ([first[:, i::2], bias[:, i::2]] for i in (0, 1))
    stacked = [np.concatenate(pair, 1) for pair in zip(gate, linear)]
    for fusion, weights in (2, [*stacked, *second]), (0, [*gate, *second, *linear]):
        options = CLAMPED | {"swiglu_fusion": fusion}
        model, feeds = microsoft_model("MoE", [x, logits, *weights], **options)
        assert_same(run_module(onnx_fx.load(model), feeds), expected)


@pytest.mark.parametrize("name", ["MoE", "QMoE"])
def test_one_graph_gives_the_same_results_and_gradients(name):
    inputs = float_operands(True) if name == "MoE" else packed_operands(4, 32)
    model, feeds = microsoft_model(name, inputs, constant=range(2, 8), k=2, **CLAMPED)
    module, tensors = onnx_fx.load(model), [x.requires_grad_() for x in to_torch([*feeds.values()])]
    compiled = compile_whole(module)
    torch.testing.assert_close(run_module(compiled, feeds), run_module(module, feeds))
    eager, traced = (
        torch.autograd.grad(run(*tensors).sum(), tensors) for run in (module, compiled)
    )
    torch.testing.assert_close(traced, eager, rtol=1e-4, atol=1e-4)
    assert all(gradient.any() for gradient in eager)


@pytest.mark.parametrize(
    "attributes", [{"use_sparse_mixer": 1}, {"quant_type": "fp4"}, {"weights_prepacked": 1}]
)
def test_refusals(attributes):
    with pytest.raises(onnx_fx.UnsupportedError, match=next(iter(attributes))):
        onnx_fx.load(microsoft_model("QMoE", packed_operands(4), **attributes)[0])


def test_weights_in_the_shape_for_cuda_are_refused_at_load():
    inputs = packed_operands(4, 32)
    for index, depth in (2, HIDDEN), (5, INNER):
        inputs[index] = inputs[index].reshape(EXPERTS, depth, -1)
    with pytest.raises(onnx_fx.UnsupportedError, match="prepacked for CUDA"):
        onnx_fx.load(microsoft_model("QMoE", inputs, constant=range(2, 8), **SWIGLU)[0])


def test_float_experts_in_the_older_shape(check_operator):
    inputs = float_operands(True)
    for index, depth in (2, HIDDEN), (4, INNER):
        inputs[index] = inputs[index].reshape(EXPERTS, depth, -1)
    check_operator("MoE", inputs, **SWIGLU)
