"""The hand-written kernels under `torch.compile`, against eager torch or NumPy."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest

import onnx_fx
from onnx_fx.library import toolchain
from tests.support.kernel_problems import KINDS, Problem
from tests.support.kernels import on_threads
from tests.support.loops import in_one_kernel, sources
from tests.support.models import run_module

each_kind = pytest.mark.parametrize("kind", KINDS)


def check(kind, seed, threads, calls=9):
    problem = Problem(kind, seed)
    module = onnx_fx.load(problem.model())
    compiled = in_one_kernel(module)
    with on_threads(threads), sources() as built:
        results = [(feeds, run_module(compiled, feeds)) for feeds in problem.calls(calls)]
    problem.assert_kernel_in(built)
    for feeds, actual in results:
        problem.check(module, feeds, actual)


@each_kind
def test_free_axes_on_two_threads(kind):
    check(kind, 0, threads=2)


@each_kind
def test_fixed_sizes_on_one_thread(kind):
    check(kind, 1, threads=1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2, 10))
@each_kind
def test_more_sizes(kind, seed):
    check(kind, seed, threads=1 + seed // 2 % 3, calls=18)


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [4, 16])
@each_kind
def test_plain_c(kind, lanes, monkeypatch):
    processor = toolchain.this_processor()._replace(vector_bytes=4 * lanes)
    monkeypatch.setattr(toolchain, "this_processor", lambda: processor)
    monkeypatch.setattr(toolchain, "FLAGS", [*toolchain.FLAGS, f"-DPORTABLE={lanes}"])
    check(kind, 10, threads=2)
    check(kind, 11, threads=1)


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [None, 4, 16])
def test_under_the_sanitisers(lanes):
    """Plain C shows them the loads that are otherwise in assembly. New memory is full of NaN."""
    library = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    options = "detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size=100000000"
    settings = {"LD_PRELOAD": f"{library} libstdc++.so.6", "ASAN_OPTIONS": options}
    flags = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    command = [sys.executable, __file__, *flags, *[f"-DPORTABLE={lanes}"] * bool(lanes)]
    root = {"PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run(command, env=os.environ | settings | root, check=True)


if __name__ == "__main__":
    toolchain.FLAGS += sys.argv[1:]
    for kind, seed in itertools.product(KINDS, (12, 13)):
        print(kind, seed, flush=True)
        check(kind, seed, threads=2)
