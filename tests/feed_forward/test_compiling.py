"""When `torch.compile` takes the faster forms, and how it goes through long graphs."""

import copy
import operator
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

import onnx_fx
from onnx_fx.compiler.feed_forward import partitioning
from onnx_fx.library import library
from tests.support.cases import assert_same, to_torch
from tests.support.loop_models import floats, integers
from tests.support.models import run_module, run_onnxruntime, with_weights

DENSE = with_weights(
    "g (float[n, 256] x) => (float[n, 256] y) { p = MatMul(x, w)  y = Tanh(p) }",
    w=floats(256, 256) / 16,
)
MIXED = with_weights(
    """g (int64[n, h, w, 1] ids) => (float[n, 1, a, b] y) {
        hot = Equal(ids, classes)
        rows = Cast<to=1>(hot)
        embedded = MatMul(rows, table)
        image = Transpose<perm=[0, 3, 1, 2]>(embedded)
        mixed = Conv(image, pointwise)
        active = Tanh(mixed)
        larger = ConvTranspose<strides=[2, 2]>(active, tiles)
        y = Conv<pads=[1, 2, 1, 2]>(larger, narrow)
    }""",
    classes=np.arange(9),
    table=floats(9, 64),
    pointwise=floats(64, 64, 1, 1) / 8,
    tiles=floats(64, 8, 2, 2) / 8,
    narrow=floats(1, 8, 3, 5),
)


def _has_our_product(recorder):
    return "onnx_fx.linear" in recorder.graphs[-1].code


def _linear(module):
    return next(pair for pair in module.named_modules() if isinstance(pair[1], nn.Linear))


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.every_torch
def test_all_forms_in_one_graph(recorder, dynamic):
    compiled = torch.compile(onnx_fx.load(MIXED), backend=recorder, fullgraph=True, dynamic=dynamic)
    for shape in ((2, 20, 24), (3, 22, 26)):
        feeds = [integers(11, *shape, 1, low=-2)]
        assert_same(run_module(compiled, feeds), run_onnxruntime(MIXED, feeds))
        code = recorder.graphs[-1].code
        assert code.count("onnx_fx.convolution") == 3 and "embedding" in code
        assert "conv_transpose" not in code and "tanh" not in code


def test_a_changed_weight_or_layer_takes_effect(recorder):
    module, feeds = onnx_fx.load(DENSE), [floats(64, 256)]
    compiled, (name, layer) = torch.compile(module, backend=recorder), _linear(module)
    results = [run_module(compiled, feeds)]
    for change in (
        lambda: layer.weight.data.mul_(2),
        lambda: setattr(layer.weight, "data", torch.randn(256, 256) / 16),
        lambda: module.set_submodule(name, nn.Sequential(layer, nn.ReLU())),
    ):
        assert _has_our_product(recorder)
        change()
        results.append(run_module(compiled, feeds))
        assert_same(results[-1], run_module(module, feeds))
        assert not torch.equal(*results[-1], *results[-2])


@pytest.mark.parametrize("on_root", [False, True])
def test_hooks_fire(recorder, on_root):
    module, feeds = onnx_fx.load(DENSE), [floats(64, 256)]
    (module if on_root else _linear(module)[1]).register_forward_hook(lambda _, x, y: -y)
    compiled = torch.compile(module, backend=recorder)
    assert_same(run_module(compiled, feeds), [-run_onnxruntime(DENSE, feeds)[0]])


def _gradient(module, x):
    return torch.autograd.grad(module(x).sum(), next(module.parameters()))[0]


@torch.no_grad()
def _under_autocast(module, x):
    with torch.autocast("cpu"):
        return module(x)


@pytest.mark.parametrize("use", [_gradient, _under_autocast])
def test_other_uses_keep_torchs_operators(recorder, use):
    module, x = onnx_fx.load(DENSE), torch.randn(64, 256)
    assert torch.equal(use(torch.compile(module, backend=recorder), x), use(module, x))
    assert not _has_our_product(recorder)


@torch.no_grad()
def test_function_transforms_keep_torchs_operators(recorder):
    module, x = onnx_fx.load(DENSE), torch.randn(2, 64, 256)
    for transformed in (
        torch.vmap(lambda row: module(row)),
        lambda x: torch.func.jvp(lambda row: module(row), (x[0],), (x[1],))[1],
    ):
        assert torch.equal(torch.compile(transformed, backend=recorder)(x), transformed(x))


@torch.no_grad()
@pytest.mark.parametrize("strict", [False, True])
def test_an_export_holds_nothing_of_ours(recorder, strict):
    program = torch.export.export(onnx_fx.load(DENSE), (torch.randn(64, 256),), strict=strict)
    called = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert called == [torch.ops.aten.linear.default, torch.ops.aten.tanh.default]


