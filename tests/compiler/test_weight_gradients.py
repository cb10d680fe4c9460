"""Which weights a compiled backward pass reaches, how it sums over steps, and what it saves."""

import pytest
import torch
from onnx import numpy_helper
from torch import nn
from torch.profiler import profile

import onnx_fx
from onnx_fx.compiler import routes
from tests.support.cases import assert_same, to_torch
from tests.support.loop_models import LOOPS, floats
from tests.support.loops import as_written, gradients, in_kernels
from tests.support.models import parse

MODEL, INPUTS = LOOPS["torchscript_lstm_cell_loop"]

_SLOW = pytest.mark.slow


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


@pytest.mark.parametrize("is_also_read", [False, True])
def test_an_optimiser_leaves_an_untaken_branch_alone_with_fullgraph(is_also_read):
    def loss(x, which):
        y, other = module(x, which, x[0])
        return (y + other).sum() + sum([w.sum() for w in weights if is_also_read])

    module = _with_weights(
        _EITHER.replace("MatMul(h0, c)", "Neg(h0)"), **dict.fromkeys("abd", (8, 8))
    )
    weights, x = [*module.parameters()], torch.randn(3, 2, 8)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for which in map(torch.tensor, ([True] * 3, [False] * 3, [True, False, True])):
        found = []
        for run in compiled, loss:
            module.zero_grad()
            run(x, which).backward()
            found.append([weight.grad for weight in weights])
        assert_same(*found)


@pytest.mark.usefixtures("two_threads")
def test_on_threads_a_product_of_all_steps_reads_an_input_whose_batch_comes_first():
    module = _with_weights(
        """g (float[8, 40, 64] x, float[8, 128] h0) => (float[8, 128] h) {
          h = Scan(h0, x) <num_scan_inputs = 1, scan_input_axes = [1],
              body = step (float[8, 128] s, float[8, 64] r) => (float[8, 128] s2) {
            p = MatMul(s, u)  q = MatMul(r, w)  v = Add(p, q)  s2 = Tanh(v)
          }>
        }""",
        u=(128, 128),
        w=(64, 128),
    )
    inputs = torch.randn(8, 40, 64), torch.randn(8, 128)
    with in_kernels():
        actual = _weights_gradients(torch.compile(module), module, *inputs)
    assert_same(actual, _weights_gradients(module, module, *inputs))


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


@pytest.mark.parametrize(
    ("image", "filters", "options"),
    [
        ((3, 16, 9, 10), (16, 16, 3, 3), "pads = [1, 1, 1, 1]"),
        pytest.param(
            (2, 16, 90), (16, 8, 5), "pads = [5, 3], dilations = [2], group = 2", marks=_SLOW
        ),
        ((2, 8, 7, 9, 10), (8, 8, 3, 2, 3), "pads = [1, 1, 1, 1, 1, 1]"),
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


# How a step gets its row `r`, with a table `t` that it also writes a row of.
_READS = {
    "not at all": "r = Gather(x, i)",
    "a row": "r = Gather(t, i)",
    "a row that it has written": "k = Unsqueeze(s, zero) l = ScatterND(t, at, k) "
    "j = Div(i, two) r = Gather(l, j)",
    "all of it": "m = Mul(t, s) r = ReduceMean<keepdims = 0>(m, zero)",
    "a slice": "j = Unsqueeze(i, zero) k = Add(j, one) l = Slice(t, j, k) r = Squeeze(l, zero)",
    "a row in a branch": "e = Less(i, two) r = If(e) <then_branch = f () => (a) {"
    "a = Gather(t, i) }, else_branch = h () => (d) { j = Gather(t, i) d = Tanh(j) }>",
}


@pytest.mark.parametrize("read", _READS)
def test_a_large_table_that_steps_write_into_is_saved_only_if_eager_mode_saves_it(read):
    module = _with_weights(
        f"""g (float[200, 2, 16] x, float[2, 16] h0) => (float[200, 2, 16] y)
        <int64 n = {{200}}, int64 two = {{2}}, int64[2] axes = {{0, 1}},
          int64[1] zero = {{0}}, int64[1] one = {{1}}> {{
          h, y = Loop(n, "", h0, x) <body = b (int64 i, bool c, float[2, 16] s, float[200, 2, 16] t)
              => (bool go, float[2, 16] s2, float[200, 2, 16] t2) {{
            go = Identity(c)  at = Unsqueeze(i, axes)  {_READS[read]}  p = MatMul(s, w)
            q = Mul(p, r)  u = Add(q, r)  s2 = Tanh(u)
            row = Unsqueeze(s2, zero)  t2 = ScatterND(t, at, row)
          }}>
        }}""",
        w=(16, 16),
    )
    inputs, is_refused = [floats(200, 2, 16), floats(2, 16)], read == "a row in a branch"
    with (
        routes.recording() if is_refused else in_kernels() as records,
        profile(profile_memory=True) as seen,
    ):
        actual = gradients(torch.compile(module), module, inputs)
    assert_same(actual, gradients(module, module, inputs))
    assert ("save a whole table" in str(records[-1])) == is_refused
    if read not in ("all of it", "a slice"):
        made = [x.cpu_memory_usage for x in seen.events() if x.name == "[memory]"]
        assert 0 < max(made) < 200 * inputs[0].nbytes
