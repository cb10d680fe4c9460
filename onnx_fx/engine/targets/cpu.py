"""Programs as C, built for this CPU."""

import ctypes
import itertools
import struct
from collections.abc import Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onnx_fx._torch.guards import allocator, is_profiling
from onnx_fx.engine.language import graph, indices
from onnx_fx.engine.language import statements as s
from onnx_fx.engine.language.graph import Program, Reason, Value
from onnx_fx.engine.passes import library
from onnx_fx.engine.passes.batching import batch_products
from onnx_fx.engine.passes.freezing import frozen_values
from onnx_fx.engine.passes.fusion import fuse
from onnx_fx.engine.passes.invariants import hoist_invariants
from onnx_fx.engine.passes.liveness import share_memory
from onnx_fx.engine.passes.memory import assign_memory
from onnx_fx.engine.passes.ownership import lay_out_growing
from onnx_fx.engine.passes.packing import pack_operands
from onnx_fx.engine.passes.pruning import prune
from onnx_fx.engine.passes.rows import find_rows, keep_share
from onnx_fx.engine.passes.vectorising import Machine
from onnx_fx.engine.printing.c_source import Source, c_source
from onnx_fx.engine.printing.control_code import ALIGNMENT, FINISHED, FULL
from onnx_fx.engine.targets import interface
from onnx_fx.engine.targets.interface import Launch, Stopped
from onnx_fx.library import cache, toolchain

# Fresh memory costs a fault for each page, so arenas are kept for the next call. Up to this size,
# all programs share them. A larger one stays with its program, and ends with it.
MAX_SHARED_BYTES = 2**26
# For each thread. It covers the scratch memory of most kernels, and the first growth of a buffer.
SPARE_BYTES = 2**22
# Less work than this takes about as long as waking the other threads does.
MIN_SHARED_WORK = 2**19

# While it is a list, new programs time each of their statements, and add themselves to it.
PROFILED: list["Executable"] | None = None

_PYTHON = [
    ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value
    for name in ("PyEval_SaveThread", "PyEval_RestoreThread", "PyErr_CheckSignals")
]
# The kernel lets go of the interpreter itself, and leaves the exception of a signal's handler set.
_ENTRY = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)
_SHAPES = ctypes.PYFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p)


class _Arena(NamedTuple):
    memory: Tensor
    address: int
    size: int


_SHARED_ARENAS: list[_Arena] = []


def _arena(idle: list[_Arena], size: int) -> _Arena:
    try:
        if (arena := idle.pop()).size >= size:
            return arena
    except IndexError:
        pass
    try:
        memory = torch.empty(size, dtype=torch.uint8, device="cpu")
    except RuntimeError as error:
        raise Stopped(interface.TOO_LARGE) from error
    return _Arena(memory, memory.data_ptr(), size)


def _words(address: int, count: int) -> Sequence[int]:
    return (ctypes.c_int64 * count).from_address(address)[:]


class _Result(NamedTuple):
    dtype: torch.dtype
    rank: int
    word: int | None  # where the report has it, if only the run tells its shape


class Built(NamedTuple):
    """All that it takes to call a program whose library is in the cache."""

    file: str
    results: list[_Result]
    reasons: list[Reason]
    tensors: int
    threads: int
    first_bytes: int
    places: list[tuple[str, ...]]


