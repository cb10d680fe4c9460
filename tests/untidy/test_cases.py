"""The bundled files that bend the specification give onnxruntime's outputs in every mode."""

import pytest
import torch

import onnx_fx
from tests.support.cases import UNTIDY, check_case, model_path, tolerance_of
from tests.support.modes import compile_whole

WITH_STRINGS = {"untidy/microsoft_murmur_hash3"}


def _check(run, case):
    with torch.no_grad():
        check_case(run, case, **tolerance_of(case))


@pytest.mark.every_torch
@pytest.mark.parametrize("case", UNTIDY)
def test_eager_compiled_and_saved(case, tmp_path):
    module = onnx_fx.load(model_path(case))
    _check(module, case)
    if case in WITH_STRINGS:
        _check(torch.compile(module, backend="eager"), case)
    else:
        _check(compile_whole(module), case)
    onnx_fx.save(module, tmp_path / "saved.onnx")
    _check(onnx_fx.load(tmp_path / "saved.onnx"), case)


@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=[pytest.mark.slow] * ("pool" not in x)) for x in UNTIDY]
)
def test_a_plain_compile(case):
    torch.compiler.reset()
    _check(torch.compile(onnx_fx.load(model_path(case))), case)
