"""Other dtypes and devices change neither trip counts nor shapes, and make no NaN."""

import copy
import functools
import pickle

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import onnx_fx
from tests.support.cases import CASES, assert_same, data_sets, model_path, to_torch
from tests.support.models import parse, run_module, run_onnxruntime
from tests.support.modes import compile_whole
from tests.support.weights import normal, with_weights

HALVES = [torch.float16, torch.bfloat16]
DTYPES = [*HALVES, torch.float64]

# They stop at a token, or select by a score, that the weights compute and that bfloat16 flips.
DECIDED_BY_VALUES = (
    "bench/greedy_decode",
    "exported/torchscript_detection_lists",
    "exported/torchscript_seq2seq_eos",
)
# Among its hundreds of choices of a token, some are so close that float16 flips them too.
CLOSELY_DECIDED = ("timed/transducer",)
# These take counts and conditions from sizes alone, so they need no values.
ON_META = [
    "corners/if_condition_comes_from_a_dynamic_shape",
    "corners/resize_rounds_ties_down_and_uses_the_given_scale",
    "exported/dynamo_lstm_fused",
    "exported/dynamo_scan_linear_attention",
    "exported/onnxscript_sequence_map_resize",
    "exported/skl2onnx_knn_regressor",
    "exported/tf2onnx_custom_cell_rnn",
    "exported/tf2onnx_masked_bigru",
    "exported/tf2onnx_scan_returns",
    "exported/torchscript_crf_viterbi",
    "exported/torchscript_selective_scan",
    "exported/torchscript_split_unbind",
    "reported/batchnorm_opset7_weights_listed_as_inputs",
    "reported/conv_between_quantize_pairs",
    "reported/conv_same_upper_with_dynamic_size",
]


@functools.cache
def _loaded(case):
    return onnx_fx.load(model_path(case))


def _arrays(value):
    return [leaf for leaf in tree_leaves(value) if hasattr(leaf, "shape")]


def _on(device, value):
    return tree_map(lambda x: x.to(device) if isinstance(x, torch.Tensor) else x, value)


def _check_like(actual, expected, dtype, shapes=True):
    actual, expected = _arrays(actual), _arrays(expected)
    if shapes:
        assert [tuple(y.shape) for y in actual] == [y.shape for y in expected]
    for y, wanted in zip(actual, expected):
        if wanted.dtype.kind == "f":
            assert dtype in (None, y.dtype)
            assert y.is_meta or y.isnan().any() == np.isnan(wanted).any()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_case_in_another_dtype(case, dtype):
    module = copy.deepcopy(_loaded(case)).to(dtype)
    may_flip = case in DECIDED_BY_VALUES and dtype == torch.bfloat16
    may_flip |= case in CLOSELY_DECIDED and dtype in HALVES
    for inputs, expected in data_sets(case):
        actual = run_module(module, inputs)
        _check_like(actual, expected, dtype, shapes=not may_flip)


@pytest.mark.parametrize("case", CASES)
def test_case_under_autocast(case):
    for inputs, expected in data_sets(case):
        with torch.autocast("cpu"):
            actual = run_module(_loaded(case), inputs)
        _check_like(actual, expected, None, shapes=case not in DECIDED_BY_VALUES)


@pytest.mark.parametrize(
    "norm", ["LayerNormalization(x, w, b)", "BatchNormalization(x, w, b, w, w)"]
)
def test_autocast_may_narrow_a_computed_bias_alone(norm):
    text = f"g (float[3, 4] x) => (float[] y) {{ b = MatMul(w, v) y = {norm} }}"
    model, feeds = with_weights(text, {"w": np.abs(normal(4)), "v": (4, 4)}), [normal(3, 4)]
    with torch.autocast("cpu"):
        actual = run_module(onnx_fx.load(model), feeds)
    assert_same(actual, run_onnxruntime(model, feeds), 0.02, 0.02)


@pytest.mark.parametrize("case", ON_META)
def test_case_on_the_meta_device(case):
    module = copy.deepcopy(_loaded(case)).to("meta", torch.float16)
    inputs, expected = data_sets(case)[0]
    actual = module(*_on("meta", to_torch(inputs)))
    assert all(y.is_meta for y in _arrays(actual))
    _check_like(actual, expected, torch.float16)


