"""`onnx-fx code`."""

import tempfile
import warnings
from argparse import Namespace
from pathlib import Path

import torch

from onnx_fx.cli.source import CONSTANTS, WEIGHTS, Source
from onnx_fx.cli.terminal import Exit, Report, progress
from onnx_fx.errors import InputError
from onnx_fx.frontend.loading import load
from onnx_fx.runtime.module import OnnxModule

_INIT = 'from .model import Model, load\n\n__all__ = ["Model", "load"]\n'


def _write_package(module: OnnxModule, folder: Path) -> None:
    source = Source(module)
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Written beside its place and moved when complete, so that a failure leaves no half of it.
    with tempfile.TemporaryDirectory(prefix=".onnx_fx-", dir=folder.parent) as temporary:
        staged = Path(temporary)
        (staged / "__init__.py").write_text(_INIT)
        (staged / "model.py").write_text(source.text + "\n", encoding="utf-8")
        torch.save(module.state_dict(), staged / WEIGHTS)
        torch.save(source.constants, staged / CONSTANTS)
        folder.mkdir(exist_ok=True)
        for file in list(staged.iterdir()):
            file.rename(folder / file.name)


def run(options: Namespace) -> Report:
    """Print the model as PyTorch source, or write it as a package."""
    folder = options.out and options.out.resolve()
    if folder and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{str(options.out)!r} exists, and is not an empty folder")
    progress("Loading %s", options.model.name)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "blocks=True has no effect")
        module = load(options.model, blocks=True)
    if not folder:
        return Report(Exit.SUCCESS, Source(module).text)
    _write_package(module, folder)
    use = f"importlib.import_module({folder.name!r})"
    use = f"import {folder.name}; {folder.name}" if folder.name.isidentifier() else use
    return Report(Exit.SUCCESS, f"Wrote {options.out}. From the folder above it: {use}.load()")
