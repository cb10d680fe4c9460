"""The general operators work on every element type that their schemas allow.

Each case is one of the operator's node tests with small whole numbers of another type as its data.
The oracle is onnx.reference on the same numbers in the node test's own type.
"""

import numpy as np
import onnx
import pytest
from onnx_ir import DataType

from onnx_fx import backend
from onnx_fx.ops import registry
from tests.support.cases import assert_same
from tests.support.models import node_model, run_reference
from tests.support.node_suite import feeds_of, one_node_tests

FAMILIES = """activations arithmetic creation indexing linear_algebra logic padding rearranging
    reductions scattering shape sorting unary"""
MODULES = {"torch", *(f"onnx_fx.ops.{family}" for family in FAMILIES.split())}
# The operand whose type varies, where it is not the first.
DATA_POSITION = {"Where": 1, "OneHot": 2}
# These have no data, take their length from it, or are another operator's old name.
SKIPPED = {"ConstantOfShape", "Range", "Scatter"}


def _cases():
    """For each operator and type, the newest version that allows the type."""
    found = {}
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda s: s.since_version):
        function = registry.find(schema.domain, schema.name, 1000)
        if function is None or function.__module__ not in MODULES or schema.name in SKIPPED:
            continue
        for type_name in schema.inputs[DATA_POSITION.get(schema.name, 0)].types:
            dtype = DataType[type_name.removeprefix("tensor(").removesuffix(")").upper()]
            if dtype != DataType.STRING and not schema.deprecated:
                found[schema.name, dtype.name] = schema.since_version
    return [(*key, version) for key, version in sorted(found.items())]


def _varied_positions(schema, count):
    varied = schema.inputs[DATA_POSITION.get(schema.name, 0)].type_str
    last = len(schema.inputs) - 1
    return [i for i in range(count) if schema.inputs[min(i, last)].type_str == varied]


def _example(config, schema):
    """The inputs, attributes and number of outputs of a node test with data to work on."""

    def preference(case):
        data = feeds_of(case)[case.model.graph.node[0].input[DATA_POSITION.get(schema.name, 0)]]
        return (
            data.size > 1,
            data.dtype in (np.float32, np.int32),
            "mean" not in case.name,
            -len(case.name),
        )

    case = max(one_node_tests(config)[schema.name], key=preference)
    (node,), feeds = case.model.graph.node, feeds_of(case)
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    return [feeds.get(name) for name in node.input], attributes | {"outputs": len(node.output)}


@pytest.mark.parametrize(("name", "type_name", "version"), _cases())
def test_element_type(name, type_name, version, pytestconfig):
    schema, dtype = onnx.defs.get_schema(name, version), DataType[type_name].numpy()
    inputs, options = _example(pytestconfig, schema)
    plain, typed, generator = list(inputs), list(inputs), np.random.default_rng(0)
    for i in _varied_positions(schema, len(inputs)):
        if inputs[i] is not None:
            numbers = generator.choice(
                [0, 1] if type_name in ("BOOL", "INT2", "UINT2") else [1, 2, 4], inputs[i].shape
            )
            typed[i] = np.asarray(numbers).astype(np.float32).astype(dtype)
            plain[i] = np.asarray(typed[i].astype(np.complex64).real.astype(inputs[i].dtype))
    newest = onnx.defs.get_schema(name).since_version
    with np.errstate(all="ignore"):
        expected = run_reference(*node_model(name, plain, newest, **options))
    actual = backend.run_model(*node_model(name, typed, version, **options))
    varied = schema.inputs[DATA_POSITION.get(name, 0)].type_str
    for index, (result, wanted) in enumerate(zip(actual, map(np.asarray, expected), strict=True)):
        if schema.outputs[min(index, len(schema.outputs) - 1)].type_str == varied:
            whole = DataType[type_name].is_integer()
            wanted = (wanted.astype(np.int64) if whole else wanted.astype(np.float64)).astype(dtype)
        assert_same(result, wanted, rtol={"BFLOAT16": 2**-6, "FLOAT16": 2**-9}.get(type_name, 1e-5))