ROWS = "(int64 i, bool c) => (bool d, float[] r) { d = Identity(c) r = Mul(x, w) }"
COUNTING = """
    (int64 i, bool c, float k) => (bool d, float next, float[] r) {{
        {step}
        d = Less(next, limit)
        scale = Div(k, limit)
        scaled = Mul(x, scale)
        r = Mul(scaled, w)
    }}"""
# Each makes a number of rows from the integer `n`.
COUNTS = {
    "a trip count divided in floats": f"""
        f = Cast<to=1>(n) q = Div(f, third) up = Ceil(q) m = Cast<to=7>(up)
        y = Loop(m, yes) <body = b {ROWS}>""",
    "a float counter": f"""
        limit = Cast<to=1>(n)
        last, y = Loop("", yes, zero) <body = b {COUNTING.format(step="next = Add(k, one)")}>""",
    "a counter that passes through a branch": """
        limit = Cast<to=1>(n)
        last, y = Loop("", yes, zero) <body = b """
    + COUNTING.format(
        step="""early = Less(k, one)
        next = If(early) <then_branch = t () => (float a) { a = Identity(one) },
                          else_branch = e () => (float z) { z = Add(k, one) }>"""
    )
    + ">",
    "integers compared as floats": """
        last, y = Loop("", yes, start) <body = b (int64 i, bool c, int64 k)
            => (bool d, int64 next, float[] r) {
                next = Add(k, two) a = Cast<to=1>(next) z = Cast<to=1>(n) d = Less(a, z)
                r = Mul(x, w) }>""",
    "a count that a loop returns": """
        total = Loop(n, yes, zero) <body = b (int64 i, bool c, float k) => (bool d, float next) {
            d = Identity(c) next = Add(k, third) }>
        m = Cast<to=7>(total) dims = Unsqueeze(m, first) y = ConstantOfShape(dims)""",
    "a count that a scan sums": """
        steps = Range(start, n, two) floats = Cast<to=1>(steps)
        top = Scan(zero, floats) <num_scan_inputs = 1, body = b (float k, float r) => (float next) {
            next = Max(k, r) }>
        y = Range(zero, top, one)""",
    "a size in a sequence that is data too": """
        f = Cast<to=1>(n) both = SequenceConstruct(f, third) size = SequenceAt(both, start)
        more = SequenceInsert(both, r0) all = ConcatFromSequence<axis=0, new_axis=1>(more)
        least = ReduceMin(all) steps = Range(zero, size, one) y = Mul(steps, least)""",
    "counts that a loop appends": """
        none = SequenceEmpty()
        counts = Loop(n, yes, none) <body = b (int64 i, bool c, seq(float) s)
            => (bool d, seq(float) t) {
                d = Identity(c) f = Cast<to=1>(i) t = SequenceInsert(s, f) }>
        all = ConcatFromSequence<axis=0, new_axis=1>(counts) top = ReduceMax<keepdims=0>(all)
        y = Range(zero, top, one)""",
    "a float range": "f = Cast<to=1>(n) r = Range(zero, f, third) y = Mul(r, r0)",
    "a scale from sizes": """
        dims = Unsqueeze(n, first) f = Cast<to=1>(dims) scales = Mul(f, third)
        y = Resize(x, "", scales)""",
    "a scale that is an input": """
        dims = Unsqueeze(n, first) long = Expand(r0, dims) scales = Unsqueeze(ratio, first)
        y = Resize(long, "", scales)""",
    "a size times an input": """
        f = Cast<to=1>(n) g = Mul(f, ratio) h = Floor(g) m = Cast<to=7>(h)
        dims = Unsqueeze(m, first) y = Expand(r0, dims)""",
    "a size times a number that is data too": """
        f = Cast<to=1>(n) g = Mul(f, r0) h = Floor(g) m = Cast<to=7>(h)
        dims = Unsqueeze(m, first) y = Expand(r0, dims)""",
    "a sum of rounded durations": """
        dims = Unsqueeze(n, first) long = Expand(r0, dims) whole = Ceil(long)
        total = ReduceSum(whole) m = Cast<to=7>(total) y = Expand(r0, m)""",
    "a product of matrices": """
        dims = Unsqueeze(n, first) f = Cast<to=1>(dims) p = MatMul(f, f) q = Sqrt(p)
        m = Cast<to=7>(q) size = Unsqueeze(m, first) y = Expand(r0, size)""",
}


