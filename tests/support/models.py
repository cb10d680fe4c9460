"""Build small models, and compare what onnx_fx makes of them with an oracle."""

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import onnx_fx
from tests.support.cases import as_outputs, assert_same, to_torch

IR_VERSION = 10


def parse(text, opset=18):
    """A model from ONNX's text syntax."""
    imports = f'"" : {opset}, "ai.onnx.ml" : 3, "com.microsoft" : 1, "local" : 1'
    return onnx.parser.parse_model(f"<ir_version: {IR_VERSION}, opset_import: [{imports}]> {text}")


def with_weights(text, **weights):
    """A model from ONNX's text syntax, with these arrays as its initializers."""
    model = parse(text)
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def node_model(op_type, inputs, opset, /, *, outputs=1, domain="", constant=(), **attributes):
    """A model of one node, and its feeds.

    `inputs` are arrays, or None where omitted. Those at the positions in `constant` become
    initializers.
    """
    names = ["" if value is None else f"in{i}" for i, value in enumerate(inputs)]
    given = {i: np.asarray(value) for i, value in enumerate(inputs) if value is not None}
    feeds = {names[i]: value for i, value in given.items() if i not in constant}
    results = [f"out{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, domain=domain, **attributes)],
        "test",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(x, names[i]) for i, x in given.items() if i in constant],
    )
    imports = [helper.make_opsetid(*pair) for pair in {"": 21, domain: opset}.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=IR_VERSION), feeds


def run_onnxruntime(model, feeds):
    """`model` is a ModelProto or a path; `feeds` a dict, or a list in the graph's order."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    if not isinstance(feeds, dict):
        feeds = {value.name: feed for value, feed in zip(session.get_inputs(), feeds)}
    return session.run(None, feeds)


def run_reference(model, feeds):
    return ReferenceEvaluator(model).run(None, feeds)


def run_module(module, feeds):
    with torch.no_grad():
        return as_outputs(
            module(*to_torch([*feeds.values()] if isinstance(feeds, dict) else feeds))
        )


def check_model(model, feeds, oracle=run_onnxruntime, **tolerance):
    assert_same(run_module(onnx_fx.load(model), feeds), oracle(model, feeds), **tolerance)


def check_node(op_type, inputs, opset, *, oracle=run_onnxruntime, **options):
    check_model(*node_model(op_type, inputs, opset, **options), oracle)
