"""Calls mixed with random edits. After each, the compiled model gives what the eager one does."""

import functools
import random
import tempfile
from pathlib import Path

import peft
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import onnx_fx
from tests.support import builder
from tests.support.arrays import Draw
from tests.support.cases import as_outputs, to_torch
from tests.support.models import with_weights
from tests.support.quantised import Mixer, quantised
from tests.support.small_networks import Classifier, Encoder, Tagger

_FOLDER = tempfile.TemporaryDirectory()


def _network(network, steps="", **options):
    module = onnx_fx.load(quantised(network, steps), **options)
    return module, lambda size: to_torch([*network.feeds(size).values()])


def _loop():
    text = """g (float[t, n, 8] x, float[n, 8] h0) => (float[n, 8] y) {
      h = Scan<num_scan_inputs = 1, body = b (float[n, 8] s, float[n, 8] r) => (float[n, 8] u) {
        d = Add(r, s)  a = Gemm<transB = 1>(d, W, B)  u = Tanh(a) }>(h0, x)
      y = Gemm<transB = 1>(h, V, C) }"""
    draw = Draw()
    weights = {
        name: draw.floats(*[8] * rank) / 3
        for name, rank in {"W": 2, "V": 2, "B": 1, "C": 1}.items()
    }
    module = onnx_fx.load(with_weights(text, **weights))
    return module, lambda size: [torch.randn(18 + size, 3, 8), torch.randn(3, 8)]


@functools.cache
def _decoder_file():
    return builder.build("llama", "int4", Path(_FOLDER.name), "accuracy_level=1") / "model.onnx"


def _decoder():
    def inputs(size):
        mask = torch.ones(1, 4 + size, dtype=torch.long)
        return [torch.tensor([[7]]), mask, *torch.randn(4, 1, 2, 3 + size, 16)]

    return onnx_fx.load(_decoder_file(), blocks=True), inputs


KINDS = {
    "transformer": functools.partial(_network, Encoder),
    "blocks": functools.partial(_network, Mixer, blocks=True),
    "convolutions": functools.partial(_network, Classifier),
    "recurrent": functools.partial(_network, Tagger),
    "loop": _loop,
    "decoder": _decoder,
}


class Doubled(nn.Module):
    factor = 1.0

    def forward(self, x):
        return x * self.factor


class Shifted(nn.Linear):
    def forward(self, x):
        return super().forward(x) + 1


class Editor:
    """Each method whose name starts with `edit_` changes the module, if it has a fitting layer."""

    def __init__(self, module, seed):
        self.module, self.rng, self.hooks = module, random.Random(seed), []
        self.size, self.mode = 0, torch.no_grad

    def layer(self, *kinds, having=None):
        found = [
            (name, x)
            for name, x in self.module.named_modules()
            if (type(x) in kinds or not kinds) and (having is None or having in x._parameters)
        ]
        return self.rng.choice(found) if found else (None, nn.Linear(1, 1))

    def weight(self):
        return self.rng.choice([x for x in self.module.parameters() if x.is_floating_point()])

    def edit_values(self):
        self.weight().data.mul_(-1.5)

    def edit_storage(self):
        weight = self.weight()
        weight.data = (
            (weight.data * 0.5).mT.contiguous().mT if weight.dim() > 1 else weight.data + 1
        )

    def edit_parameter(self):
        _, layer = self.layer(having="weight")
        layer.weight = nn.Parameter(layer.weight.flip(0), layer.weight.requires_grad)

    def edit_state(self):
        state = {k: x * 0.9 for k, x in self.module.state_dict().items() if x.is_floating_point()}
        self.module.load_state_dict(state, strict=False, assign=self.rng.random() < 0.5)

    def edit_bias(self):
        _, layer = self.layer(nn.Linear, nn.Conv2d)
        is_there = layer.bias is not None
        layer.bias = None if is_there else nn.Parameter(torch.randn(len(layer.weight)))

    def edit_pruning(self):
        if prune.is_pruned(layer := self.layer(nn.Linear, nn.Conv2d)[1]):
            prune.remove(layer, "weight")
        else:
            layer.weight.data = layer.weight.data.contiguous()  # as torch's pruning needs it
            prune.l1_unstructured(layer, "weight", 0.5)

    def edit_parametrization(self):
        _, layer = self.layer(nn.Linear, nn.Conv2d, having="weight")
        parametrize.register_parametrization(layer, "weight", nn.Tanh())

    def edit_setting(self):
        self.layer(nn.LayerNorm, nn.RMSNorm, nn.BatchNorm1d)[1].eps = self.rng.random()
        self.layer(nn.Conv2d)[1].padding_mode = self.rng.choice(["zeros", "reflect"])

    def edit_class(self):
        self.layer(nn.Linear)[1].__class__ = Shifted

    def edit_forward(self):
        _, layer = self.layer(nn.Linear, nn.Conv2d)
        layer.forward = lambda x: -type(layer).forward(layer, x)

    def edit_wrapper(self):
        name, layer = self.layer(nn.Linear)
        if name and "lora" not in name and "base_layer" not in name:
            self.module.set_submodule(
                name, nn.Sequential(layer, self.rng.choice([Doubled, nn.Tanh])())
            )

    def edit_attribute(self):
        self.layer(Doubled)[1].factor = self.rng.random()

    def edit_adapter(self):
        adapted = [x for x in self.module.modules() if isinstance(x, peft.tuners.lora.LoraLayer)]
        if adapted:
            layer = self.rng.choice(adapted)
            layer.scaling["default"] *= 2
            layer.enable_adapters(layer.disable_adapters or self.rng.random() < 0.5)
        elif name := self.layer(nn.Linear, having="weight")[0]:
            config = peft.LoraConfig(r=2, target_modules=[name], init_lora_weights=False)
            peft.inject_adapter_in_model(config, self.module)

    def edit_hook(self):
        if self.hooks:
            self.hooks.pop().remove()
        else:
            layer = self.layer(nn.Linear, nn.Conv2d, nn.LayerNorm, nn.RMSNorm)[1]
            self.hooks.append(layer.register_forward_hook(lambda _, x, y: y * 0.5))

    def edit_training(self):
        self.module.train(not self.module.training)

    def edit_mode(self):
        self.mode = self.rng.choice([torch.no_grad, torch.inference_mode])

    def edit_size(self):
        self.size = self.rng.randrange(4)


EDITS = [name for name in vars(Editor) if name.startswith("edit_")]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 9))]
)
@pytest.mark.parametrize("kind", KINDS)
def test_compiled_is_eager_after_every_edit(kind, seed):
    module, inputs = KINDS[kind]()
    # What is left to dynamo would take minutes to compile, and has torch's guards.
    type(module)._forward_to_compile = _as_written
    editor, compiled = Editor(module, f"{kind} {seed}"), torch.compile(module)
    edits = [editor.rng.sample(EDITS, 2) for _ in range(8 if seed else 4)]
    for step, names in enumerate([[], *edits]):
        with torch.no_grad():
            for name in names:
                getattr(editor, name)()
        given = inputs(editor.size)
        with editor.mode():
            # A call that is like the last two takes a shorter way.
            for _ in range(3):
                actual, expected = as_outputs(compiled(*given)), as_outputs(module(*given))
                note = functools.partial("after {}: {}".format, edits[:step])
                torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4, msg=note)


@torch.compiler.disable
def _as_written(module, *inputs):
    return module.forward(*inputs)
