"""New and adapted layers go into the file's own graph."""

import logging
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static
from torch import nn

import onnx_fx
from tests.support.cases import assert_same
from tests.support.exporting import (
    Wrapper,
    check_export,
    check_file,
    edited,
    model_and_inputs,
    op_types,
    shapes,
)
from tests.support.models import run_module, run_onnxruntime
from tests.support.weights import change_weights, normal, with_weights

TWO_RATES = """g (float[b, n] x, int64 rate) => (float[b, 1] y) <int64 high = {16000}> {
    c = Equal(rate, high)
    y = If(c) <then_branch = t () => (float[b, 1] p) { p = MatMul(x, wide) },
               else_branch = e () => (float[b, 1] q) { q = MatMul(x, narrow) }>
}"""
RATES = [[normal(3, 4), np.array(16000)], [normal(5, 2), np.array(8000)]]
TAGGER = """g (float[T, N, 3] x, int32[N] lengths) => (float[T, 2, N, 5] tags) {
    y = LSTM <hidden_size = 4, direction = "bidirectional"> (x, w, r, b, lengths)
    tags = MatMul(y, head)
}"""
SENTENCES = [[normal(5, 2, 3), np.int32([5, 2])], [normal(2, 3, 3), np.int32([1, 2, 1])]]
TWO_LAYERS = """g (float[n, 4] x) => (float[n, 4] y) {
    [own] h = MatMul(x, first)
    [kept] a = com.microsoft.QuickGelu(h)
    y = MatMul(a, second)
}"""
EDITS = [pytest.param(lambda m: m, id="alone"), pytest.param(edited, id="whole")]
ROWS = [[normal(2, 4)], [normal(5, 4)]]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "exported.onnx"


@pytest.fixture
def only_layers_are_traced(caplog):
    caplog.set_level(logging.INFO, "onnx_fx")
    yield
    assert not [r.getMessage() for r in caplog.get_records("call") if r.msg.startswith("export")]


def two_rates():
    return onnx_fx.load(with_weights(TWO_RATES, {"wide": (4, 1), "narrow": (2, 1)}))


def tagger():
    return with_weights(
        TAGGER, {"w": (2, 16, 3), "r": (2, 16, 4), "b": (2, 32), "head": (4, 5)}, 14
    )


def two_layers(text=TWO_LAYERS):
    module = onnx_fx.load(with_weights(text, {"first": (4, 4), "second": (4, 4)}))
    return module, paths_of(module, nn.Linear)


def paths_of(module, kind):
    return [name for name, child in module.named_modules() if isinstance(child, kind)]


@pytest.mark.usefixtures("only_layers_are_traced")
def test_new_heads_in_branches_that_need_different_sizes(path):
    module = two_rates()
    module.wide, module.narrow = nn.Sequential(nn.Linear(4, 3), nn.Tanh()), nn.Linear(2, 3)
    model = check_export(module, RATES, path)
    assert shapes(model.graph.input) == {"x": ["b", "n"], "rate": []}
    assert shapes(model.graph.output) == {"y": ["b", 3]}
    assert {weight.name for weight in model.graph.initializer} >= set(module.state_dict())


@pytest.mark.slow
def test_whole_trace_names_the_branch_that_it_cannot_have(path):
    with pytest.raises(onnx_fx.UnsupportedError, match="one branch of an If fails.*\n.*'added'"):
        check_export(edited(two_rates()), RATES, path)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("side", [0, 1])
def test_program_raises_in_the_branch_that_its_sizes_do_not_fit(side, strict):
    module, (x, rate) = two_rates(), map(torch.from_numpy, RATES[side])
    program = torch.export.export(module, (x, rate), strict=strict).module()
    torch.testing.assert_close(program(x, rate), module(x, rate))
    with pytest.raises(RuntimeError, match="needs inputs of other sizes"):
        program(x, 24000 - rate)


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("quantised", [False, True])
def test_new_head_after_an_lstm_with_lengths(edit, quantised, path):
    onnx.save(tagger(), path)
    if quantised:
        quantize_dynamic(path, path, op_types_to_quantize=["LSTM"])
    module = onnx_fx.load(path)
    module.head = nn.Linear(4, 3)
    model = check_export(edit(module), SENTENCES, path, atol=2e-2 if quantised else 1e-4)
    assert ("DynamicQuantizeLSTM" if quantised else "LSTM") in op_types(model)


