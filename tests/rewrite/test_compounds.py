"""Spelled-out compounds become one call each, and give what the file gives."""

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

import onnx_fx
from onnx_fx.frontend import loading
from onnx_fx.loops.purity import calls_in
from onnx_fx.ops import activations, compounds
from tests.support.cases import assert_same, to_torch
from tests.support.loop_models import floats
from tests.support.models import parse, run_module, run_onnxruntime

LOWEST = np.finfo(np.float32).min
NUMBERS = {"half": 0.5, "one": 1, "two": 2, "three": 3, "six": 6, "zero": 0, "sixth": 1 / 6}
NUMBERS |= {"root": 2**0.5, "over_root": 0.5**0.5, "minus": -(0.5**0.5), "cubic": 0.044715}
NUMBERS |= {"slope": (2 / np.pi) ** 0.5, "quick": 1.702, "lowest": LOWEST, "inf": -np.inf}
CONSTANTS = {name: np.float32(x) for name, x in NUMBERS.items()} | {
    "mild": np.float32(-1e4),
    "deep_half": np.full((1, 1, 1), 0.5, np.float32),
    **{f"i{n}": np.array([n]) for n in (0, 4)},
    "last": np.array([-1]),
    "end": np.array([2**63 - 1]),
}


def _model(signature, nodes, opset=18):
    model = parse(f"g {signature} {{ {nodes} }}", opset)
    used = {name: x for name, x in CONSTANTS.items() if name in nodes}
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in used.items())
    return model


def _check(model, feeds, function, is_fused=True):
    module = onnx_fx.load(model)
    assert calls_in(module).count(function) == is_fused
    assert_same(run_module(module, feeds), run_onnxruntime(model, feeds))
    return module


ERF = "a = Div(x, root) b = Erf(a) c = Add(b, one) "
TANH = " u = Tanh(t) v = Add(one, u) w = Mul(v, half) y = Mul(x, w)"
SPELLINGS = {
    compounds.gelu: [
        ERF + "d = Mul(x, c) y = Mul(d, half)",
        ERF + "d = Mul(half, x) y = Mul(d, c)",
        "r = Sqrt(two) a = Div(x, r) b = Erf(a) c = Mul(b, half) d = Add(c, half) y = Mul(d, x)",
        "a = Mul(x, minus) b = Erf(a) c = Sub(one, b) d = Mul(x, c) y = Div(d, two)",
        "a = Pow(x, three) b = Mul(a, cubic) c = Add(x, b) t = Mul(c, slope)" + TANH,
        "a = Mul(x, cubic) b = Mul(a, x) c = Add(b, one) d = Mul(slope, x) t = Mul(c, d)" + TANH,
    ],
    activations.swish: [
        "a = Sigmoid(x) y = Mul(a, x)",
        "a = Mul(x, quick) b = Sigmoid(a) y = Mul(x, b)",
    ],
    activations.hard_swish: [
        "a = HardSigmoid<alpha=0.16666667>(x) y = Mul(x, a)",
        "a = Add(x, three) b = Clip(a, zero, six) c = Mul(x, b) y = Div(c, six)",
        "a = Add(x, three) b = Clip(a, zero, six) c = Mul(b, sixth) y = Mul(c, x)",
    ],
}
LOOKALIKES = [
    (compounds.gelu, ERF + "y = Mul(x, c)"),
    (compounds.gelu, ERF + "d = Mul(z, c) y = Mul(d, half)"),
    (compounds.gelu, ERF + "d = Mul(x, c) y = Mul(d, deep_half)"),
    (compounds.gelu, "a = Div(x, two) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)"),
    (activations.swish, "a = Sigmoid(z) y = Mul(a, x)"),
    (activations.swish, "a = Add(x, one) b = Sigmoid(a) y = Mul(b, x)"),
    (activations.hard_swish, "a = HardSigmoid(x) y = Mul(x, a)"),
]


@pytest.mark.parametrize(
    ("function", "nodes", "is_fused"),
    [(f, nodes, True) for f, spellings in SPELLINGS.items() for nodes in spellings]
    + [(*pair, False) for pair in LOOKALIKES],
)
def test_activations(function, nodes, is_fused):
    model = _model("(float[n, 9] x, float[n, 9] z) => (y)", nodes)
    _check(model, [floats(20, 9) * 4, floats(20, 9) + 1], function, is_fused)


def test_a_constant_that_trains_stays_a_node():
    model = _model("(float[n] x) => (y)", "a = Mul(x, quick) b = Sigmoid(a) y = Mul(x, b)")
    module = onnx_fx.load(model, trainable=["quick"])
    module(torch.randn(5)).sum().backward()
    assert module.quick.grad != 0


def test_in_a_body_and_saved_as_it_was(tmp_path):
    step = f"step (float[9] x) => (float[9] y) {{ {SPELLINGS[compounds.gelu][0]} }}"
    model = _model("(float[n, 9] xs) => (ys)", f"ys = Scan<num_scan_inputs=1, body={step}>(xs)")
    onnx_fx.save(_check(model, [floats(20, 9)], compounds.gelu), path := tmp_path / "saved.onnx")
    assert onnx.printer.to_text(onnx.load(path).graph.node[0]) == onnx.printer.to_text(
        model.graph.node[0]
    )


