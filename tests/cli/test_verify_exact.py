"""`verify` does not blame the module where onnxruntime is the side that is less precise."""

import numpy as np
import onnx
import pytest

import onnx_fx
from onnx_fx.checking.comparing import Tolerance
from onnx_fx.checking.exact_reference import ROUNDS, SATURATES, exact_form
from onnx_fx.checking.generating import Wishes
from onnx_fx.checking.reference import Reference
from onnx_fx.checking.verification import Trial
from tests.support.arrays import Draw
from tests.support.cases import assert_same, to_torch
from tests.support.models import node_model, run_module

draw = Draw()
# The largest levels, so that a pair of products overflows 16 bits.
A, B = np.full((3, 16), 255, np.uint8), draw.levels(np.int8, 16, 12) | np.int8(96)
SCALE, ZERO, SIGNED_ZERO = np.float32(0.01), np.uint8(1), np.int8(0)
LEFT, RIGHT, RESULT = [SCALE, ZERO], [SCALE, SIGNED_ZERO], [np.float32(0.5), np.uint8(128)]
IMAGE, FILTERS = A.T.reshape(1, 16, 3, 1).copy(), B.T.reshape(12, 16, 1, 1).copy()
MICROSOFT = {"domain": "com.microsoft"}
GATES = [B[None], B[None, :3], *[None] * 5, *[np.array([x]) for x in RIGHT * 2]]
PRODUCTS = {
    "ConvInteger": ([IMAGE, FILTERS], 10, {}),
    "DynamicQuantizeLSTM": ([A[:, None] / np.float32(2550), *GATES], 1, {"hidden_size": 3}),
    "DynamicQuantizeMatMul": ([A.astype(np.float32), B, SCALE], 1, {}),
    "MatMulInteger": ([A, B], 10, {}),
    "MatMulIntegerToFloat": ([A, B, SCALE, SCALE, ZERO, SIGNED_ZERO], 1, {}),
    "QAttention": ([A[None], B, draw.floats(12), SCALE, SCALE], 1, {"num_heads": 2}),
    "QGemm": ([A, *LEFT, B, *RIGHT], 1, {}),
    "QLinearConv": ([IMAGE, *LEFT, FILTERS, *RIGHT, *RESULT], 10, {}),
    "QLinearMatMul": ([A, *LEFT, B, *RIGHT, *RESULT], 10, {}),
}


@pytest.mark.parametrize("is_stored", [True, False])
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_of_uint8_and_int8(name, is_stored):
    inputs, opset, options = PRODUCTS[name]
    options = options | (MICROSOFT if opset == 1 else {})
    stored = range(1, len(inputs) if is_stored else 0)
    model, feeds = node_model(name, inputs, opset, constant=stored, **options)
    # Directly, since with VNNI `verify` has no need of it.
    form = exact_form(model)
    assert form.causes == [SATURATES]
    assert_same(run_module(onnx_fx.load(model), feeds), Reference(form.model, False).run(feeds))
    assert onnx_fx.verify(model, feeds).status == "match"


@pytest.mark.parametrize("name", ["MatMulInteger", "QLinearConv", "QLinearMatMul", "QGemm"])
def test_products_of_two_int8(name):
    inputs, opset, options = PRODUCTS[name]
    signed = [(x // 2).astype(np.int8) if x.dtype == np.uint8 else x for x in inputs]
    options = MICROSOFT if opset == 1 else {}
    model, feeds = node_model(name, signed, opset, constant=range(1, len(inputs)), **options)
    assert onnx_fx.verify(model, feeds).status == "match"


def _rounding(rows=2):
    inputs = [draw.floats(rows, 64), draw.levels(np.uint8, 64, 2, 16), draw.scales(64, 2, size=0.1)]
    options = {"K": 64, "N": 64, "bits": 4, "block_size": 32, "accuracy_level": 4}
    return node_model("MatMulNBits", inputs, 1, constant=(1, 2), **MICROSOFT, **options)


@pytest.mark.every_torch
@pytest.mark.parametrize("rows", [1, 2, 40])
def test_rounded_activations_in_a_file_with_external_data(rows, tmp_path):
    model, feeds = _rounding(rows)
    assert exact_form(model).causes == [ROUNDS]
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    assert onnx_fx.verify(tmp_path / "model.onnx", feeds).status == "match"


@pytest.mark.parametrize(("factor", "status"), [(-1, "match"), (5, "mismatch")])
def test_compiled_code_may_round_as_much_as_onnxruntime(factor, status):
    model, feeds = _rounding()
    trial = Trial(model, feeds, Wishes({}))
    (exact,), (rounded,) = run_module(trial.module, feeds), trial.sets[0][1]
    # The noise is ours, since whether onnxruntime rounds depends on the CPU.
    trial.sets[0][1][0] = rounded + np.float32(0.05)
    noisy = exact + factor * (to_torch(trial.sets[0][1][0]) - exact).abs().max()
    assert trial.check(Tolerance(), lambda x: noisy).status == status


def test_a_fault_behind_a_rounding_node_is_found():
    model, feeds = _rounding()
    model.graph.node.append(onnx.helper.make_node("Softsign", ["out0"], ["y"]))
    model.graph.output[0].name = "y"
    onnx_fx.op("Softsign")(lambda input: input.tanh())
    result = onnx_fx.verify(model, feeds)
    assert (result.status, result.node) == ("mismatch", "Softsign 'y'")
