"""Single nodes of ai.onnx.ml, and the ways in which a model of numbers must run."""

import numpy as np
import torch

import onnx_fx
from tests.support.cases import as_outputs, assert_same, to_torch
from tests.support.models import check_model, node_model, run_module, run_onnxruntime


def strings(items):
    return np.array(items, dtype=object)


def floats(items):
    return np.array(items, np.float32)


def ml_model(op_type, inputs, opset=1, **options):
    options.setdefault("outputs", 2 if op_type.endswith("Classifier") else 1)
    return node_model(op_type, inputs, opset, domain="ai.onnx.ml", **options)


def check_ml(op_type, inputs, opset=1, oracle=run_onnxruntime, **options):
    check_model(*ml_model(op_type, inputs, opset, **options), oracle)


def run_ml(op_type, inputs, opset=1, **options):
    model, feeds = ml_model(op_type, inputs, opset, **options)
    return run_module(onnx_fx.load(model), feeds)


def check_traced(model, feeds, backend="eager"):
    """Scripted, exported and compiled as one graph, the model gives what it gives eagerly.

    That holds for fewer rows too, without another trace.
    """
    module, inputs = onnx_fx.load(model), to_torch(list(feeds.values()))
    fewer = [x[:-1].clone() for x in inputs]
    sizes = [{0: torch.export.Dim.DYNAMIC} for _ in inputs]
    exported = torch.export.export(module, tuple(inputs), dynamic_shapes=sizes).module()
    compiled = torch.compile(module, backend=backend, fullgraph=True, dynamic=True)
    for run in (torch.jit.script(module), exported, compiled):
        assert_same(as_outputs(run(*inputs)), as_outputs(module(*inputs)))
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_same(as_outputs(run(*fewer)), as_outputs(module(*fewer)))
