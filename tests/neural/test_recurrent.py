import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import onnx_fx
from tests.neural.support import at_opset, draw, normal, pick, versions
from tests.support.cases import assert_same, to_torch
from tests.support.models import (
    check_node,
    node_model,
    run_module,
    run_onnxruntime,
    run_reference,
)

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
ACTIVATION_COUNTS = {"LSTM": 3, "GRU": 2, "RNN": 1}
FEATURES, HIDDEN = 3, 5

# One for each way that a layer is run.
LAYERS = {
    "lstm": ("LSTM", {}),
    "bidirectional_lstm": ("LSTM", {"direction": "bidirectional"}),
    "clipped_lstm": ("LSTM", {"clip": 0.5, "direction": "reverse"}),
    "torch_gru": ("GRU", {"linear_before_reset": 1}),
    "default_gru": ("GRU", {"direction": "bidirectional"}),
    "rnn": ("RNN", {}),
}


def _operands(kind, steps, batch, direction, hidden=HIDDEN):
    """Every input but the lengths and the peepholes."""
    directions, rows = 1 + (direction == "bidirectional"), GATES[kind] * hidden
    weights = [
        normal(directions, *shape, scale=0.5)
        for shape in [(rows, FEATURES), (rows, hidden), (2 * rows,)]
    ]
    states = [normal(directions, batch, hidden, seed=seed) for seed in range(1 + (kind == "LSTM"))]
    return [normal(steps, batch, FEATURES), *weights, None, *states]


def _output_count(kind):
    return 3 if kind == "LSTM" else 2


def _layer(name, steps=4, batch=2, constant=(1, 2, 3), lengths=None):
    kind, attributes = LAYERS[name]
    inputs = _operands(kind, steps, batch, attributes.get("direction"))
    inputs[4] = None if lengths is None else np.array(lengths, np.int32)
    options = {"outputs": _output_count(kind), "constant": constant, "hidden_size": HIDDEN}
    return node_model(kind, inputs, 14, **options, **attributes)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(("kind", "opset"), versions(*GATES))
def test_attributes(kind, opset, seed):
    rng = np.random.default_rng([seed, opset, GATES[kind]])
    direction = pick(rng, "forward", "reverse", "bidirectional")
    steps, batch, directions = pick(rng, 1, 2, 6), pick(rng, 1, 3), 1 + (direction[0] == "b")
    inputs = _operands(kind, steps, batch, direction)
    inputs[3:] = [pick(rng, operand, operand, None) for operand in inputs[3:]]
    inputs[4] = pick(rng, None, None, np.array(draw(rng, 1, steps, batch), np.int32))
    attributes = {"direction": direction, "hidden_size": HIDDEN}
    if rng.random() < 0.25:
        attributes["clip"] = 0.7
    if rng.random() < 0.3:
        names = ("Relu", "Tanh", "Sigmoid", "Softsign")
        count = ACTIVATION_COUNTS[kind] * directions
        attributes["activations"] = [pick(rng, *names) for _ in range(count)]
    if kind == "LSTM":
        inputs.append(pick(rng, None, None, normal(directions, 3 * HIDDEN)))
        attributes["input_forget"] = pick(rng, 0, 0, 0, 1)
    elif kind == "GRU" and opset >= 3:
        attributes["linear_before_reset"] = pick(rng, 0, 1)
    options = {"outputs": _output_count(kind), "constant": pick(rng, (), (1, 2, 3))}
    oracle = at_opset(run_onnxruntime, max(opset, 7))
    check_node(kind, inputs, opset, oracle=oracle, **options, **attributes)


@pytest.mark.parametrize(
    "name", ["Affine", "LeakyRelu", "ThresholdedRelu", "ScaledTanh", "HardSigmoid", "Elu"]
)
def test_activations_take_alpha_and_beta_in_turn(name):
    attributes = {
        "activations": ["HardSigmoid", name],
        "activation_alpha": [0.3, 0.4],
        "activation_beta": [0.6, 0.8],
    }
    inputs = _operands("GRU", 3, 2, "forward")
    check_node("GRU", inputs, 14, outputs=2, hidden_size=HIDDEN, **attributes)


@pytest.mark.parametrize("constant", [(), (1, 2, 3)])
@pytest.mark.parametrize("kind", GATES)
def test_batch_first_layout(kind, constant):
    inputs = _operands(kind, 4, 2, "bidirectional")
    options = {"outputs": _output_count(kind), "hidden_size": HIDDEN, "direction": "bidirectional"}
    y, *states = run_onnxruntime(*node_model(kind, inputs, 14, **options))
    expected = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    for index in (0, *range(5, len(inputs))):
        inputs[index] = inputs[index].swapaxes(0, 1)
    check_node(kind, inputs, 14, layout=1, constant=constant, oracle=lambda *_: expected, **options)


