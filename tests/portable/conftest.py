import pytest

import onnx_fx
from tests.portable.samples import tagger


@pytest.fixture
def module():
    return onnx_fx.load(tagger())
