"""Every bundled model gives the expected outputs."""

import pytest

import onnx_fx
from tests.support.cases import CASES, check_case, model_path


@pytest.mark.parametrize("case", CASES)
def test_eager(case):
    check_case(onnx_fx.load(model_path(case)), case)
