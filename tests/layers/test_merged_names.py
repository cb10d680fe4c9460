"""The layers of optimum's merged decoders have their authors' names, and load the keys of 0.1.0."""

import copy
import pickle

import peft
import pytest
import torch
from torch import nn

import onnx_fx
from tests.support.weights import with_weights

WEIGHTS = {
    "onnx::MatMul_9_merged_0": (4, 4),
    "attn.q_proj.bias_merged_0": (4,),
    "positions.weight_merged_0": (4,),
}
TEXT = """g (float[n, 4] x) => (float[n, 4] y) {
    placed = Add(x, "positions.weight_merged_0")
    product = MatMul(placed, "onnx::MatMul_9_merged_0")
    y = Add(product, "attn.q_proj.bias_merged_0")
}"""
# The keys that 0.1.0 gave, and today's.
RELEASED = {
    "attn.q_proj.merged_0.weight": "attn.q_proj.weight",
    "attn.q_proj.merged_0.bias": "attn.q_proj.bias",
    "positions.weight_merged_0": "positions.weight",
}


@pytest.fixture(params=[copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def module(request):
    return request.param(onnx_fx.load(with_weights(TEXT, WEIGHTS)))


def test_peft_finds_the_usual_names(module):
    assert list(module.state_dict()) == list(RELEASED.values())
    adapted = peft.get_peft_model(module, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    adapted(torch.randn(3, 4)).sum().backward()
    assert module.attn.q_proj.lora_B.default.weight.grad.any()


@pytest.mark.parametrize("prefix", ["", "0."])
def test_a_released_checkpoint_loads(module, prefix):
    state = module.state_dict()
    released = {prefix + former: torch.randn_like(state[key]) for former, key in RELEASED.items()}
    (nn.Sequential(module) if prefix else module).load_state_dict(released, strict=True)
    assert all(state[key].equal(released[prefix + former]) for former, key in RELEASED.items())
