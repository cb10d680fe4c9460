"""A file that was exported in training mode starts in it, and follows `train()` and `eval()`."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import onnx_fx
from tests.support.cases import assert_same
from tests.support.models import run_module, run_onnxruntime
from tests.support.modes import MODES
from tests.support.weights import layer_names, normal, with_weights

X = torch.from_numpy(normal(8, 2, 5))
STATISTICS = {"w": (2,), "b": (2,), "mean": (2,), "var": (2,)}


def _network(ratio):
    first = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3, momentum=0.3), nn.Dropout(ratio))
    return nn.Sequential(first, nn.BatchNorm1d(3, affine=False), nn.Flatten(), nn.Linear(15, 2))


def _exported(network, opset=17):
    file, mode = io.BytesIO(), torch.onnx.TrainingMode.TRAINING
    options = {"opset_version": opset, "training": mode, "do_constant_folding": False}
    torch.onnx.export(network, (X,), file, dynamo=False, **options)
    return file.getvalue()


@pytest.mark.parametrize("blocks", [False, True])
@pytest.mark.parametrize("opset", [12, 17])
def test_it_trains_and_evaluates_as_the_original(opset, blocks):
    network = _network(0.5)
    module = onnx_fx.load(_exported(network, opset), blocks=blocks)
    assert module.training
    assert type(module.get_submodule("0.2")) is nn.Dropout
    for switch in (lambda m: m, nn.Module.eval, nn.Module.train, nn.Module.eval):
        results = []
        for model in (module, network):
            torch.manual_seed(1)
            results.append(switch(model)(X + 3))
        torch.testing.assert_close(*results)
    expected = {key: x for key, x in network.state_dict().items() if x.is_floating_point()}
    torch.testing.assert_close({key: module.state_dict()[key] for key in expected}, expected)


@pytest.mark.parametrize("mode", MODES)
def test_eval_reaches_every_route(mode):
    module = pickle.loads(pickle.dumps(onnx_fx.load(_exported(_network(0.5)))))
    run = MODES[mode](module)
    assert not run(X).equal(run(X))
    torch.testing.assert_close(run.eval()(X), module.eval()(X))
    torch.testing.assert_close(run(X)[:1], module(X[:1].expand_as(X))[:1])


def test_save_keeps_the_mode_and_export_leaves_it(tmp_path):
    module = onnx_fx.load(_exported(_network(0.5)))
    module(X + 3)
    onnx_fx.save(module, tmp_path / "saved.onnx")
    saved = onnx_fx.load(tmp_path / "saved.onnx")
    assert saved.training
    torch.testing.assert_close(saved.eval()(X), module.eval()(X))
    onnx_fx.export(module.train(), (X,), tmp_path / "exported.onnx")
    actual = run_onnxruntime(tmp_path / "exported.onnx", [X.numpy()])
    assert_same(actual, run_module(module.eval(), [X.numpy()]))


def test_a_norm_that_the_file_freezes_starts_frozen():
    text = """g (float[N, 2, 5] x) => (float[] y) {
        n, m, v = BatchNormalization<training_mode=1>(x, w, b, mean, var)
        y = BatchNormalization(n, w2, b2, mean2, other_var) }"""
    others = {"w2": (2,), "b2": (2,), "mean2": (2,), "other_var": (2,)}
    model = with_weights(text, STATISTICS | others)
    assert_same(run_module(onnx_fx.load(model), [X.numpy()]), run_onnxruntime(model, [X.numpy()]))


# The nodes, the opset, and the layers that they become.
NODES = {
    "old outputs": ("y, m, v, p, q = BatchNormalization(x, w, b, mean, var)", 9, ["BatchNorm1d"]),
    "an old dropout": ("y = Dropout<ratio=0.5>(x)", 6, ["Dropout"]),
    "a mode that is cast": ("c = Cast<to=9>(ratio) y = Dropout(x, ratio, c)", 18, ["Dropout"]),
    "statistics that are read": (
        """n, m, v = BatchNormalization<training_mode=1>(x, w, b, mean, var)
        d = Sub(m, mean) s = ReduceSum(d) y = Add(n, s)""",
        18,
        [],
    ),
    "a computed scale": (
        "e = Exp(w) y, m, v = BatchNormalization<training_mode=1>(x, e, b, mean, var)",
        18,
        [],
    ),
    "shared tensors": (
        """n, m, v = BatchNormalization<training_mode=1>(x, w, b, mean, var)
        y, p, q = BatchNormalization<training_mode=1>(n, b, w, mean, var)""",
        18,
        ["BatchNorm1d"],
    ),
    "a mask that is read": ("d, k = Dropout(x, ratio, on) y = Where(k, d, ratio)", 18, []),
    "a computed ratio": ("r = Mul(ratio, ratio) y = Dropout(x, r, on)", 18, []),
    "a loop": (
        """y = Loop(two, "", x) <body = g (int64 i, bool c, float[] s) => (bool d, float[] t) {
            d = Identity(c) u = Dropout(s, ratio, on)
            t, m, v = BatchNormalization<training_mode=1>(u, w, b, mean, var) }>""",
        18,
        ["Dropout", "BatchNorm1d"],
    ),
}
# What each is in inference.
IN_INFERENCE = {
    "y, m, v, p, q =": "y =",
    ", m, v = BatchNormalization<training_mode=1>": " = BatchNormalization",
    ", p, q = BatchNormalization<training_mode=1>": " = BatchNormalization",
    "Sub(m, mean)": "Sub(mean, mean)",
    "Dropout<ratio=0.5>": "Identity",
    "Dropout(x, ratio, c)": "Identity(x)",
    ", on)": ")",
}


def _model(nodes, opset):
    constants = {"ratio": np.float32(0.5), "on": True, "two": np.array(2)}
    text = f"g (float[N, 2, 5] x) => (float[] y) {{ {nodes} }}"
    return with_weights(text, STATISTICS | constants, opset)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", NODES)
def test_every_form_follows_the_mode(name, mode):
    nodes, opset, layers = NODES[name]
    module = pickle.loads(pickle.dumps(onnx_fx.load(_model(nodes, opset))))
    assert layer_names(module) == layers
    for training, inference in IN_INFERENCE.items():
        nodes = nodes.replace(training, inference)
    expected = run_onnxruntime(_model(nodes, 18), [X.numpy()])
    assert not np.allclose(run_module(copy.deepcopy(module), [X.numpy()])[0], expected[0], 0.01)
    assert_same(run_module(MODES[mode](module.eval()), [X.numpy()]), expected)


def test_a_checkpoint_from_when_the_nodes_were_operators():
    module = onnx_fx.load(_model(*NODES["old outputs"][:2])).eval()
    statistics = module.batch_norm.running_var.clone()
    module.train()(X)
    module.load_state_dict({"w": torch.full([2], 3.0), "b": torch.full([2], 4.0)})
    assert module.batch_norm.weight.tolist() == [3, 3]
    assert module.batch_norm.bias.tolist() == [4, 4]
    assert module.batch_norm.running_var.equal(statistics)
