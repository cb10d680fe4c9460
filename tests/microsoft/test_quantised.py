"""The operators on levels, and on weights of a few bits."""

import ml_dtypes
import numpy as np
import pytest
import torch

import onnx_fx
from tests.support.arrays import Draw
from tests.support.cases import assert_same, to_torch
from tests.support.microsoft import assert_same_but_for_ties, microsoft_model
from tests.support.models import run_module, run_onnxruntime
from tests.support.modes import compile_whole

each_byte_type = pytest.mark.parametrize("dtype", [np.uint8, np.int8])


def quantised(draw, dtype, *shape):
    return [draw.levels(dtype, *shape), *target(draw, dtype, 0.02)]


def target(draw, dtype, size=0.03):
    return [draw.scales(size=size), dtype(np.iinfo(dtype).max - draw.rng.integers(110, 140))]


def check_levels(check_operator, op_type, inputs, **options):
    check_operator(op_type, inputs, assert_same_but_for_ties, **options)


@each_byte_type
@pytest.mark.parametrize("op_type", ["QLinearAdd", "QLinearMul"])
def test_binary(check_operator, op_type, dtype):
    draw = Draw()
    inputs = [*quantised(draw, dtype, 9, 1, 8), *quantised(draw, dtype, 7, 8), *target(draw, dtype)]
    if dtype == np.int8:
        del inputs[7]
    check_levels(check_operator, op_type, inputs)


@each_byte_type
@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("QLinearSigmoid", {}),
        ("QLinearLeakyRelu", {"alpha": 0.3}),
        ("QLinearSoftmax", {"opset": 13, "axis": 1}),
        ("QLinearSoftmax", {"opset": 11, "axis": 2}),
        ("QLinearGlobalAveragePool", {}),
        ("QLinearGlobalAveragePool", {"channels_last": 1}),
        (
            "QLinearAveragePool",
            {"kernel_shape": [2, 3], "pads": [1, 0, 0, 1], "count_include_pad": 1},
        ),
        (
            "QLinearAveragePool",
            {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1, "channels_last": 1},
        ),
    ],
    ids=str,
)
def test_unary(check_operator, op_type, attributes, dtype):
    draw = Draw()
    inputs = [*quantised(draw, dtype, 4, 5, 3, 4), *target(draw, dtype, 0.012)]
    check_levels(check_operator, op_type, inputs, **attributes)


def test_concat_and_where(check_operator):
    draw = Draw()
    parts = [*quantised(draw, np.uint8, 9, 8), *quantised(draw, np.uint8, 9, 8)]
    check_levels(check_operator, "QLinearConcat", [*target(draw, np.uint8), *parts], axis=-1)
    check_levels(
        check_operator, "QLinearWhere", [draw.floats(9, 1) > 0, *parts, *target(draw, np.uint8)]
    )


def test_channels_last(check_operator):
    draw = Draw()
    x = quantised(draw, np.uint8, 2, 6, 5, 3)
    inputs = [*x, *quantised(draw, np.uint8, 4, 3, 2, 2), *target(draw, np.uint8, 0.1)]
    check_operator("QLinearConv", inputs, channels_last=1)
    check_operator("NhwcMaxPool", x[:1], kernel_shape=[3, 2], pads=[1, 0, 0, 1], strides=[2, 1])


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_quantize_and_dequantize(check_operator, dtype):
    draw = Draw()
    parameters = [draw.scales(3), draw.levels(dtype, 3)]
    check_operator("QuantizeLinear", [draw.floats(3, 4), *parameters], axis=0)
    check_operator("DequantizeLinear", [draw.levels(dtype, 3, 4), *parameters], axis=0)


@pytest.mark.parametrize("columns", [(), (5,)])
def test_products_with_a_float_result(check_operator, columns):
    draw = Draw()
    a, a_scale, a_zero = quantised(draw, np.uint8, 2, 3, 7)
    b, b_scale, b_zero = (
        draw.levels(np.uint8, 7, 5),
        draw.scales(*columns),
        draw.levels(np.uint8, *columns),
    )
    check_operator("MatMulIntegerToFloat", [a, b, a_scale, b_scale, a_zero, b_zero, draw.floats(5)])
    check_operator(
        "DynamicQuantizeMatMul", [draw.floats(2, 3, 7), b, b_scale, b_zero, draw.floats(5)]
    )


@pytest.mark.parametrize("to_levels", [False, True])
def test_qgemm(check_operator, to_levels):
    draw = Draw()
    inputs = quantised(draw, np.uint8, 7, 3)
    inputs += [draw.levels(np.uint8, 5, 7), draw.scales(5), draw.levels(np.uint8, 5)]
    inputs += [draw.levels(np.int16, 5).astype(np.int32)]
    inputs += target(draw, np.uint8, 0.2) if to_levels else []
    check_operator("QGemm", inputs, alpha=0.5, transA=1, transB=1)


