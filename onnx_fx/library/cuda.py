"""Every call of NVRTC and of CUDA's driver. Both come with torch's CUDA build.

The tests run the kernels without a GPU, with an emulator in place of `Device`.
"""

import math
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onnx_fx._torch.streams import raw_stream
from onnx_fx.fallbacks import Refused
from onnx_fx.library import toolchain
from onnx_fx.library.cache import cached

WARP = 32

# Takes the number of blocks, and the words of the call, where a tensor stands for its address.
Function = Callable[[int, Sequence[Tensor | int]], None]

# A wait spins for this long. It then sleeps, so that a long kernel leaves the core to others.
_SPIN_SECONDS, _SLEEP_SECONDS = 0.02, 0.001
# NVRTC builds 3,500 lines in 2 s, with 350 bytes of a thread's registers spilled to memory. A
# kernel of 13,600 lines took it 54 s, and spilled 4,900.
MAX_LINES, MAX_SPILLED_BYTES = 6000, 1024


class Gpu(NamedTuple):
    """The limits of a GPU."""

    architecture: int  # such as 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one block may ask for
    has_watchdog: bool = False  # which ends a long kernel, and the context with it
    threads: int = 512  # the most that a block is given


class Source(NamedTuple):
    """A kernel named `run`, whose one parameter is an array of 64-bit words."""

    text: str
    threads: int
    shared_bytes: int = 0
    fixed_bytes: int = 0  # of a block's arena, before anything whose size varies


def _checked(returned: tuple[Any, ...]) -> Any:
    """The bindings return a status, and then the results."""
    status, *results = returned
    if status:
        raise RuntimeError(f"CUDA returned {status.name}")
    return results[0] if results else None


def _bindings() -> Any:
    try:
        from cuda.bindings import driver, nvrtc
    except ImportError as error:
        raise Refused("the package cuda-bindings is missing") from error
    return driver, nvrtc


def build(text: str, architecture: int) -> bytes:
    """The machine code of a source. This needs no GPU."""
    nvrtc = _bindings()[1]
    # `a * b + c` rounds twice, as in eager mode, unless the source asks for a fused multiply-add.
    options = [b"--gpu-architecture=sm_%d" % architecture, b"--fmad=false", b"--std=c++17"]

    def write(path: Path) -> None:
        program = _checked(nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], []))
        try:
            if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
                log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
                _checked(nvrtc.nvrtcGetProgramLog(program, log))
                raise toolchain.BuildError(f"NVRTC failed: {log.decode(errors='replace')[:2000]}")
            image = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
            _checked(nvrtc.nvrtcGetCUBIN(program, image))
            path.write_bytes(image)
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    return cached((text, options, nvrtc.nvrtcVersion()[1:]), ".cubin", write).read_bytes()


def check_size(source: Source) -> None:
    if source.text.count("\n") > MAX_LINES:
        raise Refused(f"its kernel has more than {MAX_LINES} lines, which NVRTC is slow to build")


class Device:
    """One GPU. All work goes on the stream that is current for it in torch."""

    def __init__(self, device: torch.device) -> None:
        if torch.version.hip:
            raise Refused("kernels are not built for ROCm")
        self._device, self._driver = device, (driver := _bindings()[0])
        _checked(driver.cuInit(0))
        handle = _checked(driver.cuDeviceGet(device.index))
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(handle))

        def attribute(name: str) -> int:
            key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return _checked(driver.cuDeviceGetAttribute(key, handle))

        self.gpu = Gpu(
            10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
            attribute("MULTIPROCESSOR_COUNT"),
            attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            bool(attribute("KERNEL_EXEC_TIMEOUT")),
        )

    @contextmanager
    def _current(self) -> Iterator[Any]:
        """torch's own context, which a thread may not have used yet, or not last."""
        _checked(self._driver.cuCtxPushCurrent(self._context))
        try:
            yield self._driver
        finally:
            _checked(self._driver.cuCtxPopCurrent())

    def load(self, source: Source) -> Function:
        """Raises `Refused` if the kernel would take long to build, or would run from memory."""
        check_size(source)
        image = build(source.text, self.gpu.architecture)
        with self._current() as driver:
            module = _checked(driver.cuModuleLoadData(image))
            function = _checked(driver.cuModuleGetFunction(module, b"run"))
            spills = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES
            if _checked(driver.cuFuncGetAttribute(spills, function)) > MAX_SPILLED_BYTES:
                _checked(driver.cuModuleUnload(module))
                raise Refused("its kernel needs far more registers than a thread has")
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(function, limit, source.shared_bytes))

        context, index, sizes = self._context, self._device.index, (1, 1, source.threads, 1, 1)
        push, pop, start = driver.cuCtxPushCurrent, driver.cuCtxPopCurrent, driver.cuLaunchKernel

        def launch(blocks: int, words: Sequence[Tensor | int]) -> None:
            # The driver takes an array of the parameters' addresses. It goes before the words.
            call = array("q", [0, *[x if type(x) is int else x.data_ptr() for x in words]])  # type: ignore[union-attr]
            address, stream = call.buffer_info()[0], raw_stream(index)
            call[0] = address + call.itemsize
            push(context)
            try:
                _checked(start(function, blocks, *sizes, source.shared_bytes, stream, address, 0))
            finally:
                pop()

        return launch

    def new_stream(self) -> torch.cuda.Stream:
        """A stream that nobody else has. Those of torch come from a small pool."""
        with self._current() as driver:
            stream = _checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        return torch.cuda.ExternalStream(int(stream), self._device)

    def mailbox(self, words: int) -> Tensor:
        """Zeros in the host's memory, which the GPU reaches at the same address."""
        return torch.zeros(words, dtype=torch.int64, device="cpu", pin_memory=True)

    def is_capturing(self) -> bool:
        with torch.cuda.device(self._device):
            return torch.cuda.is_current_stream_capturing()

    def wait(self, seconds: float = math.inf) -> bool:
        """Whether the work so far ends in time. Unlike `synchronize`, it lets signals through."""
        event, start = torch.cuda.current_stream(self._device).record_event(), time.perf_counter()
        while not event.query():
            if (waited := time.perf_counter() - start) > seconds:
                return False
            if waited > _SPIN_SECONDS:
                time.sleep(_SLEEP_SECONDS)
        return True


@cache
def device_at(device: torch.device) -> Device:
    return Device(device)
