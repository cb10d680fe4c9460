"""Backward passes as kernels, with what people add when they fine-tune."""

import peft
import pytest
import torch
from onnx import numpy_helper
from torch import nn
from torch.profiler import profile

import onnx_fx
from onnx_fx.compiler import kernel_cache, routes
from onnx_fx.compiler.compiled_step import only_tracing
from onnx_fx.compiler.routes import Route
from onnx_fx.fallbacks import Refused
from tests.support.cases import assert_same, to_torch
from tests.support.loop_models import LOOPS, floats
from tests.support.loops import as_written, gradients, python_calls, taking
from tests.support.models import parse

MODEL, INPUTS = LOOPS["torchscript_lstm_cell_loop"]

_QUICK = ("hmm_forward", "skipping_rnn", "causal_pooling", "torchscript_nested_loops_if")
_QUICK += ("dynamo_while_sinkhorn", "torchscript_crf_viterbi", "beam_search", "masked_lstm")
_WITHOUT_GRADIENTS = ("edit_distance", "torchscript_detection_lists")
_SLOW = pytest.mark.slow


def in_kernels():
    return taking(Route.KERNEL, backward=Route.KERNEL)


@pytest.fixture(params=["the whole model", "inside a graph"])
def compiler(request):
    """With `fullgraph`, the loop is an operator in dynamo's graph."""
    torch.compiler.reset()
    return lambda module: torch.compile(module, fullgraph=request.param == "inside a graph")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in _QUICK else [pytest.mark.slow])
        for name in LOOPS
        if name not in _WITHOUT_GRADIENTS
    ],
)
def test_gradients_are_those_of_the_loop_as_written(name):
    model, inputs = LOOPS[name]
    module, written = onnx_fx.load(model), as_written(onnx_fx.load(model))
    compiled, expected = torch.compile(module), gradients(written, written, inputs(24))
    for _ in range(2):  # only the second forward pass saves anything
        with in_kernels():
            assert_same(gradients(compiled, module, inputs(24)), expected)


def test_the_backward_pass_of_any_length_runs_without_python():
    module = onnx_fx.load(MODEL)
    compiled = torch.compile(module)
    for steps in (24, 30, 230):
        with in_kernels():
            actual = gradients(compiled, module, INPUTS(steps))
        assert_same(actual, gradients(module, module, INPUTS(steps)), atol=1e-3)
    short, long = (python_calls(gradients, compiled, module, INPUTS(n)) for n in (30, 230))
    assert long == short


def _linear_layers(module):
    return [pair for pair in module.named_modules() if isinstance(pair[1], nn.Linear)]


