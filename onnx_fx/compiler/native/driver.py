"""The Python side of driver.cpp."""

import ctypes
from collections.abc import Sequence
from ctypes import c_char_p, c_int64, c_void_p, py_object
from functools import cache
from importlib import resources
from typing import Any

import torch
from torch import Tensor

# inductor_entry_impl(AtenTensorHandle*, AtenTensorHandle*)
_ENTRY = "_Z19inductor_entry_implPP16AtenTensorOpaqueS1_"
_TORCH = ("new_tensor_handle", "delete_tensor_object", "item_bool")
_TORCH += ("scalar_to_tensor_int64", "get_data_ptr")
CONDITION = -1


class StepFailed(Exception):
    """A compiled step raised. Running the steps in Python finds out why."""


def _integers(values: Sequence[int]) -> Any:
    return (c_int64 * len(values))(*values)


def _pointers(values: Sequence[Any]) -> Any:
    return (c_void_p * len(values))(*(ctypes.cast(value, c_void_p) for value in values))


@cache
def _run_steps() -> Any:
    from torch._inductor.codecache import CppCodeCache

    library = CppCodeCache.load(resources.files(__package__).joinpath("driver.cpp").read_text())
    arguments = (c_void_p, c_void_p, c_char_p, c_int64, py_object, c_void_p, c_void_p, c_int64)
    # This kind of prototype keeps the GIL, which a kernel expects to have and then releases.
    return ctypes.PYFUNCTYPE(c_int64, *arguments)(("run_steps", library))


class Entry:
    """The function in a library that inductor built, and where its arguments are in the table."""

    def __init__(self, path: str, inputs: list[int], outputs: list[int]) -> None:
        library = ctypes.CDLL(path)
        self.torch = _pointers([library[f"aoti_torch_{name}"] for name in _TORCH])
        self._arrays = _integers(inputs), _integers(outputs)
        fields = [library[_ENTRY], len(inputs), self._arrays[0], len(outputs), self._arrays[1]]
        self.struct = _pointers(fields)


class Program:
    """A run of steps: the entry that each takes, and the numbers that they are given."""

    def __init__(
        self, entries: list[Entry], choices: bytes, first: Sequence[int], growth: Sequence[int]
    ) -> None:
        self.steps = len(choices)
        self._entries = entries
        self._before = entries[0].torch, _pointers([e.struct for e in entries]), choices, self.steps
        self._after = _integers(first), _integers(growth), len(first)

    def run(self, table: list[Tensor]) -> tuple[list[Tensor], int, bool]:
        """The table afterwards, the steps done, and whether the condition stopped them."""
        run_steps = _run_steps()
        capsules = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors(table)
        done = run_steps(*self._before, capsules, *self._after)
        table = torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs(capsules)
        if not done:
            raise StepFailed
        return table, abs(done), done < 0
