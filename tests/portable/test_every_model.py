"""Every model is copied, pickled and scripted, and the files run in another process."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import onnx_fx
from tests.support import real_models
from tests.support.cases import CASES, as_outputs, assert_same, data_sets, model_path, to_torch
from tests.support.models import run_module

WITH_STRINGS = {
    "corners/category_mapper_strings_to_ids_with_default",
    "exported/handmade_bidaf",
    "exported/skl2onnx_category_pipeline",
}
# TorchScript optimises a function after its first runs.
REPEATS = {"pickle": 1, "script": 3}


def path_of(folder, name, suffix):
    return folder / f"{name.replace('/', '-')}.{suffix}"


def write(kind, folder, name, module, feeds):
    if kind == "script":
        torch.jit.script(module).save(path_of(folder, name, "module"))
    else:
        torch.save(copy.deepcopy(module), path_of(folder, name, "module"))
    torch.save(to_torch(feeds) * REPEATS[kind], path_of(folder, name, "calls"))


def run_elsewhere(kind, folder):
    here = Path(__file__).parent
    environment = os.environ | {"PYTHONPATH": str(Path(onnx_fx.__file__).parents[1])}
    subprocess.run(
        [sys.executable, here / "elsewhere.py", kind, folder], check=True, env=environment
    )


def check(kind, folder, name, expected, **tolerance):
    results = torch.load(path_of(folder, name, "results"), weights_only=False)
    assert isinstance(results, list), results
    assert_same(list(map(as_outputs, results)), expected * REPEATS[kind], **tolerance)


@pytest.fixture(scope="module", params=REPEATS)
def cases_run(request, tmp_path_factory):
    """The kind of file, the folder with the results, and the errors in writing."""
    kind, folder, errors = request.param, tmp_path_factory.mktemp(request.param), {}
    for case in CASES:
        feeds = [inputs for inputs, _ in data_sets(case)]
        try:
            write(kind, folder, case, onnx_fx.load(model_path(case)), feeds)
        except Exception as error:
            errors[case] = error
    run_elsewhere(kind, folder)
    return kind, folder, errors


@pytest.mark.parametrize("case", CASES)
def test_cases(cases_run, case):
    kind, folder, errors = cases_run
    if kind == "script" and case in WITH_STRINGS:
        assert isinstance(errors[case], onnx_fx.UnsupportedError)
        assert "tensors of strings" in str(errors[case])
    elif case in errors:
        raise errors[case]
    else:
        check(kind, folder, case, [outputs for _, outputs in data_sets(case)])


@pytest.mark.slow
@pytest.mark.parametrize("kind", REPEATS)
@pytest.mark.parametrize("name", real_models.MODELS)
def test_real_models(name, kind, tmp_path):
    """Against the loaded module, which other tests compare with onnxruntime."""
    module = onnx_fx.load(real_models.path(name))
    feeds = [list(real_models.feeds(name, size).values()) for size in (0, 1)]
    write(kind, tmp_path, name, module, feeds)
    run_elsewhere(kind, tmp_path)
    expected = []
    for given in feeds:
        torch.manual_seed(0)
        expected.append(run_module(module, given))
    check(kind, tmp_path, name, expected)
