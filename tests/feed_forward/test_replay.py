"""When inference is replayed as one program, and that it notices each change."""

import copy
import gc
import logging
import math
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import onnx_fx
from onnx_fx.compiler import replay
from onnx_fx.library import library
from tests.support.cases import assert_same
from tests.support.loop_models import floats
from tests.support.models import run_module, run_onnxruntime, with_weights

pytestmark = pytest.mark.skipif(not library.lanes(), reason="this CPU has no kernels")


def _network(last="y = Identity(scores)"):
    return with_weights(
        """g (float[n, 128, h, w] x) => (y) {
            ["/block/conv/Conv"] wide = Conv<pads=[1, 1, 1, 1]>(x, square, bias)
            ["/block/Concat"] both = Concat<axis=1>(wide, x)
            normal = BatchNormalization(both, scale, offset, mean, variance)
            active = Relu(normal)
            amounts = Constant<value_floats=[0., 0., 0., 0., 0., 0., 1., 1.]>()
            positive = Relu(amounts)
            border = Cast<to=7>(positive)
            framed = Pad(active, border)
            each = Conv<group=256, strides=[2, 2]>(framed, single)
            peaks = MaxPool<kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1>(each)
            smooth = AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(peaks)
            pooled = GlobalAveragePool(smooth)
            flat = Flatten(pooled)
            scores = MatMul(flat, classes)
            """
        + f"{last} }}",
        square=floats(128, 128, 3, 3) / 34,
        bias=floats(128),
        **{name: floats(256) + i for i, name in enumerate(("mean", "scale", "offset"))},
        variance=floats(256) ** 2 + 1,
        single=floats(256, 1, 3, 3) / 3,
        classes=floats(256, 5) / 16,
    )


NETWORK, FEEDS = _network(), [floats(2, 128, 10, 11)]


def _layer(module, kind):
    return next(layer for layer in module.modules() if isinstance(layer, kind))


def _plainly(module, feeds):
    """With gradients enabled, each node runs as it is."""
    return [module(*map(torch.from_numpy, feeds)).detach()]


def _programs(module):
    return [program for program in module._replay.programs.values() if program]


@pytest.mark.every_torch
@pytest.mark.parametrize("blocks", [False, True])
@pytest.mark.parametrize("wrap", [lambda module: module, torch.compile], ids=["eager", "compiled"])
def test_each_size_is_one_series_of_kernels(wrap, blocks):
    counters.clear()
    model = wrap(module := onnx_fx.load(NETWORK, blocks=blocks))
    for feeds in FEEDS, [floats(1, 128, 12, 7)], [-FEEDS[0][..., ::-1]]:
        assert_same(run_module(model, feeds), run_onnxruntime(NETWORK, feeds))
    assert [len(program.steps) for program in _programs(module)] == [1, 1]
    assert module._replay.refusal is None and not counters["stats"]["unique_graphs"]


def test_another_backend_gets_a_graph(recorder):
    module = onnx_fx.load(NETWORK)
    results = run_module(torch.compile(module, backend=recorder), FEEDS)
    assert_same(results, run_onnxruntime(NETWORK, FEEDS))
    assert recorder.graphs and not _programs(module)


class _Negated(nn.Linear):
    def forward(self, x):
        return -super().forward(x)


def _replace_linear(module):
    name = next(name for name, layer in module.named_modules() if isinstance(layer, nn.Linear))
    module.set_submodule(name, nn.Linear(256, 5))


def _negate_in_graph(module):
    (output,) = module.graph.find_nodes(op="output")
    with module.graph.inserting_before(output):
        output.args = (module.graph.call_function(torch.neg, output.args),)
    module.recompile()