@pytest.mark.usefixtures("only_layers_are_traced")
@pytest.mark.slow
def test_new_recurrent_layer(path):
    module = onnx_fx.load(tagger())
    (name,) = [name for name, child in module.named_children() if type(child).__name__ == "LSTM"]
    module.set_submodule(name, type(module.get_submodule(name))(3, 4, False, "bidirectional"))
    check_export(module, SENTENCES, path)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(20, 8), nn.Linear(8, 5)

    def forward(self, ids, mask):
        x = self.words(ids)
        heads = x.view(*ids.shape, 2, 4).transpose(1, 2)
        scores = heads @ heads.transpose(2, 3) + (1 - mask[:, None, None].float()) * -1e4
        return self.head(x + (scores.softmax(-1) @ heads).transpose(1, 2).reshape(x.shape))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("edit", EDITS)
def test_inputs_that_name_their_axes_differently(edit, path):
    rng = np.random.default_rng(0)
    batches = [
        [rng.integers(20, size=s), rng.integers(2, size=s) | np.eye(*s, dtype=int)]
        for s in [(2, 7), (3, 4), (1, 1)]
    ]
    axes = {"ids": [0, 1], "mask": [0, 1]}
    args = tuple(map(torch.from_numpy, batches[0]))
    torch.onnx.export(Encoder(), args, path, dynamo=False, input_names=[*axes], dynamic_axes=axes)
    module = onnx_fx.load(path)
    module.head = nn.Linear(8, 3)
    check_export(edit(module), batches, path)
    one_mask = [batches[0][0], batches[0][1][:1]]
    if edit is edited:
        with pytest.raises(Exception, match="equal_sizes"):
            run_onnxruntime(path, one_mask)
    else:
        check_file(path, module, [one_mask])


@pytest.mark.usefixtures("only_layers_are_traced")
def test_other_nodes_stay_as_they_are(path):
    module, (first, _) = two_layers()
    module.set_submodule(first, nn.Identity())
    change_weights(module)
    model = check_export(module, ROWS, path)
    assert [node.op_type for node in model.graph.node if node.name in ("own", "kept")] == [
        "QuickGelu"
    ]
    assert [weight.name for weight in model.graph.initializer] == ["second"]


@pytest.mark.slow
def test_adapters_in_a_loop_whose_cache_grows(path):
    peft = pytest.importorskip("peft")
    module, inputs = model_and_inputs("exported/torchscript_kv_cache_decoder")
    targets = paths_of(module, nn.Linear)[:2]
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    assert "Loop" in op_types(
        check_export(peft.get_peft_model(module, config).eval(), inputs, path)
    )


def test_layer_that_shares_a_variable_with_the_wrapper(path):
    class Scaled(nn.Module):
        def forward(self, x):
            return x * shared["scale"]

    def conditioned(model, x):
        shared["scale"] = x.sum()
        return model(x)

    shared, (module, (_, second)) = {}, two_layers()
    module.set_submodule(second, Scaled())
    check_export(Wrapper(conditioned, module), ROWS, path)


@pytest.mark.filterwarnings("ignore:The tensor attribute")
def test_layer_whose_attribute_the_wrapper_sets(path):
    class Scaled(nn.Module):
        def forward(self, x):
            return x * self.scale

    def conditioned(model, x, scale):
        model.get_submodule(second).scale = scale
        return model(x)

    module, (_, second) = two_layers()
    module.set_submodule(second, Scaled())
    check_export(Wrapper(conditioned, module), [[*ROWS[0], np.array(n)] for n in (2, 3)], path)


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])
@pytest.mark.usefixtures("only_layers_are_traced")
@pytest.mark.slow
def test_new_head_of_a_statically_quantised_file(form, path):
    text = "g (float[n, 4] x) => (float[n, 3] y) { h = MatMul(x, first) y = Gemm(h, head, bias) }"
    onnx.save(with_weights(text, {"first": (4, 4), "head": (4, 3), "bias": (3,)}), path)
    batches = iter([{"x": normal(50, 4)}])
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    quantize_static(
        path,
        path,
        reader,
        form,
        per_channel=True,
        activation_type=QuantType.QUInt8,
        weight_type=QuantType.QUInt8,
    )
    module = onnx_fx.load(path)
    module.head = nn.Linear(4, 2)
    model = check_export(module, ROWS, path)
    assert [w.data_type for w in model.graph.initializer if w.dims == [4, 4]] == [
        onnx.TensorProto.UINT8
    ]


