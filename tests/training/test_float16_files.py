"""Float16 files give what onnxruntime gives on a CPU, and train as they are."""

import copy
import pickle
import shutil

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

import onnx_fx
from tests.support import pretrained
from tests.support.cases import CASES, assert_same, check_case, data_sets, model_path
from tests.support.exporting import edited
from tests.support.models import parse, run_module, run_onnxruntime
from tests.support.modes import check_in_modes
from tests.support.weights import normal, with_weights

# Each turns `x`, which is 2049, 1e5 or 0.1, into `y`.
ROUNDING = {
    "there and back": "h = Cast<to=10>(x) y = Cast<to=1>(h)",
    "like another": "h = CastLike(x, one) y = Cast<to=1>(h)",
    "back by a detour": "h = Cast<to=10>(x) r = Reshape(h, flat) y = Cast<to=1>(r)",
    "back and onwards": """h = Cast<to=10>(x) a = Cast<to=1>(h) m = Mul(h, half) b = Cast<to=1>(m)
        y = Add(a, b)""",
    "to an integer": "s = Min(x, most) h = Cast<to=10>(s) n = Cast<to=7>(h) y = Cast<to=1>(n)",
    "from an integer": "n = Cast<to=7>(x) h = Cast<to=10>(n) y = Cast<to=1>(h)",
    "before arithmetic": "h = Cast<to=10>(x) m = Mul(h, half) y = Cast<to=1>(m)",
    "twice before arithmetic": """h = Cast<to=10>(x) g = Cast<to=10>(h) m = Mul(g, half)
        y = Cast<to=1>(m)""",
    "a test for overflow": "h = Cast<to=10>(x) m = Add(h, one) i = IsInf(m) y = Cast<to=1>(i)",
    "a loop's state": """h = Cast<to=10>(x) z = Loop(three, "", h) <body = b (int64 i, bool c,
        float16[N] s) => (bool d, float16[N] t) { d = Identity(c) t = Add(s, half) }>
        y = Cast<to=1>(z)""",
}
CONSTANTS = {
    "one": np.float16([1]),
    "half": np.float16(0.5),
    "most": np.float32(6e4),
    "flat": np.array([-1]),
    "three": np.array(3),
}
NUMBERS = np.float32([2049, 1e5, 0.1])
CONVERTED = [
    *("dynamo_lstm_fused", "dynamo_scan_linear_attention", "tf2onnx_masked_bigru"),
    *("torchscript_crf_viterbi", "torchscript_kv_cache_decoder", "torchscript_nested_loops_if"),
    "torchscript_split_unbind",
]


def _rounding_model(name):
    return with_weights(f"g (float[N] x) => (float[] y) {{ {ROUNDING[name]} }}", CONSTANTS, 21)


def _exactly(actual, expected):
    assert_same(actual, expected, 1e-6, 0)


def _converted(path):
    return convert_float_to_float16(onnx.load(path), keep_io_types=False)


def _halved(arrays):
    return [x.astype(np.float16) if x.dtype == np.float32 else x for x in arrays]


@pytest.mark.parametrize("name", ROUNDING)
def test_values_are_rounded_where_onnxruntime_rounds_them(name):
    check_in_modes(_rounding_model(name), [NUMBERS], compare=_exactly)


@pytest.mark.parametrize("name", ROUNDING)
def test_nothing_is_rounded_after_float(name):
    text = ROUNDING[name].replace("to=10", "to=1").replace("float16", "float")
    wide = {key: x.astype("f") if x.dtype == "e" else x for key, x in CONSTANTS.items()}
    original = with_weights(f"g (float[N] x) => (float[] y) {{ {text} }}", wide, 21)
    module = pickle.loads(pickle.dumps(onnx_fx.load(_rounding_model(name)))).float()
    _exactly(run_module(module, [NUMBERS]), run_onnxruntime(original, [NUMBERS]))


@pytest.mark.parametrize("name", ["there and back", "before arithmetic", "a test for overflow"])
def test_a_traced_export_rounds_alike(name, tmp_path):
    model, path = _rounding_model(name), tmp_path / "traced.onnx"
    onnx_fx.export(edited(onnx_fx.load(model)), (torch.from_numpy(NUMBERS),), path)
    _exactly(run_onnxruntime(path, [NUMBERS]), run_onnxruntime(model, [NUMBERS]))


