"""Build C into shared libraries. What the cache holds needs no compiler."""

import ctypes
import functools
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import torch

from onnx_fx import fallbacks
from onnx_fx.library import cache

FOLDER = Path(__file__).parent
# Integers wrap. `a * b + c` rounds twice in generated code, and may round once in the kernels.
COMMON_FLAGS = ("-O2", "-fPIC", "-fvisibility=hidden", "-fwrapv", "-fno-strict-aliasing")
COMMON_FLAGS += ("-fno-math-errno", "-fno-trapping-math")  # type: ignore[assignment]
GENERATED_FLAGS, KERNEL_FLAGS = ("-ffp-contract=off",), ("-ffp-contract=fast",)
# On Arm, GCC would load so early that a tile's sums no longer fit the registers. Clang ignores it.
_NEON_FLAGS = "-fno-schedule-insns", "-Wno-ignored-optimization-argument"
# The tests add the sanitisers here.
FLAGS: list[str] = []


class BuildError(Exception):
    """There is no compiler, or it rejected the source."""


class NoCompiler(BuildError):
    pass


class Dot(IntEnum):
    """What a 32-bit word holds in an integer product, as `dots.h` has it."""

    SHORTS = 1
    MIXED_BYTES = 2
    SIGNED_BYTES = 3


class Processor(NamedTuple):
    flags: tuple[str, ...]  # those that let the compiler use its instructions
    vector_bytes: int
    registers: int
    features: tuple[str, ...] = ()  # which tell two native processors apart
    dot: Dot = Dot.SHORTS  # the fastest form


@functools.cache
def this_processor() -> Processor:
    """ATEN_CPU_CAPABILITY=avx2 holds one with AVX-512 to AVX2, as it does torch."""
    found = torch.cpu.get_capabilities()
    features = tuple(sorted(name for name, x in found.items() if x is True))
    if {"avx512_vl", "avx512_bw", "avx512_dq"} <= {*features}:
        if torch.backends.cpu.get_cpu_capability() == "AVX2":
            return Processor(("-march=x86-64-v3",), 32, 16)
        dot = Dot.MIXED_BYTES if "avx512_vnni" in features else Dot.SHORTS
        return Processor(("-march=native",), 64, 32, features, dot)
    if "sse2" in features:
        width = 32 if {"avx2", "fma3"} <= {*features} else 16
        dot = Dot.MIXED_BYTES if "avx_vnni" in features else Dot.SHORTS
        return Processor(("-march=native",), width, 16, features, dot)
    if "neon" in features:
        # Compilers differ in what `native` means on Arm, and some of Apple's reject it.
        if "dot" in features:
            flags = "-march=armv8.2-a+dotprod", *_NEON_FLAGS
            return Processor(flags, 16, 32, features, Dot.SIGNED_BYTES)
        return Processor(_NEON_FLAGS, 16, 32, features)
    return Processor((), 16, 16, (found["architecture"],))


class Target(NamedTuple):
    processor: Processor
    compiler: str


# It is set while a library is built for another processor than this one.
_TARGET: ContextVar[Target | None] = ContextVar("target", default=None)


@contextmanager
def targeting(other: Target) -> Iterator[None]:
    token = _TARGET.set(other)
    try:
        yield
    finally:
        _TARGET.reset(token)


def target() -> Target:
    """What programs are now made for."""
    return _TARGET.get() or Target(this_processor(), os.environ.get("CC", "cc"))


def host() -> Target:
    """What code that runs in this process is made for. CC may meanwhile name a cross-compiler."""
    if target().processor == this_processor():
        return target()
    return Target(this_processor(), os.environ.get("CC_FOR_BUILD", "cc"))


def processor(name: str) -> Processor:
    """`native`, or a baseline that $CC takes for `-march`, such as `armv8.2-a+dotprod`."""
    if name == "native":
        return this_processor()
    flag = f"-march={name}"
    try:
        defined = _run([flag, "-DKERNEL", "-dM", "-E", str(FOLDER / "vectors.h")])
    except NoCompiler:
        raise
    except BuildError as error:
        advice = "for another architecture, name a cross-compiler in CC"
        raise BuildError(f"cannot build for the processor {name!r} ({advice}): {error}") from error
    macros = dict(re.findall(r"#define (LANES|REGISTERS|NEON|FASTEST_DOT) (\w+)", defined))
    sizes = 4 * int(macros["LANES"]), int(macros["REGISTERS"])
    flags = (flag, *_NEON_FLAGS) if "NEON" in macros else (flag,)
    return Processor(flags, *sizes, dot=Dot[macros["FASTEST_DOT"]])