def _counting_model(name):
    text = f"""g (float[2] x, int64 n, float ratio, float r0) => (float[] y)
        <float zero = {{0}}, float one = {{1}}, float third = {{0.7}}, bool yes = {{1}},
         int64 start = {{0}}, int64 two = {{2}}, int64[1] first = {{0}}> {{ {COUNTS[name]} }}"""
    return with_weights(text, {"w": (2,)})


def _feeds(n):
    numbers = {"n": np.array(n), "ratio": np.array(1.7, "f"), "r0": np.array(0.75, "f")}
    return {"x": normal(2)} | numbers


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", COUNTS)
def test_counts_are_those_of_the_file(name, dtype):
    model = _counting_model(name)
    module = onnx_fx.load(model).to(dtype)
    for n in (7, 259, 2051):
        (actual,), (expected,) = run_module(module, _feeds(n)), run_onnxruntime(model, _feeds(n))
        assert (actual.shape, actual.dtype) == (expected.shape, dtype)
        np.testing.assert_allclose(actual.double(), expected, rtol=0.03, atol=1e-3)


@pytest.mark.parametrize("name", COUNTS)
def test_counts_under_autocast(name):
    model = _counting_model(name)
    with torch.autocast("cpu"):
        (actual,) = run_module(onnx_fx.load(model), _feeds(259))
    assert actual.shape == run_onnxruntime(model, _feeds(259))[0].shape


@pytest.mark.parametrize(
    "change",
    [
        lambda module: pickle.loads(pickle.dumps(module)).bfloat16(),
        lambda module: torch.jit.script(module.bfloat16()),
        lambda module: torch.compile(module.bfloat16(), backend="aot_eager"),
    ],
    ids=["pickled", "scripted", "compiled"],
)
@pytest.mark.parametrize(
    "name", ["a float counter", "a size times an input", "a size in a sequence that is data too"]
)
def test_counts_in_other_modes(name, change):
    torch.compiler.reset()
    model, feeds = _counting_model(name), _feeds(259)
    inputs = to_torch([*feeds.values()])
    actual = change(onnx_fx.load(model))(*inputs)
    assert actual.shape == run_onnxruntime(model, feeds)[0].shape
    assert actual.dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_positions_and_their_angles_are_not_rounded(dtype):
    model = parse("""g (float[N] x) => (float[] y, float[] picked)
        <int64 zero = {0}, int64 one = {1}, float rate = {0.9}> {
            n = Size(x) steps = Range(zero, n, one) f = Cast<to=1>(steps) angles = Mul(f, rate)
            waves = Sin(angles) y = Mul(x, waves)
            places = Cast<to=7>(angles) picked = Gather(x, places) }""")
    feeds = {"x": normal(3000)}
    actual = run_module(compile_whole(onnx_fx.load(model).to(dtype)), feeds)
    assert_same([y.float() for y in actual], run_onnxruntime(model, feeds), 0.02, 1e-3)


MASKING = {
    "product": "off = Sub(one, keep) bias = Mul(off, low) s = Add(x, bias)",
    "subtracted": "off = Sub(one, keep) high = Neg(low) bias = Mul(off, high) s = Sub(x, bias)",
    "selection": "b = Cast<to=9>(keep) s = Where(b, x, low)",
    "compared": """off = Sub(one, keep) bias = Mul(off, low) hidden = Equal(bias, low)
        again = Mul(bias, off) t = Add(x, again) s = Where(hidden, low, t)""",
}


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("low", [np.finfo("f").min, [np.finfo("f").min], -1e9, [-1e9]], ids=str)
@pytest.mark.parametrize("masking", MASKING)
def test_masks_make_no_nan(masking, low, dtype):
    text = f"""g (float[2, 3] x, int64[2, 3] mask) => (float[] y) <float one = {{1}}> {{
        keep = Cast<to=1>(mask) {MASKING[masking]} y = Softmax(s) }}"""
    model = with_weights(text, {"low": np.float32(low)})
    feeds = {"x": normal(2, 3), "mask": np.array([[1, 1, 0], [0, 0, 0]])}
    (actual,) = run_module(onnx_fx.load(model).to(dtype), feeds)
    assert_same(actual.float(), run_onnxruntime(model, feeds)[0], 0.02, 1e-3)


