import pytest
import torch

from onnx_fx.library import library


@pytest.fixture(autouse=True, params=[1, 3], ids="threads={}".format)
def _on_threads(request):
    if not library.lanes():
        pytest.skip("this CPU has no kernels")
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(1)
