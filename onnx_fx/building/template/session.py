"""A model that onnx_fx has built. It needs only NumPy: `Session().run(None, {"x": x})`."""

import ctypes
import json
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

__all__ = ["Session"]

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_FORMAT = 1
# By ONNX's numbers.
_DTYPES = {1: "f4", 2: "u1", 3: "i1", 5: "i2", 6: "i4", 7: "i8", 9: "?", 10: "f2", 11: "f8"}
_BFLOAT16 = 16
# By the statuses in the header.
_ERRORS = {1: ValueError, 2: ValueError, 3: ValueError, 4: OSError, 6: MemoryError}
_FUNCTIONS = """PyEval_SaveThread PyEval_RestoreThread PyErr_CheckSignals PyErr_Occurred
    PyObject_GetBuffer PyBuffer_Release PyList_New PyTuple_New PyLong_FromSsize_t PyList_Size
    PyList_GetItem PyList_SetItem PyTuple_SetItem PyObject_CallFunctionObjArgs
    PyObject_GetAttrString PyObject_IsTrue Py_IncRef Py_DecRef"""
_POINTER, _OBJECT = ctypes.c_void_p, ctypes.py_object


class Port(NamedTuple):
    """An input or an output, as onnxruntime describes it."""

    name: str
    type: str
    shape: list[int | str | None]


def _load(manifest: dict[str, Any]) -> ctypes.CDLL:
    library = ctypes.CDLL(path := os.path.join(_FOLDER, f"lib{manifest['name']}.so"))
    if ctypes.c_int64.in_dll(library, f"{manifest['name']}_build").value == manifest["build"]:
        return library
    # The system hands out what this process has loaded from that path before.
    import tempfile

    with open(path, "rb") as file, tempfile.NamedTemporaryFile(buffering=0) as copy:
        copy.write(file.read())
        return ctypes.CDLL(copy.name)


def _dtype(number: int) -> np.dtype:
    if number != _BFLOAT16:
        return np.dtype(_DTYPES[number])
    import ml_dtypes  # NumPy lacks this type

    return np.dtype(ml_dtypes.bfloat16)


def _array(name: str, dtype: np.dtype, value: Any) -> np.ndarray:
    if value is None:
        raise ValueError(f"input {name!r} is missing")
    if hasattr(value, "dtype") and (value := np.asarray(value)).dtype != dtype:
        raise ValueError(f"input {name!r} must have the type {dtype}, not {value.dtype}")
    return np.require(value, dtype, ["C", "A"])


def _close(free_runner: Any, close: Any, runners: list[Any], model: Any) -> None:
    for runner in runners:
        free_runner(runner)
    close(model)


class Session:
    """It is used as onnxruntime's `InferenceSession` is. Threads may call `run` at once."""

    def __init__(self, threads: int | None = None) -> None:
        """`threads` is for each run. By default it is the number of cores that may be used."""
        with open(os.path.join(_FOLDER, "build.json"), "rb") as file:
            self._manifest = manifest = json.load(file)
        if manifest["format"] != _FORMAT:
            raise OSError(f"{_FOLDER} mixes the files of several builds; build it again")
        if threads is None:
            is_known = hasattr(os, "sched_getaffinity")
            threads = len(os.sched_getaffinity(0)) if is_known else os.cpu_count() or 1
        self._threads, self._library, self._model = threads, _load(manifest), _POINTER()
        path = os.fsencode(os.path.join(_FOLDER, "weights.bin"))
        self._check(self._function("open")(path, ctypes.byref(self._model)))
        self._runners: list[Any] = []
        closing = self._function("free_runner"), self._function("close"), self._runners, self._model
        weakref.finalize(self, _close, *closing).atexit = False  # daemon threads may still run
        self._idle = [self._new_runner()]

        self._dtypes = [n in manifest["types"] and _dtype(n) for n in range(_BFLOAT16 + 1)]
        self._inputs = [
            (x["name"], self._dtypes[x["element"]], "seq" in x["type"], "optional" in x["type"])
            for x in manifest["inputs"]
        ]
        self._names = {x["name"] for x in manifest["inputs"]}
        self._positions = {x["name"]: i for i, x in enumerate(manifest["outputs"])}
        words = [ctypes.cast(ctypes.pythonapi[name], _POINTER) for name in _FUNCTIONS.split()]
        words += [_POINTER(id(x)) for x in (None, np.empty, self._dtypes)]
        self._python = (_POINTER * len(words))(*words)
        prototype = ctypes.PYFUNCTYPE(_OBJECT, _POINTER, _POINTER, _OBJECT, _OBJECT)
        self._run = prototype((f"{manifest['name']}_run_in_python", self._library))

    def _function(self, name: str) -> Any:
        return self._library[f"{self._manifest['name']}_{name}"]

    def _check(self, status: int) -> None:
        if status:
            (error := self._function("error")).restype = ctypes.c_char_p
            raise _ERRORS.get(status, RuntimeError)(error().decode(errors="replace"))

    def _new_runner(self) -> Any:
        runner = _POINTER()
        self._check(self._function("new_runner")(self._model, self._threads, ctypes.byref(runner)))
        self._runners.append(runner)
        return runner

    def get_inputs(self) -> list[Port]:
        return [Port(x["name"], x["type"], list(x["shape"])) for x in self._manifest["inputs"]]

    def get_outputs(self) -> list[Port]:
        return [Port(x["name"], x["type"], list(x["shape"])) for x in self._manifest["outputs"]]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """The named outputs, or all. A sequence is a list, and an absent optional is None.

        Ctrl-C stops a run, and so does another thread that sets `run_options.terminate`.
        """
        if not self._names.issuperset(input_feed):
            unknown = next(name for name in input_feed if name not in self._names)
            raise ValueError(f"there is no input {unknown!r}; the inputs are {sorted(self._names)}")
        inputs = []
        for name, dtype, is_sequence, is_optional in self._inputs:
            x = input_feed.get(name)
            if x is None and is_optional:
                pass
            elif is_sequence:
                if not isinstance(x, list | tuple):
                    raise ValueError(f"input {name!r} must be a list, not {type(x).__name__}")
                x = [_array(name, dtype, item) for item in x]
            elif not (type(x) is np.ndarray and x.dtype is dtype and x.flags.carray):
                x = _array(name, dtype, x)
            inputs.append(x)
        try:
            runner = self._idle.pop()
        except IndexError:
            runner = self._new_runner()
        try:
            outputs = self._run(self._python, runner, inputs, run_options)
        finally:
            self._idle.append(runner)
        if type(outputs) is int:
            self._check(outputs)
        if not output_names:
            return outputs
        try:
            return [outputs[self._positions[name]] for name in output_names]
        except KeyError as error:
            known = list(self._positions)
            raise ValueError(f"there is no output {error}; the outputs are {known}") from None
