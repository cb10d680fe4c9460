"""With `dynamic_batch=True`, each row gets what onnxruntime gives it alone from the file."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import onnx_fx
from onnx_fx.frontend.batching import rules
from tests.support.cases import assert_same
from tests.support.models import run_module, run_onnxruntime
from tests.support.weights import normal, with_weights

NUMBERS = {"zero": [0], "one": [1], "two": [2], "last": [-1], "first": 0, "second": 1}
FLOATS = {"w": (6, 6), "v": (6,), "table": (4, 6), "cube": (3, 4, 6), "token": (1, 1, 6)}


def model(body, signature="float[1, 4, 6] x", opset=18, **stored):
    text = f"g ({signature}) => (float[] y) {{ {body} }}"
    stored = {name: x for name, x in (NUMBERS | FLOATS | stored).items() if name in body}
    return with_weights(text, stored, opset)


def check(proto, tmp_path, shape=(4, 6), axis=0):
    module, x = onnx_fx.load(proto, dynamic_batch=True), normal(3, *shape)
    rows = [np.atleast_1d(run_onnxruntime(proto, [row[None]])[0]) for row in x]
    expected = [np.concatenate(rows, axis if rows[0].shape[0] > 1 else 0)]
    onnx_fx.save(module, tmp_path / "saved.onnx")
    assert_same(run_module(module, [x]), expected)
    assert_same(run_onnxruntime(tmp_path / "saved.onnx", [x]), expected)
    assert_same(run_module(module, [x[:1]]), rows[:1])


BODIES = {
    "baked": ("y = Reshape(x, s)", {"s": [1, 24]}),
    "inferred": ("y = Reshape(x, s)", {"s": [1, -1]}),
    "copied": ("y = Reshape(x, s)", {"s": [0, 0, -1, 3]}),
    "heads": (
        "h = Reshape(x, s) m = Add(h, r) y = Reshape(m, t)",
        {"s": [2, 2, 6], "r": (2, 2, 6), "t": [1, -1]},
    ),
    "time first": (
        "t = Transpose<perm = [1, 0, 2]>(x) f = Reshape(t, s) g = Gemm(f, w, table) "
        "u = Reshape(g, r) b = Transpose<perm = [1, 0, 2]>(u) y = Add(b, x)",
        {"s": [4, 6], "r": [4, 1, 6]},
    ),
    "in the middle of an axis": (
        "t = Transpose<perm = [1, 0, 2]>(x) f = Reshape(t, last) y = Softmax(f)",
        {},
    ),
    "token": ("y = Concat<axis = 1>(token, x)", {}),
    "stacked": ("e = Exp(x) c = Concat<axis = 0>(x, e) y = ReduceMax(c, zero)", {}),
    "squeezed": ("s = Squeeze(x) m = MatMul(s, w) y = Unsqueeze(m, zero)", {}),
    "first row": ("r = Gather(x, first) t = Transpose(r) y = MatMul(r, t)", {}),
    "sliced batch": ("y = Slice(x, zero, one, zero)", {}),
    "sliced vector": ("f = Reshape(x, last) y = Slice(f, one, last)", {}),
    "sliced by int32": (
        "f = Reshape(x, last) y = Slice(f, a, b)",
        {"a": np.int32([1]), "b": np.int32([5])},
    ),
    "mean of all": ("m = ReduceMean<keepdims = 0>(x) y = Sub(x, m)", {}),
    "scalar": ("y = ReduceSum<keepdims = 0>(x)", {}),
    "scalar raised": ("m = ReduceMax<keepdims = 0>(x) y = Unsqueeze(m, s)", {"s": [0, 1]}),
    "broadcast over the batch": ("s = Add(x, cube) y = ReduceSum(s, zero)", {}),
    "expanded": ("e = Expand(x, s) y = Flatten<axis = 0>(e)", {"s": [2, 4, 6]}),
    "tiled": ("t = Tile(x, s) y = ReduceSum(t, zero)", {"s": [2, 1, 2]}),
    "padded": ("y = Pad(x, s)", {"s": [0, 1, 0, 0, 0, 2]}),
    "count": ("n = Size(x) f = Cast<to = 1>(n) y = Div(x, f)", {}),
    "sizes": ("s = Shape(x) z = ConstantOfShape(s) y = Concat<axis = 2>(x, z)", {}),
    "weights on the left": ("t = Transpose<perm = [0, 2, 1]>(x) y = MatMul(table, t)", {}),
    "einsum": ('y = Einsum<equation = "bij,kj->bik">(x, table)', {}),
    "best row": (
        "s = ReduceSum<keepdims = 0>(x, two) i = ArgMax<axis = 1, keepdims = 0>(s) "
        "r = Squeeze(x, zero) y = Gather(r, i)",
        {},
    ),
    "best elements": ("b, i = TopK(x, two) y = GatherElements<axis = 2>(x, i)", {}),
    "picked": ("y = GatherND(x, i)", {"i": [[[0, 3], [0, 1]]]}),
    "written": ("y = ScatterND(x, i, u)", {"i": [[0, 2]], "u": (1, 6)}),
    "resized": ('u = Unsqueeze(x, one) y = Resize(u, "", "", s)', {"s": [1, 1, 8, 9]}),
    "sampled": ("u = Unsqueeze(x, one) y = GridSample(u, g)", {"g": (1, 3, 3, 2)}),
    "split": ("s = SplitToSequence<axis = 1, keepdims = 0>(x) y = SequenceAt(s, second)", {}),
    "running sum": ("f = Reshape(x, last) y = CumSum(f, first)", {}),
    "branch on a size": (
        "s = Shape<end = 1>(x) c = Equal(s, one) y = If(c) <then_branch = a () => (float[] p) "
        "{ q = Squeeze(x, zero) p = Flatten<axis = 0>(q) }, else_branch = b () => (float[] n) "
        "{ n = Neg(x) }>",
        {},
    ),
    "normalised": ("y = MeanVarianceNormalization<axes = [0, 1]>(x)", {}),
    "shifted": ("y = Pad(x, s)", {"s": [1, 0, 0, -1, 0, 0]}),
    "fused": ("g = com.microsoft.BiasGelu(x, v) y = com.microsoft.FusedMatMul(g, w)", {}),
    "no data": ("y = Identity(token)", {}),
}


@pytest.mark.parametrize(("body", "stored"), BODIES.values(), ids=BODIES)
def test_an_idiom(body, stored, tmp_path):
    check(model(body, **stored), tmp_path)


def test_a_recurrent_state_keeps_its_axis(tmp_path):
    body = """t = Transpose<perm = [1, 0, 2]>(x)
        o, h = GRU<hidden_size = 2>(t, a, r, "", "", s)  y = Squeeze(o, one)"""
    check(model(body, a=(1, 6, 6), r=(1, 6, 2), s=(1, 1, 2)), tmp_path, axis=1)


@pytest.mark.parametrize(
    "name", ["inferred", "first row", "mean of all", "count", "sizes", "best row"]
)
def test_other_sizes_stay_free(name, tmp_path):
    body, stored = BODIES[name]
    check(model(body, "float[1, n, 6] x", **stored), tmp_path, (5, 6))


def test_an_old_opset(tmp_path):
    body = "u = Unsqueeze<axes = [0]>(x) s = Softmax<axis = 0>(u) y = ReduceMean<axes = [0, 1]>(s)"
    check(model(body, opset=9), tmp_path)


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(data=st.data())
def test_any_chain_of_rearrangements(data, tmp_path_factory):
    shape, steps, stored = [1, 4, 6], [], {}
    for i in range(4):
        order = data.draw(st.permutations(range(len(shape))))
        shape = data.draw(
            st.permutations(data.draw(st.sampled_from([[24], [2, 12], [1, 4, 6], [1, 2, 3, 4]])))
        )
        axis = data.draw(st.integers(0, len(shape) - 1))
        stored |= {f"s{i}": shape, f"a{i}": tuple(shape[axis:])}
        steps.append(
            f"t{i} = Transpose<perm = {list(order)}>(x{i}) r{i} = Reshape(t{i}, s{i}) "
            f"m{i} = Mul(r{i}, a{i}) x{i + 1} = Softmax<axis = {axis}>(m{i})"
        )
    body = f"x0 = Identity(x) {' '.join(steps)} y = Flatten<axis = 0>(x4)"
    check(model(body, **stored), tmp_path_factory.mktemp("chain"))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("i = NonZero(x) y = Cast<to = 1>(i)", "NonZero 'i' .* size that depends"),
        (
            "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)",
            "DynamicQuantizeLinear 'q'",
        ),
        ("p, i = MaxPool<kernel_shape = [2]>(x) y = Cast<to = 1>(i)", "MaxPool 'p' .* all rows"),
        ("r = RandomNormal<shape = [6], seed = 1.0>() y = Add(x, r)", "RandomNormal 'r' is random"),
        ("i = ArgMax(x) n = ReduceMax(i) s = Reshape(n, one) y = ConstantOfShape(s)", "Shape 'y'"),
        (
            "i = ArgMax(x) n = ReduceMax(i) e = Reshape(n, one) y = Slice(x, e, two, two)",
            "Slice 'y' takes its input 1",
        ),
        (
            'y = Loop(second, "", x) <body = b (int64 i, bool c, float[] h) => (bool d, float[] z) '
            "{ d = Identity(c) z = Neg(h) }>",
            "Loop 'y'",
        ),
    ],
)
def test_what_cannot_be_made_true_is_refused_by_name(body, message):
    with pytest.raises(onnx_fx.UnsupportedError, match=f"dynamic_batch=True.*{message}"):
        onnx_fx.load(model(body), dynamic_batch=True)


BRANCH = """y = If(c) <then_branch = a () => (float[] p) { p = Neg(x) },
    else_branch = b () => (float[] q) { q = Abs(x) }>"""


@pytest.mark.parametrize(
    ("signature", "body", "message"),
    [
        ("float[1, 4] x, int64 rate", f"c = Equal(rate, hertz) {BRANCH}", "If 'y' may not"),
        ("float[1, n] x", f"n = Size(x) c = Equal(n, hertz) {BRANCH}", "If 'y' may not"),
        ("float[1, n] x", "y = Squeeze(x)", "Squeeze 'y' names no axes"),
        ("float[1, 4] x, int64 a", "y = CumSum(x, a)", "CumSum 'y' takes its axis"),
    ],
)
def test_what_holds_only_for_some_calls_is_refused(signature, body, message):
    with pytest.raises(onnx_fx.UnsupportedError, match=message):
        onnx_fx.load(model(body, signature, hertz=16000), dynamic_batch=True)


def test_a_branch_on_the_batch_is_settled_though_other_sizes_are_free(tmp_path):
    body, _ = BODIES["branch on a size"]
    check(model(body, "float[1, n, 6] x"), tmp_path, (5, 6))


def test_an_axis_that_a_stride_shrinks_to_one_in_the_trial(tmp_path):
    body = """f = Conv<strides = [16]>(x, filters) t = Transpose<perm = [2, 0, 1]>(f)
        r = Reshape(t, s) h = Tanh(r) b = Reshape(h, back) y = ReduceMean<keepdims = 0>(b, zero)"""
    stored = {"filters": (6, 3, 1), "s": [-1, 6], "back": [-1, 1, 6]}
    check(model(body, "float[1, 3, n] x", **stored), tmp_path, (3, 70))


@pytest.mark.parametrize("k", [0, 1, 2, 3])
def test_a_size_that_an_input_sets(k):
    body = """u = Unsqueeze(k, zero) s = Concat<axis = 0>(u, rest) r = Reshape(x, s)
        m = Softmax<axis = 0>(r) y = Flatten<axis = 0>(m)"""
    proto = model(body, "float[1, 4, 6] x, int64 k", rest=[-1])
    x, k = normal(3, 4, 6), np.array(k)
    rows = [run_onnxruntime(proto, [row[None], k])[0] for row in x]
    assert_same(run_module(onnx_fx.load(proto, dynamic_batch=True), [x, k]), [np.concatenate(rows)])


def test_what_fails_for_a_row_alone_fails_in_a_batch():
    picking = model("y = Gather<axis = 1>(x, i)", "float[1, 4] x, int64[1] i")
    module, x = onnx_fx.load(picking, dynamic_batch=True), torch.arange(8.0).view(2, 4)
    assert module(x, torch.tensor([-4, 3])).tolist() == [[0], [7]]
    for indices in [4, 0], [0, -5], [9, 0]:
        with pytest.raises((IndexError, RuntimeError)):
            module(x, torch.tensor(indices))
    pairs = onnx_fx.load(model("y = Reshape(x, s)", "float[1, n] x", s=[-1, 2]), dynamic_batch=True)
    with pytest.raises(RuntimeError):
        pairs(torch.ones(2, 3))


@pytest.mark.parametrize("wrap", [lambda module: module, torch.jit.script])
def test_the_sizes_that_the_rewrite_relies_on_are_checked(wrap):
    body = "f = Reshape(x, last) m = Softmax(f) y = Add(m, z)"
    module = wrap(onnx_fx.load(model(body, "float[1, 4] x, float[1] z"), dynamic_batch=True))
    assert module(torch.ones(2, 4), torch.zeros(2)).tolist() == [0.25] * 8
    for rows, size in (2, 8), (1, 4):
        with pytest.raises((onnx_fx.InputError, torch.jit.Error), match="dynamic_batch=True"):
            module(torch.ones(2, size), torch.zeros(rows))


def test_declared_sizes_that_it_does_not_rely_on_stay_free():
    body = "f = Conv(x, filters) m = GlobalAveragePool(f) y = Reshape(m, s)"
    proto = model(body, "float[1, 3, 8] x", filters=(6, 3, 2), s=[1, 6])
    x = torch.randn(3, 3, 20)
    rows = torch.cat(list(map(onnx_fx.load(proto), x.split(1))))
    torch.testing.assert_close(onnx_fx.load(proto, dynamic_batch=True)(x), rows)


def test_the_trial_catches_a_wrong_rule(monkeypatch):
    monkeypatch.setitem(rules._RULES, ("", "Softmax"), rules.Rule(rules.first_axis, None))
    with pytest.raises(onnx_fx.UnsupportedError, match="Softmax 'y' gives a row another"):
        onnx_fx.load(model("y = Softmax<axis = 0>(x)"), dynamic_batch=True)


def test_a_cut_leaves_out_what_is_refused(tmp_path):
    proto = model("f = Reshape(x, s) i = NonZero(f) y = Cast<to = 1>(i)", s=[1, -1])
    onnx_fx.save(onnx_fx.load(proto, outputs=["f"], dynamic_batch=True), tmp_path / "cut.onnx")
    assert run_onnxruntime(tmp_path / "cut.onnx", [normal(3, 4, 6)])[0].shape == (3, 24)


def test_a_file_for_another_batch_is_refused():
    with pytest.raises(onnx_fx.UnsupportedError, match="no input has a first axis of size 1"):
        onnx_fx.load(model("y = Neg(x)", "float[8, 6] x"), dynamic_batch=True)
