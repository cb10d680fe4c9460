"""Build C source into shared libraries, and keep what is built on disk by its content."""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

# Integers wrap, and `a * b + c` rounds twice unless the source asks for a fused multiply-add.
_FLAGS = ("-shared", "-fPIC", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off")
_FLAGS_FOR_SPEED = ("-O2", "-fno-math-errno", "-fno-trapping-math")


class BuildError(Exception):
    """There is no compiler, or it rejected the source."""


class NoCompiler(BuildError):
    pass


def _run(arguments: Sequence[str], source: str) -> str:
    command = [*shlex.split(os.environ.get("CC", "cc")), *arguments]
    try:
        done = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
    except OSError as error:
        raise NoCompiler(f"cannot run the C compiler {command[0]!r}; name one in CC") from error
    if done.returncode:
        raise BuildError(f"the C compiler failed: {done.stderr[:2000]}")
    return done.stdout


def _instruction_set() -> str:
    """This CPU's, unless ATEN_CPU_CAPABILITY holds torch to AVX2."""
    is_held = torch.backends.cpu.get_cpu_capability() == "AVX2"
    has_more = torch.cpu.get_capabilities().get("avx512_f")
    return "-march=x86-64-v3" if is_held and has_more else "-march=native"


@functools.cache
def macros() -> dict[str, str]:
    """What the compiler predefines, which tells its version and the instructions that it uses."""
    lines = _run([_instruction_set(), "-dM", "-E", "-x", "c", "-"], "").splitlines()
    return dict(sorted(line.removeprefix("#define ").partition(" ")[::2] for line in lines))


def _cache_folder() -> Path:
    """Beside inductor's cache where that was moved, so that one setting moves or clears both."""
    root = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
    return Path(root or Path.home() / ".cache") / "onnx_fx"


def cached(content: object, suffix: str, write: Callable[[Path], object]) -> Path:
    """Return the file for this content, which `write` makes if no process has done so yet."""
    path = _cache_folder() / (hashlib.sha256(repr(content).encode()).hexdigest()[:32] + suffix)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            write(draft := Path(folder) / path.name)
            draft.replace(path)
    return path


def build(source: str, flags: Sequence[str] = ()) -> ctypes.CDLL:
    """Compile C for this CPU and load it. Calls of its functions release the GIL."""
    options = [*_FLAGS, *_FLAGS_FOR_SPEED, _instruction_set(), *flags]

    def write(path: Path) -> None:
        _run([*options, "-x", "c", "-", "-o", str(path), "-lm"], source)

    try:
        return ctypes.CDLL(str(cached((source, options, macros()), ".so", write)))
    except OSError as error:
        raise BuildError(f"cannot keep or load a kernel in {_cache_folder()}: {error}") from error
