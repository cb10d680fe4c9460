"""Edited and wrapped modules as ONNX files.

`writing` is the way through: run the `example`, cut out the unedited `originals`, trace the `piece`
that remains, probe what the trace assumed, and join the graphs.
"""

import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from onnx_fx._torch.modules import uncompiled
from onnx_fx.errors import InputError, UnsupportedError


def export(module: nn.Module, args: Any, path: str | os.PathLike[str]) -> None:
    """Write any module as an ONNX model that is right for other sizes, trip counts and branches.

    The module is exported in eval mode. Inputs, outputs and axes keep the names that the loaded
    models in it have. A failure leaves existing files as they were.

    Args:
        module: A loaded model, edited or not, or a module that holds some.
        args: An example of the inputs: a tuple, one tensor, or a mapping of keywords.
        path: The file to write. Weights that need over 2 GB go to `<path>.data`.

    Raises:
        UnsupportedError: The file would be right only for the example, or torch cannot trace it.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"export takes a torch.nn.Module, not a {type(module).__name__}")
    if importlib.util.find_spec("onnxscript") is None:
        raise UnsupportedError("export needs onnxscript: pip install 'onnx-fx[export]'")
    # Importing torch's exporter takes seconds.
    from onnx_fx.deploy.exporting.writing import write

    kwargs = dict(args) if isinstance(args, Mapping) else {}
    args = () if isinstance(args, Mapping) else args if isinstance(args, tuple | list) else (args,)
    write(uncompiled(module), tuple(args), kwargs, Path(path).absolute())
