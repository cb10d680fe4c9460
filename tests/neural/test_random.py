"""No two runtimes draw the same numbers, so these tests are of statistics."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from onnx import TensorProto
from torch.utils.checkpoint import checkpoint

import onnx_fx
from tests.neural.support import floats, normal, versions
from tests.support.cases import assert_same
from tests.support.models import check_node, node_model, parse, run_module

COUNT = 20_000
# Five standard errors, for values whose deviation is at most 1.
MARGIN = 5 / COUNT**0.5


@pytest.fixture(params=[None, 0.0, 1.5])
def seed(request):
    return request.param


def _draw(op_type, inputs, opset, **options):
    model, feeds = node_model(op_type, inputs, opset, **options)
    return run_module(onnx_fx.load(model), feeds)


def _draw_shaped(op_type, opset, **attributes):
    if op_type.endswith("Like"):
        return _draw(op_type, [np.zeros((2, COUNT // 2), np.float32)], opset, **attributes)[0]
    return _draw(op_type, [], opset, shape=[2, COUNT // 2], **attributes)[0]


@pytest.mark.parametrize(("op_type", "opset"), versions("RandomNormal", "RandomNormalLike"))
def test_normal(op_type, opset, seed):
    drawn = _draw_shaped(op_type, opset, mean=3.0, scale=0.5, seed=seed, dtype=TensorProto.DOUBLE)
    assert (drawn.shape, drawn.dtype) == ((2, COUNT // 2), torch.float64)
    assert drawn.mean() == pytest.approx(3, abs=MARGIN)
    assert drawn.std() == pytest.approx(0.5, abs=MARGIN)
    assert ((drawn - 3).abs() < 0.5).double().mean() == pytest.approx(0.683, abs=MARGIN)


@pytest.mark.parametrize(("op_type", "opset"), versions("RandomUniform", "RandomUniformLike"))
def test_uniform(op_type, opset, seed):
    drawn = _draw_shaped(op_type, opset, low=-1.0, high=2.0, seed=seed)
    assert drawn.dtype == torch.float32
    shares = [((low <= drawn) & (drawn < low + 1)).sum() / COUNT for low in (-1, 0, 1)]
    assert sum(shares) == pytest.approx(1)
    assert shares == pytest.approx([1 / 3] * 3, abs=MARGIN)


@pytest.mark.parametrize(("op_type", "opset"), versions("Bernoulli"))
def test_bernoulli(op_type, opset, seed):
    chances = np.tile(floats(0, 0.2, 1), (COUNT, 1))
    (drawn,) = _draw(op_type, [chances], opset, dtype=TensorProto.INT32, seed=seed)
    assert drawn.dtype == torch.int32
    assert (drawn.sum(0) / COUNT).tolist() == [0, pytest.approx(0.2, abs=MARGIN), 1]


@pytest.mark.parametrize(("op_type", "opset"), versions("Multinomial"))
def test_multinomial_takes_logarithms(op_type, opset, seed):
    (drawn,) = _draw(op_type, [np.log(floats([1, 3, 6]))], opset, sample_size=COUNT, seed=seed)
    assert (drawn.shape, drawn.dtype) == ((1, COUNT), torch.int32)
    assert (drawn[0].bincount() / COUNT).tolist() == pytest.approx([0.1, 0.3, 0.6], abs=MARGIN)


@pytest.mark.parametrize(("op_type", "opset"), versions("Dropout"))
def test_dropout_is_the_identity_in_inference(op_type, opset):
    x = normal(3, 4)
    attributes = {"is_test": 1} if opset < 7 else {"ratio": 0.3} if opset < 12 else {}
    everything = np.ones_like(x, np.float32 if opset < 10 else bool)
    check_node(op_type, [x], opset, oracle=lambda *_: [x], **attributes)
    check_node(op_type, [x], opset, outputs=2, oracle=lambda *_: [x, everything], **attributes)


@pytest.mark.parametrize("constant", [(), (1, 2)])
@pytest.mark.parametrize("opset", [6, 12, 13, 22])
def test_dropout_in_training(opset, constant):
    x = normal(COUNT)
    if opset < 7:
        y, mask = _draw("Dropout", [x], opset, outputs=2, ratio=0.25)
    else:
        inputs = [x, np.array(0.25, np.float32), np.array(True)]
        y, mask = _draw("Dropout", inputs, opset, outputs=2, seed=0, constant=constant)
    assert mask.sum() / COUNT == pytest.approx(0.75, abs=MARGIN)
    assert_same(y, x * mask.numpy() / np.float32(0.75))


def test_calls_differ_and_follow_torchs_seed():
    module = onnx_fx.load(node_model("RandomNormal", [], 22, shape=[8])[0])
    torch.manual_seed(1)
    first, second = module(), module()
    torch.manual_seed(1)
    assert torch.equal(module(), first)
    assert not torch.equal(second, first)


SEEDED = {
    "normal": "y = RandomNormal<shape = [64], seed = 3.0>()",
    "normal like": "y = RandomNormalLike<seed = 3.0>(x)",
    "uniform": "y = RandomUniform<shape = [64], seed = 3.0>()",
    "uniform like": "y = RandomUniformLike<seed = 3.0>(x)",
    "bernoulli": "y = Bernoulli<seed = 3.0>(x)",
    "multinomial": "i = Multinomial<sample_size = 64, seed = 3.0>(x) y = Cast<to = 1>(i)",
    "dropout": "y = Dropout<seed = 3>(x, half, yes)",
    "dropout by input": "y = Dropout<seed = 3>(x, half, on)",
    "in a loop": """y = Loop(two, yes) <body = b (int64 i, bool c) => (bool d, float[] r) {
        d = Identity(c) r = Dropout<seed = 3>(x, half, on) }>""",
}
GIVEN = torch.full([1, 64], 0.5), torch.tensor(True)


def _seeded(body):
    stored = "float half = {0.5}, bool yes = {1}, int64 two = {2}"
    return parse(f"g (float[1, 64] x, bool on) => (float[] y) <{stored}> {{ {body} }}")


@pytest.mark.parametrize("body", SEEDED.values(), ids=SEEDED)
def test_a_seed_gives_every_load_the_same_series(body, tmp_path):
    module, state = onnx_fx.load(_seeded(body)), torch.get_rng_state()
    series = [module(*GIVEN), module(*GIVEN)]
    assert not series[0].equal(series[1]) and torch.get_rng_state().equal(state)
    assert not onnx_fx.load(_seeded(body.replace("= 3", "= 4")))(*GIVEN).equal(series[0])
    onnx_fx.save(module, tmp_path / "saved.onnx")
    torch.compiler.reset()
    for wrap in copy.deepcopy, torch.jit.script, partial(torch.compile, backend="aot_eager"):
        again = wrap(onnx_fx.load(tmp_path / "saved.onnx"))
        assert_same([again(*GIVEN), again(*GIVEN)], series)


def test_a_seeded_stream_advances_in_a_compiled_loop():
    eager, module = (onnx_fx.load(_seeded(SEEDED["in a loop"])) for _ in range(2))
    compiled = torch.compile(module)
    with torch.no_grad():
        for _ in range(2):
            assert (rows := compiled(*GIVEN)).equal(eager(*GIVEN)) and not rows[0].equal(rows[1])


def test_checkpointing_refuses_a_seed():
    module, x = onnx_fx.load(_seeded(SEEDED["dropout"])), GIVEN[0].clone().requires_grad_()
    with pytest.raises(onnx_fx.UnsupportedError, match="activation checkpointing"):
        checkpoint(module, x, GIVEN[1], use_reentrant=False).sum().backward()
