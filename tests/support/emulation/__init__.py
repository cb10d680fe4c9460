"""Build a model for another processor, and run it in an emulator.

QEMU has Arm and the older x86 processors. Only Bochs has AVX-512, and it emulates a whole computer.
"""

import contextlib
import io
import math
import os
import platform
import shlex
import shutil
import struct
import subprocess
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from onnx import helper

import onnx_fx

HERE = Path(__file__).parent
_BOCHS = """
cpu: model={model}, ips=1000000, reset_on_triple_fault=0
memory: guest=1024, host=1024
ata0-master: type=disk, path=disk, mode=flat
boot: disk
display_library: term
sound: driver=dummy
speaker: enabled=0
log: bochs.log
panic: action=fatal
"""
_LOAD_ADDRESS, _CYLINDER = 0x400000, 16 * 63 * 512


class Failed(Exception):
    """With what the program wrote."""


def _call(*command, **options):
    return subprocess.run(command, check=True, **options)


def _memory_of(executable):
    """Its entry, and its segments as they lie in memory."""
    elf, memory = executable.read_bytes(), bytearray()
    entry, table = struct.unpack_from("2Q", elf, 24)
    for i in range(*struct.unpack_from("H", elf, 56)):
        kind, _, start, address, _, stored, size = struct.unpack_from("2I5Q", elf, table + 56 * i)
        if kind == 1:
            memory = memory.ljust(address - _LOAD_ADDRESS, b"\0")
            memory += elf[start : start + stored].ljust(size, b"\0")
    return entry, memory


def _in_bochs(model, folder, objects, given):
    bare = "-mgeneral-regs-only", "-fno-stack-protector", "-O1", "-c", HERE / "bare_linux.c"
    _call("gcc", *bare, cwd=folder)
    _call("gcc", "-static", "-Wl,-e,boot", *objects, "bare_linux.o", "-lm", cwd=folder)
    flat = "-Wl,--oformat=binary,-Ttext=0x7c00,-e,0x7c00,--build-id=none"
    _call("gcc", "-nostdlib", "-static", flat, HERE / "boot.S", "-o", "boot", cwd=folder)
    (entry, memory), places = _memory_of(folder / "a.out"), []
    for file in given, (folder / "weights.bin").read_bytes():
        places += _LOAD_ADDRESS + len(memory), _LOAD_ADDRESS + len(memory) + len(file)
        memory += file
    boot, sectors = bytearray((folder / "boot").read_bytes()[:512]), 8 * (len(memory) // 4096 + 1)
    struct.pack_into("7q", boot, 0x180, entry, sectors, *places, _LOAD_ADDRESS + 512 * sectors)
    (disk := folder / "disk").write_bytes(boot + memory)
    os.truncate(disk, 1000 * _CYLINDER)
    (folder / "bochsrc").write_text(_BOCHS.format(model=model))
    quiet = {"capture_output": True, "env": os.environ | {"TERM": "dumb"}, "timeout": 1200}
    subprocess.run(["bochs", "-q"], cwd=folder, input=b"continue\n", check=False, **quiet)
    with disk.open("rb") as file:
        if (start := file.read(16)) == boot[:16]:
            raise Failed((folder / "bochs.log").read_text()[-3000:])
        status, size = struct.unpack("2q", start)
        written = file.read(size)
    disk.unlink()
    return status, written


def _as_bytes(calls):
    parts = [struct.pack("q", len(calls))]
    for x in (np.asarray(x) for feeds in calls for x in feeds):
        words = helper.np_dtype_to_tensor_dtype(x.dtype), x.ndim, *x.shape
        parts += struct.pack(f"{len(words)}q", *words), x.tobytes()
    return b"".join(parts)


def _arrays_in(written):
    file = io.BytesIO(written)
    while start := file.read(16):
        kind, rank = struct.unpack("2q", start)
        dtype = helper.tensor_dtype_to_np_dtype(kind)
        shape = struct.unpack(f"{rank}q", file.read(8 * rank))
        yield np.frombuffer(file.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)


class Machine(NamedTuple):
    cpu: str  # as `onnx_fx.build` takes it
    compiler: str
    emulator: str
    model: str  # the emulator's name for the processor

    @contextlib.contextmanager
    def compiling(self):
        """Sets CC, or skips the test where a tool is missing."""
        for program in shlex.split(self.compiler)[0], self.emulator:
            if not shutil.which(program) or platform.machine() != "x86_64":
                pytest.skip(f"it needs {program} on x86")
        with mock.patch.dict(os.environ, CC=self.compiler):
            yield

    def build(self, module, parent, inputs):
        with self.compiling(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "this machine cannot run")
            onnx_fx.build(module, parent / "model", cpu=self.cpu, inputs=inputs)
        return parent / "model"

    def run(self, folder, calls):
        """The results of the built library for each list of tensors."""
        compiler, given = shlex.split(self.compiler), _as_bytes(calls)
        _call(*compiler, "-I.", "-c", HERE / "driver.c", cwd=folder)
        if self.emulator == "bochs":
            _call("make", "-s", f"CC={self.compiler}", "OPENMP=", cwd=folder)
            objects = ["driver.o", *folder.glob("src/*.o")]
            status, written = _in_bochs(self.model, folder, objects, given)
        else:
            _call(*compiler, "driver.o", folder / "libmodel.so", cwd=folder)
            command = self.emulator, "-L", "/usr/aarch64-linux-gnu", "-cpu", self.model, "a.out"
            done = subprocess.run(command, cwd=folder, input=given, capture_output=True)
            status, written = done.returncode, done.stderr if done.returncode else done.stdout
        if status:
            raise Failed(f"status {status}: {written[-1000:].decode(errors='replace')}")
        arrays = list(_arrays_in(written))
        count = len(arrays) // len(calls)
        return [arrays[i : i + count] for i in range(0, len(arrays), count)]


_ARM_GCC, _ARM_CLANG = "aarch64-linux-gnu-gcc", "clang --target=aarch64-linux-gnu"
# Bochs 2.7 faults on a valid `vscatterqps`, which Clang makes of some scalar loops.
_NO_SCATTERS = "clang -fno-vectorize"
MACHINES = {
    "arm": Machine("armv8.2-a+dotprod", _ARM_GCC, "qemu-aarch64", "neoverse-n1"),
    "arm by clang": Machine("armv8.2-a+dotprod", _ARM_CLANG, "qemu-aarch64", "neoverse-n1"),
    "first arm": Machine("armv8-a", _ARM_GCC, "qemu-aarch64", "cortex-a53"),
    "first x86": Machine("x86-64", "gcc", "qemu-x86_64", "qemu64"),
    "avx2 by clang": Machine("x86-64-v3", "clang", "qemu-x86_64", "max"),
    "avx512": Machine("skylake-avx512", "gcc", "bochs", "corei7_skylake_x"),
    "vnni": Machine("icelake-client", "gcc", "bochs", "tigerlake"),
    "vnni by clang": Machine("icelake-client", _NO_SCATTERS, "bochs", "tigerlake"),
}
