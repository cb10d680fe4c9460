"""Stand-ins for a GPU, which run the CUDA routes on tensors of the CPU."""

import contextlib
import io
import os
import struct
import subprocess
from pathlib import Path
from unittest import mock

import torch

from onnx_fx.compiler import entry, first_steps, kernel_cache, regions, sites, step_graphs
from onnx_fx.engine.targets import cuda, cuda_graphs
from onnx_fx.library import cache
from onnx_fx.library import cuda as driver
from onnx_fx.library.cuda import Gpu
from onnx_fx.ops.quantisation import blockwise_gpu

H100, T4 = Gpu(90, 132, 227 * 1024), Gpu(75, 40, 64 * 1024)
# Few threads run faster here. With little room, buffers and weights go to every kind of memory.
SMALL = Gpu(90, 2, 8 * 1024, threads=64)

_HEADER = Path(__file__).with_name("emulator.h").read_text()
_MAILBOX, _ARENA = 2, 3


class Sanitised(BaseException):
    """A sanitiser's report. No route may take it for a failure to recover from."""


def _bytes_of(tensor):
    """A view of the memory of a dense tensor."""
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()


def _program(text, sanitiser):
    flags = ["-O1", "-g1", "-w", "-ffp-contract=off", "-fno-strict-aliasing"]
    flags += [f"-fsanitize={sanitiser}"] if sanitiser else []
    source = _HEADER.replace("/* source */", text)

    def write(path):
        command = ["cc", *flags, "-x", "c", "-", "-o", path, "-lm", "-pthread"]
        subprocess.run(command, input=source, text=True, check=True)

    return cache.cached((source, flags), ".emulated", write)


class Device:
    """In place of `driver.Device`. Each launch is a process, with a thread for each of CUDA's."""

    def __init__(self, gpu, sanitiser):
        self.gpu, self._sanitiser = gpu, sanitiser
        self.sources, self.blocks, self.waits = [], [], 0
        self.edit = lambda text: text

    def load(self, source):
        assert source.shared_bytes <= self.gpu.shared_bytes and source.threads <= self.gpu.threads
        driver.check_size(source)
        self.sources.append(source)
        program = self.build(source)
        return lambda blocks, words: self.launch(program, source, blocks, words)

    def build(self, source):
        return _program(self.edit(source.text), self._sanitiser)

    def launch(self, program, source, blocks, words):
        self.blocks.append(blocks)
        arena = _ARENA if "ARENA" in source.text else -1
        given = [struct.pack("3q", blocks, source.shared_bytes, arena)]
        for i, word in enumerate(words):
            is_tensor = isinstance(word, torch.Tensor)
            given.append(struct.pack("2q", *((0, word.nbytes) if is_tensor else (word, -1))))
            given += [_bytes_of(word).tobytes()] if is_tensor and i != arena else []
        options = {
            "TSAN_OPTIONS": "halt_on_error=1:atexit_sleep_ms=0",
            "ASAN_OPTIONS": "detect_leaks=0",
        }
        done = subprocess.run(
            [program],
            input=b"".join(given),
            capture_output=True,
            env=os.environ | options,
            timeout=300,
        )
        if done.returncode:
            raise Sanitised(done.stderr.decode()[:3000] or done.returncode)
        output, addresses = io.BytesIO(done.stdout), {}
        for i, word in enumerate(words):
            if isinstance(word, torch.Tensor):
                [addresses[i]] = struct.unpack("q", output.read(8))
                output.readinto(_bytes_of(word))
        if arena > 0 and isinstance(mailbox := words[_MAILBOX], torch.Tensor):
            offsets = mailbox - addresses[_ARENA]
            is_address = (offsets >= 0) & (offsets <= words[_ARENA].nbytes)
            mailbox[is_address] = offsets[is_address] + words[_ARENA].data_ptr()

    def mailbox(self, words):
        return torch.zeros(words, dtype=torch.int64)

    def is_capturing(self):
        return False

    def wait(self, seconds=None):
        self.waits += 1
        return True


class Recorder:
    """In place of `cuda_graphs.Recorder`. A replay sees only the tensors that the capture saw."""

    captures = replays = 0

    def __init__(self, device):
        pass

    def take_turn(self):
        pass

    def capture(self, run):
        Recorder.captures += 1
        results = [None if x is None else torch.full_like(x, 77) for x in run()]

        def replay():
            Recorder.replays += 1
            for place, result in zip(results, run(), strict=True):
                if place is not None:
                    place.copy_(result)

        return replay, results


@contextlib.contextmanager
def emulating(gpu=SMALL, sanitiser="thread"):
    """A context in which the CPU takes the routes of a GPU. It yields the `Device`."""
    device = Device(gpu, sanitiser)
    with (
        mock.patch.dict(kernel_cache.TARGETS, cpu=cuda),
        mock.patch.object(entry._Current, "trains", return_value=True),  # a GPU's way in
        mock.patch.object(driver, "device_at", lambda _: device),
        mock.patch.object(cuda_graphs, "Recorder", Recorder),
        mock.patch.multiple(Recorder, captures=0, replays=0),
        mock.patch.object(step_graphs, "DEVICE_TYPES", {"cpu"}),
        mock.patch.dict(blockwise_gpu.PRODUCTS, clear=True),
        mock.patch.dict(sites.SITES, clear=True),
        mock.patch.dict(sites._NAMES, clear=True),
    ):
        torch.compiler.reset()
        yield device
        torch.compiler.reset()


@contextlib.contextmanager
def only_choosing(gpu):
    """Like `emulating`, but for any size: kernels do nothing, and nobody looks at their results."""
    with (
        emulating(gpu) as device,
        mock.patch.object(first_steps.Probation, "around", lambda _, launch, *rest: launch),
        mock.patch.object(regions, "_has_nan", return_value=False),
    ):
        device.build, device.launch = mock.Mock(), lambda *call: device.blocks.append(call[2])
        yield device