def test_a_mask_that_is_a_buffer_stays_finite():
    text = "g (float[40, 40] x) => (float[] y) { y = Mul(x, mask) }"
    module = onnx_fx.load(with_weights(text, {"mask": np.full([40, 40], -1e9, "f")})).half()
    assert module.mask.isfinite().all()
    assert not module(torch.zeros(40, 40)).any()


def test_scales_that_are_a_buffer_keep_their_dtype():
    text = "g (int8[2000] x) => (float[] y) { y = DequantizeLinear<axis=0>(x, scale) }"
    module = onnx_fx.load(with_weights(text, {"scale": np.full(2000, 1e-8, "f")})).half()
    assert module.scale.dtype == torch.float32
    assert_same(module(torch.full([2000], 100, dtype=torch.int8)), np.full(2000, 1e-6, "e"), 0, 0)


@pytest.mark.parametrize("eps", [1e-12, [1e-12]], ids=str)
@pytest.mark.parametrize("guard", ["Add(norm, eps)", "Max(norm, eps)", "Clip(norm, eps)"])
def test_epsilons_make_no_nan(guard, eps):
    text = f"""g (float[2, 2] x) => (float[] y) <int64[1] last = {{-1}}> {{
        norm = ReduceL2(x, last) safe = {guard} y = Div(x, safe) }}"""
    module = onnx_fx.load(with_weights(text, {"eps": np.float32(eps)})).half()
    assert_same(module(torch.tensor([[0.0, 0], [3, 4]])), np.float16([[0, 0], [0.6, 0.8]]))


def test_other_large_numbers_overflow_and_are_not_clamped():
    module = onnx_fx.load(
        with_weights("g (float[1] x) => (float[] y) { y = Mul(x, t) }", {"t": np.float32([1e5])})
    )
    assert module.half()(torch.ones(1)).isinf().all()


@pytest.mark.parametrize("dtype", [None, torch.float32, *DTYPES], ids=str)
def test_a_file_with_three_float_types(dtype):
    text = """g (float16[2, 4] x, int64 n) => (float16[] y, double[] z) <double third = {0.7}> {
        h = MatMul(x, w) f = Cast<to=1>(h) m = MatMul(f, v) y = Cast<to=10>(m)
        d = Cast<to=11>(n) e = Mul(d, third) count = Cast<to=7>(e) back = Cast<to=11>(count)
        wide = Cast<to=11>(m) s = Sub(e, back) z = Mul(wide, s) }"""
    model = with_weights(text, {"w": normal(4, 4).astype("e"), "v": (4, 3)})
    feeds = {"x": normal(2, 4).astype("e"), "n": np.array(9)}
    module = onnx_fx.load(model)
    actual = run_module(module.to(dtype) if dtype else module, feeds)
    assert [y.dtype for y in actual] == ([dtype] * 2 if dtype else [torch.float16, torch.float64])
    expected = [y.astype(float) for y in run_onnxruntime(model, feeds)]
    assert_same([y.double() for y in actual], expected, 0.08, 0.03)


def test_another_batch_size_than_the_file_fixes():
    text = """g (float[1, 2, 4, 4] x) => (float[1, 3] y) <int64[2] flat = {0, -1}> {
        c = Conv(x, k) f = Reshape(c, flat) shape = Shape(f) ones = ConstantOfShape(shape)
        s = Add(f, ones) y = Gemm(s, w) }"""
    model, x = with_weights(text, {"k": (2, 2, 3, 3), "w": (8, 3)}), normal(5, 2, 4, 4)
    one_by_one = np.concatenate([run_onnxruntime(model, [row[None]])[0] for row in x])
    assert_same(run_module(onnx_fx.load(model), [x]), [one_by_one])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_lstm_runs_under_autocast_on_any_cpu(dtype):
    text = "g (float[5, 2, 3] x) => (float[] y) { y = LSTM<hidden_size=4>(x, w, r) }"
    model, feeds = with_weights(text, {"w": (1, 16, 3), "r": (1, 16, 4)}), [normal(5, 2, 3)]
    with torch.autocast("cpu", dtype):
        actual = [y.float() for y in run_module(onnx_fx.load(model), feeds)]
    assert_same(actual, run_onnxruntime(model, feeds), 0.02, 0.02)
