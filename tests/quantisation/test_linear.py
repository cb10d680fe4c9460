"""QuantizeLinear, DequantizeLinear, DynamicQuantizeLinear and DequantizePacked."""

import ml_dtypes
import numpy as np
import pytest
import torch
from onnx import TensorProto
from onnx_ir import DataType

import onnx_fx
from onnx_fx import backend
from onnx_fx.ops.quantisation.packed import BLOCKS
from tests.support.arrays import Draw
from tests.support.cases import assert_same
from tests.support.models import check_node, node_model, run_module, run_reference
from tests.support.modes import check_in_modes

VERSIONS = [10, 13, 19, 21, 23, 24, 25, 28]
LEVEL_TYPES = "UINT8 INT8 UINT16 INT16 UINT4 INT4 UINT2 INT2 FLOAT4E2M1 FLOAT6E2M3 FLOAT6E3M2"
LEVEL_TYPES += " FLOAT8E4M3FN FLOAT8E4M3FNUZ FLOAT8E5M2 FLOAT8E5M2FNUZ"


def check_exactly(op_type, inputs, opset=28, **options):
    model, feeds = node_model(op_type, inputs, opset, **options)
    expected = run_reference(model, feeds)
    assert_same(list(backend.run_model(model, feeds)), expected, rtol=0, atol=0)
    return expected[0]


@pytest.mark.parametrize("opset", VERSIONS)
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_every_version(opset, dtype):
    draw = Draw(opset)
    shape = () if opset == 10 else (3,)
    parameters = [draw.scales(*shape), draw.levels(dtype, *shape)]
    oracle = {"oracle": run_reference} if opset > 25 else {}
    check_node("QuantizeLinear", [draw.floats(2, 3, 4), *parameters], opset, **oracle)
    check_node("DequantizeLinear", [draw.levels(dtype, 2, 3, 4), *parameters], opset, **oracle)


@pytest.mark.parametrize("name", LEVEL_TYPES.split())
@pytest.mark.parametrize(
    ("shape", "layout"),
    [((), {}), ((7,), {"axis": -1}), ((5, 3), {"axis": 1, "block_size": 3})],
    ids=["tensor", "axis", "blocks"],
)
def test_every_type_and_granularity(name, shape, layout):
    draw = Draw()
    x = draw.floats(5, 7) * 10.0 ** np.arange(-2, 5, dtype=np.float32)
    zero_point = np.full(shape, "FLOAT" not in name, np.float32).astype(DataType[name].numpy())
    parameters = [draw.scales(*shape, size=0.1), zero_point]
    levels = check_exactly("QuantizeLinear", [x, *parameters], constant=[2], **layout)
    check_exactly("DequantizeLinear", [levels, *parameters], **layout)


@pytest.mark.parametrize("name", LEVEL_TYPES.split())
def test_the_attribute_names_the_type(name):
    inputs = [Draw().floats(9, size=20), np.float32(0.5)]
    check_exactly("QuantizeLinear", inputs, output_dtype=int(DataType[name]))


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_float8_without_saturation(dtype):
    inputs = [np.float32([1.3, -1e6, 1e6]), np.float32(1), np.zeros((), dtype)]
    check_exactly("QuantizeLinear", inputs, saturate=0)


def test_ties_round_to_even_before_an_odd_zero_point_is_added():
    inputs = [np.float32([0.5, 1.5, 2.5, -0.5, np.inf, -np.inf]), np.float32(1), np.uint8(3)]
    model, feeds = node_model("QuantizeLinear", inputs, 13)
    assert run_module(onnx_fx.load(model), feeds)[0].tolist() == [3, 5, 5, 3, 255, 0]


@pytest.mark.parametrize("precision", [0, TensorProto.FLOAT, TensorProto.BFLOAT16])
def test_precision_of_the_division(precision):
    inputs = [Draw().floats(200).astype(np.float16), np.float16(0.0007), np.int16(0)]
    check_exactly("QuantizeLinear", inputs, precision=precision)


def test_float16_before_opset_23_divides_as_onnxruntime_does():
    inputs = [Draw().floats(200).astype(np.float16), np.float16(0.0007), np.int16(0)]
    check_node("QuantizeLinear", inputs, 21)


@pytest.mark.parametrize("output_dtype", [0, TensorProto.FLOAT, TensorProto.BFLOAT16])
def test_type_of_dequantised_values(output_dtype):
    inputs = [np.int32([-70000, 3, 90001]), np.float16(0.01)]
    check_exactly("DequantizeLinear", inputs, output_dtype=output_dtype)


def test_power_of_two_scales():
    scales = np.float32([[0.25], [4]]).astype(ml_dtypes.float8_e8m0fnu)
    inputs = [Draw().levels(np.int8, 2, 4), scales]
    check_exactly("DequantizeLinear", inputs, block_size=4, output_dtype=TensorProto.FLOAT)


@pytest.mark.parametrize(("shape", "layout"), [((2,), {}), ((2, 4), {"block_size": 2})])
def test_scales_that_do_not_fit_raise(shape, layout):
    model, feeds = node_model(
        "QuantizeLinear", [Draw().floats(2, 6), Draw().scales(*shape)], 21, **layout
    )
    with pytest.raises((RuntimeError, ValueError), match="invalid for input|does not fit"):
        run_module(onnx_fx.load(model), feeds)


def test_a_scale_too_small_for_float16_survives_half():
    inputs = [np.int32([10**8, -(10**9)]), np.float32([1e-9, 2e-9])]
    model, feeds = node_model("DequantizeLinear", inputs, 13, constant=[1], axis=0)
    module = onnx_fx.load(model).half()
    assert not list(module.parameters())
    assert_same(run_module(module, feeds), [np.float16([0.1, -2])])


@pytest.mark.parametrize(
    "x",
    [
        Draw().floats(40),
        abs(Draw().floats(3, 4)),
        -abs(Draw().floats(5)),
        np.zeros(3, "f"),
        np.zeros(0, "f"),
    ],
)
def test_dynamic_range(x):
    check_node("DynamicQuantizeLinear", [x], 11, outputs=3)


def test_scripted_and_compiled():
    draw = Draw()
    parameters = [draw.scales(2, 3), draw.levels(np.int8, 2, 3)]
    for op_type, x in (
        ("QuantizeLinear", draw.floats(2, 5)),
        ("DequantizeLinear", draw.levels(np.int8, 2, 5)),
    ):
        check_in_modes(*node_model(op_type, [x, *parameters], 21, block_size=2))
    check_in_modes(*node_model("DynamicQuantizeLinear", [draw.floats(2, 5)], 11, outputs=3))


def packed_model(name):
    elements, size = BLOCKS[name]
    data = Draw().levels(np.uint8, 4 * size)
    return node_model(
        "DequantizePacked", [data], 29, format=f"gguf:{name}", shape=[2, 2 * elements]
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # random bytes hold infinite scales
@pytest.mark.parametrize("name", BLOCKS)
def test_packed_formats(name):
    model, feeds = packed_model(name)
    module, expected = onnx_fx.load(model), run_reference(model, feeds)
    for run in (module, torch.jit.script(module)):
        assert_same(run_module(run, feeds), expected, rtol=1e-6, atol=0)


def test_packed_weights_compile():
    check_in_modes(*packed_model("q4_k"), oracle=run_reference)
