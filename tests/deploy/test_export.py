"""What people do to a model before they export it."""

import importlib.util
import re
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx_fx
from onnx_fx.deploy.exporting import writing
from tests.support.exporting import (
    Wrapper,
    check_export,
    check_file,
    model_and_inputs,
    op_types,
    shapes,
)
from tests.support.weights import change_weights, normal, with_weights

INPUTS = [[normal(2, 3, 4)], [normal(1, 1, 4)], [normal(5, 7, 4)]]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "exported.onnx"


def encoder(opset=13):
    text = """g (float[batch, time, 4] frames) => (float[batch, time, 4] hidden) {
        product = MatMul(frames, weight)
        biased = Add(product, bias)
        hidden = Tanh(biased)
    }"""
    return onnx_fx.load(with_weights(text, {"weight": (4, 4), "bias": (4,)}, opset))


def linear_names(module):
    return [name for name, child in module.named_modules() if isinstance(child, nn.Linear)]


@pytest.mark.parametrize("example", [(2, 3, 4), (1, 1, 4), (0, 3, 4)])
def test_new_head_keeps_names_and_dynamic_axes(example, path):
    module = Wrapper(lambda m, head, x: head(m(x / 2).sum(1)), encoder(), nn.Linear(4, 2))
    change_weights(module)
    model = check_export(module, [[normal(*example)], *INPUTS], path)
    assert shapes(model.graph.input) == {"frames": ["batch", "time", 4]}
    assert shapes(model.graph.output) == {"hidden": ["batch", 2]}


def test_replaced_layer(path):
    module = encoder()
    module.set_submodule(linear_names(module)[0], nn.Sequential(nn.Linear(4, 6), nn.Dropout()))
    model = check_export(module.eval(), [INPUTS[1], *INPUTS], path)
    assert shapes(model.graph.input) == {"frames": ["batch", "time", 4]}
    assert shapes(model.graph.output) == {"hidden": ["batch", "time", 6]}


def test_unmerged_adapters_inside_a_loop(path):
    peft = pytest.importorskip("peft")
    module, inputs = model_and_inputs("exported/torchscript_lstm_cell_loop")
    config = peft.LoraConfig(r=2, target_modules=linear_names(module), init_lora_weights=False)
    model = check_export(peft.get_peft_model(module, config).eval(), inputs, path)
    assert op_types(model) & {"Loop", "Scan"}
    assert [value.name for value in model.graph.input] == module.input_names


def test_two_models_of_different_opsets_and_one_called_twice(path):
    module = Wrapper(lambda a, b, x: b(a(a(x)) + x), encoder(11), encoder(21))
    change_weights(module)
    model = check_export(module, INPUTS, path)
    assert len([weight for weight in model.graph.initializer if weight.dims == [4, 4]]) == 2


def test_hook_is_exported(path):
    module = encoder()
    module.get_submodule(linear_names(module)[0]).register_forward_hook(lambda _, x, y: -y)
    check_export(module, INPUTS, path)


def test_changed_dtype_is_exported(path):
    check_export(encoder().double(), [[x.astype(np.float64)] for (x,) in INPUTS], path)


def test_keywords_name_inputs_and_keys_name_outputs(path):
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.dropout = encoder(), nn.Dropout()

        def forward(self, x, mask):
            return {"pooled": (self.dropout(self.encoder(x)) * mask[..., None]).sum(1)}

    module = Pooled()
    onnx_fx.export(module, {"x": torch.randn(1, 3, 4), "mask": torch.ones(1, 3)}, path)
    assert module.dropout.training
    graph = onnx.load(path).graph
    assert shapes(graph.input) == {"frames": ["batch", "time", 4], "mask": ["batch", "time"]}
    assert list(shapes(graph.output)) == ["pooled"]
    pooled = Wrapper(lambda m, *args: m(*args)["pooled"], module)
    check_file(path, pooled, [[normal(3, 5, 4), normal(3, 5)]])


def test_size_that_departs_from_the_file_becomes_dynamic(path):
    text = "g (float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }"
    model = onnx_fx.load(with_weights(text, {}))
    for module in model, Wrapper(lambda m, x: m(x) / x.size(0), model):
        check_export(module, [[normal(3, 4)], [normal(5, 4)]], path)


def test_wrapper_may_check_sizes(path):
    def checked(model, x):
        if x.size(1) > 10:
            raise ValueError("too long")
        return model(x)

    check_export(Wrapper(checked, encoder()), INPUTS, path)


