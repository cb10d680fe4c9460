"""Pickles of every release open in this one, wherever its functions and classes now are."""

import ast
import importlib
import inspect
import pickle
import pickletools
import pkgutil

import pytest
import torch
from torch import nn

import onnx_fx
from onnx_fx import pickles
from onnx_fx.compiler import routes
from onnx_fx.frontend import conversion
from onnx_fx.ops import shape
from tests.portable import samples
from tests.portable.freeze import RELEASED, parameters, recorded_names
from tests.support.cases import CASES, assert_same, model_path
from tests.support.models import run_module, run_onnxruntime

FROZEN = recorded_names()
# Conversion calls these itself. They never become part of a graph.
CALLED_AT_LOAD = {"code_table", "is_mask"}


@pytest.mark.every_torch
@pytest.mark.parametrize("name", ["tagger", "words", "converted"])
@pytest.mark.parametrize("file", sorted(RELEASED.glob("*.pt")), ids=lambda file: file.stem)
def test_a_released_pickle_runs_compiles_and_saves(file, name, tmp_path):
    module, calls = torch.load(file, weights_only=False)[name]
    onnx_fx.save(module, tmp_path / "model.onnx")
    torch.compiler.reset()
    for given, expected in calls:
        assert_same(run_module(module, dict(zip(module.input_names, given))), expected)
        assert_same(run_onnxruntime(tmp_path / "model.onnx", given), expected)
    assert_same(run_module(torch.compile(module, backend="eager"), calls[0][0]), calls[0][1])


@pytest.mark.parametrize("file", sorted(RELEASED.glob("*.pt")), ids=lambda file: file.stem)
def test_the_loops_of_a_released_pickle_get_kernels(file):
    module, calls = torch.load(file, weights_only=False)["tagger"]
    torch.compiler.reset()
    with routes.recording() as records:
        assert_same(run_module(torch.compile(module), calls[0][0]), calls[0][1])
    assert routes.Route.KERNEL in [record.route for record in records]


def test_released_names_take_the_same_arguments():
    """A function may gain parameters with defaults, at its end."""
    for name, before in FROZEN.items():
        now = parameters(pickles.resolve(name))
        assert now[: len(before)] == before, name
        assert all("=" in parameter for parameter in now[len(before) :]), name


def test_every_name_is_recorded():
    assert not pickles.BY_NAME.keys() - FROZEN.keys(), "run python -m tests.portable.freeze"


def test_every_function_that_conversion_calls_has_a_name():
    found = []
    for info in pkgutil.iter_modules(conversion.__path__, "onnx_fx.frontend.conversion."):
        source = importlib.import_module(info.name)
        for node in ast.walk(ast.parse(inspect.getsource(source))):
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                family = getattr(getattr(source, node.value.id, None), "__name__", "")
                if family.startswith("onnx_fx.ops.") and family != "onnx_fx.ops.registry":
                    found.append(getattr(getattr(source, node.value.id), node.attr))
    unnamed = {f.__name__ for f in found if inspect.isfunction(f) and not pickles.name_of(f)}
    assert unnamed == CALLED_AT_LOAD


def test_every_module_of_the_runtime_has_a_name():
    def descendants(kind):
        return [kind, *(more for child in kind.__subclasses__() for more in descendants(child))]

    ours = [
        kind for kind in descendants(nn.Module) if kind.__module__.startswith("onnx_fx.runtime")
    ]
    assert {kind.__name__ for kind in ours if not pickles.name_of(kind)} == {
        "Generated",
        "QDQLayer",
        "QuantisedLinear",
        "Widenable",
        *("_BatchNorm", "_Convolution", "_InstanceNorm", "_Norm", "_TransposedConvolution"),
        "Recurrent",
    }


def test_pickles_hold_no_other_path_of_ours():
    modules = [onnx_fx.load(model_path(case)) for case in CASES if case.startswith("exported/")]
    modules += [onnx_fx.load(samples.words()), onnx_fx.convert(samples.tagger(), False, True)]
    operations = pickletools.genops(pickle.dumps(modules, protocol=2))
    paths = {path for operation, path, _ in operations if operation.name == "GLOBAL"}
    assert {path for path in paths if "onnx" in path} == {"onnx_fx.pickles rebuild"}


def test_an_operator_may_be_moved_and_renamed(module, monkeypatch, tmp_path):
    data = pickle.dumps(module)
    monkeypatch.setattr(shape.squeeze, "__name__", "drop_axes")
    monkeypatch.setattr(shape.squeeze, "__qualname__", "drop_axes")
    monkeypatch.delattr(shape, "squeeze")
    again = pickle.loads(data)
    assert "drop_axes" in again.code
    samples.check_tagger(again)
    onnx_fx.save(again, tmp_path / "model.onnx")


def test_a_later_release_is_named_as_the_cause(module, monkeypatch):
    data = pickle.dumps(module)
    with monkeypatch.context() as patch:
        patch.setattr(pickles, "VERSION", pickles.VERSION - 1)
        with pytest.raises(onnx_fx.UnsupportedError, match="later release"):
            pickle.loads(data)
    monkeypatch.delitem(pickles.BY_NAME, "Loop")
    with pytest.raises(onnx_fx.UnsupportedError, match="'Loop'.*upgrade"):
        pickle.loads(data)
