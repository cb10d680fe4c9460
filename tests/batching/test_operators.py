"""With `dynamic_batch=True`, each row gets what onnxruntime gives it alone from the file."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnx_fx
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
    "name", ["inferred", "squeezed", "first row", "mean of all", "count", "sizes", "best row"]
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
        (
            "y = MeanVarianceNormalization<axes = [0, 1]>(x)",
            "Normalization 'y' gives a row another",
        ),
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


def test_a_cut_leaves_out_what_is_refused(tmp_path):
    proto = model("f = Reshape(x, s) i = NonZero(f) y = Cast<to = 1>(i)", s=[1, -1])
    onnx_fx.save(onnx_fx.load(proto, outputs=["f"], dynamic_batch=True), tmp_path / "cut.onnx")
    assert run_onnxruntime(tmp_path / "cut.onnx", [normal(3, 4, 6)])[0].shape == (3, 24)


def test_a_file_for_another_batch_is_refused():
    with pytest.raises(onnx_fx.UnsupportedError, match="no input has a first axis of size 1"):
        onnx_fx.load(model("y = Neg(x)", "float[8, 6] x"), dynamic_batch=True)
