"""Run onnxruntime, which is an extra."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from onnx_fx.errors import Error, UnsupportedError
from onnx_fx.frontend.read.source import Source, to_own_proto

# Inputs by name, as NumPy values. An absent optional is None.
Feeds = Mapping[str, Any]

_ONLY_FATAL_LOGS = 4
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


class NoReference(Error):
    """There is nothing to compare with."""


class OutOfTime(NoReference):
    pass


def onnxruntime() -> ModuleType:
    try:
        import onnxruntime
    except ImportError as error:
        raise UnsupportedError("this needs onnxruntime: pip install 'onnx-fx[verify]'") from error
    return onnxruntime


class Reference:
    """A session on the CPU, with as many threads as torch has."""

    def __init__(self, source: Source, optimise: bool = True, folder: Path | None = None) -> None:
        """`folder` has the external data of a source that is no path."""
        ort = onnxruntime()
        options = ort.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = _ONLY_FATAL_LOGS
        # Its threads would otherwise keep spinning into torch's turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if folder is not None:
            options.add_session_config_entry(_DATA_FOLDER, str(folder))
        if not optimise:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            if not isinstance(source, str | os.PathLike):
                source = to_own_proto(source)[0].SerializeToString()
            self.session = ort.InferenceSession(
                source, options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:
            raise NoReference(f"onnxruntime refuses the model: {error}") from error

    def run(self, feeds: Feeds, seconds: float | None = None) -> list[Any]:
        options = onnxruntime().RunOptions()
        options.log_severity_level = _ONLY_FATAL_LOGS
        # In a thread, so that the time limit and Ctrl-C can end a loop that does not.
        with ThreadPoolExecutor(1) as thread:
            try:
                return thread.submit(self.session.run, None, feeds, options).result(seconds)
            except TimeoutError:
                raise OutOfTime(f"onnxruntime did not finish in {seconds:g} s") from None
            except Exception as error:
                raise NoReference(f"onnxruntime refuses the inputs: {error}") from error
            finally:
                options.terminate = True
