"""Many kernels in one call of C.

A kernel leaves little of Python's code and data in the caches. So the Python between two of them
takes several times as long as it would by itself, and often longer than a light kernel.
"""

import ctypes
import functools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnx_fx.library import library, toolchain


class Address(NamedTuple):
    """So many bytes after one of the bases that each call is given, or without one, absolute."""

    offset: int
    base: int | None = None


@functools.cache
def _kernel() -> Any:
    kernel = toolchain.build(Path(__file__).with_suffix(".c").read_text()).series
    kernel.argtypes = [ctypes.c_void_p] * 3
    return kernel


class Series:
    def __init__(self, calls: Sequence[tuple[library.Launch, Sequence[Address]]]) -> None:
        """Each call has the address of its result, and then those of its tensors."""
        self.launches = [launch for launch, _ in calls]
        words: list[tuple[int, int]] = []  # slot 0 holds 0, and slot 1 the scratch memory
        for launch, addresses in calls:
            kernel, plan, threads, *tables = launch.words()
            row = [(kernel, 0), (plan, 0), (threads, 0), (0, 1), *((x, 0) for x in tables)]
            row += [(offset, 0 if base is None else 2 + base) for offset, base in addresses]
            words += [(1 + len(row), 0), *row]
        table, slots = zip(*words, (0, 0))
        self._arrays = np.array(table, np.int64), np.array(slots, np.int32)
        self._addresses = [array.ctypes.data for array in self._arrays]
        self._scratch = max(launch.scratch for launch in self.launches)
        self._kernel = _kernel()

    def run(self, bases: Sequence[int]) -> bool:
        """False if a kernel gave up."""
        slots = struct.pack(f"{2 + len(bases)}q", 0, library.SCRATCH.reserve(self._scratch), *bases)
        return not self._kernel(*self._addresses, slots)
