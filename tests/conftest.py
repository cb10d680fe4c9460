import os

import pytest
import torch

from onnx_fx.ops import registry

os.environ["ONNX_FX_STRICT"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _isolated():
    """No test sees another's random state or supplied operators."""
    torch.manual_seed(0)
    yield
    registry.SUPPLIED.clear()


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)
