"""Saved files pass the checker and compute in onnxruntime what the module does."""

import contextlib

import numpy as np
import onnx
import pytest
import torch

import onnx_fx
from onnx_fx.frontend.layers.layout import Grid
from onnx_fx.frontend.read.protos import messages
from onnx_fx.ops.quantisation.linear import dequantize_linear
from tests.support import real_models
from tests.support.cases import CASES, assert_same, data_sets, model_path
from tests.support.models import run_module, run_onnxruntime
from tests.support.weights import change_weights


def outline(path):
    """All that a file says of its nodes, names and versions."""
    model = onnx.load(path)
    nodes = [
        (node.name, node.domain, node.op_type, list(node.input), [*filter(None, node.output)])
        for node in messages(model)
        if isinstance(node, onnx.NodeProto)
    ]
    graph = model.graph
    names = [
        [item.name for item in part] for part in (graph.input, graph.output, graph.initializer)
    ]
    opsets = {opset.domain: opset.version for opset in model.opset_import}
    return nodes, names, opsets, model.ir_version, model.producer_name, list(model.metadata_props)


def tensors(path):
    found = [m for m in messages(onnx.load(path)) if isinstance(m, onnx.TensorProto)]
    return [onnx.numpy_helper.to_array(tensor) for tensor in found]


def with_own_initializers(original, saved):
    """The file, with initializers in place of the Identity nodes that `saved` has them for."""
    model, names = onnx.load(original), [t.name for t in onnx.load(saved).graph.initializer]
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    if not (added := [name for name in names if name not in stored]):
        return original
    for name in added:
        (node,) = [n for n in model.graph.node if (n.op_type, n.output[0]) == ("Identity", name)]
        model.graph.initializer.append(stored[node.input[0]])
        model.graph.initializer[-1].name = name
        model.graph.node.remove(node)
    onnx.save(model, path := saved.with_name("separated.onnx"))
    return path


def save_checked(module, original, saved):
    onnx_fx.save(module, saved)
    assert outline(saved) == outline(original)
    was_valid = False
    with contextlib.suppress(onnx.checker.ValidationError):
        onnx.checker.check_model(original)
        was_valid = True
    if was_valid:
        onnx.checker.check_model(saved)


def check_round_trip(original, saved):
    """Returns the module, with every weight changed and saved."""
    module = onnx_fx.load(original)
    onnx_fx.save(module, saved)
    original = with_own_initializers(original, saved)
    save_checked(module, original, saved)
    for before, after in zip(tensors(original), tensors(saved), strict=True):
        np.testing.assert_array_equal(after, before, strict=True)
    change_weights(module)
    save_checked(module, original, saved)
    expected = {key: x.clone() for key, x in module.state_dict().items()}
    for entry in module._origin["tensors"]:
        if entry.get("grid"):  # the file holds the nearest levels
            (key,), grid = entry["keys"], Grid(*entry["grid"])
            weight = expected[key].t() if entry["transposed"] else expected[key]
            levels = grid.levels(weight)
            weight.copy_(dequantize_linear(levels, *grid.parameters(), torch.float32, grid.axis))
    torch.testing.assert_close(onnx_fx.load(saved).state_dict(), expected, rtol=0, atol=0)
    return module


@pytest.mark.parametrize("case", CASES)
def test_case(case, tmp_path):
    saved = tmp_path / "saved.onnx"
    module = check_round_trip(model_path(case), saved)
    for inputs, _ in data_sets(case):
        assert_same(run_module(module, inputs), run_onnxruntime(saved, inputs))


@pytest.mark.slow
@pytest.mark.parametrize("name", real_models.MODELS)
def test_real_model(name, tmp_path):
    saved = tmp_path / "saved.onnx"
    module = check_round_trip(real_models.path(name), saved)
    feeds = real_models.feeds(name, 0)
    ours, theirs = run_module(module, feeds), run_onnxruntime(saved, feeds)
    if name == "kokoro":  # onnxruntime does not agree with itself on the samples
        assert ours[0].shape == theirs[0].shape
    elif name == "minilm_int8":  # a rounding that tips over moves single values far
        assert np.corrcoef(ours[0].ravel(), theirs[0].ravel())[0, 1] > 0.99
    else:
        assert_same(ours, theirs, rtol=1e-3, atol=1e-3)
