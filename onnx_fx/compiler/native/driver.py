"""The Python side of driver.cpp and bare.cpp."""

import ctypes
from collections.abc import Sequence
from ctypes import CFUNCTYPE, PYFUNCTYPE, c_char_p, c_int64, c_void_p, py_object
from itertools import repeat
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from onnx_fx.compiler.native import libraries

# inductor_entry_impl(AtenTensorHandle*, AtenTensorHandle*)
_ENTRY = "_Z19inductor_entry_implPP16AtenTensorOpaqueS1_"
_TENSORS: tuple[str, ...] = ("new_tensor_handle", "delete_tensor_object", "item_bool")
_TENSORS += ("scalar_to_tensor_int64", "get_data_ptr")
CONDITION, LOOSE_ROW = -1, -2

_RUN_STEPS = (c_int64, c_void_p, c_void_p, c_int64, c_void_p)
_OPEN_TABLE = PYFUNCTYPE(None, c_void_p, c_void_p, c_int64)
_CLOSE_TABLE = PYFUNCTYPE(None, c_void_p, c_int64, c_void_p, c_int64)
_handle_in = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_capsule = PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))


class StepFailed(Exception):
    """A compiled step raised. Running the steps in Python finds out why."""


def _integers(values: Sequence[int]) -> Any:
    return (c_int64 * len(values))(*values)


def _struct(*fields: Any) -> Any:
    """Pointers and 64-bit integers, with what they point to kept alive."""
    struct: Any = (c_void_p * len(fields))(*(ctypes.cast(field, c_void_p) for field in fields))
    struct.fields = fields
    return struct


class _Binding:
    def __init__(
        self, library: ctypes.CDLL, inputs: list[int], outputs: list[int], calls: Any
    ) -> None:
        self.library = library
        self.run_steps = calls(*_RUN_STEPS)(("run_steps", libraries.driver()))
        self.tensors = _struct(*(library[f"aoti_torch_{name}"] for name in _TENSORS))
        places = len(inputs), _integers(inputs), len(outputs), _integers(outputs)
        self.kernel = _struct(library[_ENTRY], *places)


class Entry:
    """The function in a library that inductor built, and where its arguments are in the table."""

    def __init__(self, path: Path, inputs: list[int], outputs: list[int], on_cpu: bool) -> None:
        self.replaces = set(outputs) - {CONDITION, LOOSE_ROW}
        self.loose_count = outputs.count(LOOSE_ROW)
        # PYFUNCTYPE keeps the GIL, which a kernel on real tensors expects to have.
        self.real = _Binding(ctypes.CDLL(str(path)), inputs, outputs, PYFUNCTYPE)
        library = libraries.on_bare_memory(path) if on_cpu and not self.loose_count else None
        self.bare = None if library is None else _Binding(library, inputs, outputs, CFUNCTYPE)


class Program:
    """A run of steps: the entry that each takes, and the numbers that they are given.

    `growth_by_state` says for each state how much each of its sizes grows at a step.
    """

    def __init__(
        self,
        entries: list[Entry],
        choices: bytes,
        numbers: tuple[Sequence[int], Sequence[int]],
        growth_by_state: Sequence[Sequence[int]],
    ) -> None:
        self._loose = entries[0].loose_count * len(choices)
        self._replaced = [
            (i, growth_by_state[i]) for i in set().union(*(e.replaces for e in entries))
        ]
        bindings = [entry.bare for entry in entries if entry.bare]
        self.run = self._on_bare_memory
        if len(bindings) < len(entries):
            bindings, self.run = [entry.real for entry in entries], self._on_tensors
        else:
            self._open = _OPEN_TABLE(("open_table", bindings[0].library))
            self._close = _CLOSE_TABLE(("close_table", bindings[0].library))
        self._run_steps = bindings[0].run_steps
        kernels = _struct(*(binding.kernel for binding in bindings))
        first, growth = map(_integers, numbers)
        steps = c_char_p(choices), len(choices)
        self._struct = _struct(bindings[0].tensors, kernels, *steps, first, growth, len(first))

    def _on_tensors(self, table: list[Tensor]) -> tuple[list[Tensor], int]:
        """The table afterwards, followed by the loose rows, and what `run_steps` returned."""
        capsules = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors(table)
        handles = (c_void_p * (len(table) + self._loose))(*map(_handle_in, capsules, repeat(None)))
        loose = ctypes.byref(handles, len(table) * ctypes.sizeof(c_void_p))
        try:
            done = self._run_steps(self._struct, handles, len(table), loose)
        finally:
            capsules = list(map(_capsule, filter(None, handles[:]), repeat(None), repeat(None)))
            table = torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs(capsules)
        return table, done

    def _on_bare_memory(self, table: list[Tensor]) -> tuple[list[Tensor], int]:
        handles = _integers([tensor.data_ptr() for tensor in table])
        self._open(handles, _integers([tensor.itemsize for tensor in table]), len(table))
        results, copies = list(table), []
        try:
            done = self._run_steps(self._struct, handles, len(table), None)
            for position, growth in self._replaced if done else ():
                old = table[position]
                shape = [size + abs(done) * by for size, by in zip(old.shape, growth)]
                new = results[position] = old.new_empty(shape)
                copies += [position, new.data_ptr(), new.nbytes]
        finally:
            self._close(handles, len(table), _integers(copies), len(copies) // 3)
        return results, done
