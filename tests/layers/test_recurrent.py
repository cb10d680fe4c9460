"""LSTM, GRU and RNN become modules with torch's parameters."""

import numpy as np
import pytest
import torch
from torch import nn

import onnx_fx
from onnx_fx.runtime.recurrent import LSTM
from tests.support.cases import assert_same
from tests.support.models import node_model, run_module, run_onnxruntime, run_reference
from tests.support.weights import change_weights, layer_names, normal, with_weights

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def recurrent_model(kind, bias=True, lengths=False, peepholes=False, **attributes):
    count = 2 if attributes.get("direction") == "bidirectional" else 1
    rows, layout = 3 * GATES[kind], attributes.get("layout")
    state = normal(4, count, 3) if layout else normal(count, 4, 3)
    inputs = [
        normal(4, 5, 2) if layout else normal(5, 4, 2),
        normal(count, rows, 2),
        normal(count, rows, 3),
        normal(count, 2 * rows) if bias else None,
        np.array([5, 1, 3, 2], np.int32) if lengths else None,
        state,
    ]
    if kind == "LSTM":
        inputs += [-state, normal(count, 9) if peepholes else None]
    outputs = 3 if kind == "LSTM" else 2
    return node_model(
        kind, inputs, 14, outputs=outputs, constant=(1, 2, 3, 7), hidden_size=3, **attributes
    )


OPTIONS = [
    {},
    {"bias": False, "direction": "bidirectional"},
    {"direction": "reverse", "lengths": True, "clip": 0.5},
    {"direction": "bidirectional", "peepholes": True},
    {"layout": 1},
]


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_runs_and_saves(kind, options, tmp_path):
    model, feeds = recurrent_model(kind, **options)
    module = onnx_fx.load(model)
    assert layer_names(module) == [kind]
    oracle = run_reference if "layout" in options else run_onnxruntime
    assert_same(run_module(module, feeds), oracle(model, feeds))
    change_weights(module)
    onnx_fx.save(module, tmp_path / "saved.onnx")
    assert_same(run_module(module, feeds), oracle(str(tmp_path / "saved.onnx"), feeds))


def test_activations():
    options = {"activations": ["HardSigmoid", "Softsign"], "activation_alpha": [0.3]}
    model, feeds = recurrent_model("GRU", activation_beta=[0.4], **options)
    assert_same(run_module(onnx_fx.load(model), feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("kind", GATES)
def test_torchs_layer_takes_the_state_dict(kind):
    options = {"linear_before_reset": 1} if kind == "GRU" else {}
    model, _ = recurrent_model(kind, direction="bidirectional", **options)
    (ours,) = [m for m in onnx_fx.load(model).modules() if type(m).__name__ == kind]
    theirs, x = getattr(nn, kind)(2, 3, bidirectional=True), torch.randn(5, 4, 2)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    torch.testing.assert_close(ours(x)[0], theirs(x)[0])


@pytest.mark.parametrize(
    ("kind", "options"), [("LSTM", OPTIONS[3]), ("GRU", OPTIONS[1]), ("RNN", OPTIONS[2])]
)
def test_scripts_and_compiles(kind, options):
    model, _ = recurrent_model(kind, **options)
    (layer,) = [m for m in onnx_fx.load(model).modules() if type(m).__name__ == kind]
    x = torch.randn(5, 4, 2)
    torch.testing.assert_close(torch.jit.script(layer)(x), layer(x))
    torch.testing.assert_close(torch.compile(layer, backend="eager", fullgraph=True)(x), layer(x))


@pytest.mark.parametrize(("order", "layers"), [("zrn", ["GRU"]), ("rzn", []), ("zrz", [])])
def test_gates_that_the_graph_reorders(order, layers):
    def regrouped(source, name):
        cuts = [
            f"{name}{gate} = Slice({source}, at{index}, at{index + 1})"
            for index, gate in enumerate("rzn")
        ]
        parts = ", ".join(name + gate for gate in order)
        return (
            f"{' '.join(cuts)} {name}c = Concat<axis=0>({parts}) {name} = Unsqueeze({name}c, at0)"
        )

    body = regrouped('"rnn.weight_ih_l0"', "w") + regrouped('"rnn.weight_hh_l0"', "r")
    weights = {"rnn.weight_ih_l0": (6, 4), "rnn.weight_hh_l0": (6, 2)}
    model = with_weights(
        f"g (float[5, 1, 4] x) => (float[] y) {{ {body} y = GRU<hidden_size=2>(x, w, r) }}",
        weights | {f"at{index}": [2 * index] for index in range(4)},
    )
    module, feeds = onnx_fx.load(model), {"x": normal(5, 1, 4)}
    assert layer_names(module) == layers
    assert {key: value.shape for key, value in module.state_dict().items()} == weights
    assert_same(run_module(module, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize(
    ("second", "layers"),
    [("GRU<hidden_size=2>(n, w, r)", ["GRU"]), ("GRU<hidden_size=2, clip=0.5>(n, w, r)", [])],
)
def test_weights_of_two_nodes(second, layers):
    body = f"n = Neg(x) a = GRU<hidden_size=2>(x, w, r) b = {second} y = Add(a, b)"
    text = f"g (float[5, 1, 4] x) => (float[] y) {{ {body} }}"
    model, feeds = with_weights(text, {"w": (1, 6, 4), "r": (1, 6, 2)}), {"x": normal(5, 1, 4)}
    module = onnx_fx.load(model)
    assert layer_names(module) == layers and len(module.state_dict()) == 2
    assert_same(run_module(module, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize(
    ("features", "state", "lengths", "cause"),
    [
        (9, (1, 4, 3), None, "takes 2 features"),
        (2, (1, 2, 3), None, "first state"),
        (2, (2, 4, 3), None, "first state"),
        (2, (1, 4, 3), [5], "one length for each"),
    ],
)
def test_operands_of_wrong_sizes_raise(features, state, lengths, cause):
    h, lengths = torch.zeros(state), lengths and torch.tensor(lengths)
    with pytest.raises(ValueError, match=cause):
        LSTM(2, 3)(torch.zeros(5, 4, features), h, h, lengths)


def test_one_row_of_state_serves_the_batch():
    layer, x, h = LSTM(2, 3), torch.randn(5, 4, 2), torch.randn(1, 1, 3)
    torch.testing.assert_close(layer(x, h, h), layer(x, h.repeat(1, 4, 1), h.repeat(1, 4, 1)))
