"""What a new process has to import."""

import subprocess
import sys

import pytest

import onnx_fx
from tests.portable.freeze import RELEASED
from tests.support.cases import model_path


def _run(code):
    subprocess.run([sys.executable, "-c", f"import sys\n{code}"], check=True)


def test_help_imports_no_torch():
    _run(
        "from onnx_fx.cli import main; assert main(['--help']) == main(['bench', '--help']) == 0;"
        "assert not {'torch', 'onnx', 'numpy'} & set(sys.modules)"
    )


# What loading could change for the rest of a process.
_SHARED_STATE = """
import os, random, numpy, onnx, onnx_ir, torch
def shared():
    hooks = {k: [*v] for k, v in vars(torch.nn.modules.module).items() if k.endswith("_hooks")}
    draws = torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist(), random.getstate()
    modes = torch.get_default_dtype(), torch.is_grad_enabled(), torch.get_num_threads()
    classes = dict(vars(torch.nn.Module)), dict(vars(torch.fx.GraphModule))
    return hooks, draws, modes, classes, dict(os.environ), sys.getrecursionlimit()
before = shared()
"""


def test_pickles_open_first_and_loading_changes_nothing_else():
    pickle, model = str(RELEASED / "0.1.0.pt"), str(model_path("bench/viterbi"))
    _run(
        f"{_SHARED_STATE}torch.load({pickle!r}, weights_only=False); from onnx_fx import *;"
        f"load({model!r}); assert 'torch._dynamo' not in sys.modules and shared() == before"
    )


def test_names_that_are_imported_late():
    assert set(onnx_fx.__all__) <= set(dir(onnx_fx)) and onnx_fx.backend.prepare
    with pytest.raises(AttributeError, match="no attribute 'lode'"):
        onnx_fx.lode  # noqa: B018
