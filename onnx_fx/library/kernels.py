"""The hand-written kernels by name, and how Python calls one. `calls.h` has the convention."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from onnx_fx.library import toolchain

_WITH_TILES = ("attention", "panels", "products", "unfolded", "winograd")
_INVALID = -1


class Kernel(NamedTuple):
    """A C file of this folder, with values for its macros. Those that are 0 are left out."""

    file: str
    macros: tuple[tuple[str, int], ...] = ()

    @staticmethod
    def of(file: str, **macros: int) -> "Kernel":
        return Kernel(file, tuple((name, int(n)) for name, n in sorted(macros.items()) if n))

    @property
    def name(self) -> str:
        return "_".join(["kernel", self.file, *(f"{name.lower()}{n}" for name, n in self.macros)])

    @property
    def units(self) -> list[str]:
        """The C that defines it, and that of what it calls."""
        macros = dict(self.macros)
        lines = [f"#define {name} {x}" for name, x in (("KERNEL", self.name), *self.macros)]
        found = ["\n".join([*lines, f'#include "{self.file}.c"\n'])]
        if self.file in _WITH_TILES:
            found += Kernel.of("tiles", DOT=macros.get("DOT", 0)).units
        if self.file == "blockwise" and {"ROUNDS", "DEQUANTISES"}.isdisjoint(macros):
            found += Kernel("products").units
        return found


@functools.cache
def _function(kernel: Kernel, is_threaded: bool) -> Callable[[bytes, bytes], int] | None:
    source = f"""#include "calls.h"
        Kernel {kernel.name};
        EXPORTED int64_t run(const void *arguments, const Context *c) {{
            return {kernel.name}(arguments, c);
        }}"""
    try:
        path = toolchain.Build(is_threaded).library(source, kernel.units)
    except toolchain.BuildError as error:
        toolchain.report(f"the kernel {kernel.name}", error)
        return None
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p)
    return prototype(("run", toolchain.load(path)))


class _Scratch(threading.local):
    """Memory of each thread's own. With new memory for each call, the heap fragments."""

    size = address = 0

    def grow(self, size: int) -> None:
        self.memory = torch.empty(size, dtype=torch.uint8, device="cpu")
        self.size, self.address = size, self.memory.data_ptr()


_SCRATCH = _Scratch()


def call(kernel: Kernel, result: Tensor, operands: Sequence[Tensor], *options: int) -> bool:
    """Fill a contiguous matrix. False if the kernel cannot be built, or finds its data invalid."""
    threads = torch.get_num_threads()
    if (function := _function(kernel, threads > 1)) is None:
        return False
    words = [address := result.data_ptr()]
    for x in operands:
        words += x.data_ptr(), *x.shape, *x.stride()
    arguments = struct.pack(f"{len(words) + len(options)}q", *words, *options)
    place = (ctypes.c_int64 * 2)(address, result.size(-1))
    while True:
        context = 0, ctypes.addressof(place), _SCRATCH.address, _SCRATCH.size, threads
        if (status := function(arguments, struct.pack("5q", *context))) <= 0:
            return status != _INVALID
        _SCRATCH.grow(status)
