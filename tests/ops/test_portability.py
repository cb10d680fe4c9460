"""Operators also script, compile as one graph, and fix no device."""

import inspect

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from onnx_ir import DataType

import onnx_fx
from onnx_fx.common import dtypes
from onnx_fx.common.graphs import CONTROL_FLOW
from onnx_fx.common.identifiers import snake_case
from onnx_fx.frontend.conversion.attributes import signature_of
from onnx_fx.ops import registry
from tests.support.cases import as_outputs, to_torch
from tests.support.node_suite import as_numpy, check_outputs, feeds_of, one_node_tests

# The shape of their result depends on the values of their data.
VALUE_DEPENDENT = {"Compress", "ImageDecoder", "NonMaxSuppression", "NonZero", "Unique"}
# Their results are not those that the node tests expect.
RANDOM = {"Bernoulli", "Dropout", "RandomUniformLike"}
NUMBERS = (int, float, bool, list[int], list[float])


def _takes_strings_or_maps(function):
    if function.__module__ == "onnx_fx.ops.ml.maps":
        return True
    signature = signature_of(function)
    return np.ndarray in [signature.returns, *(p.wants for p in signature.parameters.values())]


def _functions():
    found = {f for versions in registry.BUILT_IN.values() for f in versions.values()}
    found |= {registry.TRAITS[f].first_output for f in found}
    written = [f for f in found if inspect.isfunction(f) and not _takes_strings_or_maps(f)]
    return {f"{f.__module__.removeprefix('onnx_fx.ops.')}.{f.__name__}": f for f in written}


@pytest.mark.parametrize("name", sorted(_functions()))
def test_scripts(name):
    assert isinstance(torch.jit.script(_functions()[name]), torch.jit.ScriptFunction)


def _is_plain(case):
    """Whether all its inputs and outputs are tensors of numbers."""
    graph = case.model.graph
    types = [value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)]
    return not {onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING} & set(types)


def _with_constant_operands(case):
    """The module and its arguments. Operands that the operator takes as numbers are constants."""
    model, feeds = onnx.ModelProto.FromString(case.model.SerializeToString()), feeds_of(case)
    (node,) = model.graph.node
    function = registry.find("", node.op_type, model.opset_import[0].version)
    signature = function and signature_of(function)
    parameters = signature.parameters if signature else {}
    schema = onnx.defs.get_schema(node.op_type, model.opset_import[0].version)
    for name, formal in zip(node.input, schema.inputs):
        wants = getattr(parameters.get(snake_case(formal.name)), "wants", torch.Tensor)
        if name in feeds and (wants in NUMBERS or node.op_type == "Range"):
            model.graph.initializer.append(numpy_helper.from_array(feeds.pop(name), name))
    return onnx_fx.load(model), to_torch(list(feeds.values()))


def _check(case, result):
    declared = [DataType(value.type.tensor_type.elem_type) for value in case.model.graph.output]
    arrays = list(map(dtypes.to_numpy, as_outputs(result), declared))
    check_outputs(case, arrays, case.data_sets[0][1])


def pytest_generate_tests(metafunc):
    """By default one node test of each operator, or of every fourth where it is compiled."""
    if "case" not in metafunc.fixturenames:
        return
    cases, stride = [], 4 if metafunc.function is test_compiles_as_one_graph else 1
    for number, (name, tests) in enumerate(sorted(one_node_tests(metafunc.config).items())):
        if name not in VALUE_DEPENDENT | RANDOM | CONTROL_FLOW:
            plain = [case for case in tests if _is_plain(case)]
            for index, case in enumerate(plain):
                is_sample = index == len(plain) // 2 and number % stride == 0
                marks = [] if is_sample else [pytest.mark.slow]
                cases.append(pytest.param(case, id=case.name, marks=marks))
    metafunc.parametrize("case", cases)


def test_compiles_as_one_graph(case):
    module, inputs = _with_constant_operands(case)
    torch.compiler.reset()
    _check(case, torch.compile(module, backend="eager", fullgraph=True, dynamic=True)(*inputs))


def test_runs_scripted(case):
    module, inputs = _with_constant_operands(case)
    _check(case, torch.jit.script(module)(*inputs))


def test_runs_on_the_meta_device(case):
    module, inputs = _with_constant_operands(case)
    results = as_outputs(module.to("meta")(*[x.to("meta") for x in inputs]))
    expected = as_numpy(case.data_sets[0][1])
    assert [(x.device.type, x.shape) for x in results] == [("meta", x.shape) for x in expected]
