"""QDQ and QOperator files have the layers of their float originals."""

import copy
import importlib
import pickle

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import onnx_fx
from onnx_fx.cli import main
from onnx_fx.runtime.qdq import QDQLayer
from tests.support.arrays import Draw
from tests.support.cases import assert_same
from tests.support.loops import in_one_kernel
from tests.support.models import run_module, run_onnxruntime, with_weights
from tests.support.modes import compile_whole
from tests.support.quantised import Mixer, call, check_saved, gradients, quantised
from tests.support.small_networks import Classifier

FILES = [
    (Classifier, "qdq_by_channel"),
    (Classifier, "qdq_float_weights"),
    (Classifier, "operators"),
    (Mixer, "qdq"),
    (Mixer, "operators"),
]
each_file = pytest.mark.parametrize(("network", "steps"), FILES)


@each_file
def test_layers_keys_and_gradients_are_those_of_the_original(network, steps):
    original, module = onnx_fx.load(quantised(network)), onnx_fx.load(quantised(network, steps))
    assert module.state_dict().keys() == original.state_dict().keys()
    for key in original.state_dict():
        path = key.rpartition(".")[0]
        assert isinstance(module.get_submodule(path), type(original.get_submodule(path)))
    check_saved(quantised(network, steps), module, network)
    ours, wanted = gradients(module, network), gradients(original, network)
    assert all(gradient.any() for gradient in ours.values())
    # The gradient of a vector is a sum that mostly cancels, so one clamped value can turn it.
    for key in [key for key in wanted if original.get_parameter(key).dim() > 1]:
        assert torch.cosine_similarity(ours[key], wanted[key], 0) > 0.95, key


@each_file
def test_training_is_saved_as_integers(network, steps, tmp_path):
    path = quantised(network, steps)
    module = onnx_fx.load(path)
    before = call(module, network).detach()
    gradients(module, network)
    torch.optim.Adam(module.parameters(), 0.03).step()
    assert not torch.equal(call(module, network), before)
    onnx_fx.save(module, tmp_path / "tuned.onnx")
    check_saved(tmp_path / "tuned.onnx", module, network)
    old, new = (onnx.load(p).graph for p in (path, tmp_path / "tuned.onnx"))
    assert [t.data_type for t in new.initializer] == [t.data_type for t in old.initializer]
    assert [node.op_type for node in new.node] == [node.op_type for node in old.node]


