import os
import uuid
from functools import partial

import pytest
import torch

from onnx_fx.compiler import kernel_cache
from onnx_fx.ops import registry

os.environ["ONNX_FX_STRICT"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    """No test sees another's random state, supplied operators or staged programs."""
    torch.manual_seed(0)
    name = partial(kernel_cache._name_on_disk, uuid.uuid4())
    monkeypatch.setattr(kernel_cache, "_name_on_disk", name)
    yield
    registry.SUPPLIED.clear()


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)
