"""Wrap modules, export them, and compare the results with the modules."""

import onnx
import torch
from torch import nn
from torch.utils import _pytree as pytree

import onnx_fx
from onnx_fx.frontend.read.protos import messages
from tests.support import real_models
from tests.support.cases import as_outputs, assert_same, data_sets, model_path, to_torch
from tests.support.models import run_module, run_onnxruntime


class Wrapper(nn.Module):
    """Calls `function(*modules, *args)`."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)
        self.eval()

    def forward(self, *args):
        return self.function(*self.parts, *args)


def _changing_outputs(model, *args):
    return tuple(
        2 * y + 1 if isinstance(y, torch.Tensor) and y.is_floating_point() else y
        for y in as_outputs(model(*args))
    )


def wrapped(model):
    return Wrapper(_changing_outputs, model)


def edited(model):
    """The same computation, but no longer what the file says, so that it must be traced."""
    model.add_module("added", nn.Identity())
    return model


def model_and_inputs(name):
    """A case or a real model, and the inputs of each of its data sets."""
    if name in real_models.MODELS:
        feeds = [list(real_models.feeds(name, size).values()) for size in (0, 1)]
        return onnx_fx.load(real_models.path(name)), feeds
    return onnx_fx.load(model_path(name)), [inputs for inputs, _ in data_sets(name)]


def check_file(path, module, input_sets, **tolerance):
    onnx.checker.check_model(path)
    for inputs in input_sets:
        assert_same(run_onnxruntime(path, inputs), run_module(module, inputs), **tolerance)


def check_export(module, input_sets, path, **tolerance):
    """Export with the first inputs, and check with all."""
    onnx_fx.export(module, tuple(to_torch(input_sets[0])), path)
    check_file(path, module, input_sets, **tolerance)
    return onnx.load(path)


def op_types(model):
    return {node.op_type for node in messages(model) if isinstance(node, onnx.NodeProto)}


def shapes(values):
    return {
        value.name: [n.dim_param or n.dim_value for n in value.type.tensor_type.shape.dim]
        for value in values
    }


def dynamic_shapes(model, args):
    """For torch's own exporters: the axes that the file declares dynamic."""

    def axes(arg, port):
        if not isinstance(arg, torch.Tensor):
            return pytree.tree_map(lambda _: None, arg)
        declared = enumerate(port.shape or [None] * arg.dim())
        return {i: torch.export.Dim.AUTO for i, n in declared if not isinstance(n, int) or n < 0}

    return tuple(map(axes, args, model._inputs))