class _OwnAdapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.scale = base, 0.5
        self.down = nn.Parameter(torch.randn(2, base.in_features))
        self.up = nn.Linear(2, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(x @ self.down.t()) * self.scale


def _with_lora(**options):
    module = onnx_fx.load(MODEL)
    names = [name for name, _ in _linear_layers(module)]
    config = peft.LoraConfig(r=2, target_modules=names, init_lora_weights=False, **options)
    return peft.inject_adapter_in_model(config, module)


def _with_own_adapters():
    module = onnx_fx.load(MODEL)
    for name, layer in _linear_layers(module):
        module.set_submodule(name, _OwnAdapter(layer))
    return module


def test_lora_in_a_body(compiler):
    module = _with_lora()
    with in_kernels():
        actual = gradients(compiler(module), module, INPUTS(12))
    assert_same(actual, gradients(module, module, INPUTS(12)))


def test_a_layer_of_another_class_keeps_its_loop_as_written():
    module = _with_own_adapters()
    with taking(Route.AS_WRITTEN):
        actual = gradients(torch.compile(module), module, INPUTS(12))
    assert_same(actual, gradients(module, module, INPUTS(12)))


@torch.no_grad()
def test_lora_that_is_switched_off_or_merged():
    module, inputs = _with_lora(), to_torch(INPUTS(12))
    compiled = torch.compile(module)
    layers = [x for x in module.modules() if isinstance(x, peft.tuners.lora.LoraLayer)]
    for change in (
        lambda layer: layer.enable_adapters(False),
        lambda layer: layer.enable_adapters(True),
        lambda layer: layer.set_scale("default", 3.0),
        lambda layer: layer.merge(),
    ):
        compiled(*inputs)
        list(map(change, layers))
        with taking(Route.KERNEL):
            actual = compiled(*inputs)
        assert_same(actual, module(*inputs))


def test_autocast(compiler):
    module = onnx_fx.load(MODEL)

    def under_autocast(run):
        return torch.autocast("cpu", torch.bfloat16)(lambda *inputs: run(*inputs))

    compiled, inputs = under_autocast(compiler(module)), to_torch(INPUTS(12))
    with in_kernels():
        results, actual = compiled(*inputs), gradients(compiled, module, INPUTS(12))
    assert_same(results, under_autocast(module)(*inputs), rtol=2**-7, atol=2**-9)
    assert not torch.allclose(results[0].float(), module(*inputs)[0], atol=1e-4)
    # Eager mode rounds each step's gradient of a weight to bfloat16, and a kernel does not.
    for ours, theirs in zip(actual, gradients(under_autocast(module), module, INPUTS(12))):
        assert (ours - theirs).norm() < 2**-6 * theirs.norm()


_DROPPING = """
    g (float[T, 4, 64] x, float[4, 64] h0) => (float[T, 4, 64] y)
    <float rate = {0.25}, bool on = {1}> {
      h, y = Scan(h0, x) <num_scan_inputs = 1, body = step (float[4, 64] a, float[4, 64] r)
          => (float[4, 64] b, float[4, 64] kept) {
        b = Neg(a)  shifted = Add(r, a)  kept = Dropout(shifted, rate, on)
      }>
    }"""


def test_dropout_draws_new_masks_and_its_gradient_follows_them(compiler):
    module = onnx_fx.load(parse(_DROPPING)).train()
    compiled, x = compiler(module), torch.ones(50, 4, 64, requires_grad=True)
    with in_kernels():
        torch.manual_seed(1)
        first, second = (compiled(x, torch.zeros(4, 64)) for _ in range(2))
        torch.manual_seed(1)
        again = compiled(x, torch.zeros(4, 64))
        (grad,) = torch.autograd.grad(first.sum(), x)
    assert_same(first.unique(), torch.tensor([0, 4 / 3]))
    assert torch.equal(first, again) and torch.equal(grad, first)
    # A mask is independent of the next call's, step's and element's. 4 deviations are 0.016.
    for other in (second, first.roll(1, 0), first.roll(1, 2)):
        assert abs((first * other > 0).float().mean() - 0.75**2) < 0.018


def test_lora_with_dropout_trains_in_kernels_and_follows_eval():
    module = _with_lora(lora_dropout=0.5).train()
    compiled, inputs = torch.compile(module), to_torch(INPUTS(12))
    with in_kernels():
        gradients(compiled, module, INPUTS(12))
        assert not torch.equal(compiled(*inputs)[0], compiled(*inputs)[0])
    module.eval()
    assert_same(compiled(*inputs), module(*inputs))


def test_a_second_derivative_comes_from_the_loop_as_written():
    model, inputs = LOOPS["hmm_forward"]
    module, (scores, start) = onnx_fx.load(model), to_torch(inputs(6))

    def curvature(run):
        (slope,) = torch.autograd.grad(
            run(scores.requires_grad_(), start).sum(), scores, create_graph=True
        )
        return torch.autograd.grad(slope.square().sum(), scores)

    assert_same(curvature(torch.compile(module)), curvature(module))


def _with_weights(text, **shapes):
    model = parse(text)
    for name, shape in shapes.items():
        weight = torch.randn(shape) / shape[0] ** 0.5
        model.graph.initializer.append(numpy_helper.from_array(weight.numpy(), name))
    return onnx_fx.load(model)


def _weights_gradients(run, module, *inputs, position=0):
    results = run(*inputs)
    loss = (results[position] if isinstance(results, tuple) else results).square().sum()
    return torch.autograd.grad(loss, [*module.parameters()], allow_unused=True)


_EITHER = """
    g (float[T, 2, 8] x, bool[T] which, float[2, 8] h0) => (float[2, 8] h, float[2, 8] other) {
      early = MatMul(h0, c)
      h, other = Scan(h0, h0, x, which) <num_scan_inputs = 2,
          body = step (float[2, 8] s, float[2, 8] t, float[2, 8] r, bool on)
          => (float[2, 8] s2, float[2, 8] t2) {
        u = Add(s, r)
        v = If(on) <then_branch = first () => (float[2, 8] p) { p = MatMul(u, a) },
            else_branch = second () => (float[2, 8] q) { m = MatMul(u, b)  q = Add(m, early) }>
        s2 = Tanh(v)  t2 = MatMul(t, d)
      }>
    }"""


class _Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *inputs):
        return self.inner(*inputs)


def test_a_weight_that_no_gradient_reaches_gets_none():
    module = _with_weights(_EITHER, **dict.fromkeys("abcd", (8, 8)))
    compiled, x = torch.compile(module), torch.randn(3, 2, 8)
    for which, position, missing in [
        ([True, True, True], 0, 3),
        ([False, False, False], 0, 2),
        ([True, False, True], 0, 1),
        ([True, False, True], 1, 3),
    ]:
        inputs = x, torch.tensor(which), x[0]
        with in_kernels():
            actual = _weights_gradients(compiled, module, *inputs, position=position)
        assert sum(grad is None for grad in actual) == missing
        assert_same(actual, _weights_gradients(module, module, *inputs, position=position))


