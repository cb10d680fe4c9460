import pytest
import torch
from torch._dynamo.testing import EagerAndRecordGraphs

from onnx_fx.compiler.feed_forward import conditions
from onnx_fx.library import library


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture
def recorder(monkeypatch):
    """A quick backend that gets the graphs that inductor would."""
    if not library.lanes():
        pytest.skip("this CPU has no kernels")
    monkeypatch.setattr(conditions, "traces_for_inductor", lambda: True)
    return EagerAndRecordGraphs()