class Executable:
    """It pickles as its `Built`, and raises `FileNotFoundError` if the library has gone since."""

    def __init__(self, built: Built) -> None:
        if (path := cache.find(built.file)) is None:
            raise FileNotFoundError(built.file)
        self._built, self._library = built, toolchain.load(path)
        self._run, self._shapes = _ENTRY(("run", self._library)), _SHAPES(("shapes", self._library))
        self._size, self._idle = built.first_bytes, list[_Arena]()

    def __reduce__(self) -> tuple[Any, ...]:
        return Executable, (self._built,)

    def take_profile(self) -> dict[tuple[str, ...], float]:
        """The seconds that each group of ONNX nodes has taken since this was last asked."""
        spent = (ctypes.c_double * len(self._built.places)).in_dll(self._library, "spent")
        found, spent[:] = dict(zip(self._built.places, spent)), [0] * len(spent)
        return found

    def _reported(self, arena: _Arena, position: int) -> Tensor:
        dtype, rank, word = self._built.results[position]
        address, *sizes = _words(arena.address + 8 * (1 + (word or 0)), 1 + rank)
        result = torch.empty(sizes, dtype=dtype, device="cpu")
        ctypes.memmove(result.data_ptr(), address, result.nbytes)
        return result

    def _sized(
        self, numbers: Sequence[int]
    ) -> list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]:
        known = [result for result in self._built.results if result.word is None]
        words = (ctypes.c_int64 * sum(result.rank for result in known))()
        self._shapes(struct.pack(f"{len(numbers)}q", *numbers), words)
        sizes, found = iter(words[:]), []
        for dtype, rank, _ in known:
            shape, strides = tuple(itertools.islice(sizes, rank)), [1] * rank
            for axis in range(rank - 1, 0, -1):
                strides[axis - 1] = strides[axis] * max(shape[axis], 1)
            found.append((shape, tuple(strides), dtype))
        return found

    def bind(self, numbers: Sequence[int]) -> Launch:
        built, run, sized = self._built, self._run, self._sized(numbers)
        reported = [i for i, result in enumerate(built.results) if result.word is not None]
        pack = struct.Struct(f"{len(_PYTHON) + 3 + built.tensors + len(numbers)}q").pack
        empty, address_of, threads = allocator(), Tensor.data_ptr, built.threads
        is_negative = any(size < 0 for shape, _, _ in sized for size in shape)
        zeros = [0]  # among the words of a call whose tensors are all empty or in memory

        def launch(inputs: Sequence[Tensor], is_marked: bool = False) -> list[Tensor]:
            if is_profiling() and not is_marked:
                with torch.profiler.record_function(f"onnx_fx::program_{built.file[:8]}"):
                    return launch(inputs, True)
            if is_negative:
                raise Stopped(interface.NO_SHAPES)
            try:
                results = [*itertools.starmap(empty, sized)]
            except (RuntimeError, OverflowError) as error:
                raise Stopped(interface.TOO_LARGE) from error
            words = (threads, *map(address_of, inputs), *map(address_of, results), *numbers)
            if 0 in words and words.count(0) != zeros[0]:
                if any(not x.data_ptr() and x.numel() for x in inputs):
                    raise Stopped(interface.NO_MEMORY)
                zeros[0] = words.count(0)
            arena = _arena(self._idle or _SHARED_ARENAS, self._size)
            # What a program writes it may write again, so one that lacks memory starts afresh.
            while (status := run(pack(*_PYTHON, arena.address, arena.size, *words))) == FULL:
                arena = _arena([], 2 * arena.size + _words(arena.address, 1)[0])
                self._size = max(self._size, min(arena.size, MAX_SHARED_BYTES))
            for position in reported if status == FINISHED else ():
                results.insert(position, self._reported(arena, position))
            if status == FINISHED or arena.size <= MAX_SHARED_BYTES:
                (_SHARED_ARENAS if arena.size <= MAX_SHARED_BYTES else self._idle).append(arena)
            if status != FINISHED:
                raise Stopped(interface.reason_for(status, built.reasons))
            return results

        return launch