def test_the_weights_of_an_untaken_branch_get_none_inside_other_compiled_code():
    module = _with_weights(
        """g (float[1, 8] x, bool c) => (float[1, 8] y) {
          y = If(c) <then_branch = t () => (float[1, 8] p) { p = MatMul(x, a) },
              else_branch = e () => (float[1, 8] q) { q = MatMul(x, b) }>
        }""",
        a=(8, 8),
        b=(8, 8),
    )
    compiled, inputs = torch.compile(_Wrapper(module), backend="aot_eager"), torch.ones(1, 8)
    for condition in map(torch.tensor, (True, False)):
        actual = _weights_gradients(compiled, module, inputs, condition)
        assert sum(grad is None for grad in actual) == 1
        assert_same(actual, _weights_gradients(module, module, inputs, condition))


# How a step uses its weights, whose gradients are summed after the loop.
_USES = {
    "sliced": "k = Slice(w, zero, eight, zero) l = Slice(w, eight, end, zero) "
    "p = MatMul(s, k) q = MatMul(r, l) v = Add(p, q)",
    "joined": "j = Concat<axis = 1>(s, r) p = MatMul(j, w) v = Mul(p, gain)",
    "transposed and scaled": "j = Concat<axis = 1>(s, r) k = Mul(w, gain) t = Transpose(k) "
    "v = Gemm<transB = 1>(j, t)",
    "looked up": "i = ArgMax<axis = 1, keepdims = 0>(r) e = Gather(w, i) p = Add(e, s) "
    "v = Mul(p, gain)",
}


@pytest.mark.parametrize(
    ("use", "batch"),
    [
        pytest.param(use, batch, marks=[pytest.mark.slow] * (batch != usual))
        for use, usual in zip(_USES, (5, 2, 1, 5))
        for batch in (1, 2, 5)
    ],
)
def test_the_sum_over_the_steps_of_a_weights_gradient(use, batch):
    module = _with_weights(
        f"""g (float[T, B, 8] x, float[B, 8] h0) => (float[T, B, 8] y)
        <int64[1] zero = {{0}}, int64[1] eight = {{8}}, int64[1] end = {{16}}> {{
          h, y = Scan(h0, x) <num_scan_inputs = 1, scan_input_directions = [1],
              body = step (float[B, 8] s, float[B, 8] r) => (float[B, 8] s2, float[B, 8] row) {{
            {_USES[use]}  s2 = Tanh(v)  row = Mul(s2, gain)
          }}>
        }}""",
        w=(16, 8),
        gain=(8,),
    )
    inputs = [floats(7, batch, 8), floats(batch, 8)]
    with in_kernels():
        actual = gradients(torch.compile(module), module, inputs)
    assert_same(actual, gradients(as_written(module), module, inputs))


def test_an_input_that_numpy_refills_leaves_the_gradients_alone():
    module, arrays = onnx_fx.load(MODEL), [x.copy() for x in INPUTS(12)]
    compiled, expected = (
        torch.compile(module),
        _weights_gradients(module, module, *to_torch(arrays)),
    )

    def refilling(*inputs):
        results = compiled(*map(torch.from_numpy, copies := [x.copy() for x in inputs]))
        copies[0][:] = -2
        return results

    for _ in range(2):
        assert_same(_weights_gradients(refilling, module, *arrays), expected)


def test_a_state_that_only_grows_is_saved_once():
    module = _with_weights(
        """g (int64 n, float[1, 64] x) => (float[k, 64] y) {
          last, y = Loop(n, "", x, x) <body = b (int64 i, bool c, float[1, 64] h, float[k, 64] s)
              => (bool go, float[1, 64] t, float[j, 64] u) {
            go = Identity(c)  mean = ReduceMean<keepdims = 0>(s)  a = MatMul(h, w)
            m = Add(a, mean)  t = Tanh(m)  u = Concat<axis = 0>(s, t)
          }>
        }""",
        w=(64, 64),
    )
    compiled, inputs = torch.compile(module), (torch.tensor(600), torch.randn(1, 64))
    _weights_gradients(compiled, module, torch.tensor(2), inputs[1])
    with in_kernels(), profile(profile_memory=True) as seen:
        (actual,) = _weights_gradients(compiled, module, *inputs)
    (expected,) = _weights_gradients(module, module, *inputs)
    assert (actual - expected).norm() < 1e-5 * expected.norm()
    with in_kernels():
        none = _weights_gradients(compiled, module, torch.tensor(0), inputs[1].requires_grad_())
    assert none == (None,)
    # All 600 states together would take 46 MB.
    assert max(event.cpu_memory_usage for event in seen.events()) < 16 * 2**20


