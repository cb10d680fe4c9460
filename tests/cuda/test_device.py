"""What only a GPU can show. `make test-cuda` runs it.

With ONNX_FX_TEST_DEVICE=cpu these tests run on the CPU, which checks the tests themselves.
"""

import contextlib
import os
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves

import onnx_fx
from onnx_fx import backend
from onnx_fx.compiler import kernel_cache
from onnx_fx.compiler.routes import Route
from onnx_fx.fallbacks import Refused
from onnx_fx.ops.quantisation import blockwise_gpu as packed
from tests.cuda.support import (
    BENCHMARKS,
    CHAIN,
    LOOK_UP,
    PACKED,
    assert_packed_product,
    benchmark,
    chain_inputs,
    failure,
    forget_compiled_models,
    packed_operands,
    wide_rnn,
)
from tests.support.cases import CASES, as_outputs, assert_same, data_sets, model_path, to_torch
from tests.support.loop_models import LOOPS, floats, integers
from tests.support.loops import in_one_kernel, taking
from tests.support.node_suite import node_tests

DEVICE = os.environ.get("ONNX_FX_TEST_DEVICE", "cuda")
IS_GPU = DEVICE != "cpu"
MODELS = LOOPS | {"chain": (CHAIN, chain_inputs)}
_PARTS = 16

pytestmark = pytest.mark.skipif(not backend.supports_device(DEVICE), reason="needs a GPU")
only_on_a_gpu = pytest.mark.skipif(not IS_GPU, reason="needs a GPU")


@pytest.fixture(autouse=True)
def _exact():
    torch.compiler.reset()
    with backend.without_tf32(DEVICE):
        yield


def _loaded(model, inputs, device=DEVICE):
    return onnx_fx.load(model).to(device), backend.to_torch(inputs, device)


@torch.no_grad()
def _check(model, inputs, around=contextlib.nullcontext, wrap=torch.compile, **options):
    """Three calls, as the first is compared, and torch's own graphs start at the third."""
    expected = as_outputs(onnx_fx.load(model)(*to_torch(inputs)))
    module, inputs = _loaded(model, inputs)
    compiled = wrap(module, **options)
    for _ in range(3):
        with around():
            assert_same(as_outputs(compiled(*inputs)), expected, atol=1e-3)


def _gradients(model, inputs, device, wrap=lambda module: module, dtype=None):
    module, inputs = _loaded(model, inputs, device)
    leaves = [*module.parameters(), *(x.requires_grad_() for x in inputs if x.is_floating_point())]
    run = wrap(module)
    for _ in range(2):  # only the second forward pass knows of the backward pass
        with torch.autocast(torch.device(device).type, dtype, dtype is not None):
            floats = [y for y in tree_leaves(run(*inputs)) if y.requires_grad]
        loss = floats[0].float().square().mean()
        grads = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return grads


@pytest.mark.parametrize("part", range(_PARTS))
def test_the_node_tests_that_pass_on_the_cpu(part, pytestconfig):
    cases = list(node_tests(pytestconfig).values())[part::_PARTS]
    failed = {x.name: e for x in cases if (e := failure(x, DEVICE)) and not failure(x, "CPU")}
    assert len(cases) > 0
    assert not failed, failed


@torch.no_grad()
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("case", CASES)
def test_a_case(case, is_compiled):
    module = onnx_fx.load(model_path(case)).to(DEVICE)
    run = torch.compile(module) if is_compiled else module
    for inputs, expected in data_sets(case):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*single contiguous chunk")
            actual = as_outputs(run(*backend.to_torch(inputs, DEVICE)))
        assert all(y.is_cpu != IS_GPU for y in tree_leaves(actual) if torch.is_tensor(y))
        assert_same(actual, expected)


@pytest.mark.parametrize("name", BENCHMARKS)
@pytest.mark.parametrize("batch", [None, 64])
def test_a_benchmark_takes_kernels(name, batch):
    if batch and name == "greedy_decode":  # its rows meet in the condition
        _check(*benchmark(name, batch=batch))
    else:
        _check(*benchmark(name, batch=batch), _in_kernels, in_one_kernel)


def _in_kernels():
    return taking(Route.KERNEL)


@pytest.mark.parametrize("name", MODELS)
def test_a_loop_takes_kernels_both_ways(name):
    model, inputs = MODELS[name][0], MODELS[name][1](24)
    _check(model, inputs, _in_kernels, in_one_kernel)
    # Two have no gradients, and the decoder's backward kernel is too long for NVRTC.
    if name not in ("edit_distance", "torchscript_detection_lists", "torchscript_kv_cache_decoder"):
        with taking(Route.KERNEL, backward=Route.KERNEL):
            actual = _gradients(model, inputs, DEVICE, in_one_kernel)
        assert_same(actual, _gradients(model, inputs, "cpu"), atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"fullgraph": True}], ids=["whole", "in a graph"])
