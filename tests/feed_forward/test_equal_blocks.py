"""Equal blocks are traced and compiled once, and each still computes with its own layers."""

import logging
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import nn

import onnx_fx
from onnx_fx.compiler.feed_forward import regions, repeats
from onnx_fx.ops import caching
from tests.support.cases import assert_same
from tests.support.loop_models import floats
from tests.support.models import run_module, run_onnxruntime, with_weights

pytestmark = pytest.mark.skipif(not regions.are_reused(), reason="this torch reuses no region")

BLOCKS = 5


@pytest.fixture(autouse=True)
def _small_blocks_count(monkeypatch):
    monkeypatch.setattr(repeats, "MIN_SAVED_NODES", 8)
    monkeypatch.setattr(regions, "traces_for_inductor", lambda: True)


def _decoder(slopes=(0.1,) * BLOCKS):
    """Each block extends a cache of its own, and returns a view of that too."""
    nodes, weights, rng = "", {}, np.random.default_rng(0)
    for i, slope in enumerate(slopes):
        nodes += f"""n{i} = LayerNormalization(x{i}, scale{i})  k{i} = MatMul(n{i}, w{i})
        all{i} = Concat<axis=0>(past{i}, k{i})  t{i} = Transpose<perm=[1, 0]>(all{i})
        m{i} = ReduceMax(all{i})  e{i} = Mul(m{i}, k{i})  a{i} = LeakyRelu<alpha={slope}>(e{i})
        x{i + 1} = Add(a{i}, x{i})
        """
        weights |= {f"w{i}": rng.random((8, 8), np.float32) - 0.5}
        weights |= {f"scale{i}": rng.random(8, np.float32)}
    pasts = "".join(f", float[l, 8] past{i}" for i in range(BLOCKS))
    results = "".join(f", all{i}, t{i}" for i in range(BLOCKS))
    text = f"g (float[n, 8] x0{pasts}) => (x{BLOCKS}{results}) {{ {nodes} }}"
    return with_weights(text, **weights)


def _feeds(rows, past):
    return [floats(rows, 8), *(floats(past, 8) + i for i in range(BLOCKS))]


def _regions(recorder):
    """The name of the subgraph that each call of a region runs."""
    nodes = recorder.graphs[-1].graph.nodes
    return [node.args[1] for node in nodes if node.target is torch.ops.higher_order.invoke_subgraph]


@pytest.mark.every_torch
def test_blocks_share_one_graph(recorder):
    model = _decoder()
    compiled = torch.compile(onnx_fx.load(model), backend=recorder, fullgraph=True)
    for feeds in _feeds(3, 0), _feeds(1, 3), _feeds(1, 4):
        assert_same(run_module(compiled, feeds), run_onnxruntime(model, feeds))
        assert len(_regions(recorder)) >= BLOCKS - 1 and len(set(_regions(recorder))) == 1


def test_a_block_that_differs_in_a_number_is_not_equal(recorder):
    model, feeds = _decoder((0.1, 0.1, 0.1, 0.1, 0.5)), _feeds(3, 2)
    compiled = torch.compile(onnx_fx.load(model), backend=recorder)
    assert_same(run_module(compiled, feeds), run_onnxruntime(model, feeds))
    assert len(_regions(recorder)) == BLOCKS - 1


@torch.no_grad()
@pytest.mark.parametrize("pasts", [[torch.ones(2, 8)] * BLOCKS, torch.rand(BLOCKS, 2, 8).unbind()])
def test_inputs_may_share_memory(recorder, pasts):
    module = onnx_fx.load(_decoder())
    assert_same(torch.compile(module, backend=recorder)(pasts[0], *pasts), module(pasts[0], *pasts))
    assert len(set(_regions(recorder))) == 1


def _third(module, kind):
    return [layer for layer in module.modules() if isinstance(layer, kind)][2]


def _share_memory(module):
    weight = _third(module, nn.Linear).weight
    _third(module, nn.LayerNorm).weight = nn.Parameter(weight.data[0])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda module: _third(module, nn.Linear).weight.data.mul_(2), ""),
        (lambda module: setattr(_third(module, nn.LayerNorm), "eps", 1.0), "was changed"),
        (lambda module: setattr(_third(module, nn.Linear), "__class__", Negated), "was changed"),
        (_share_memory, "share memory"),
    ],
)
def test_a_change_to_one_block_takes_effect(recorder, caplog, change, reason):
    module, feeds = onnx_fx.load(_decoder()), _feeds(3, 2)
    compiled = torch.compile(module, backend=recorder)
    before = run_module(compiled, feeds)
    change(module)
    if change is _share_memory:  # which no guard sees, and which changes no result
        torch.compiler.reset()
    with caplog.at_level(logging.INFO, "onnx_fx"):
        after = run_module(compiled, feeds)
    assert_same(after, run_module(module, feeds))
    assert not torch.equal(before[0], after[0]) and reason in caplog.text


class Negated(nn.Linear):
    def forward(self, x):
        return -super().forward(x)


def test_blocks_that_need_gradients_run_inline(recorder):
    module, inputs = onnx_fx.load(_decoder()), [torch.from_numpy(x) for x in _feeds(3, 2)]
    weights = list(module.parameters())
    runs = torch.compile(module, backend=recorder), module
    assert_same(*(torch.autograd.grad(run(*inputs)[0].sum(), weights) for run in runs))
    assert not _regions(recorder)


@pytest.mark.slow
@pytest.mark.every_torch
def test_under_inductor():
    model = _decoder()
    compiled = torch.compile(onnx_fx.load(model), fullgraph=True)
    for feeds in _feeds(3, 0), _feeds(1, 3), _feeds(1, 4):
        assert_same(run_module(compiled, feeds), run_onnxruntime(model, feeds))


@torch.no_grad()
@pytest.mark.every_torch
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_blocks_may_write_into_their_inputs(backend, caplog, monkeypatch):
    monkeypatch.setattr(regions, "_replace", replace := Mock(wraps=regions._replace))
    caplog.set_level(logging.INFO, "onnx_fx")
    module = onnx_fx.load(_decoder())
    module.register_buffer("marker", torch.empty(2, 0))
    for node in list(module.graph.nodes):
        if node.name.startswith("all"):
            past, new = node.args[0]
            with module.graph.inserting_before(node):
                rows = [
                    module.graph.call_function(torch.reshape, (x, [1, 1, -1, 8]))
                    for x in (past, new)
                ]
                given = rows[0], module.graph.get_attr("marker"), rows[1]
                extended = module.graph.call_function(caching.append_rows, given)
            node.target, node.args, node.kwargs = torch.reshape, (extended, [-1, 8]), {}
            for added in *rows, extended:
                added.meta["python_type"] = torch.Tensor
    module.recompile()
    feeds = _feeds(1, 5)
    ours, theirs = ([torch.from_numpy(x).clone() for x in feeds] for _ in range(2))
    before = ours[-2].clone()
    assert_same(torch.compile(module, backend=backend, fullgraph=True)(*ours), module(*theirs))
    assert_same(ours, theirs)
    assert replace.call_count >= BLOCKS - 1
    assert not torch.equal(ours[-2], before) and "on its own" not in caplog.text