def test_large_weights_go_beside_the_file(path, monkeypatch):
    monkeypatch.setattr(writing, "MAX_FILE_BYTES", 1000)
    module = Wrapper(lambda m, head, x: head(m(x)), encoder(), nn.Linear(4, 300))
    onnx_fx.export(module, torch.randn(2, 3, 4), path)
    assert sorted(file.name for file in path.parent.iterdir()) == [path.name, f"{path.name}.data"]
    check_file(path, module, INPUTS)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda m, x: m(x) if x.size(1) < 100 else -m(x), r"frames.size\(1\) < 100"),
        (lambda m, x: m(x) if x.size(1) < 10**6 else -m(x), r"frames.size\(1\) < 1000000"),
        (lambda m, x: m(x) / len(x), r"frames.size\(0\)"),
        (lambda m, x: sum(m(x).unbind(1)), r"hidden.size\(1\)"),
        (lambda m, x: torch.cat([m(row[None]) for row in x]), r"size\(0\)"),
        (lambda m, x: m(x) if x.sum() > 0 else -m(x), "test_export.py.* values of a tensor"),
    ],
)
def test_file_for_the_example_only_is_refused(function, cause, path):
    path.write_bytes(b"old")
    with pytest.raises(onnx_fx.UnsupportedError, match=cause):
        onnx_fx.export(Wrapper(function, encoder()), (torch.randn(2, 3, 4),), path)
    assert [(file, file.read_bytes()) for file in path.parent.iterdir()] == [(path, b"old")]


def test_sequence_cannot_be_iterated(path):
    module, inputs = model_and_inputs("reported/loop_appends_ragged_sequence")
    doubled = Wrapper(lambda m, *args: [2 * x for x in m(*args)], module)
    with pytest.raises(onnx_fx.UnsupportedError, match="looks into the sequence"):
        check_export(doubled, inputs, path)


def test_branch_on_an_optional_is_refused(path):
    module, inputs = model_and_inputs("reported/optional_input_selects_branch")
    branching = Wrapper(lambda m, x, bias: m(x, bias) * (1 if bias is None else 2), module)
    present = [feeds for feeds in inputs if feeds[1] is not None]
    with pytest.raises(onnx_fx.UnsupportedError, match="whether .*optional 'bias'"):
        check_export(branching, present, path)


def test_module_from_torch_export(path):
    module = Wrapper(lambda m, drop, x: drop(m(x)), encoder(), nn.Dropout())
    args, free = (torch.randn(2, 3, 4),), dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    program = torch.export.export(module, args, dynamic_shapes=((free,),)).module()
    check_export(program, [INPUTS[0], INPUTS[2]], path)
    with pytest.raises(onnx_fx.UnsupportedError, match="dropout.* in training mode"):
        onnx_fx.export(torch.export.export(module.train(), args).module(), args, path)


def test_refused_module_keeps_its_buffers(path):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            return x + self.calls.add_(1)

    with pytest.raises(onnx_fx.UnsupportedError, match="it has state"):
        onnx_fx.export(module := Counting(), torch.ones(2), path)
    assert module.calls == 0


def test_nan_is_not_written(path):
    head = nn.Linear(4, 2)
    head.bias.data[0] = torch.nan
    with pytest.raises(onnx_fx.InputError, match="bias' has NaN"):
        check_export(Wrapper(lambda m, head, x: head(m(x)), encoder(), head), INPUTS, path)


def test_advice_is_only_for_the_users_own_code(path):
    def refusal(function):
        with pytest.raises(onnx_fx.UnsupportedError) as caught:
            check_export(Wrapper(function, encoder()), INPUTS, path)
        return str(caught.value)

    assert "torch.cond" in refusal(lambda m, x: m(x) if x.size(1) < 100 else -m(x))
    assert "torch.cond" not in refusal(lambda m, x: sum(m(x).unbind(1)))


def test_missing_extra_is_named(path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(onnx_fx.UnsupportedError, match=r"onnx-fx\[export\]"):
        onnx_fx.export(encoder(), torch.randn(2, 3, 4), path)


def test_round_trip_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "round_trip.py"))
    printed = capsys.readouterr().out
    first, *_, last = map(float, re.findall(r"loss (\S+)", printed))
    assert last < first / 4
    assert printed.count("matches in onnxruntime") == 2