def lstm_inputs(directions, columns=(), full=True, steps=4):
    draw, batch, hidden = Draw(), 3, 5
    inputs = [draw.floats(steps, batch, 6)]
    inputs += [draw.levels(np.uint8, directions, rows, 4 * hidden) for rows in (6, hidden)]
    optional = [draw.floats(directions, 8 * hidden), np.int32([3, 1, 2])]
    optional += [*draw.floats(2, directions, batch, hidden), draw.floats(directions, 3 * hidden)]
    inputs += optional if full else [None] * 5
    for _ in range(2):
        inputs += [draw.scales(directions, *columns, size=0.005)]
        inputs += [np.full((directions, *columns), 125, np.uint8)]
    return inputs


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        (lstm_inputs(1, full=False), {}),
        (lstm_inputs(2, (20,)), {"direction": "bidirectional"}),
        (lstm_inputs(1), {"direction": "reverse", "clip": 1.0, "input_forget": 1}),
        (lstm_inputs(1), {"activations": ["Sigmoid", "Softsign", "Relu"]}),
    ],
)
def test_dynamic_quantize_lstm(check_operator, inputs, attributes):
    check_operator("DynamicQuantizeLSTM", inputs, outputs=3, hidden_size=5, **attributes)


def test_the_compiled_lstm_serves_every_length():
    options = {"hidden_size": 5, "constant": range(1, 12)}
    short, long = (
        microsoft_model("DynamicQuantizeLSTM", lstm_inputs(1, full=False, steps=4), **options),
        microsoft_model("DynamicQuantizeLSTM", lstm_inputs(1, full=False, steps=9), **options),
    )
    run = compile_whole(onnx_fx.load(long[0]), "aot_eager")
    run_module(run, short[1])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(run_module(run, long[1]), run_onnxruntime(*long))


def n_bits(bits, zero_points=None, order=None, bias=None):
    draw, depth, columns, blocks = Draw(), 40, 5, 3
    offsets = {
        None: None,
        "packed": draw.levels(np.uint8, columns * -(-blocks * bits // 8)),
        "float": draw.floats(columns, blocks) + 7,
    }[zero_points]
    inputs = [draw.floats(2, 3, depth), draw.levels(np.uint8, columns, blocks, 2 * bits)]
    inputs += [draw.scales(columns * blocks), offsets, order, bias]
    return inputs, {
        "K": depth,
        "N": columns,
        "bits": bits,
        "block_size": 16,
        "constant": range(1, 6),
    }


@pytest.mark.parametrize(
    "case",
    [
        *[n_bits(bits, zero_points) for bits in (2, 4, 8) for zero_points in (None, "packed")],
        n_bits(4, "float", bias=Draw().floats(5)),
        n_bits(4, "float", order=np.int32(Draw().rng.integers(0, 3, 40))),
    ],
)
def test_matmul_n_bits(check_operator, case):
    check_operator("MatMulNBits", case[0], **case[1])


def test_a_block_order_keeps_packed_zero_points():
    """onnxruntime's CPU kernel drops them, so it is asked without the order, which is the usual."""
    plain, options = n_bits(4, "packed")
    ordered, _ = n_bits(4, "packed", order=np.arange(40, dtype=np.int32) // 16)
    expected = run_onnxruntime(*microsoft_model("MatMulNBits", plain, **options))
    model, feeds = microsoft_model("MatMulNBits", ordered, **options)
    assert_same(run_module(onnx_fx.load(model), feeds), expected)


def test_gradients_pass_four_bit_weights():
    inputs, options = n_bits(4, "packed")
    module = onnx_fx.load(microsoft_model("MatMulNBits", inputs, **options)[0]).double()
    assert not list(module.parameters())
    assert torch.autograd.gradcheck(
        module, to_torch(inputs[0]).double().requires_grad_(), fast_mode=True
    )


@pytest.mark.parametrize("quant_type", [0, 1])
def test_matmul_bnb4(check_operator, quant_type):
    draw = Draw()
    inputs = [np.eye(21, dtype=np.float32), draw.levels(np.uint8, 74), draw.scales(10, size=50)]
    check_operator("MatMulBnb4", inputs, K=21, N=7, block_size=16, quant_type=quant_type)


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        (np.uint8, {"bits": 4}),
        (np.uint8, {"bits": 8}),
        (ml_dtypes.uint4, {}),
        (ml_dtypes.int4, {"gather_axis": 1}),
    ],
)
def test_gather_block_quantized(check_operator, dtype, attributes, has_zero_points):
    draw, per_element = Draw(), 8 // attributes.get("bits", 8)
    data = draw.levels(np.uint8, 5, 48 // per_element).astype(dtype)
    inputs = [data, np.int64([[4, 0], [-1, 2]]), draw.scales(5, 3)]
    if has_zero_points:
        inputs.append(draw.levels(np.uint8, 5, -(-3 // per_element)).astype(dtype))
    check_operator("GatherBlockQuantized", inputs, constant=[0, 2, 3], block_size=16, **attributes)