@torch.no_grad()
def test_copies_wrappers_and_edited_graphs(recorder):
    first, x = onnx_fx.load(DENSE), torch.randn(64, 256)
    second, third = copy.deepcopy(first), pickle.loads(pickle.dumps(first))
    second.graph.find_nodes(op="call_function", target=torch.tanh)[0].target = operator.neg
    second.recompile()
    wrapper = nn.Sequential(first, second, third)
    assert_same([torch.compile(wrapper, backend=recorder, fullgraph=True)(x)], [wrapper(x)])
    assert recorder.graphs[-1].code.count("onnx_fx.linear.") == 3


def _with_selections(count, between):
    steps = "".join(
        f"""above{i} = Greater(x{i}, zero)
        found{i} = NonZero(above{i})
        places{i} = Transpose(found{i})
        picked{i} = GatherND(x{i}, places{i})
        sum{i} = ReduceMean(picked{i})
        less{i} = Sub(x{i}, sum{i})
        x{i + 1} = {between.format(f"less{i}")}
        """
        for i in range(count)
    )
    text = f"g (float[n, 4] x0) => (float[n, 4] y) {{ {steps} y = Add(x{count}, x0) }}"
    return with_weights(text, zero=np.float32(0), w=floats(4, 4))


@pytest.mark.parametrize(
    ("count", "between", "fullgraph", "graphs"),
    [(12, "Neg({})", False, 2), (3, "MatMul({}, w)", False, 4), (3, "Neg({})", True, 1)],
)
def test_only_heavy_work_between_breaks_gets_a_graph(count, between, fullgraph, graphs):
    model, counter, feeds = _with_selections(count, between), CompileCounter(), [floats(9, 4)]
    compiled = torch.compile(onnx_fx.load(model), backend=counter, fullgraph=fullgraph)
    assert_same(run_module(compiled, feeds), run_onnxruntime(model, feeds))
    assert counter.frame_count == graphs


def test_partitions_without_breaks_make_one_graph(monkeypatch):
    monkeypatch.setattr(partitioning, "MAX_PARTITION_NODES", 2)
    module, counter, feeds = onnx_fx.load(MIXED), CompileCounter(), [integers(9, 1, 3, 4, 1)]
    assert_same(
        run_module(torch.compile(module, backend=counter), feeds), run_module(module, feeds)
    )
    assert counter.frame_count == 1


@pytest.mark.slow
@pytest.mark.every_torch
def test_all_forms_under_inductor():
    compiled = torch.compile(onnx_fx.load(MIXED), fullgraph=True)
    for shape in ((2, 20, 24), (3, 22, 26), (2, 2, 2)):
        feeds = [integers(11, *shape, 1, low=-2)]
        assert_same(run_module(compiled, feeds), run_onnxruntime(MIXED, feeds))


@pytest.mark.slow
def test_attention_with_as_many_heads_as_positions():
    """Inductor's pattern would take the keys' permutation for a plain transpose."""
    model = with_weights(
        """g (float[b,h,n,d] q, float[b,n,h,d] k, float[b,h,n,d] v, float[n,n] m)
        => (float[b,h,n,d] y) {
            keys = Transpose<perm=[0, 2, 3, 1]>(k)
            scores = MatMul(q, keys)
            scaled = Div(scores, scale)
            masked = Add(scaled, m)
            weights = Softmax(masked)
            y = MatMul(weights, v)
        }""",
        scale=np.float32(3),
    )
    inputs = [torch.randn(shape).numpy() for shape in [(1, 4, 4, 8)] * 3 + [(4, 4)]]
    compiled = torch.compile(onnx_fx.load(model))
    assert_same([compiled(*to_torch(inputs))], run_onnxruntime(model, inputs))


@pytest.mark.every_torch
@pytest.mark.skipif(not library.lanes(), reason="this CPU has no kernels")
def test_inductor_calls_a_kernel_without_the_dispatcher(monkeypatch):
    monkeypatch.setattr(library, "_SITES", {})
    compiled = torch.compile(onnx_fx.load(DENSE), fullgraph=True, dynamic=True)
    for rows in 64, 3, 64:
        feeds = [floats(rows, 256)]
        assert_same(run_module(compiled, feeds), run_onnxruntime(DENSE, feeds))
    assert [(site[0], site[-1]) for site, _ in library._SITES] == [("linear", 64), ("linear", 3)]


def test_a_cache_that_starts_empty_keeps_its_layout():
    model = with_weights(
        """g (float[1, 3, n, 4] past, float[1, m, 3, 4] x) => (present) {
            active = Relu(x)  new = Transpose<perm=[0, 2, 1, 3]>(active)
            present = Concat<axis=2>(past, new)
        }"""
    )
    feeds = [floats(1, 3, 0, 4), floats(1, 5, 3, 4)]
    present = torch.compile(onnx_fx.load(model))(*to_torch(feeds))
    assert_same([present], run_onnxruntime(model, feeds))
    assert present.is_contiguous()
