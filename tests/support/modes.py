"""Check one model in every way that a module runs."""

import torch

import onnx_fx
from tests.support.cases import assert_same
from tests.support.models import run_module, run_onnxruntime


def compile_whole(module, backend="eager"):
    torch.compiler.reset()
    return torch.compile(module, backend=backend, fullgraph=True, dynamic=True)


MODES = {"eager": lambda module: module, "scripted": torch.jit.script, "compiled": compile_whole}


def check_in_modes(model, feeds, oracle=run_onnxruntime, compare=assert_same, modes=MODES):
    module, expected = onnx_fx.load(model), oracle(model, feeds)
    for mode in modes:
        compare(run_module(MODES[mode](module), feeds), expected)
