"""What a new process has to import."""

import subprocess
import sys

import pytest

import onnx_fx
from tests.portable.freeze import RELEASED
from tests.support.cases import model_path


def _run(code):
    subprocess.run([sys.executable, "-c", f"import sys; {code}"], check=True)


def test_help_imports_no_torch():
    _run(
        "from onnx_fx.cli import main; assert main(['--help']) == main(['bench', '--help']) == 0;"
        "assert not {'torch', 'onnx', 'numpy'} & set(sys.modules)"
    )


def test_pickles_open_first_and_loading_imports_no_dynamo():
    pickle, model = str(RELEASED / "0.1.0.pt"), str(model_path("bench/viterbi"))
    _run(
        f"import torch; torch.load({pickle!r}, weights_only=False); from onnx_fx import *;"
        f"load({model!r}); assert 'torch._dynamo' not in sys.modules"
    )


def test_names_that_are_imported_late():
    assert set(onnx_fx.__all__) <= set(dir(onnx_fx)) and onnx_fx.backend.prepare
    with pytest.raises(AttributeError, match="no attribute 'lode'"):
        onnx_fx.lode  # noqa: B018
