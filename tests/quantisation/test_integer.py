"""Products and convolutions of levels, by the fast kernels and by the portable ones."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch

import onnx_fx
from onnx_fx.ops.quantisation import products
from tests.support.arrays import Draw
from tests.support.cases import assert_same, to_torch
from tests.support.models import check_node, node_model, parse, run_module, run_reference
from tests.support.modes import check_in_modes

BYTES = [np.uint8, np.int8]
CONVOLUTIONS = [
    ((2, 4, 7, 6), (6, 4, 3, 3), {"pads": [1, 0, 2, 1], "strides": [2, 1]}),
    ((2, 40, 5, 6), (6, 40, 3, 3), {"pads": [1, 0, 2, 1], "dilations": [1, 2]}),
    ((1, 300, 1, 1), (1, 300, 1, 1), {}),
    ((1, 4, 9, 8), (4, 1, 3, 3), {"group": 4, "auto_pad": "SAME_LOWER", "strides": [2, 2]}),
    ((2, 200, 7), (4, 100, 3), {"group": 2, "auto_pad": "SAME_UPPER", "kernel_shape": [3]}),
    ((1, 40, 3, 4, 3), (3, 40, 2, 2, 2), {"auto_pad": "VALID"}),
]


@pytest.fixture(params=["fastest", "portable"])
def kernels(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(products, "HAS_VNNI", False)


@pytest.mark.parametrize(("a_type", "b_type"), list(itertools.product(BYTES, BYTES)))
@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 5), (5, 4), (), ()],
        [(2, 3, 5), (5, 4), (1,), (4,)],
        [(2, 3, 5), (2, 5, 4), (2, 3, 1), (2, 1, 4)],
        [(2, 3, 5), (5, 4), (2, 3, 1), (1, 4)],
        [(5,), (5, 4)],
        [(3, 5), (5,), (), ()],
        [(1, 1), (1, 4), (), ()],
        [(0, 5), (5, 4), (), ()],
        [(3, 0), (0, 4), (), ()],
    ],
    ids=str,
)
def test_matmul_integer(kernels, a_type, b_type, shapes):
    draw = Draw()
    inputs = [draw.levels(dtype, *shape) for dtype, shape in zip([a_type, b_type] * 2, shapes)]
    check_node("MatMulInteger", inputs, 10, oracle=run_reference)


def test_a_vector_of_zero_points_for_a_goes_by_row(kernels):
    a, b, rows = (Draw(i).levels(np.uint8, *s) for i, s in enumerate([(3, 3), (3, 2), (3,)]))
    expected = (a.astype(np.int32) - rows[:, None]) @ b
    check_node("MatMulInteger", [a, b, rows], 10, oracle=lambda *_: [expected])


@pytest.mark.parametrize("depth", [30001, 40001], ids=["beyond float32", "wraps"])
def test_long_sums_are_exact_under_autocast(kernels, depth):
    a = np.full((2, depth), 255, np.uint8)
    with torch.autocast("cpu"):
        check_node("MatMulInteger", [a, a.T], 10, oracle=run_reference)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 64, 8), (8, 1, 8), (8, 64, 1)])
def test_transposed_operands_with_an_axis_of_one(rows, depth, columns):
    a = torch.randint(-128, 128, (depth, rows), dtype=torch.int8).t()
    b = torch.randint(-128, 128, (columns, depth), dtype=torch.int8).t()
    assert torch.equal(products.level_matmul(a, b, None, None), a.int() @ b.int())


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize(("x_shape", "w_shape", "attributes"), CONVOLUTIONS)
def test_convolutions(kernels, dtype, x_shape, w_shape, attributes):
    draw = Draw()
    x, w = draw.levels(dtype, *x_shape), draw.levels(dtype, *w_shape)
    x_zero, w_zero, filters = draw.levels(dtype), draw.levels(dtype), w_shape[0]
    with torch.autocast("cpu"):
        check_node("ConvInteger", [x, w, x_zero, w_zero], 10, **attributes)
    check_node("ConvInteger", [x, w], 10, **attributes)
    inputs = [x, draw.scales(), x_zero, w, draw.scales(filters), np.zeros(filters, dtype)]
    inputs += [draw.scales(size=4), draw.levels(dtype), draw.levels(np.int16, filters).astype("i")]
    check_node("QLinearConv", inputs, 10, **attributes)


@pytest.mark.parametrize("channels", [2, 80])
def test_a_zero_point_for_each_filter(kernels, channels):
    draw = Draw()
    shapes = [(1, channels, 3, 3), (3, channels, 2, 2), (), (3,)]
    inputs = [draw.levels(np.uint8, *shape) for shape in shapes]
    check_node("ConvInteger", inputs, 10, oracle=run_reference, pads=[1, 1, 1, 1])


def qlinear_matmul_inputs(dtype, columns):
    draw = Draw()
    a = [draw.levels(dtype, 2, 3, 20), draw.scales(), draw.levels(dtype)]
    b = [draw.levels(dtype, 20, 4), draw.scales(*columns), draw.levels(dtype, *columns)]
    return [*a, *b, draw.scales(size=0.5), draw.levels(dtype)]


@pytest.mark.parametrize("opset", [10, 21])
@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("columns", [(), (4,)])
def test_qlinear_matmul(opset, dtype, columns):
    check_node("QLinearMatMul", qlinear_matmul_inputs(dtype, columns), opset)


def test_qlinear_matmul_of_float8():
    draw, dtype = Draw(), ml_dtypes.float8_e4m3fn
    a, b, zero = (
        draw.floats(3, 8).astype(dtype),
        draw.floats(8, 2).astype(dtype),
        np.zeros((), dtype),
    )
    inputs = [a, np.float32(2), zero, b, np.float32(4), zero, np.float32(0.5), zero]
    expected = (a.astype("f") @ b.astype("f") * 16).astype(dtype)
    check_node("QLinearMatMul", inputs, 21, oracle=lambda *_: [expected])


def test_scripted_and_compiled():
    check_in_modes(*node_model("QLinearMatMul", qlinear_matmul_inputs(np.uint8, (4,)), 21))
    for x_shape, w_shape, attributes in CONVOLUTIONS[:2] + CONVOLUTIONS[4:5]:
        inputs = [Draw().levels(np.uint8, *shape) for shape in (x_shape, w_shape, ())]
        check_in_modes(*node_model("ConvInteger", inputs, 10, constant=[1], **attributes))


def test_other_devices_get_no_integer_product():
    """CUDA has none. An export for the meta device shows what they would run."""
    inputs = [Draw().levels(np.uint8, *shape) for shape in (*CONVOLUTIONS[1][:2], ())]
    module = onnx_fx.load(node_model("ConvInteger", inputs, 10)[0]).to("meta")
    graph = torch.export.export(module, tuple(x.to("meta") for x in to_torch(inputs))).graph
    (product,) = graph.find_nodes(op="call_function", target=torch.ops.aten.matmul.default)
    assert product.meta["val"].dtype == torch.float64


def test_rescaled_sums_survive_half_and_their_scales_do_not_train():
    model = parse("""
        dynamic (float[N, 4] x) => (float[N, 2] y)
        <uint8[4, 2] w = {255, 250, 255, 240, 255, 200, 255, 255},
         float[2] w_scale = {1e-3, 2e-3}> {
            levels, scale, zero = DynamicQuantizeLinear(x)
            sums = MatMulInteger(levels, w, zero)
            floats = Cast<to = 1>(sums)
            joint = Mul(scale, w_scale)
            y = Mul(floats, joint)
        }""")
    x = np.float32([[1, 0.75, 0.875, 1]])
    module, (expected,) = onnx_fx.load(model), run_reference(model, {"x": x})
    assert not list(module.parameters())
    assert_same(run_module(module, [x]), [expected], rtol=1e-6, atol=0)
    assert_same(run_module(module.half(), [x.astype("e")]), [expected.astype("e")], rtol=2e-3)
