"""The C interface and the Makefile, also under the sanitisers."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from onnx_fx.checking.comparing import arrays_in
from tests.support.built import build_case, run_c
from tests.support.cases import assert_same, data_sets, model_path

HERE = Path(__file__).parent
_CASES = [
    "exported/torchscript_detection_lists",
    "exported/torchscript_kv_cache_decoder",
    "exported/onnxscript_sequence_map_resize",
    "exported/skl2onnx_random_forest",
    "exported/tf2onnx_masked_bigru",
    "corners/optional_empty_sequence_is_not_none",
    "corners/sequence_map_with_tensor_input_and_capture",
    "float16/float16_sum_or_power_overflows",
    "reported/conv_same_upper_with_dynamic_size",
    "reported/loop_appends_ragged_sequence",
]


def remade(folder, sanitiser):
    """The flag that a program needs to link with it."""
    flag = f"-fsanitize={sanitiser}"
    subprocess.run(["make", "-s", "-C", folder, f"CFLAGS=-O1 {flag}", "OPENMP="], check=True)
    assert f"__{sanitiser[0]}san_".encode() in next(folder.glob("lib*.so")).read_bytes()
    return flag


def test_the_interface_with_two_models_in_one_process(folders):
    libraries = folders / "lookup", folders / "counter"
    assert run_c(HERE / "interface.c", libraries, folders) == b"done\n"


@pytest.mark.parametrize("sanitiser", ["address", pytest.param("thread", marks=pytest.mark.slow)])
def test_the_interface_under_a_sanitiser(sanitiser, folders, tmp_path):
    libraries = [shutil.copytree(folders / x, tmp_path / x) for x in ("lookup", "counter")]
    flags = {remade(folder, sanitiser) for folder in libraries}
    assert run_c(HERE / "interface.c", libraries, tmp_path, "-DSANITISED", *flags) == b"done\n"


def test_the_header_is_cpp_too(folders):
    command = "c++", "-fsyntax-only", "-Wall", "-Werror", "-x", "c++", folders / "lookup/lookup.h"
    assert subprocess.run(command).returncode == 0


def _in_c(x):
    if x is None:
        return "{ONNX_FX_ABSENT, 0, 0, 0}"
    if isinstance(x, list):
        items = f"(onnx_fx_value[]){{{', '.join(map(_in_c, x))}}}" if x else "0"
        return f"{{ONNX_FX_SEQUENCE, 1, (int64_t[]){{{len(x)}}}, {items}}}"
    shape, data = (", ".join(map(str, items)) or "0" for items in (x.shape, x.tobytes()))
    kind, aligned = helper.np_dtype_to_tensor_dtype(x.dtype), "__attribute__((aligned(8)))"
    elements = f"&(struct {{ uint8_t bytes[{x.nbytes or 1}] {aligned}; }}){{{{{data}}}}}"
    return f"{{{kind}, {x.ndim}, (int64_t[]){{{shape}}}, {elements}}}"


@pytest.mark.parametrize(("sanitiser", "threads"), [("address", 1), ("thread", 3)])
@pytest.mark.parametrize(
    "case", [_CASES[-1], *(pytest.param(x, marks=pytest.mark.slow) for x in _CASES[:-1])]
)
def test_cases_under_a_sanitiser(case, sanitiser, threads, tmp_path):
    folder = build_case(case, tmp_path, inputs=model_path(case).parent)
    calls, expected = zip(*data_sets(case))
    listed = ", ".join(f"(onnx_fx_value[]){{{', '.join(map(_in_c, x))}}}" for x in calls)
    (tmp_path / "inputs.h").write_text(
        "static const char ITEM_BYTES[] = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8};\n"
        f"static const onnx_fx_value *CALLS[] = {{{listed}}};\n"
    )
    run_c(HERE / "calls.c", [folder], tmp_path, f"-DTHREADS={threads}", remade(folder, sanitiser))
    for thread in range(threads):
        with (tmp_path / f"results{thread}").open("rb") as file:
            for y in arrays_in(list(expected)):
                assert_same(np.frombuffer(file.read(y.nbytes), y.dtype).reshape(y.shape), y)
            assert not file.read()