def test_inductor_rounds_every_float_as_a_cast_does():
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    between = (halves[1:] + halves[:-1]) / 2
    x = torch.cat([halves, between, between * 1.000001, torch.tensor([65519.9, 65520, -1e38])])
    text = "g (float[N] x) => (float[] y) { h = Cast<to=10>(x) f = Cast<to=1>(h) y = Neg(f) }"
    y = torch.compile(onnx_fx.load(parse(text)), options={"epilogue_fusion": True})(x)
    torch.testing.assert_close(y, -x.half().float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("case", [case for case in CASES if case.startswith("float16/")])
def test_squares_sums_and_positions_survive_half(case):
    check_case(onnx_fx.load(model_path(case)).half(), case, rtol=1e-2, atol=1e-2)


def test_a_product_may_exceed_float16_until_half_narrows_it():
    text = "g (float16[N, 4] x) => (float16[] y) { p = MatMul(x, w) y = Div(p, large) }"
    model = with_weights(text, {"w": 100 * normal(4, 3).astype("e"), "large": np.float16(1000)})
    feeds = [1000 * normal(2, 4).astype("e")]
    check_in_modes(model, feeds)
    module, seen = onnx_fx.load(model).half(), []
    module.linear.register_forward_hook(lambda layer, x, y: seen.extend([layer.weight, *x, y]))
    run_module(module, feeds)
    assert [x.dtype for x in seen] == [torch.float16] * 3


@pytest.mark.parametrize("to", [onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_positions_are_not_rounded_in_a_wider_model(to, dtype):
    text = f"""g (int64[T] n) => (float[] y) <int64[1] last = {{1}}> {{
        h = Cast<to={to}>(n) angles = Unsqueeze(h, last) c = Cos(angles) y = Cast<to=1>(c) }}"""
    positions = torch.arange(2044, 2056)
    y = onnx_fx.load(parse(text, 22)).to(dtype)(positions)
    torch.testing.assert_close(y[:, 0], positions.cos().to(dtype), rtol=0, atol=1e-6)


def test_reading_the_shape_of_a_cast_does_not_make_it_round():
    text = """g (int64[2] n) => (float16[] y) {
        h = Cast<to=10>(n) s = Shape(h) c = Cos(h) y = Reshape(c, s) }"""
    check_in_modes(parse(text), [np.array([2049, 2051])], modes=["eager"])


def test_a_limit_that_is_an_input_is_not_rounded_after_float():
    text = "g (float16[1] limit) => (int64[] n) { f = Floor(limit) n = Cast<to=7>(f) }"
    assert onnx_fx.load(parse(text)).float()(torch.tensor([2049.5])).item() == 2049


def test_a_users_operator_gets_the_type_that_the_file_says():
    seen = []
    onnx_fx.op("Look", domain="local")(lambda x: seen.append(x.dtype) or x)
    text = """g (float16[2, 4] x) => (float16[] y) { r = Relu(x) a = local.Look(r)
        p = MatMul(a, w) b = local.Look(p) y = MatMul(v, b) }"""
    w, v, x = (normal(*shape).astype("e") for shape in [(4, 3), (2, 2), (2, 4)])
    actual = run_module(onnx_fx.load(with_weights(text, {"w": w, "v": v})), [x])
    assert_same(actual, [v @ (x.clip(0) @ w)], 1e-2, 1e-2)
    assert seen == [torch.float16] * 2


@pytest.mark.parametrize("name", CONVERTED)
def test_an_exported_model_after_the_converter(name):
    case = f"exported/{name}"
    inputs = data_sets(case)[0][0]
    model, inputs = _converted(model_path(case)), _halved(inputs)
    expected = run_onnxruntime(model, inputs)
    assert_same(run_module(onnx_fx.load(model), inputs), expected, 3e-3, 3e-3)


def test_a_decoder_writes_into_its_float16_cache(tmp_path):
    folder = shutil.copytree(pretrained.EXPORTED / "llama", tmp_path / "llama")
    onnx.save(_converted(folder / "model.onnx"), folder / "model.onnx")
    model, original = onnx_fx.from_pretrained(folder), pretrained.original("llama")
    ids = pretrained.prompts(model, [6])["input_ids"]
    with torch.no_grad():
        cache = model(ids[:, :4], use_cache=True).past_key_values
        logits = [model(ids[:, [i]], past_key_values=cache).logits for i in (4, 5)]
        expected = original(ids).logits[:, 4:].half()
    torch.testing.assert_close(torch.cat(logits, 1), expected, rtol=1e-2, atol=1e-2)


def test_the_manuals_training_loop(tmp_path):
    torch.manual_seed(0)
    model = _converted(model_path("").parents[2] / "examples/models/lstm_loop.onnx")
    module, losses = onnx_fx.load(model).train(), []
    inputs = [torch.randn(20, 4, 8), *torch.zeros(2, 4, 16)]
    optimiser = torch.optim.AdamW(module.parameters(), lr=0.01)
    for _ in range(10):
        optimiser.zero_grad()
        losses.append((module(*inputs)[1] - 0.5).square().mean())
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] / 2
    onnx_fx.save(module, tmp_path / "tuned.onnx")
    feeds = _halved([x.numpy() for x in inputs])
    assert_same(run_onnxruntime(tmp_path / "tuned.onnx", feeds), run_module(module, feeds), 0, 1e-2)


def test_an_untouched_file_is_saved_as_it_was(tmp_path):
    model = _converted(model_path("exported/torchscript_selective_scan"))
    onnx_fx.save(copy.deepcopy(onnx_fx.load(model)), tmp_path / "same.onnx")
    stored = [
        {x.name: onnx.numpy_helper.to_array(x).tobytes() for x in file.graph.initializer}
        for file in (model, onnx.load(tmp_path / "same.onnx"))
    ]
    assert stored[0] == stored[1]


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_save_refuses_new_nan_but_not_the_files_own(dtype, tmp_path):
    kind, path = "float16" if dtype == np.float16 else "float", tmp_path / "model.onnx"
    text = f"g ({kind}[2000] x) => ({kind}[] y) {{ p = Mul(x, w) y = Add(p, gaps) }}"
    weights = {"w": normal(2000).astype(dtype), "gaps": np.full(2000, np.nan, dtype)}
    module = onnx_fx.load(with_weights(text, weights))
    onnx_fx.save(module, path)
    written = path.read_bytes()
    nn.init.constant_(module.w[-1:], np.nan)
    with pytest.raises(onnx_fx.InputError, match="'w' has NaN"):
        onnx_fx.save(module, path)
    assert path.read_bytes() == written