# Each change, and whether there is a program after it.
CHANGES = {
    "values": (lambda m: _layer(m, nn.Conv2d).weight.data.neg_(), True),
    "statistics": (lambda m: _layer(m, nn.BatchNorm2d).running_var.mul_(9), True),
    "data": (lambda m: setattr(_layer(m, nn.Conv2d).bias, "data", torch.randn(128)), True),
    "strides": (lambda m: _layer(m, nn.Conv2d).weight.data.transpose_(2, 3).mul_(2), True),
    "no bias": (lambda m: setattr(_layer(m, nn.Conv2d), "bias", None), True),
    "epsilon": (lambda m: setattr(_layer(m, nn.BatchNorm2d), "eps", 2.0), True),
    "constant": (lambda m: m._exact.amounts.data[2:4].fill_(3), True),
    "layer": (_replace_linear, True),
    "graph": (_negate_in_graph, True),
    "class": (lambda m: setattr(_layer(m, nn.Linear), "__class__", _Negated), False),
    "hook": (lambda m: _layer(m, nn.Linear).register_forward_hook(lambda _, x, y: -y), False),
    "training": (lambda m: m.train(), False),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect_at_the_next_call(name):
    module, (change, is_replayed) = onnx_fx.load(NETWORK), CHANGES[name]
    before = run_module(module, FEEDS)
    change(module)
    after = run_module(module, FEEDS)
    assert_same(after, _plainly(module, FEEDS))
    assert not torch.allclose(*before, *after)
    assert bool(_programs(module)) == is_replayed == (module._replay.refusal is None)


def test_a_forward_of_a_layers_own_runs_at_each_call():
    module, seen = onnx_fx.load(NETWORK), []
    run_module(module, FEEDS)
    _layer(module, nn.Linear).forward = lambda x: seen.append(x) or x * len(seen)
    results = [run_module(module, FEEDS)[0] for _ in range(2)]
    assert torch.equal(results[0] * 2, results[1])


def test_a_global_hook_fires():
    module, seen = onnx_fx.load(NETWORK), []
    run_module(module, FEEDS)
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: seen.append(layer)):
        run_module(module, FEEDS)
    assert _layer(module, nn.Linear) in seen


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_reads_its_own_weights(clone):
    module = onnx_fx.load(NETWORK)
    before, other = run_module(module, FEEDS), clone(module)
    _layer(other, nn.Linear).weight.data.neg_()
    assert_same(run_module(other, FEEDS), [-before[0]])
    assert_same(run_module(module, FEEDS), before)


def test_a_cast_frees_the_old_weights():
    module = onnx_fx.load(NETWORK)
    weight = _layer(module, nn.Conv2d).weight
    weight.data = weight.data.clone()
    run_module(module, FEEDS)
    storage = weakref.ref(weight.untyped_storage())
    module.double()
    gc.collect()
    is_freed = storage() is None
    assert is_freed


def test_a_value_on_which_a_kernel_gives_up(caplog):
    module, feeds = onnx_fx.load(NETWORK), [FEEDS[0].copy()]
    feeds[0][0, 0, 0, 0] = math.inf
    with caplog.at_level(logging.INFO, "onnx_fx"):
        assert_same(run_module(module, feeds), _plainly(module, feeds))
    assert "gave up" in caplog.text
    assert_same(run_module(module, FEEDS), run_onnxruntime(NETWORK, FEEDS))


def test_inference_mode_and_then_none():
    expected = run_onnxruntime(NETWORK, FEEDS)
    with torch.inference_mode():
        module = onnx_fx.load(NETWORK)
        assert_same(run_module(module, FEEDS), expected)
    (y,) = run_module(module, FEEDS)
    assert_same([y], expected)
    assert len(_programs(module)) == 1 and not y.is_inference()


def test_threads_share_a_program_but_no_memory():
    module, inputs = onnx_fx.load(NETWORK), [[FEEDS[0] * n] for n in range(1, 5)] * 10
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feeds: run_module(module, feeds), inputs))
    for feeds, result in zip(inputs, results):
        assert torch.equal(*result, *run_module(module, feeds))


@pytest.mark.parametrize(
    ("last", "reason"),
    [
        ("y = NonZero(scores)", "values decide"),
        ("y = RandomUniformLike<low=1.0, high=1.0>(scores)", "is random"),
        ("a = Erf(x)  b = Cos(a)  c = Sin(b)  y = Tanh(c)", "has no kernel"),
    ],
)
def test_a_refusal_says_why(caplog, last, reason):
    model = _network(last)
    model.graph.output.add(name="scores")
    module = onnx_fx.load(model)
    with caplog.at_level(logging.INFO, "onnx_fx"):
        assert_same(run_module(module, FEEDS), run_onnxruntime(model, FEEDS))
    assert reason in module._replay.refusal and reason in caplog.text


def test_recordings_come_to_an_end(monkeypatch):
    monkeypatch.setattr(replay, "MAX_RECORDINGS", 2)
    module = onnx_fx.load(NETWORK)
    for feeds in ([floats(1, 128, 8, width)] for width in (8, 9, 10, 8)):
        assert_same(run_module(module, feeds), run_onnxruntime(NETWORK, feeds))
    assert len(_programs(module)) == 2 and "too often" in module._replay.refusal


def test_a_model_that_is_refused_is_seldom_recorded():
    module = onnx_fx.load(_network("y = NonZero(scores)"))
    for width in range(8, 16):
        run_module(module, [floats(1, 128, 8, width)])
    assert list(module._replay.programs.values()) == [None] * 4
