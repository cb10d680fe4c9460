"""When eager inference of a convolutional network takes the kernels."""

import contextlib
import logging
import subprocess
import sys

import pytest
import torch
from torch import fx, nn
from torch.utils.flop_counter import FlopCounterMode

import onnx_fx
from onnx_fx.compiler.feed_forward import eager
from onnx_fx.library import library, toolchain
from tests.support.cases import assert_same
from tests.support.loop_models import floats
from tests.support.models import run_module, run_onnxruntime, with_weights
from tests.support.products import kernels_run

pytestmark = pytest.mark.skipif(not library.lanes(), reason="this CPU has no kernels")

NETWORK = with_weights(
    """g (float[n, 128, h, w] x) => (float[n, 5] y) {
        ["/block/conv/Conv"] wide = Conv<pads=[1, 1, 1, 1]>(x, square, bias)
        ["/block/Add"] joined = Add(wide, x)
        ["/block/Relu"] active = Relu(joined)
        [separate] each = Conv<group=128, strides=[2, 2]>(active, single)
        pooled = MaxPool<kernel_shape=[2, 2]>(each)
        mean = ReduceMean<keepdims=0>(pooled, axes)
        y = MatMul(mean, classes)
    }""",
    square=floats(128, 128, 3, 3) / 34,
    bias=floats(128),
    single=floats(128, 1, 3, 3) / 3,
    axes=torch.tensor([2, 3]).numpy(),
    classes=floats(128, 5) / 11,
)
FEEDS = [floats(2, 128, 9, 10)]
KERNELS = ["winograd", "depthwise", "max_pool"]


def _first_convolution(module):
    return next(layer for layer in module.modules() if isinstance(layer, nn.Conv2d))


@pytest.mark.parametrize("blocks", [False, True])
@pytest.mark.every_torch
def test_the_kernels_run_and_read_the_current_weights(blocks):
    module = onnx_fx.load(NETWORK, blocks=blocks)
    assert isinstance(module.block, fx.GraphModule) == blocks
    with kernels_run() as names:
        assert_same(run_module(module, FEEDS), run_onnxruntime(NETWORK, FEEDS))
        _first_convolution(module).weight.data.neg_()
        assert_same(run_module(module, FEEDS), [module(torch.from_numpy(FEEDS[0])).detach()])
    assert [name for name in names if name in KERNELS][-6:] == KERNELS * 2


def test_a_small_model_builds_nothing(monkeypatch):
    monkeypatch.setattr(eager, "MIN_WEIGHTS", 2**18)
    with kernels_run() as names:
        assert_same(run_module(onnx_fx.load(NETWORK), FEEDS), run_onnxruntime(NETWORK, FEEDS))
    assert not names


@torch.no_grad()
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "use",
    [
        lambda module, x: torch.enable_grad()(module)(x),
        lambda module, x: torch.autocast("cpu")(module)(x),
        lambda module, x: torch.vmap(lambda row: module(row))(x[None])[0],
        lambda module, x: torch.jit.trace(module, x, check_trace=False)(x),
        lambda module, x: torch.export.export(module, (x,)).module()(x),
        lambda module, x: module.double()(x.double()),
    ],
    ids=["gradients", "autocast", "vmap", "trace", "export", "double"],
)
def test_other_uses_keep_torchs_operators(use):
    with kernels_run() as names:
        y = use(onnx_fx.load(NETWORK), torch.from_numpy(FEEDS[0]))
    # bfloat16 keeps two digits.
    atol = 0.05 if y.dtype == torch.bfloat16 else 1e-5
    assert_same([y.detach().float()], run_onnxruntime(NETWORK, FEEDS), atol=atol)
    assert not names


def test_a_counter_of_flops_sees_the_convolutions():
    with FlopCounterMode(display=False) as counter:
        run_module(onnx_fx.load(NETWORK), FEEDS)
    assert counter.get_total_flops() > 2 * FEEDS[0].size * 128 * 9


@pytest.mark.parametrize(("on_root", "expected"), [(False, KERNELS[1:]), (True, [])])
def test_hooks_fire(on_root, expected):
    module, seen = onnx_fx.load(NETWORK), []
    hooked = module if on_root else _first_convolution(module)
    hooked.register_forward_hook(lambda _, x, y: seen.append(y))
    with kernels_run() as names:
        assert_same(run_module(module, FEEDS), run_onnxruntime(NETWORK, FEEDS))
    assert len(seen) == 1 and names == expected


def test_an_error_names_its_node():
    module = onnx_fx.load(NETWORK)
    with pytest.raises(RuntimeError, match=r"separate.*Kernel size"):
        run_module(module, [floats(1, 128, 2, 2)])
    assert module._eager_route.refusal is None


@pytest.mark.parametrize("fails_late", [False, True])
def test_without_kernels_torchs_operators_run(monkeypatch, caplog, fails_late):
    def fail(*_):
        raise toolchain.BuildError("no room")

    monkeypatch.delenv("ONNX_FX_STRICT")
    monkeypatch.setattr(library, "build", fail)
    monkeypatch.setattr(
        library, "obstacle", (lambda: None) if fails_late else library.obstacle.__wrapped__
    )
    # No other test has this size, so there is no plan for it yet.
    module, feeds = onnx_fx.load(NETWORK), [floats(1, 128, 7, 23)]
    warning = (
        pytest.warns(RuntimeWarning, match="no room") if fails_late else contextlib.nullcontext()
    )
    with warning, caplog.at_level(logging.INFO, "onnx_fx"):
        assert_same(run_module(module, feeds), run_onnxruntime(NETWORK, feeds))
    assert "no room" in module._eager_route.refusal
    assert fails_late or "no room" in caplog.text


def test_it_needs_no_dynamo(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(NETWORK.SerializeToString())
    script = """import sys, torch, onnx_fx
torch.set_grad_enabled(False)
(module := onnx_fx.load(sys.argv[1]))(torch.ones(1, 128, 8, 8))
assert module._eager_route._function and "torch._dynamo" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script, path], check=True)
