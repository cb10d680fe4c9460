"""Nodes become torch's layers where those mean the same, and only there."""

import numpy as np
import pytest
import torch
from torch import nn

import onnx_fx
from tests.support.cases import assert_same
from tests.support.models import run_module, run_onnxruntime, run_reference
from tests.support.weights import layer_names, normal, with_weights

EPS = np.float32(1e-5)
TWO = np.float32(2)


def check(body, weights, shapes, layers, opset=17, declared=None, oracle=run_onnxruntime):
    """With no `declared` shape, `x` may have any rank."""
    model = with_weights(
        f"g (float[{declared or ''}] x) => (float[] y) {{ {body} }}", weights, opset
    )
    module = onnx_fx.load(model)
    assert layer_names(module) == layers
    for shape in shapes:
        feeds = {"x": normal(*shape)}
        assert_same(run_module(module, feeds), oracle(model, feeds))
    module(torch.from_numpy(normal(*shapes[0]))).sum().backward()
    for parameter in module.parameters():
        assert parameter.grad is not None and parameter.is_contiguous()
        assert parameter.untyped_storage().nbytes() == parameter.nbytes
    return module


@pytest.mark.parametrize(
    ("body", "weights", "keys"),
    [
        ("y = MatMul(x, w)", {"w": (3, 4)}, 1),
        ("m = MatMul(x, w) y = Add(b, m)", {"w": (3, 4), "b": (4,)}, 2),
        ("m = MatMul(x, w) y = Add(m, b)", {"w": (3, 4), "b": (1, 1, 4)}, 2),
        ("m = MatMul(x, w) y = Add(m, b)", {"w": (3, 1), "b": (1,)}, 2),
        ("m = MatMul(x, w) y = Add(m, b)", {"w": (3, 4), "b": (2, 4)}, 1),
        ("m = MatMul(x, w) y = Add(m, b)", {"w": (3, 1), "b": (2, 1)}, 1),
        ("m = MatMul(x, w) a = Add(m, b) y = Mul(a, m)", {"w": (3, 4), "b": (4,)}, 1),
        ("t = Transpose(w) y = MatMul(x, t)", {"w": (4, 3)}, 1),
        ("t = Transpose<perm=[0, 1]>(w) u = Identity(v) m = MatMul(x, t) y = MatMul(m, u)",
         {"w": (3, 3), "v": (3, 3)}, 1),
    ],
)  # fmt: skip
def test_matmul_at_every_rank(body, weights, keys):
    module = check(body, weights, [(2, 3), (3,), (5, 2, 3)], ["Linear"])
    (layer,) = [m for m in module.modules() if type(m) is nn.Linear]
    assert len(layer.state_dict()) == keys


@pytest.mark.parametrize(
    ("attributes", "w", "c", "layers"),
    [
        ("transB=1", (4, 3), (4,), ["Linear"]),
        ("transA=1", (3, 4), (1, 4), ["Linear"]),
        ("transB=0", (3, 4), (3, 1), ["Linear"]),
        ("transB=0", (3, 4), (), ["Linear"]),
        ("beta=0.0", (3, 4), (), ["Linear"]),
        ("beta=0.5", (3, 4), (4,), []),
        ("alpha=2.0", (3, 4), (4,), []),
    ],
)
def test_gemm(attributes, w, c, layers):
    check(f"y = Gemm<{attributes}>(x, w, c)", {"w": w, "c": c}, [(3, 3)], layers)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("padding", ["even", "uneven", "SAME_UPPER", "SAME_LOWER", "VALID"])
def test_convolution(op, rank, stride, padding):
    pads = {"even": [1] * 2 * rank, "uneven": [2] * rank + [1] * rank}.get(padding)
    attributes = f"pads={pads}" if pads else f'auto_pad="{padding}"'
    if op == "ConvTranspose" and pads:
        attributes += f", output_padding={[stride - 1] * rank}"
    body = f"y = {op}<{attributes}, strides={[stride] * rank}, group=2>(x, w, b)"
    shapes = [(2, 4, *[size] * rank) for size in (5, 6)]
    check(body, {"w": (4, 2, *[4, 3, 2][:rank]), "b": (4,)}, shapes, [f"{op}{rank}d"])


def test_a_bias_added_after_a_convolution_is_its_bias():
    body = "c = Conv<dilations=[2]>(x, w) r = Reshape(b, shape) y = Add(c, r)"
    weights = {"w": (4, 2, 3), "b": (4,), "shape": [1, -1, 1]}
    assert check(body, weights, [(1, 2, 8)], ["Conv1d"]).conv.bias.shape == (4,)


def test_a_vector_added_along_the_last_axis_is_no_bias():
    weights = {"w": (4, 2, 1), "b": (4,)}
    assert check("c = Conv(x, w) y = Add(c, b)", weights, [(1, 2, 4)], ["Conv1d"]).conv.bias is None


