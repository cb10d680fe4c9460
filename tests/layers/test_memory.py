"""Loading and saving external data need little memory beyond the weights."""

import filecmp
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.support.models import parse

MEASURE = """
import re, sys
from onnx_fx import load, save

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

imports = peak()
module = load(sys.argv[1])
loaded = peak()
save(module, sys.argv[1])
print(loaded - imports, peak() - imports)
"""


def write_model(path, rows):
    """An embedding and a Linear of `rows` by 4096, each half of the data."""
    model = parse("g (int64[N] i) => (float[N, M] y) { e = Gather(t, i) y = MatMul(e, w) }")
    block, size = np.random.default_rng(0).random(1 << 20, np.float32).tobytes(), 4 * 4096 * rows
    with path.with_name("weights").open("wb") as file:
        for name, dims in (("t", [rows, 4096]), ("w", [4096, rows])):
            tensor = model.graph.initializer.add(name=name, dims=dims, data_type=1, data_location=1)
            for key, value in {"location": "weights", "offset": file.tell()}.items():
                tensor.external_data.add(key=key, value=str(value))
            file.writelines([block] * (size // len(block)))
    onnx.save(model, path)
    return 2 * size


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("rows", [8_192, pytest.param(73_728, marks=pytest.mark.slow)])
def test_peak(rows, tmp_path):
    path = tmp_path / "model.onnx"
    size = write_model(path, rows)
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    printed = subprocess.check_output([sys.executable, "-c", MEASURE, path], env=environment)
    loading, saving = (int(peak) / size for peak in printed.split())
    print(f"{size} bytes; peaks of {loading:.3f} and {saving:.3f} times that")
    assert 1 <= loading <= saving <= 1.3
    assert filecmp.cmp(tmp_path / "weights", tmp_path / "model.onnx.data", shallow=False)
    shutil.rmtree(tmp_path)
