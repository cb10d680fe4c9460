"""Launch a kernel: find its memory, wait where its outcome is open, and fetch what it reports."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from onnx_fx.engine.language import indices
from onnx_fx.engine.language.scalars import Expr, Size
from onnx_fx.engine.language.statements import Kernel
from onnx_fx.engine.passes.barriers import depends_on_data, may_stop
from onnx_fx.engine.printing.control_code import ALIGNMENT, FULL, INTERRUPTED, aligned
from onnx_fx.engine.printing.cuda_source import cuda_source
from onnx_fx.engine.targets import interface
from onnx_fx.engine.targets.interface import Launch, Stopped
from onnx_fx.fallbacks import Refused
from onnx_fx.library import cuda

# A kernel's parameters may take 4 KB, and four words are taken.
MAX_ARGUMENTS = 508
# Any further shares are run by the same blocks, in the same arenas.
BLOCKS_FOR_A_MULTIPROCESSOR = 4
FIRST_GROWING_BYTES = 2**18
# Windows resets a GPU that drives a display after two seconds in one kernel.
WATCHDOG_SECONDS = 1.0


class Executable:
    def __init__(
        self,
        kernel: Kernel,
        dtypes: list[torch.dtype],
        device: torch.device,
        share: Expr | None,
        shares: Size,
    ) -> None:
        if (
            len(kernel.numbers) + sum(x.argument is not None for x in kernel.buffers)
            > MAX_ARGUMENTS
        ):
            raise Refused(f"it has more than {MAX_ARGUMENTS} inputs and results")
        self.kernel, self.dtypes, self.shares = kernel, dtypes, shares
        self.place, self.device = device, cuda.device_at(device)
        self.may_stop, self.depends_on_data = may_stop(kernel), depends_on_data(kernel)
        source = cuda_source(kernel, self.device.gpu, share)
        self.function = self.device.load(source)
        grows = any(x.count is None and x.argument is None for x in kernel.buffers)
        self.first_bytes = source.fixed_bytes + ALIGNMENT + FIRST_GROWING_BYTES * grows
        kernel.body.clear()

    def bind(self, numbers: Sequence[int]) -> Launch:
        return _Bound(self, numbers)


class _Bound:
    """torch's allocator orders memory by the stream, so an arena is dropped once it is launched."""

    def __init__(self, built: Executable, numbers: Sequence[int]) -> None:
        self._built, self._numbers = built, numbers
        self._shapes = interface.result_shapes(built.kernel, numbers)
        value_of = dict(zip(built.kernel.numbers, numbers)).__getitem__
        self._shares = indices.evaluate(built.shares, value_of)
        most = BLOCKS_FOR_A_MULTIPROCESSOR * built.device.gpu.multiprocessors
        self._blocks, self._arena_bytes = min(self._shares, most), built.first_bytes
        self._must_wait = built.may_stop or built.depends_on_data or built.device.gpu.has_watchdog
        self._is_too_long = False

    def _empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        try:
            return torch.empty(shape, dtype=dtype, device=self._built.place)
        except RuntimeError as error:
            raise Stopped(interface.TOO_LARGE) from error

    def _start(self, tensors: Sequence[Tensor], size: int, mailbox: Tensor | int) -> Tensor:
        """Launch the kernel with this many bytes for each block. Returns the arena."""
        arena = self._empty([self._blocks * size], torch.uint8)
        words = [self._shares, size, mailbox, arena, *tensors, *self._numbers]
        self._built.function(self._blocks, words)
        return arena

    def _finish(self, tensors: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
        """Run the kernel to its end. Returns the arena and the report."""
        device, kernel, size = self._built.device, self._built.kernel, self._arena_bytes
        if device.is_capturing():
            raise Stopped(interface.CAPTURED)
        while True:
            mailbox = device.mailbox(1 + kernel.report_words + 2 * self._blocks)
            if device.gpu.has_watchdog:
                device.wait()
            try:
                arena = self._start(tensors, size, mailbox)
                if not device.wait(WATCHDOG_SECONDS if device.gpu.has_watchdog else math.inf):
                    self._is_too_long = True
                    raise Stopped(interface.TOO_LONG)
            except BaseException:
                # The kernel must end, as after Ctrl-C, and before the mailbox is freed.
                mailbox[0] = 1
                device.wait()
                raise
            words = mailbox.tolist()
            report, ends = words[1 : 1 + kernel.report_words], words[1 + kernel.report_words :]
            # A block that stops interrupts the others.
            status = max((x for x in ends[::2] if x != INTERRUPTED), default=INTERRUPTED)
            if not any(ends):
                self._arena_bytes = size
                return arena, report
            if status != FULL:
                raise Stopped(interface.reason_for(status, kernel.reasons))
            size = aligned(2 * size + max(ends[1::2]))

    def _reported(self, arena: Tensor, report: list[int], position: int) -> Tensor:
        (shape, word), dtype = self._built.kernel.results[position], self._built.dtypes[position]
        address, *sizes = report[word : (word or 0) + 1 + len(shape)]
        if not (count := math.prod(sizes) * dtype.itemsize):
            return self._empty(sizes, dtype)
        return arena.narrow(0, address - arena.data_ptr(), count).view(dtype).view(sizes).clone()

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if any(not x.data_ptr() and x.numel() for x in inputs):
            raise Stopped(interface.NO_MEMORY)
        if self._is_too_long:
            raise Stopped(interface.TOO_LONG)
        place = self._built.place
        inputs = [x if x.device == place else x.to(place, non_blocking=True) for x in inputs]
        pairs = zip(self._shapes, self._built.dtypes)
        results = [self._empty(shape, dtype) for shape, dtype in pairs if shape is not None]
        if not self._must_wait:
            self._start([*inputs, *results], self._arena_bytes, 0)
            return results
        arena, report = self._finish([*inputs, *results])
        # Where only the numbers decide the outcome, every later run will finish too.
        self._must_wait = self._built.depends_on_data
        for position in [i for i, shape in enumerate(self._shapes) if shape is None]:
            results.insert(position, self._reported(arena, report, position))
        return results
