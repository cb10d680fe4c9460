"""Kernels as C, built for this CPU."""

import ctypes
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from onnx_fx.engine.language import indices
from onnx_fx.engine.language.graph import Program
from onnx_fx.engine.language.statements import Kernel
from onnx_fx.engine.passes.fusion import fuse
from onnx_fx.engine.passes.invariants import hoist_invariants
from onnx_fx.engine.passes.memory import assign_memory
from onnx_fx.engine.passes.packing import pack_operands
from onnx_fx.engine.passes.rows import find_rows, keep_share
from onnx_fx.engine.passes.vectorising import Machine
from onnx_fx.engine.printing.c_source import c_source
from onnx_fx.engine.printing.control_code import ALIGNMENT, FINISHED, FULL
from onnx_fx.engine.targets import interface
from onnx_fx.engine.targets.interface import Launch, Stopped
from onnx_fx.fallbacks import Refused
from onnx_fx.library import toolchain

# From about this many multiplications in a step on, oneDNN's convolutions are as fast as ours.
MAX_STEP_WORK = 2**28
# Fresh memory costs a fault for each page, so an arena up to this size is kept for the next call.
MAX_KEPT_BYTES = 2**26
FIRST_GROWING_BYTES = 2**20
# Less work than this takes about as long as waking the other threads does.
MIN_SHARED_WORK = 2**19

# The tests add the sanitisers here.
FLAGS: list[str] = []

_PYTHON = [
    ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value
    for name in ("PyEval_SaveThread", "PyEval_RestoreThread", "PyErr_CheckSignals")
]
# The kernel lets go of the interpreter itself, and leaves the exception of a signal's handler set.
_ENTRY = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)


class _Arena(NamedTuple):
    memory: Tensor
    address: int
    size: int


_IDLE_ARENAS: list[_Arena] = []


def _arena(size: int) -> _Arena:
    try:
        if (idle := _IDLE_ARENAS.pop()).size >= size:
            return idle
    except IndexError:
        pass
    try:
        memory = torch.empty(size, dtype=torch.uint8, device="cpu")
    except RuntimeError as error:
        raise Stopped(interface.TOO_LARGE) from error
    return _Arena(memory, memory.data_ptr(), size)


def _words(address: int, count: int) -> Sequence[int]:
    return (ctypes.c_int64 * count).from_address(address)[:]


class _Executable:
    def __init__(
        self, kernel: Kernel, dtypes: list[torch.dtype], machine: Machine, shares: int
    ) -> None:
        source = c_source(kernel, machine, shares)
        flags = [*["-fopenmp"] * (machine.threads > 1 or shares > 1), *FLAGS]
        self._library = toolchain.build(source.text, flags)
        self._run = _ENTRY(("run", self._library))
        self._kernel, self._dtypes, self._threads = kernel, dtypes, machine.threads
        grows = any(x.count is None and x.argument is None for x in kernel.buffers)
        self._first_bytes = source.fixed_bytes + ALIGNMENT + FIRST_GROWING_BYTES * grows
        kernel.body.clear()

    def _reported(self, arena: _Arena, position: int) -> Tensor:
        shape, word = self._kernel.results[position]
        address, *sizes = _words(arena.address + 8 * (1 + (word or 0)), 1 + len(shape))
        result = torch.empty(sizes, dtype=self._dtypes[position], device="cpu")
        ctypes.memmove(result.data_ptr(), address, result.nbytes)
        return result

    def bind(self, numbers: Sequence[int]) -> Launch:
        shapes = interface.result_shapes(self._kernel, numbers)
        sized = [(shape, dtype) for shape, dtype in zip(shapes, self._dtypes) if shape is not None]
        reported = [position for position, shape in enumerate(shapes) if shape is None]
        tensors = sum(buffer.argument is not None for buffer in self._kernel.buffers)
        pack = struct.Struct(f"{len(_PYTHON) + 3 + tensors + len(numbers)}q").pack
        run, threads, size = self._run, self._threads, self._first_bytes
        empty, address_of, cpu = torch.empty, Tensor.data_ptr, torch.device("cpu")

        def launch(inputs: Sequence[Tensor]) -> list[Tensor]:
            nonlocal size
            try:
                results = [empty(shape, dtype=dtype, device=cpu) for shape, dtype in sized]
            except RuntimeError as error:
                raise Stopped(interface.TOO_LARGE) from error
            words = (threads, *map(address_of, inputs), *map(address_of, results), *numbers)
            if 0 in words and any(x.numel() and not x.data_ptr() for x in inputs):
                raise Stopped(interface.NO_MEMORY)
            arena = _arena(size)
            # A kernel has no effects, so one that runs out of memory starts again with more.
            while (status := run(pack(*_PYTHON, arena.address, arena.size, *words))) == FULL:
                arena = _arena(2 * arena.size + _words(arena.address, 1)[0])
                size = max(size, min(arena.size, MAX_KEPT_BYTES))
            for position in reported if status == FINISHED else ():
                results.insert(position, self._reported(arena, position))
            if arena.size <= MAX_KEPT_BYTES:
                _IDLE_ARENAS.append(arena)
            if status != FINISHED:
                raise Stopped(interface.reason_for(status, self._kernel))
            return results

        return launch


def _machine() -> Machine:
    try:
        macros = toolchain.macros()
    except toolchain.NoCompiler as error:
        raise Refused(str(error)) from error
    width = 64 if "__AVX512VL__" in macros else 32 if "__AVX2__" in macros else 16
    return Machine(
        width, 32 if width == 64 or "__aarch64__" in macros else 16, torch.get_num_threads()
    )


def _share_rows(program: Program, threads: int) -> int:
    """Give each thread the whole program for some of the rows, if that pays. Returns how many."""
    rows = find_rows(program) if threads > 1 else None
    if rows is None or not isinstance(rows.size, int) or rows.split_work < MIN_SHARED_WORK:
        return 1
    shares = max(n for n in range(1, threads + 1) if rows.size % n == 0)
    # With fewer, the threads do better inside each of the large nests.
    if 2 * shares <= threads or shares == 1:
        return 1
    program.numbers.append(share := indices.counter(shares))
    keep_share(program, rows, share * (rows.size // shares), rows.size // shares)
    return shares


def compile(program: Program, dtypes: list[torch.dtype], device: torch.device) -> _Executable:
    machine = _machine()
    interface.optimise(program)
    if interface.heaviest_step(program.block) > MAX_STEP_WORK:
        raise Refused("its work is so heavy that the libraries' products serve it as well")
    shares = _share_rows(program, machine.threads)
    machine = machine._replace(threads=1) if shares > 1 else machine
    pack_operands(program.block, machine)
    hoist_invariants(program.block)
    fuse(program.block, views_only=True)
    return _Executable(assign_memory(program), dtypes, machine, shares)
