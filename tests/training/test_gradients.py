"""Gradients against finite differences, and compiled gradients against eager ones."""

import functools

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import onnx_fx
from tests.support.cases import CASES, data_sets, model_path, to_torch
from tests.support.weights import normal, with_weights

# They have no float output that depends smoothly on a weight or on a float input.
WITHOUT_GRADIENTS = ("exported/handmade_bidaf", "exported/skl2onnx_random_forest")
EXPORTED = [c for c in CASES if c.startswith("exported/") and c not in WITHOUT_GRADIENTS]

MODELS = {
    "weights in both branches": """
        s = ReduceSum<keepdims=0>(x) c = Greater(s, zero)
        y = If(c) <then_branch = t () => (float[] a) { m = MatMul(x, w) a = Tanh(m) },
                   else_branch = e () => (float[] b) { m = MatMul(x, v) b = Mul(m, x) }>""",
    "a branch in a while loop whose state starts constant": """
        dims = Shape(x) start = ConstantOfShape(dims)
        y = Loop("", yes, start) <body = b (int64 i, bool c, float[] h) => (bool d, float[] g) {
            d = Less(i, twenty) s = ReduceSum<keepdims=0>(h) up = Greater(s, zero)
            m = If(up) <then_branch = t () => (float[] a) { a = MatMul(h, w) },
                        else_branch = e () => (float[] z) { z = MatMul(h, v) }>
            p = Add(m, x) g = Tanh(p) }>""",
    "a sequence that is edited and read twice": """
        a = MatMul(x, w) b = MatMul(x, v) two = SequenceConstruct(a, x)
        three = SequenceInsert(two, b, first) rest = SequenceErase(three) e = SequenceAt(two, first)
        joined = ConcatFromSequence<axis=0, new_axis=1>(rest) y = Mul(joined, e)""",
    "a loop that reads the sequence it grows": """
        one = SequenceConstruct(x)
        all = Loop(twenty, yes, one) <body = b (int64 i, bool c, seq(float[]) s)
            => (bool d, seq(float[]) t) {
                d = Identity(c) h = SequenceAt(s, i) m = MatMul(h, w) g = Sin(m)
                t = SequenceInsert(s, g) }>
        y = ConcatFromSequence<axis=0>(all)""",
    "a map over a split": """
        rows = SplitToSequence(x)
        mapped = SequenceMap(rows) <body = b (float[] r) => (float[] t) {
            m = MatMul(r, w) t = Sigmoid(m) }>
        y = ConcatFromSequence<axis=0>(mapped)""",
}
SUBJECTS = [*EXPORTED, *MODELS]
QUICK = [
    *MODELS,
    "exported/dynamo_scan_linear_attention",
    "exported/tf2onnx_custom_cell_rnn",
    "exported/torchscript_lstm_cell_loop",
]


@functools.cache
def _subject(name):
    """A module in float64, and several sets of inputs."""
    if name in CASES:
        return onnx_fx.load(model_path(name)).double(), [given for given, _ in data_sets(name)]
    text = f"""g (float[N, 3] x) => (float[] y)
        <float zero = {{0}}, bool yes = {{1}}, int64 first = {{0}}, int64 twenty = {{20}}> {{
        {MODELS[name]} }}"""
    model = with_weights(text, {"w": normal(3, 3) / 2, "v": normal(3, 3, seed=1) / 2})
    return onnx_fx.load(model).double(), [[normal(2, 3)], [-normal(2, 3)]]


def _is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _prepared(module, inputs):
    """The inputs in float64, and all that has a gradient."""
    inputs = tree_map(
        lambda x: x.double().requires_grad_() if _is_float(x) else x, to_torch(inputs)
    )
    return inputs, [*module.parameters(), *filter(_is_float, tree_leaves(inputs))]


def _loss(run, inputs):
    outputs = filter(_is_float, tree_leaves(run(*inputs)))
    return sum((y.flatten() * torch.linspace(-1, 2, y.numel()).cos()).sum() for y in outputs)


def _gradients(run, inputs, leaves):
    loss = _loss(run, inputs)
    if not loss.requires_grad:  # as after a loop that made no trip
        return [torch.zeros_like(leaf) for leaf in leaves]
    return torch.autograd.grad(loss, leaves, materialize_grads=True)


@torch.no_grad()
def _slope(module, inputs, leaf, direction, step=1e-6):
    start, losses = leaf.clone(), []
    for sign in (1, -1):
        leaf.copy_(start + sign * step * direction)
        losses.append(_loss(module, inputs).item())
    leaf.copy_(start)
    return (losses[0] - losses[1]) / (2 * step)


@pytest.mark.parametrize("name", SUBJECTS)
def test_gradients_agree_with_finite_differences(name):
    module, sets = _subject(name)
    slopes = []
    for given in sets:
        inputs, leaves = _prepared(module, given)
        for leaf, gradient in zip(leaves, _gradients(module, inputs, leaves)):
            direction = torch.randn_like(leaf)
            slopes.append(_slope(module, inputs, leaf, direction))
            assert (gradient * direction).sum().item() == pytest.approx(slopes[-1], 1e-5, 1e-7)
    assert np.any(slopes)


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in SUBJECTS],
)
def test_compiled_gradients_agree_with_eager_ones(name):
    torch.compiler.reset()
    module, sets = _subject(name)
    compiled = torch.compile(module, backend="aot_eager")
    # The bundled sets differ in shape, so each would need a compilation of its own.
    for given in sets[: 1 if name in CASES else None]:
        inputs, leaves = _prepared(module, given)
        expected = _gradients(module, inputs, leaves)
        assert any(gradient.any() for gradient in expected)
        torch.testing.assert_close(_gradients(compiled, inputs, leaves), expected)
