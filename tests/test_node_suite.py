"""Every node test of ONNX passes through `onnx_fx.backend`."""

import pytest

from onnx_fx import backend
from tests.support.node_suite import as_numpy, check_outputs, node_tests

KNOWN_FAILURES = {}


def pytest_generate_tests(metafunc):
    cases = []
    for name, case in node_tests(metafunc.config).items():
        reason = KNOWN_FAILURES.get(name)
        marks = [pytest.mark.xfail(reason=reason, raises=AssertionError)] if reason else []
        cases.append(pytest.param(case, id=name, marks=marks))
    metafunc.parametrize("case", cases)


def test_node(case):
    prepared = backend.prepare(case.model)
    for inputs, expected in case.data_sets:
        check_outputs(case, prepared.run(as_numpy(inputs)), expected)