@pytest.mark.usefixtures("only_layers_are_traced")
def test_new_embedding_takes_the_files_indices(path):
    text = "g (int32[n] ids) => (float[n, 4] y) { y = Gather(words, ids) }"
    module = onnx_fx.load(with_weights(text, {"words": (5, 4)}))
    module.words = nn.Embedding(9, 3)
    check_export(module, [[np.int32([1, 2])], [np.int32([8, 0, -1])]], path)


@pytest.mark.parametrize("external", [False, True])
def test_weight_that_other_nodes_read(external, path, caplog):
    caplog.set_level(logging.INFO, "onnx_fx")
    text = """g (float[n, 4] x) => (float[n, 99] y) {
        h = MatMul(x, head) s = ReduceSum(head) y = Add(h, s) }"""
    onnx.save(with_weights(text, {"head": (4, 99)}), path, save_as_external_data=external)
    module = onnx_fx.load(path)
    module.head = nn.Linear(4, 99)
    check_export(module, ROWS, path)
    assert "other nodes read 'head'" in caplog.text


@pytest.mark.usefixtures("only_layers_are_traced")
def test_layer_whose_input_changes_rank(path):
    text = "g (float[n, 1, 4] x) => (float[] y) { h = Squeeze(x) y = MatMul(h, head) }"
    module, feeds = onnx_fx.load(with_weights(text, {"head": (4, 4)})), [normal(1, 1, 4)]
    module.head = nn.Linear(4, 3)
    onnx_fx.export(module, torch.randn(2, 1, 4), path)
    assert_same(run_onnxruntime(path, feeds), run_module(module, feeds))
    module.head = Wrapper(lambda x: x * x.dim())
    onnx_fx.export(module, torch.randn(2, 1, 4), path)
    with pytest.raises(Exception, match="cannot be reshaped"):
        run_onnxruntime(path, feeds)


@pytest.mark.usefixtures("only_layers_are_traced")
@pytest.mark.slow
def test_steps_around_a_layer_are_kept(path):
    text = "g (float[4, n] x, float[n, 1] c) => (float[n, 4] y) { y = Gemm<transA=1>(x, head, c) }"
    module = onnx_fx.load(with_weights(text, {"head": (4, 4)}))
    module.head = nn.Linear(4, 3)
    check_export(module, [[normal(4, n), normal(n, 1)] for n in (2, 5)], path)


@pytest.mark.usefixtures("only_layers_are_traced")
def test_new_head_of_a_float16_file(path):
    weights = {
        name: normal(4, 4, seed=len(name)).astype(np.float16) for name in ("first", "second")
    }
    module = onnx_fx.load(with_weights(TWO_LAYERS.replace("float", "float16"), weights))
    module.set_submodule(paths_of(module, nn.Linear)[-1], nn.Linear(4, 2))
    rows = [[x.astype(np.float16)] for (x,) in ROWS]
    assert "QuickGelu" in op_types(check_export(module, rows, path, rtol=1e-2, atol=1e-2))


@pytest.mark.parametrize(
    "config",
    [
        "Int8WeightOnlyConfig",
        "Int8DynamicActivationInt8WeightConfig",
        pytest.param("IntxWeightOnlyConfig", marks=pytest.mark.slow),
    ],
)
@pytest.mark.usefixtures("only_layers_are_traced")
def test_torchao_weights_stay_integers(config, path):
    quantization = pytest.importorskip("torchao.quantization")
    text = TWO_LAYERS.replace("[n, 4]", "[n, t, 4]")
    module, (first, _) = two_layers(text)
    quantization.quantize_(module, getattr(quantization, config)())
    with pytest.raises(
        onnx_fx.InputError, match=f"weight of '{first}' has become a .*onnx_fx.export"
    ):
        onnx_fx.save(module, path)
    model = check_export(module, [[normal(2, 3, 4)], [normal(4, 1, 4)]], path)
    matrices = [weight for weight in model.graph.initializer if weight.dims == [4, 4]]
    assert matrices and {weight.data_type for weight in matrices} == {onnx.TensorProto.INT8}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["silero_vad", "silero_vad_op18_ifless"])
def test_silero_with_new_heads_serves_both_rates(name, path):
    module, inputs = model_and_inputs(name)
    for layer in paths_of(module, nn.Conv1d):
        if module.get_submodule(layer).out_channels == 1:
            module.set_submodule(layer, nn.Sequential(nn.Conv1d(128, 8, 1), nn.Conv1d(8, 1, 1)))
    assert len(paths_of(module, nn.Sequential)) == 2
    check_export(module, inputs, path)
    args = tuple(map(torch.from_numpy, inputs[0]))
    torch.testing.assert_close(torch.export.export(module, args).module()(*args), module(*args))