@pytest.mark.parametrize("name", ["torchscript_crf_viterbi", "tf2onnx_masked_bigru"])
def test_reduce_overhead(name, options):
    _check(MODELS[name][0], MODELS[name][1](24), mode="reduce-overhead", **options)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("batch", [1, 64])
def test_training(batch, dtype):
    work = benchmark("lstm_cell_loop", steps=40, batch=batch)
    with taking(Route.KERNEL, backward=Route.KERNEL):
        actual = _gradients(*work, DEVICE, torch.compile, dtype)
    for grad, expected in zip(actual, _gradients(*work, "cpu"), strict=True):
        assert (grad.cpu() - expected).norm() <= (0.05 if dtype else 1e-3) * expected.norm()


@pytest.mark.parametrize("name", ["torchscript_lstm_cell_loop", "masked_lstm", "chain"])
def test_steps_in_graphs(name, monkeypatch):
    def refuse(*_):
        raise Refused("it is heavy")

    monkeypatch.setattr(kernel_cache.KernelCache, "bound", refuse)
    monkeypatch.setattr(kernel_cache.KernelCache, "run_if_ready", lambda *_: None)
    work = MODELS[name][0], MODELS[name][1](37)
    _check(*work, lambda: taking(Route.CUDA_GRAPH if IS_GPU else Route.COMPILED_STEP))
    assert_same(_gradients(*work, DEVICE, torch.compile), _gradients(*work, "cpu"))


@only_on_a_gpu
def test_heavy_steps_train_in_graphs_that_outlast_other_graphs_and_end_with_the_model():
    work = wide_rnn(1024, steps=40, batch=8)
    with taking(Route.CUDA_GRAPH):
        actual = _gradients(*work, DEVICE, torch.compile)
    assert_same(actual, _gradients(*work, "cpu"))
    module, inputs = _loaded(*work)
    compiled = torch.no_grad()(torch.compile(module))
    first = compiled(*inputs)
    # As `mode="reduce-overhead"` does. What takes the freed memory must be left alone.
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    fillers = [torch.ones(2**23, device=DEVICE) for _ in range(4)]
    assert torch.equal(compiled(*inputs), first) and all(x.eq(1).all() for x in fillers)
    held = torch.cuda.memory_allocated()
    del module, compiled
    forget_compiled_models()
    assert held - torch.cuda.memory_allocated() >= 2 * 4 * 1024**2  # the weight and its copy


@only_on_a_gpu
@torch.no_grad()
def test_autocast_inside_a_graph():
    model, inputs = LOOPS["torchscript_lstm_cell_loop"]
    module, inputs = _loaded(model, inputs(8))
    with torch.autocast("cuda", torch.bfloat16):
        assert_same(torch.compile(module, fullgraph=True)(*inputs), module(*inputs), atol=0.02)


@torch.no_grad()
def test_a_bad_index_leaves_the_device_usable():
    module, (picks, *others) = _loaded(LOOK_UP, [integers(10, 4, 11), floats(10, 8), floats(11, 8)])
    compiled, bad = torch.compile(module), picks.clone()
    bad[2, 5] = 10
    with pytest.raises(IndexError, match="Gather 'look'"):
        compiled(bad, *others)
    assert_same(compiled(picks, *others), module(picks, *others))


@only_on_a_gpu
@torch.no_grad()
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_a_counted_loop_goes_on_the_current_stream_without_a_wait(is_compiled):
    """A capture fails at any wait, and misses whatever goes on another stream."""
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    module, inputs = _loaded(*benchmark("lstm_cell_loop", steps=20), str(device))
    run, graph = torch.compile(module) if is_compiled else module, torch.cuda.CUDAGraph()
    run(*inputs)
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
        results = run(*inputs)
    inputs[0].neg_()
    graph.replay()
    assert_same(results, module(*inputs))


@pytest.mark.parametrize("command", [["verify", "--compile"], ["bench", "--rounds", "1"]])
def test_the_command(command):
    pytest.importorskip("onnxruntime")
    from onnx_fx.cli import main

    folder = model_path("bench/viterbi").parent
    inputs = ["--inputs", str(folder / "test_data_set_0")]
    assert main([*command, str(folder / "model.onnx"), *inputs, "--device", DEVICE]) == 0


@only_on_a_gpu
@pytest.mark.parametrize("form", PACKED, ids=str)
def test_the_packed_product(form):
    x, operands = packed_operands(*form, DEVICE)
    packed.PRODUCTS.clear()
    assert_packed_product(torch.ops.onnx_fx.block_product(x, False, *operands), x, operands)
    assert [callable(kernel) for kernel in packed.PRODUCTS.values()] == [True]
