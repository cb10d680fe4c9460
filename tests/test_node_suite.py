"""ONNX's node tests, run through `onnx_fx.backend`."""

import pytest

from onnx_fx import backend
from tests.support.node_suite import as_numpy, check_outputs, node_tests

RANDOM = "expects NumPy's random stream"
IMPRECISE = "asks for more precision than its spelled-out graph has"
NOISY = "expects the rounding error of NumPy's float32 FFT, 2e-7, where the exact result is 0"
KNOWN_FAILURES = {
    "test_dft_inverse": NOISY,
    "test_dft_inverse_opset19": NOISY,
    **{
        f"test_bernoulli{kind}{form}": RANDOM
        for kind in ("", "_double", "_seed")
        for form in ("", "_expanded")
    },
    **{
        f"test_training_dropout{kind}": RANDOM
        for kind in ("", "_mask", "_default", "_default_mask")
    },
    **{
        f"test_logsoftmax_small_log_probability_float{bits}_axis_{axis}_expanded{form}": IMPRECISE
        for bits in (32, 64)
        for axis in (0, 1, -1)
        for form in ("", "_ver18")
    },
}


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
