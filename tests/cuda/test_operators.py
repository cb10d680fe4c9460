"""Eager mode away from the CPU, on a stand-in that has CUDA's rules."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import onnx_fx
from onnx_fx import backend
from onnx_fx.runtime import recurrent
from tests.cuda.other_device import DEVICE, Elsewhere, moved, other_device
from tests.cuda.support import BENCHMARKS, benchmark, failure
from tests.support.cases import CASES, as_outputs, assert_same, data_sets, model_path, to_torch
from tests.support.models import node_model, run_module
from tests.support.node_suite import as_numpy, check_outputs, one_node_tests


def _run(model, inputs):
    """The results, and the calls at which the host would have waited."""
    module = onnx_fx.load(model)
    with other_device() as device:
        module, inputs = module.to(DEVICE), moved(to_torch(inputs))
        device.waits.clear()
        results, waits = as_outputs(module(*inputs)), list(device.waits)
        assert all(type(y) is Elsewhere for y in tree_leaves(results) if torch.is_tensor(y))
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, results), waits


@pytest.mark.parametrize("each", [2, pytest.param(None, marks=pytest.mark.slow)])
def test_node_tests(each, pytestconfig):
    failed = {}
    for case in [
        case for cases in one_node_tests(pytestconfig).values() for case in cases[::-1][:each]
    ]:
        inputs, expected = case.data_sets[0]
        try:
            module = onnx_fx.load(case.model)
            with other_device():
                actual = backend._Prepared(module, DEVICE.type).run(as_numpy(inputs))
            check_outputs(case, actual, expected)
        except Exception as error:
            # Which cases fail on the CPU too depends on the release of onnx, and on the extras.
            failed |= {} if failure(case, "CPU") else {case.name: repr(error)[:200]}
    assert failed == {}


@pytest.mark.parametrize("case", [x for x in CASES if not x.startswith(("bench/", "timed/"))])
def test_a_case(case):
    inputs, expected = data_sets(case)[0]
    assert_same(_run(model_path(case), inputs)[0], expected)


@pytest.mark.parametrize("name", BENCHMARKS)
def test_only_a_loop_that_the_data_ends_waits_for_the_device(name):
    model, inputs = benchmark(name, steps=5)
    results, waits = _run(model, inputs)
    assert_same(results, run_module(onnx_fx.load(model), inputs))
    assert bool(waits) == (name == "greedy_decode"), waits


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
@pytest.mark.parametrize("equation", [None, "bij,jk->bik", "bij,jk,jk->bik"])
def test_products_of_integers_are_exact_and_wrap(dtype, equation):
    limits, generator = np.iinfo(dtype), np.random.default_rng(0)
    a, b = (generator.integers(limits.min, limits.max, n, dtype) for n in ((2, 3, 300), (300, 4)))
    inputs = [a, b, b][: equation.count(",") + 1] if equation else [a, b]
    options = {"equation": equation} if equation else {}
    model = node_model("Einsum" if equation else "MatMul", inputs, 21, **options)[0]
    assert_same(_run(model, inputs)[0], [np.einsum(equation or "bij,jk->bik", *inputs)])


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_torch_flattens_the_very_weights_of_a_recurrent_layer(kind, monkeypatch):
    layer, seen = getattr(recurrent, kind)(3, 4, direction="bidirectional"), []
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", lambda twin: seen.append(twin))
    layer._flatten_weights()
    assert list(map(id, seen[-1]._flat_weights)) == list(map(id, layer.parameters()))
    assert seen[-1].mode.startswith(kind) and seen[-1].hidden_size == 4


@pytest.mark.every_torch
def test_tf32_is_off_inside_and_as_it_was_afterwards():
    cudnn = torch.backends.cudnn
    parts = torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn
    before = [part.fp32_precision for part in parts]
    assert "tf32" in before
    with backend.without_tf32("cuda"):
        assert "tf32" not in [part.fp32_precision for part in parts] and not cudnn.allow_tf32
    assert [part.fp32_precision for part in parts] == before and cudnn.allow_tf32


@pytest.mark.every_torch
def test_reduce_overhead_leaves_out_the_operators_that_may_wait():
    from onnx_fx.tracing.dynamo import operators

    names = (
        "control_with_ticket",
        "control_backward",
        "recurrent",
        "recurrent_with_ticket",
        "recurrent_backward",
        "suppress_boxes",
    )
    found = [getattr(torch.ops.onnx_fx, name).default for name in names]
    assert all(torch.Tag.cudagraph_unsafe in x.tags for x in found)
    assert torch.Tag.cudagraph_unsafe in operators.control_without_gradients.tags