def _run(arguments: Sequence[str], source: str = "", compiler: str = "") -> str:
    command = [*shlex.split(compiler or target().compiler), *arguments]
    try:
        done = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
    except (FileNotFoundError, PermissionError) as error:
        raise NoCompiler(f"cannot run the C compiler {command[0]!r}; name one in CC") from error
    if done.returncode:
        raise BuildError(f"the C compiler failed: {done.stderr[:2000]}")
    return done.stdout


@functools.cache
def has_openmp(compiler: str) -> bool:
    """On Linux it links to the OpenMP library that torch has loaded, and so shares its threads."""
    source = "int omp_get_thread_num(void); int main(void) { return omp_get_thread_num(); }"
    with tempfile.TemporaryDirectory() as folder:
        try:
            _run(["-fopenmp", "-x", "c", "-", "-o", f"{folder}/probe"], source, compiler)
        except NoCompiler:
            raise
        except BuildError:
            fallbacks.LOG.info("the C compiler has no OpenMP, so kernels run on one thread")
            return False
    return True


def settings(other: Target | None = None) -> tuple[object, ...]:
    """All that a build depends on but its source. For this processor, any compiler will do."""
    flags = *COMMON_FLAGS, *GENERATED_FLAGS, *KERNEL_FLAGS, *FLAGS
    return other or this_processor(), flags, cache.digest_of(FOLDER, "*.[ch]")


class Build:
    """One library. Its kernels compile side by side, and each only once for all libraries."""

    def __init__(self, is_threaded: bool, other: Target | None = None) -> None:
        self._is_threaded, self._settings = is_threaded, settings(other)
        self._processor, self._compiler = other or host()
        self._objects: dict[str, Future[Path]] = {}
        self._workers = ThreadPoolExecutor(os.cpu_count())

    def _flags(self) -> list[str]:
        is_threaded = self._is_threaded and has_openmp(self._compiler)
        return [*COMMON_FLAGS, *self._processor.flags, *FLAGS, *["-fopenmp"] * is_threaded]

    def _compile(self, source: str, flags: Sequence[str], path: Path) -> None:
        arguments = *self._flags(), *flags, "-pipe", "-I", str(FOLDER), "-c", "-x", "c", "-"
        _run([*arguments, "-o", str(path)], source, self._compiler)

    def start(self, units: Iterable[str], flags: Sequence[str] = KERNEL_FLAGS) -> None:
        """Begin to compile kernels that the library will need."""
        for unit in units:
            if unit not in self._objects:
                write = functools.partial(self._compile, unit, flags)
                content = unit, self._is_threaded, self._settings
                self._objects[unit] = self._workers.submit(cache.cached, content, ".o", write)

    def objects(self, units: Sequence[str]) -> list[Path]:
        self.start(units)
        return [self._objects[unit].result() for unit in dict.fromkeys(units)]

    def link(self, objects: Sequence[Path], path: Path) -> None:
        arguments = *self._flags(), "-shared", *map(str, objects), "-o", str(path), "-lm"
        _run(arguments, "", self._compiler)

    def library(self, source: str, units: Sequence[str] = ()) -> Path:
        """The file of generated C, linked with kernels."""

        def write(path: Path) -> None:
            self.start(units)
            self._compile(source, GENERATED_FLAGS, own := path.with_suffix(".o"))
            self.link([own, *self.objects(units)], path)

        try:
            return cache.cached((source, units, self._is_threaded, self._settings), ".so", write)
        except OSError as error:
            if fallbacks.is_interruption(error):
                raise
            raise BuildError(f"cannot keep a kernel: {error}") from error
        finally:
            self._workers.shutdown(wait=False)


def load(path: Path) -> ctypes.CDLL:
    return ctypes.CDLL(str(path))


@functools.cache
def _report_once(missing: str) -> None:
    fallbacks.failed("building C", NoCompiler(missing))


def report(what: str, error: BuildError) -> None:
    """Warn that something was not built. A missing compiler gets one warning in all."""
    if isinstance(error, NoCompiler):
        _report_once(str(error))
    else:
        fallbacks.failed(what, error)
