"""What each release stored gives, in this one, the results that it gave there."""

import importlib.util
import sys
import zipfile

import pytest
import torch

import onnx_fx
from tests.portable.freeze import RELEASED
from tests.support.cases import as_outputs, assert_same

STORED = [
    (archive, name.partition("/")[0])
    for archive in sorted(RELEASED.glob("*.zip"))
    for name in zipfile.ZipFile(archive).namelist()
    if name.endswith("/calls.pt")
]
# Their inputs have nearly constant rows, in which a norm magnifies rounding. So the stored results
# are 6e-4 from float64's, and can only be compared with each other's.
ILL_CONDITIONED = [(RELEASED / "0.3.0.zip", name) for name in ("blocks", "external", "floats")]
STORED = [pair for pair in STORED if pair not in ILL_CONDITIONED]


@pytest.fixture(scope="module", params=STORED, ids=lambda pair: f"{pair[0].stem}-{pair[1]}")
def folder(request, tmp_path_factory):
    (archive, name), root = request.param, tmp_path_factory.mktemp("stored")
    with zipfile.ZipFile(archive) as files:
        files.extractall(root, [file for file in files.namelist() if file.startswith(f"{name}/")])
    return root / name


@pytest.fixture
def calls(folder):
    return torch.load(folder / "calls.pt")


def check(module, inputs, expected):
    with torch.no_grad():
        assert_same(as_outputs(module(*inputs)), as_outputs(expected))


def test_a_checkpoint_loads(folder, calls):
    module = onnx_fx.load(folder / "source.onnx", **calls["options"])
    for parameter in module.parameters():
        parameter.data.fill_(7)  # none may keep its value
    module.load_state_dict(torch.load(folder / "checkpoint.pt"), strict=True)
    check(module, *calls["tuned"])


def test_a_pickle_runs_and_saves(folder, calls, tmp_path):
    module = torch.load(folder / "pickle.pt", weights_only=False)
    onnx_fx.save(module, tmp_path / "again.onnx")
    check(module, *calls["tuned"])
    expected = torch.load(folder / "saved_results.pt")
    check(onnx_fx.load(tmp_path / "again.onnx"), calls["tuned"][0], expected)


def test_a_saved_file_loads(folder, calls):
    expected = torch.load(folder / "saved_results.pt")
    check(onnx_fx.load(folder / "saved.onnx"), calls["tuned"][0], expected)


def test_a_package_runs(folder, calls, monkeypatch):
    name = f"stored_{folder.parent.name}"
    spec = importlib.util.spec_from_file_location(name, folder / "package" / "__init__.py")
    monkeypatch.setitem(sys.modules, name, package := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(package)
    is_training = onnx_fx.load(folder / "source.onnx").training
    check(package.load().train(is_training), *calls["package"])


@pytest.mark.parametrize("folder", ILL_CONDITIONED, ids=lambda pair: pair[1], indirect=True)
def test_a_checkpoint_a_pickle_and_a_saved_file_agree_in_float64(folder, calls):
    module = onnx_fx.load(folder / "source.onnx", **calls["options"])
    module.load_state_dict(torch.load(folder / "checkpoint.pt"), strict=True)
    inputs = [x.double() for x in calls["tuned"][0]]
    expected = torch.load(folder / "pickle.pt", weights_only=False).double()(*inputs).detach()
    for other in module, onnx_fx.load(folder / "saved.onnx"):
        check(other.double(), inputs, expected)
