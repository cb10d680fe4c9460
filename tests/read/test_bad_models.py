"""Every broken, oversized or awkwardly named file does what it is marked for."""

import os
import tempfile
from pathlib import Path

import pytest

import onnx_fx
from tests.support import bad_models
from tests.support.cases import as_outputs, assert_same, to_torch

_FOLDER = tempfile.TemporaryDirectory()
CASES = {case.name: case for case in bad_models.build(Path(_FOLDER.name))}
_SLOW = {"chain_20000"}
CAUSES = {
    "empty_file": "empty",
    "truncated_file": "cut short",
    "html_file": "HTML",
    "git_lfs_pointer": "git lfs pull",
    "external_data_past_end": "'w.bin'.*length",
    "external_data_missing": "'w.bin'.*missing",
    "external_data_in_parent": "outside the model's folder",
    "external_data_absolute": "relative to the model's folder",
    "external_data_symlink": "outside the model's folder",
    "external_data_absolute_in_function": "relative to the model's folder",
    "raw_data_too_short": "'w' holds 4 bytes",
    "raw_data_too_long": "'w' holds 12 bytes",
    "huge_declared_dims": "'w' holds 8 bytes",
    "negative_declared_dim": "impossible shape",
    "cycle": "cycle.*Add 't'",
    "undefined_input": "'nowhere', which nothing defines",
    "undefined_output": "'y', which nothing defines",
    "value_defined_twice": "'y' is defined 2 times",
    "unknown_op": "NoSuchOp",
    "attribute_name_is_code": "attribute .* is not known",
    "known_op_in_unknown_domain": "com.example::Relu",
    "future_opset": "opset 999",
    "recursive_function": "recursive",
    "mutually_recursive_functions": "recursive",
    "functions_inline_to_2_pow_30": "expand to more than",
    "if_nested_200": "more than 32 deep",
}


def check(case, path):
    if case.expect == "refuse" or case.name in CAUSES:
        assert case.expect != "run"
        with pytest.raises(onnx_fx.Error, match=CAUSES[case.name]):
            onnx_fx.load(path)
        return
    module = onnx_fx.load(path)
    if case.expect == "load":
        assert sum(tensor.numel() for tensor in [*module.parameters(), *module.buffers()]) < 100
        return
    inputs = to_torch(case.inputs)
    assert_same(as_outputs(module(*inputs)), case.outputs)
    assert_same(as_outputs(module(**dict(zip(module.input_names, inputs)))), case.outputs)
    for call in case.bad_calls.values():
        with pytest.raises(onnx_fx.InputError):
            module(*to_torch(call))


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in _SLOW)) for n in CASES]
)
def test_by_full_path(name):
    check(CASES[name], CASES[name].path)
    assert bad_models.MARKER not in os.environ


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("external_data")])
def test_by_bare_name(name, monkeypatch):
    monkeypatch.chdir(CASES[name].path.parent)
    check(CASES[name], CASES[name].path.name)
