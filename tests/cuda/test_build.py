"""NVRTC builds kernels for real architectures, and the driver gets the calls that it expects."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import onnx_fx
from onnx_fx.library import cuda as driver
from onnx_fx.library import toolchain
from onnx_fx.ops.quantisation import blockwise_gpu as packed
from onnx_fx.ops.quantisation.blockwise import PackedWeight
from tests.cuda.emulator import H100, emulating
from tests.cuda.support import (
    BENCHMARKS,
    PACKED,
    benchmark,
    packed_operands,
)
from tests.support.cases import to_torch
from tests.support.loop_models import LOOPS
from tests.support.loops import in_one_kernel

pytestmark = [
    pytest.mark.every_torch,
    pytest.mark.skipif(not torch.version.cuda, reason="needs torch's CUDA build, but no GPU"),
]


class _Printed(BaseException):
    pass


def _source(module, inputs, gpu=H100):
    def stop(source):
        raise _Printed(source)

    with emulating(gpu) as device, torch.no_grad(), pytest.raises(_Printed) as printed:
        device.load = stop
        in_one_kernel(module)(*inputs)
    return printed.value.args[0]


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_benchmark_builds_for_an_h100(name):
    model, inputs = benchmark(name)
    source = _source(onnx_fx.load(model), to_torch(inputs))
    image = driver.build(source.text, H100.architecture)
    assert image.startswith(b"\x7fELF") and b".text.run" in image
    assert 0 <= source.shared_bytes <= H100.shared_bytes


@pytest.mark.parametrize(
    ("name", "dtype", "architecture"),
    [
        ("beam_search", torch.float64, 75),
        ("masked_lstm", torch.bfloat16, 80),
        ("torchscript_detection_lists", torch.float16, 89),
    ],
)
def test_other_types_build_for_other_architectures(name, dtype, architecture):
    model, inputs = LOOPS[name]
    source = _source(onnx_fx.load(model).to(dtype), to_torch(inputs(6)))
    assert driver.build(source.text, architecture).startswith(b"\x7fELF")


@pytest.mark.parametrize("form", PACKED, ids=str)
def test_the_packed_product_builds(form):
    x, operands = packed_operands(*form)
    source = packed.source(x, PackedWeight(*operands))
    assert b".text.run" in driver.build(source.text, H100.architecture)


def test_an_error_of_the_compiler_is_quoted():
    with pytest.raises(toolchain.BuildError, match='"missing" is undefined'):
        driver.build("__global__ void run() { missing(); }", 90)


_LAUNCH = """
import torch
from onnx_fx.library import cuda as driver
driver.build = lambda text, architecture: b'_ELF'  # NVRTC would ask this driver for more
driver.raw_stream = lambda index: 0x55
device = driver.Device(torch.device("cuda", 1))
print(*device.gpu[:3], flush=True)
launch = device.load(driver.Source('', 64, 70000, 0))
launch(5, [-3, torch.tensor(2.5)])
try:
    launch(0, [0, 0])
except RuntimeError as error:
    print(error, flush=True)
try:
    device.load(driver.Source('', 64))
except driver.Refused as refusal:
    print(refusal)
"""


def test_the_calls_of_the_driver(tmp_path):
    [header] = Path(torch.__file__).parents[1].glob("nvidia/cu*/include/cuda.h")
    source, library = Path(__file__).with_name("fake_driver.c"), tmp_path / "libcuda.so.1"
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-I", header.parent]
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", _LAUNCH], env=environment, text=True)
    assert printed.splitlines() == [
        "86 84 101376",
        "load ELF",
        "find 0x7 run",
        "allow 0x8 70000",
        "launch 0x8 5x1x1 64x1x1 70000 0x55 -3 2.5",
        "CUDA returned CUDA_ERROR_INVALID_VALUE",
        "load ELF",
        "find 0x7 run",
        "unload 0x7",
        "its kernel needs far more registers than a thread has",
    ]