def test_float64():
    inputs = [x if x is None else x.astype(float) for x in _operands("LSTM", 4, 2, "forward")]
    check_node("LSTM", inputs, 22, outputs=2, hidden_size=HIDDEN, oracle=run_reference)


@pytest.mark.parametrize("name", LAYERS)
def test_empty_sequences_end_in_zeros(name):
    model, feeds = _layer(name, batch=3, lengths=[2, 0, 4])
    assert_same(run_module(onnx_fx.load(model), feeds), run_onnxruntime(model, feeds))


def test_lengths_past_the_end_are_refused():
    model, feeds = _layer("lstm", lengths=[2, 5])
    with pytest.raises(Exception, match="sequence_lens"):
        run_module(onnx_fx.load(model), feeds)


@pytest.mark.parametrize("name", LAYERS)
def test_one_compiled_graph_serves_every_length(name):
    graphs = []

    def keep(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    module = onnx_fx.load(_layer(name)[0])
    compiled = torch.compile(module, backend=keep, fullgraph=True, dynamic=True)
    for steps in (7, 40):
        model, feeds = _layer(name, steps)
        assert_same(run_module(compiled, feeds), run_onnxruntime(model, feeds))
    assert len(graphs) == 1


@pytest.mark.parametrize("seed", range(24))
def test_compiled_kernel(seed):
    """Sizes on both sides of the kernel's tiles, run without dynamo's cost."""
    rng = np.random.default_rng(seed)
    kind, direction = [*GATES][seed % 3], pick(rng, "forward", "reverse", "bidirectional")
    steps, batch = pick(rng, 1, 2, 6), pick(rng, 1, 4, 7)
    hidden = pick(rng, 1, 5, 16, 35)
    inputs = _operands(kind, steps, batch, direction, hidden)
    inputs[3] = pick(rng, None, inputs[3])
    inputs[4] = pick(rng, None, np.array(draw(rng, 0, steps, batch), np.int32))
    attributes = {"linear_before_reset": seed % 2} if kind == "GRU" else {}
    attributes |= {"direction": direction, "hidden_size": hidden, "outputs": _output_count(kind)}
    model, feeds = node_model(kind, inputs, 14, **attributes)
    traced = make_fx(onnx_fx.load(model))(*to_torch([*feeds.values()]))
    assert_same(run_module(traced, feeds), run_onnxruntime(model, feeds))


def test_compiled_kernel_is_not_given_a_state_of_another_size():
    model, feeds = _layer("torch_gru")
    x, h = to_torch([*feeds.values()])
    traced = make_fx(onnx_fx.load(model))(x, h)
    with pytest.raises(RuntimeError, match="size"):
        traced(x.repeat(1, 2, 1), h)


@pytest.mark.parametrize("name", ["lstm", "default_gru"])
def test_size_of_the_traced_graph_does_not_depend_on_the_length(name):
    module = onnx_fx.load(_layer(name)[0])
    short, long = (make_fx(module)(*to_torch([*_layer(name, n)[1].values()])) for n in (9, 50))
    assert len(short.graph.nodes) == len(long.graph.nodes)


@pytest.mark.parametrize("lengths", [None, [2, 4]])
@pytest.mark.parametrize("name", LAYERS)
def test_compiled_gradients_match_eager_ones(name, lengths):
    model, feeds = _layer(name, constant=(), lengths=lengths)
    module = onnx_fx.load(model)
    torch.compiler.reset()
    results = []
    for run in (module, torch.compile(module, backend="aot_eager", fullgraph=True)):
        inputs = to_torch([*feeds.values()])
        wanted = [x.requires_grad_() for x in inputs if x.is_floating_point()]
        results.append(torch.autograd.grad(sum(y.square().sum() for y in run(*inputs)), wanted))
    assert_same(*results)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_export_keeps_the_length_dynamic(name):
    model, feeds = _layer(name, 7)
    module, args = onnx_fx.load(model), tuple(to_torch([*feeds.values()]))
    shapes = [{0: torch.export.Dim("steps")}] + [None] * (len(args) - 1)
    program = torch.export.export(module, args, dynamic_shapes=shapes)
    assert "onnx_fx" not in program.graph_module.code
    model, feeds = _layer(name, 11)
    assert_same(run_module(program.module(), feeds), run_onnxruntime(model, feeds))


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_onnx_export_keeps_the_length_dynamic(name):
    model, feeds = _layer(name, 7)
    module, args = onnx_fx.load(model), tuple(to_torch([*feeds.values()]))
    shapes = [{0: "steps"}] + [None] * (len(args) - 1)
    exported = torch.onnx.export(module, args, dynamic_shapes=shapes, verbose=False).model_proto
    model, feeds = _layer(name, 11)
    assert_same(run_onnxruntime(exported, [*feeds.values()]), run_onnxruntime(model, feeds))
