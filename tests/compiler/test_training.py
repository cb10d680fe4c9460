"""Backward passes as kernels, with what people add when they fine-tune."""

import peft
import pytest
import torch
from torch import nn
from torch.profiler import profile

import onnx_fx
from onnx_fx.compiler import kernel_cache, routes
from onnx_fx.compiler.compiled_step import only_tracing
from onnx_fx.compiler.routes import Route
from onnx_fx.fallbacks import Refused
from tests.support.cases import assert_same, to_torch
from tests.support.kernels import as_if_large
from tests.support.loop_models import LOOPS
from tests.support.loops import as_written, gradients, in_kernels, python_calls, taking
from tests.support.models import parse

MODEL, INPUTS = LOOPS["torchscript_lstm_cell_loop"]

_QUICK = ("hmm_forward", "skipping_rnn", "causal_pooling", "torchscript_nested_loops_if")
_QUICK += ("dynamo_while_sinkhorn", "torchscript_crf_viterbi", "beam_search", "masked_lstm")
_WITHOUT_GRADIENTS = ("edit_distance", "torchscript_detection_lists")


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


@pytest.mark.parametrize("threads", [pytest.param(1, marks=pytest.mark.slow), 2])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in ("masked_lstm", "hmm_forward")))
        for name in LOOPS
        if name not in _WITHOUT_GRADIENTS
    ],
)
def test_gradients_as_if_the_loop_were_large(name, threads):
    with as_if_large(threads):
        test_gradients_are_those_of_the_loop_as_written(name)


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
