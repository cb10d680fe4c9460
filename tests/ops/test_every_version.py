"""Every version of every operator of the default domain is compared with an oracle.

ONNX's node tests reach under half of them. For each other version, the operator's node tests that
are valid in that opset run in it, and `ROWS` supplies nodes where the form has changed since.
"""

import contextlib
import functools

import onnx
from onnxruntime.capi import onnxruntime_pybind11_state as onnxruntime_errors

from onnx_fx import backend
from tests.support.cases import assert_same
from tests.support.models import IR_VERSION, run_onnxruntime
from tests.support.node_suite import as_numpy, feeds_of, node_tests, one_node_tests
from tests.support.old_forms import ROWS

MODELS_PER_VERSION = 4
VERSIONS = sorted(
    (schema.name, schema.since_version)
    for schema in onnx.defs.get_all_schemas_with_history()
    if not schema.domain
)
# How onnxruntime refuses an old opset, an element type or a rare operand.
REFUSALS = (
    onnxruntime_errors.NotImplemented,
    onnxruntime_errors.Fail,
    onnxruntime_errors.InvalidArgument,
    onnxruntime_errors.InvalidGraph,
    RuntimeError,
)


def _default_opset(model):
    return next((entry for entry in model.opset_import if not entry.domain), None)


@functools.cache
def _reached_by_node_tests(config):
    return {
        (node.op_type, onnx.defs.get_schema(node.op_type, opset.version).since_version)
        for case in node_tests(config).values()
        if (opset := _default_opset(case.model))
        for node in case.model.graph.node
        if not node.domain
    }


def _in_opset(case, version):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    model.ir_version = IR_VERSION
    _default_opset(model).version = version
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return None
    return model


def _moved_node_tests(config, name, version):
    """With onnxruntime's results, or where it refuses, those that the node test expects."""
    valid = [
        (case, model)
        for case in one_node_tests(config)[name]
        if (model := _in_opset(case, version))
    ]
    for case, model in valid[:: max(1, len(valid) // MODELS_PER_VERSION)]:
        feeds, expected = feeds_of(case), as_numpy(case.data_sets[0][1])
        # onnxruntime would return float8 as bytes.
        if not any("float8" in str(getattr(value, "dtype", "")) for value in expected):
            with contextlib.suppress(*REFUSALS):
                expected = run_onnxruntime(model, feeds)
        yield model, feeds, expected


def _rows(name, version):
    return [row for row in ROWS if row.name == name and row.first <= version <= row.last]


def pytest_generate_tests(metafunc):
    reached = _reached_by_node_tests(metafunc.config)
    pairs = [pair for pair in VERSIONS if pair not in reached or _rows(*pair)]
    metafunc.parametrize(("name", "version"), pairs)


def test_version(name, version, pytestconfig):
    checks = [row.at(version) for row in _rows(name, version)]
    checks = checks or list(_moved_node_tests(pytestconfig, name, version))
    assert checks, "no test reaches this version: add a row to tests/support/old_forms.py"
    for model, feeds, expected in checks:
        assert_same(list(backend.run_model(model, feeds)), expected)