def test_convolution_with_a_computed_bias():
    check("c = Exp(b) y = Conv(x, w, c)", {"w": (4, 2, 1), "b": (4,)}, [(1, 2, 4)], ["Conv1d"])


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_embedding_takes_negative_indices(dtype):
    model = with_weights(f"g ({dtype}[N] i) => (float[] y) {{ y = Gather(w, i) }}", {"w": (5, 3)})
    module, feeds = onnx_fx.load(model), {"i": np.array([0, -1, 4, -5], dtype)}
    assert layer_names(module) == ["Embedding"]
    assert_same(run_module(module, feeds), run_onnxruntime(model, feeds))
    with pytest.raises(IndexError):
        run_module(module, [np.array([-6], dtype)])


def spelled(axes, centred=True, divide="q = Div(d, r)", bias="y = Add(s, b)"):
    centre = f"m = ReduceMean<axes={axes}>(x) d = Sub(x, m)" if centred else "d = Identity(x)"
    spread = f"p = Pow(d, two) v = ReduceMean<axes={axes}>(p) e = Add(v, eps) r = Sqrt(e)"
    return f"{centre} {spread} {divide} s = Mul(q, w) {bias}"


@pytest.mark.parametrize(
    ("body", "shape", "declared", "layers"),
    [
        (spelled([-1]), (4,), None, ["LayerNorm"]),
        (spelled([-1]), (1, 1, 1, 4), None, ["LayerNorm"]),
        (spelled([-1, -2]), (4, 4), None, ["LayerNorm"]),
        (spelled([2]), (4,), "N,M,4", ["LayerNorm"]),
        (spelled([-1], divide="i = Reciprocal(r) q = Mul(i, d)"), (4,), None, ["LayerNorm"]),
        (spelled([-1], centred=False), (4,), None, ["RMSNorm"]),
        (spelled([-1], divide="q = Div(x, r)"), (4,), None, []),
        (spelled([-1], divide="q = Div(r, d)"), (4,), None, []),
        (spelled([1]), (4,), "N,M,4", []),
        (spelled([1]), (4,), None, []),
        (spelled([-1, -2]), (4,), None, []),
        (spelled([-1]), (4, 1), None, []),
        (spelled([-1]).replace("Pow(d, two)", "Mul(d, d)"), (4,), None, ["LayerNorm"]),
        (spelled([-1]).replace("[-1]>(x)", "[-2]>(x)"), (4,), None, ["RMSNorm"]),
        ("y = LayerNormalization(x, w, b)", (4,), None, ["LayerNorm"]),
        ("y = LayerNormalization<axis=1>(x, w, b)", (4, 4), "N,4,4", ["LayerNorm"]),
        ("y = LayerNormalization<axis=-2>(x, w, b)", (4,), None, []),
        ("c = Exp(b) y = LayerNormalization(x, w, c)", (4,), None, ["LayerNorm"]),
    ],
)
def test_layer_norm(body, shape, declared, layers):
    weights = {"w": shape, "b": shape, "two": TWO, "eps": EPS}
    # onnxruntime's own fusion takes `r / d` for a LayerNorm.
    module = check(body, weights, [(2, 4, 4)], layers, declared=declared, oracle=run_reference)
    assert len(module.state_dict()) == 2


def test_rms_norm_operator():
    check("y = RMSNormalization(x, w)", {"w": (4,)}, [(2, 4), (4,)], ["RMSNorm"], opset=23)


def test_rms_norm_of_a_half_precision_model():
    text = """g (float16[N, 4] x) => (float16[] y) {
        d = Cast<to=1>(x) p = Pow(d, two) v = ReduceMean<axes=[-1]>(p) e = Add(v, eps) r = Sqrt(e)
        i = Div(one, r) q = Mul(d, i) h = Cast<to=10>(q) y = Mul(w, h) }"""
    weights = {"w": normal(4).astype(np.float16), "two": TWO, "eps": EPS, "one": np.float32(1)}
    model, feeds = with_weights(text, weights, 17), {"x": 200 * normal(3, 4).astype(np.float16)}
    module = onnx_fx.load(model)
    assert layer_names(module) == ["RMSNorm"]
    assert_same(run_module(module, feeds), run_onnxruntime(model, feeds), rtol=2e-3)


def test_a_declared_rank_is_not_believed():
    text = f"g (float[] x) => (float[] y) <float[2, 4] d, float[2, 4] x2> {{ {spelled([1])} }}"
    text = (
        text.replace("{ m", "{ x2 = Relu(x) m").replace(">(x)", ">(x2)").replace("(x, m", "(x2, m")
    )
    model = with_weights(text, {"w": (4,), "b": (4,), "two": TWO, "eps": EPS}, 17)
    feeds = {"x": normal(2, 4, 4)}
    assert_same(run_module(onnx_fx.load(model), feeds), run_reference(model, feeds))


BATCH_NORM = "y = BatchNormalization<momentum=0.75>(x, w, b, mean, var)"
STATISTICS = dict.fromkeys(["w", "b", "mean", "var"], (3,))


@pytest.mark.parametrize(("rank", "layer"), [(2, "1d"), (3, "1d"), (4, "2d"), (5, "3d"), (6, "1d")])
def test_batch_norm(rank, layer):
    shape = (2, 3, 2, 2, 2, 2)[:rank]
    check(BATCH_NORM, STATISTICS, [shape], [f"BatchNorm{layer}"], declared=str(shape)[1:-1])