def _share_rows(program: Program, threads: int) -> int:
    """Give each thread all steps of the loops for some rows, if that pays. Returns how many."""
    kinds = {type(node) for node in graph.nodes_in(program.block)}
    rows = find_rows(program) if threads > 1 and graph.Loop in kinds else None
    if rows is None or not isinstance(rows.size, int) or rows.split_work < MIN_SHARED_WORK:
        return 1
    shares = max(n for n in range(1, threads + 1) if rows.size % n == 0)
    # With fewer, the threads do better inside each of the large nests and kernels.
    if 2 * shares <= threads or shares == 1 or graph.Library in kinds:
        return 1
    program.numbers.append(share := indices.counter(shares))
    keep_share(program, rows, share * (rows.size // shares), rows.size // shares)
    return shares


def optimise(
    program: Program, machine: Machine, build: toolchain.Build | None, frozen: Set[Value]
) -> int:
    """Returns how many threads share the rows. Meanwhile `build` compiles the kernels it calls.

    The `frozen` inputs never change, so that work on them alone costs nothing.
    """
    block = program.block

    def choose_products(in_loops: bool) -> None:
        library.choose_products(block, in_loops, machine, frozen_values(block, frozen))
        kernels = {x.kernel for x in graph.nodes_in(block) if isinstance(x, graph.Library)}
        for kernel in sorted(kernels) if build else ():
            build.start(kernel.units)  # type: ignore[union-attr]

    prune(block)
    has_loops = any(isinstance(node, graph.Loop) for node in graph.nodes_in(block))
    hoist = hoist_invariants if has_loops else lambda _: None
    hoist(block)
    fuse(block, views_only=True)
    # Threads may still share the rows of loops, which the library's kernels would prevent.
    if not has_loops or machine.threads == 1:
        choose_products(in_loops=False)
    fuse(block)
    shares = 1
    if has_loops:
        batch_products(block)
        fuse(block)
        lay_out_growing(block)
        if (shares := _share_rows(program, machine.threads)) > 1:
            machine = machine._replace(threads=1)
        choose_products(in_loops=True)
    pack_operands(block, machine, 1, dict.fromkeys(frozen_values(block, frozen), 0))
    fuse(block, views_only=True)
    # No fusion may follow, since it would change how the operands lie.
    library.lay_out_operands(block)
    hoist(block)
    prune(block)
    library.add_epilogues(block)
    return shares


def printed(program: Program, machine: Machine, shares: int = 1) -> tuple[s.Kernel, Source]:
    kernel = assign_memory(program)
    share_memory(kernel)
    return kernel, c_source(kernel, machine, shares, PROFILED is not None)


def generate(
    program: Program, machine: Machine, build: toolchain.Build | None = None
) -> tuple[s.Kernel, Source, Machine]:
    if (shares := optimise(program, machine, build, frozenset())) > 1:
        machine = machine._replace(threads=1)
    return *printed(program, machine, shares), machine


def first_bytes(kernel: s.Kernel, source: Source, threads: int) -> int:
    reserves = [x for x in s.statements_in(kernel.body) if isinstance(x, s.Reserve)]
    typical = sum(graph.typical_count(x.shape) * x.buffer.storage.itemsize for x in reserves)
    spare = SPARE_BYTES * threads if reserves or source.units else 0
    # A program from the cache may meet far smaller sizes than it was built for.
    return source.fixed_bytes + ALIGNMENT + min(max(typical, 0), MAX_SHARED_BYTES // 2) + spare


def compile(program: Program, dtypes: list[torch.dtype], device: torch.device) -> Executable:
    processor, threads = toolchain.this_processor(), torch.get_num_threads()
    build, machine = toolchain.Build(threads > 1), Machine(*processor[1:3], threads)
    return linked(*generate(program, machine, build), dtypes, build)


def linked(
    kernel: s.Kernel,
    source: Source,
    machine: Machine,
    dtypes: list[torch.dtype],
    build: toolchain.Build,
) -> Executable:
    built = Built(
        build.library(source.text, source.units).name,
        [_Result(dtype, len(x.shape), x.word) for x, dtype in zip(kernel.results, dtypes)],
        kernel.reasons,
        sum(buffer.argument is not None for buffer in kernel.buffers),
        machine.threads,
        first_bytes(kernel, source, torch.get_num_threads()),
        source.places,
    )
    executable = Executable(built)
    if PROFILED is not None:
        PROFILED.append(executable)
    return executable