def _products_in(run, module, inputs):
    with profile() as seen, routes.recording() as records:
        gradients(run, module, inputs)
    return sum(
        x.count for x in seen.key_averages() if x.key in ("aten::mm", "aten::addmm")
    ), records


def test_without_a_backward_kernel_the_forward_pass_takes_none_and_runs_once(monkeypatch):
    def bound(self, tensors, numbers, autocast, backward=None, real=kernel_cache.KernelCache.bound):
        if backward:
            raise Refused("planted")
        return real(self, tensors, numbers, autocast)

    monkeypatch.setattr(kernel_cache.KernelCache, "bound", bound)
    torch.compiler.reset()
    module, written = onnx_fx.load(MODEL), as_written(onnx_fx.load(MODEL))
    compiled = torch.compile(module)
    with only_tracing():
        for _ in range(3):
            assert_same(
                gradients(compiled, module, INPUTS(6)), gradients(module, module, INPUTS(6))
            )
        products, records = _products_in(compiled, module, INPUTS(6))
    assert {x.route for x in records} == {Route.COMPILED_GRAPH, Route.COMPILED_STEP}
    assert 0 < products <= _products_in(written, written, INPUTS(6))[0]


def test_two_backward_passes_of_one_call(compiler):
    module, inputs = onnx_fx.load(MODEL), to_torch(INPUTS(12))
    compiled, weights = compiler(module), [*module.parameters()]
    for _ in range(2):
        losses = [[y.square().sum() for y in run(*inputs)[:2]] for run in (compiled, module)]
        for pair in zip(*losses):
            assert_same(*(torch.autograd.grad(x, weights, retain_graph=True) for x in pair))


@pytest.mark.parametrize(
    ("image", "filters", "options"),
    [
        ((3, 16, 9, 10), (16, 16, 3, 3), "pads = [1, 1, 1, 1]"),
        pytest.param(
            (2, 16, 90), (16, 8, 5), "pads = [5, 3], dilations = [2], group = 2", marks=_SLOW
        ),
        pytest.param((2, 16, 20, 19), (16, 16, 2, 3), "strides = [2, 1]", marks=_SLOW),
        pytest.param(
            (4, 32, 20, 20), (32, 1, 3, 3), "pads = [3, 3, 3, 3], group = 32", marks=_SLOW
        ),
    ],
)
def test_convolutions_in_a_step_that_are_large_enough_for_the_library(image, filters, options):
    shape = ", ".join(map(str, image))
    module = _with_weights(
        f"""g (float[T, {shape}] x, float[{shape}] h0) => (y) {{
          h, y = Scan(h0, x) <num_scan_inputs = 1,
              body = step (float[{shape}] s, float[{shape}] r) => (float[{shape}] s2, row) {{
            a = Add(s, r)  s2 = Tanh(a)  c = Conv<{options}>(s2, w)  row = Softsign(c)
          }}>
        }}""",
        w=filters,
    )
    inputs = [floats(3, *image), floats(*image)]
    with in_kernels():
        actual = gradients(torch.compile(module), module, inputs)
    for ours, theirs in zip(actual, gradients(module, module, inputs), strict=True):
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()


@pytest.mark.parametrize("is_read", [False, True])
def test_a_large_table_that_steps_write_rows_into_is_saved_only_if_they_read_it(is_read):
    module = _with_weights(
        f"""g (float[200, 2, 16] x, float[2, 16] h0) => (float[200, 2, 16] y)
        <int64 n = {{200}}, int64[2] axes = {{0, 1}}, int64[1] zero = {{0}}> {{
          h, y = Loop(n, "", h0, x) <body = b (int64 i, bool c, float[2, 16] s, float[200, 2, 16] t)
              => (bool go, float[2, 16] s2, float[200, 2, 16] t2) {{
            go = Identity(c)  r = Gather({"t" if is_read else "x"}, i)  p = MatMul(s, w)
            q = Mul(p, r)  u = Add(q, r)  s2 = Tanh(u)  at = Unsqueeze(i, axes)
            row = Unsqueeze(s2, zero)  t2 = ScatterND(t, at, row)
          }}>
        }}""",
        w=(16, 16),
    )
    inputs = [floats(200, 2, 16), floats(2, 16)]
    with routes.recording() if is_read else in_kernels() as records:
        actual = gradients(torch.compile(module), module, inputs)
    assert_same(actual, gradients(module, module, inputs))
    assert ("save a whole table" in str(records[-1])) == is_read
