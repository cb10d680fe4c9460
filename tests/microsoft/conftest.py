import functools

import pytest

from tests.support.cases import assert_same
from tests.support.microsoft import microsoft_model
from tests.support.modes import check_in_modes


@pytest.fixture(params=["plain", pytest.param("compiled", marks=pytest.mark.slow)])
def modes(request):
    """Tracing is what takes time, so by default only a few whole models are compiled."""
    return ["compiled"] if request.param == "compiled" else ["eager", "scripted"]


@pytest.fixture
def check_model(modes):
    return functools.partial(check_in_modes, modes=modes)


@pytest.fixture
def check_operator(check_model):
    """Compare one node of onnxruntime's own domain with onnxruntime."""

    def check(op_type, inputs, compare=assert_same, **options):
        check_model(*microsoft_model(op_type, inputs, **options), compare=compare)

    return check