@pytest.mark.parametrize(("source", "is_fused"), [("x", True), ("z", False)])
def test_rotary(source, is_fused):
    model = _model(
        "(float[2, n, 8] x, float[2, n, 8] z, float[n, 8] cos, float[n, 8] sin) => (y)",
        f"""a = Slice(x, i0, i4, last) b = Slice({source}, i4, end, last) c = Neg(b)
        d = Concat<axis=-1>(c, a) e = Mul(d, sin) f = Mul(cos, x) y = Add(f, e)""",
    )
    feeds = [floats(2, 5, 8), floats(2, 5, 8) * 2, floats(5, 8), floats(5, 8) + 1]
    _check(model, feeds, compounds.rotate, is_fused)


HEADS = (
    "(float[b,h,n,d] q, float[b,l,g,d] k, float[b,g,l,d] v, float[b,1,n,l] m, bool[n,l] c) => (y)"
)
KEYS = "kt = Transpose<perm=[0, 2, 3, 1]>(k) "
SCORES = KEYS + "s = MatMul(q, kt) "
MIX = " p = Softmax(t) y = MatMul(p, v)"
ATTENTIONS = {
    "plain": SCORES + "t = Identity(s)" + MIX,
    "added": SCORES + "u = Div(s, three) t = Add(m, u)" + MIX,
    "two_masks": SCORES + "u = Add(s, m) t = Add(u, m)" + MIX,
    "kept": SCORES + "u = Mul(half, s) w = Where(c, u, lowest) t = Add(w, m)" + MIX,
    "filled": SCORES + "t = Where(c, inf, s)" + MIX,
    "guarded": KEYS
    + """a = Mul(q, half) b = Mul(kt, half) s = MatMul(a, b) t = Add(s, m) p = Softmax(t)
    n = IsNaN(p) w = Where(n, zero, p) y = MatMul(w, v)""",
    "by_width": KEYS
    + """z = Shape(q) w = Slice(z, last, end) f = Cast<to=1>(w) r = Sqrt(f) i = Div(one, r)
    j = Sqrt(i) a = Mul(q, j) b = Mul(kt, j) t = MatMul(a, b)"""
    + MIX,
}


def _heads(hidden, key_heads=3):
    rng = np.random.default_rng(0)
    q, k, v, mask = (
        rng.standard_normal(shape, np.float32)
        for shape in [(2, 3, 5, 8), (2, 5, key_heads, 8), (2, key_heads, 5, 8), (2, 1, 5, 5)]
    )
    mask[0, 0, 1], mask[1, 0, :, 3:] = hidden, hidden
    condition = np.tri(5, k=-1, dtype=bool)
    condition[4] = True
    return [q, k, v, mask, condition]


@pytest.mark.parametrize("hidden", [-1e9, LOWEST, -np.inf])
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_with_rows_that_see_nothing(name, hidden):
    model, feeds = _model(HEADS, ATTENTIONS[name]), _heads(hidden)
    with torch.profiler.profile() as profiler:
        _check(model, feeds, compounds.attend)
    assert any("flash_attention" in event.name for event in profiler.events())


def test_attention_that_broadcasts_its_keys():
    _check(_model(HEADS, ATTENTIONS["added"]), _heads(LOWEST, 1), compounds.attend)


@pytest.mark.parametrize(
    "nodes",
    [
        SCORES + "p = Softmax<axis=2>(s) y = MatMul(p, v)",
        SCORES + "t = Where(c, s, mild)" + MIX,
        SCORES + "u = Add(s, m) t = Mul(u, half)" + MIX,
        SCORES + "u = Tanh(s) t = Add(u, m)" + MIX,
        SCORES + "p = Softmax(s) w = MatMul(p, v) y = MatMul(p, w)",
    ],
)
def test_what_only_looks_like_attention(nodes):
    _check(_model(HEADS, nodes), _heads(-1e9), compounds.attend, is_fused=False)


@pytest.mark.parametrize("name", ["added", "kept", "by_width"])
def test_derivatives_of_attention_are_the_files(name, monkeypatch):
    model, inputs = _model(HEADS, ATTENTIONS[name]), to_torch(_heads(LOWEST))
    fused = onnx_fx.load(model)
    monkeypatch.setattr(loading, "fuse_compounds", lambda graph: None)
    found = []
    for module in fused, onnx_fx.load(model):
        q, k, v = (x.clone().requires_grad_() for x in inputs[:3])
        loss = module(q, k, v, *inputs[3:]).square().sum()
        first = torch.autograd.grad(loss, (q, k, v), create_graph=True)
        tangent = torch.func.jvp(lambda q, f=module: f(q, *inputs[1:]), (inputs[0],), (inputs[0],))[
            1
        ]
        found.append([*first, *torch.autograd.grad(first[0].square().sum(), (k, v)), tangent])
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


def test_attention_scripts_and_exports():
    model, feeds = _model(HEADS, ATTENTIONS["kept"]), _heads(-1e9)
    module, expected = onnx_fx.load(model), run_onnxruntime(model, feeds)
    program = torch.export.export(module, tuple(to_torch(feeds)))
    for other in torch.jit.script(module), program.module():
        assert_same(run_module(other, feeds), expected)