@pytest.mark.parametrize("exports", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("steps", ["qdq", "operators"])
def test_a_new_head_is_not_confined_to_the_old_range(steps, exports, tmp_path):
    module, seen, feeds = onnx_fx.load(quantised(Mixer, steps)), [], Mixer.feeds(0)
    module.head = nn.Linear(4, 7)
    nn.init.normal_(module.head.weight, 0, 100)
    with module.head.register_forward_hook(lambda _, args, y: seen.append(y)):
        assert torch.equal(call(module, Mixer), seen[0])
    if exports:
        onnx_fx.export(module, torch.from_numpy(feeds["ids"]), tmp_path / "new.onnx")
        check_saved(tmp_path / "new.onnx", module, Mixer)


@pytest.mark.parametrize("steps", ["qdq", "operators"])
def test_blocks_take_and_give_values(steps):
    seen = []
    for path in quantised(Mixer), quantised(Mixer, steps):
        module = onnx_fx.load(path, blocks=True)
        module.block.register_forward_hook(lambda _, args, y: seen.append((*args, y)))
        y = call(module, Mixer)
    torch.testing.assert_close(seen[1], seen[0], rtol=0, atol=0.05)
    assert torch.equal(y, call(onnx_fx.load(path), Mixer))


def test_a_relu_that_was_folded_into_a_pair_stays_in_its_block():
    """The dynamo exporter notes scopes on nodes, and the quantiser's own nodes have none."""
    model = with_weights(
        """g (float[n, 4] x) => (y) <float s = {0.02}> {
            h = MatMul(x, a) q = QuantizeLinear(h, s) d = DequantizeLinear(q, s) y = MatMul(d, b)
        }""",
        a=Draw().floats(4, 4),
        b=Draw(1).floats(4, 4),
    )
    for node, block in zip(model.graph.node[::3], ("first", "second")):
        scopes = repr(["", block, f"{block}.fc", "linear"])
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
    assert onnx_fx.load(model, blocks=True).first(torch.randn(9, 4)).min() == 0


@torch.no_grad()
def test_a_frozen_embedding_that_a_head_is_tied_to():
    model = with_weights(
        """g (int64[n] ids) => (y) <float s = {0.01}, int8 z = {0}> {
            table = DequantizeLinear(w, s, z) rows = Gather(table, ids)
            q = QuantizeLinear(rows, s, z) d = DequantizeLinear(q, s, z)
            turned = Transpose(table) y = MatMul(d, turned)
        }""",
        w=Draw().levels(np.int8, 9, 4),
    )
    module, ids = onnx_fx.load(model).requires_grad_(False), torch.tensor([1, 2])
    table = torch.tensor(Draw().levels(np.int8, 9, 4)) * 0.01
    copies = torch.jit.script(module), torch.jit.trace(module, ids), copy.deepcopy(module)
    for run in module, *copies, pickle.loads(pickle.dumps(module)):
        torch.testing.assert_close(run(ids), table[ids] @ table.T)


def test_copies_other_dtypes_and_written_source(tmp_path, monkeypatch):
    module = onnx_fx.load(path := quantised(Mixer, "qdq"))
    wanted = call(module, Mixer)
    main(["code", str(path), "--out", str(tmp_path / "written_qdq")])
    monkeypatch.syspath_prepend(tmp_path)
    written = importlib.import_module("written_qdq").load()
    for run in pickle.loads(pickle.dumps(module)), torch.jit.script(module), written:
        assert torch.equal(call(run, Mixer), wanted)
    assert module.half().head.weight_scale.dtype == torch.float32
    torch.testing.assert_close(call(module, Mixer).float(), wanted, rtol=0, atol=0.1)


@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_compiled(trains):
    model, _ = perceptron(QOPERATOR, "fc.weight_quantized", 3)
    module, x = onnx_fx.load(model).requires_grad_(trains), torch.randn(5, 4, requires_grad=trains)
    results = [run(x) for run in (module, compile_whole(module))]
    assert torch.equal(*results)
    if trains:
        assert torch.equal(*(torch.autograd.grad(y.sum(), module.fc.weight)[0] for y in results))


@torch.no_grad()
def test_a_quantised_batch_norm_joins_the_program_until_it_trains():
    module = onnx_fx.load(quantised(Mixer, "qdq"))
    assert type(module.batch).__name__ == "QDQBatchNorm1d"
    torch.testing.assert_close(call(in_one_kernel(module), Mixer), call(module, Mixer))
    call(torch.compile(module.train()), Mixer)
    assert module.batch.num_batches_tracked == 1


def perceptron(body, name, columns):
    """A model for each of two sets of weights, with the first's file."""
    text = f"""g (float[n, 4] x) => (float[n, {columns}] y)
    <float s = {{0.02}}, uint8 z = {{128}}> {{
        q = QuantizeLinear(x, s, z) {body.replace("W", f'"{name}"')} y = DequantizeLinear(r, s, z)
    }}"""
    grid = {"scales": Draw().scales(columns, size=0.003), "zeros": np.full(columns, 120, np.uint8)}
    return [
        with_weights(text, **grid, **{name: Draw(seed).levels(np.uint8, 4, columns)})
        for seed in (0, 1)
    ]


QDQ = """a = DequantizeLinear(q, s, z) w = DequantizeLinear(W, scales, zeros)
    p = MatMul(a, w) r = QuantizeLinear(p, s, z)"""
QOPERATOR = "r = QLinearMatMul(q, s, z, W, scales, zeros, s, z)"


@pytest.mark.parametrize("name", ["fc.weight_quantized", "fc.weight", "fc"])
@pytest.mark.parametrize(
    ("body", "columns"), [(QDQ, 4), (QDQ, 3), (QDQ, 1100), (QOPERATOR, 1100)], ids=range(4)
)
def test_checkpoints_of_release_0_2_load(body, columns, name):
    """They have the file's names and shapes: floats for QDQ, levels for QOperator, long scales."""
    model, tuned = perceptron(body, name, columns)
    state = {t.name: numpy_helper.to_array(t) for t in tuned.graph.initializer}
    if body == QDQ:
        state[name] = (state[name] - np.float32(120)) * state["scales"]
    state = {key: torch.tensor(x) for key, x in state.items() if key == name or x.size > 1024}
    module, feeds = onnx_fx.load(model), {"x": Draw().floats(5, 4)}
    (layer,) = (child for child in module.modules() if isinstance(child, QDQLayer))
    module.load_state_dict(state)
    wanted = onnx_fx.load(tuned).state_dict()
    torch.testing.assert_close(module.state_dict(), wanted)
    assert_same(run_module(module, feeds), run_onnxruntime(tuned, feeds), atol=0.021)
    module.load_state_dict(wanted)
    torch.testing.assert_close([layer.weight.detach()], [*wanted.values()])


def test_what_a_checkpoint_of_release_0_2_lacks_is_the_file_s():
    """Of a QOperator model it has only the levels of more than 1,024 elements."""
    path = quantised(Classifier, "operators")
    module, wanted = onnx_fx.load(path), onnx_fx.load(path).state_dict()
    tensors = onnx.load(path).graph.initializer
    state = {t.name: torch.tensor(numpy_helper.to_array(t)) for t in tensors}
    nn.init.zeros_(module.head.weight)
    module.load_state_dict({key: x for key, x in state.items() if x.numel() > 1024})
    torch.testing.assert_close(module.state_dict(), wanted)
    del wanted["head.bias"]
    with pytest.raises(RuntimeError, match="Missing.*head.bias"):
        module.load_state_dict(wanted)
