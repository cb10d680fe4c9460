"""Check one model in every way that a module runs."""

import torch

import onnx_fx
from tests.support.cases import assert_same
from tests.support.models import run_module, run_onnxruntime


def compile_whole(module, backend="eager"):
    torch.compiler.reset()
    return torch.compile(module, backend=backend, fullgraph=True, dynamic=True)


def check_in_every_mode(model, feeds, oracle=run_onnxruntime, compare=assert_same):
    """Eagerly, scripted, and compiled as one graph with dynamic sizes."""
    module, expected = onnx_fx.load(model), oracle(model, feeds)
    for run in (module, torch.jit.script(module), compile_whole(module)):
        compare(run_module(run, feeds), expected)