def test_batch_norm_of_unknown_rank():
    check(BATCH_NORM, STATISTICS, [(2, 3), (1, 3, 1), (2, 3, 4, 5)], ["BatchNorm1d"])


def test_train_switches_batch_norm():
    module = check(BATCH_NORM, STATISTICS, [(8, 3)], ["BatchNorm1d"], declared="N,3")
    layer, x = module.batch_norm, torch.randn(8, 3)
    expected = 0.75 * layer.running_mean + 0.25 * x.mean(0)
    torch.testing.assert_close(module.train()(x).mean(0), layer.bias)
    torch.testing.assert_close(layer.running_mean, expected)


@pytest.mark.parametrize(
    ("declared", "shapes", "layer"),
    [
        ("N,3,H,W", [(2, 3, 4, 5), (1, 3, 1, 1), (1, 3, 2, 1)], "InstanceNorm2d"),
        (None, [(3, 3, 4), (3, 3, 2, 2), (1, 3, 1), (1, 3, 1, 1)], "InstanceNorm1d"),
    ],
)
def test_instance_norm(declared, shapes, layer):
    body, weights = "y = InstanceNormalization(x, w, b)", {"w": (3,), "b": (3,)}
    check(body, weights, shapes, [layer], declared=declared)


@pytest.mark.parametrize("groups", [2, 4])
def test_group_norm(groups):
    body = f"y = GroupNormalization<num_groups={groups}>(x, w, b)"
    shapes = [(2, 4, 3, 3), (1, 4, 1), (1, 4, 5)]
    check(body, {"w": (4,), "b": (4,)}, shapes, ["GroupNorm"], opset=21)


@pytest.mark.parametrize(
    ("slope", "declared", "layers"),
    [
        ((1,), None, ["PReLU"]),
        ((3, 1), "N,3,3", ["PReLU"]),
        ((1, 3, 1), "N,3,3", ["PReLU"]),
        ((3,), "N,3,3", []),
        ((3, 1), None, []),
        ((3, 3), "N,3,3", []),
    ],
)
def test_prelu(slope, declared, layers):
    check("y = PRelu(x, w)", {"w": slope}, [(2, 3, 3)], layers, declared=declared)


@pytest.mark.parametrize(
    ("node", "opset"),
    [
        ("Dropout(x, ratio)", 13),
        ("Dropout<ratio=0.75>(x)", 10),
        ("Dropout<ratio=0.75, is_test=1>(x)", 6),
    ],
)
def test_train_switches_dropout(node, opset):
    text = f"g (float[N] x) => (float[N] y) {{ y = {node} }}"
    module, x = onnx_fx.load(with_weights(text, {"ratio": np.float32(0.75)}, opset)), torch.ones(99)
    assert module(x).unique().tolist() == [1]
    assert module.train()(x).unique().tolist() == [0, 4]


def test_a_dropout_that_the_file_turns_on_starts_on():
    text = "g (float[N] x) => (float[N] y) { y = Dropout(x, ratio, on) }"
    module = onnx_fx.load(with_weights(text, {"ratio": np.float32(0.5), "on": True}))
    assert module(torch.ones(99)).unique().tolist() == [0, 2]


@pytest.mark.parametrize(("supplied", "layers"), [("MatMul", []), ("Add", ["Linear"])])
def test_a_supplied_operator_runs(supplied, layers):
    onnx_fx.op(supplied)(lambda a, b: torch.full([2, 4], 7.0))
    text = "g (float[2, 3] x) => (float[2, 4] y) { m = MatMul(x, w) y = Add(m, b) }"
    module = onnx_fx.load(with_weights(text, {"w": (3, 4), "b": (4,)}))
    assert layer_names(module) == layers
    assert module(torch.ones(2, 3)).min() > 4 and len(module.state_dict()) == 2


IN_A_LOOP = """g (float[2, 3] x) => (float[2, 3] y) {
    y = Loop(n, "", x) <body = b (int64 i, bool c, float[2, 3] h) => (bool go, float[2, 3] next) {
        go = Identity(c) next = MatMul(h, w) }> }"""


@pytest.mark.parametrize("compiled", [False, True])
def test_hooks_and_replacements_run_in_a_body(compiled):
    module, x = onnx_fx.load(with_weights(IN_A_LOOP, {"w": (3, 3), "n": 3})), torch.ones(2, 3)
    run = torch.compile(module, backend="eager") if compiled else module
    module.linear.register_forward_hook(lambda layer, args, result: 2 * args[0])
    torch.testing.assert_close(run(x), 8 * x)
    module.linear = nn.Tanh()
    torch.testing.assert_close(run(x), x.tanh().tanh().tanh())


def test_loading_draws_no_random_numbers():
    before = torch.get_rng_state()
    onnx_fx.load(with_weights(IN_A_LOOP, {"w": (3, 3), "n": 3}))
    assert torch.equal(torch.get_rng_state(), before)
