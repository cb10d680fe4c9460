"""The GPU's product with a packed weight, on CPU threads."""

import subprocess
import sys

import pytest

from onnx_fx.ops.quantisation import blockwise_gpu as packed
from tests.cuda.emulator import H100, emulating
from tests.cuda.support import PACKED, assert_packed_product, packed_operands


@pytest.mark.parametrize("form", PACKED, ids=str)
def test_the_kernel_gives_the_product(form):
    x, operands = packed_operands(*form)
    with emulating(H100, sanitiser="address") as device:
        for _ in range(2):
            assert_packed_product(packed.product(x, False, *operands), x, operands)
    assert len(device.sources) == 1 and device.blocks == [1] * 3  # one launch is the comparison


def test_many_rows_go_by_slabs():
    x, operands = packed_operands(packed.FEW_ROWS + 1, *PACKED[0][1:])
    with emulating() as device:
        assert_packed_product(packed.product(x, False, *operands), x, operands)
    assert not device.sources


def test_a_faulty_kernel_is_never_used(monkeypatch):
    monkeypatch.delenv("ONNX_FX_STRICT", raising=False)
    x, operands = packed_operands(*PACKED[0])
    with emulating(H100, sanitiser=None) as device:
        device.edit = lambda text: text.replace("+ MIDDLE)", "- MIDDLE)")
        with pytest.warns(RuntimeWarning, match="differs from that of the dequantised weight"):
            assert_packed_product(packed.product(x, False, *operands), x, operands)
        assert_packed_product(packed.product(x, False, *operands), x, operands)
    assert len(device.blocks) == 1


def test_it_serves_cuda_tensors_before_anything_is_compiled():
    operator = "torch.ops.onnx_fx.block_product.default.has_kernel_for_dispatch_key"
    code = f"import torch, onnx_fx; onnx_fx.load; assert {operator}('CUDA')"
    subprocess.run([sys.executable, "-c", code], check=True)
