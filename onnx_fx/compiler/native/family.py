"""The kernels of one step for one set of types: which to run when, and when to compile another."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.fx.experimental import _config as shape_config

from onnx_fx.compiler.native.arguments import CAPACITY, HEAD, SLOT, STEP, Types, split_numbers
from onnx_fx.compiler.native.driver import Program
from onnx_fx.compiler.native.isolation import compile_apart
from onnx_fx.compiler.native.kernel import Kernel, RowType
from onnx_fx.compiler.native.staging import NotStaged
from onnx_fx.compiler.native.tracing import Trace
from onnx_fx.compiler.steps import Step

MAX_KERNELS = 8
MAX_FAILED_TRACES = 3
_MAX_REMEMBERED_RUNS = 256


class Run(NamedTuple):
    program: Program
    row_types: list[RowType]
    constants: list[Tensor]


def trace_step(
    step: Step, types: Types, numbers: Sequence[int], growth: Sequence[int], varying: set[int]
) -> Trace:
    trace = Trace(step, types, numbers, growth, varying | {STEP, SLOT, CAPACITY})
    if any(growth[i] and trace.env.replace(s).is_number for s, i in trace.positions.items()):
        raise NotStaged("each step would need code of its own")
    return trace


def reason_for(error: Exception) -> str:
    return str(error) if isinstance(error, NotStaged) else str(error).strip().partition("\n")[0]


class Family:
    def __init__(self, step: Step, types: Types) -> None:
        self._step, self._types = step, types
        self._kernels: list[Kernel] = []
        self._runs: dict[tuple[int, ...], Run | None] = {}
        self._first_seen: Sequence[int] = ()
        self._varying: set[int] = set()
        self.failures: list[str] = []

    @property
    def is_closed(self) -> bool:
        return len(self.failures) >= MAX_FAILED_TRACES or len(self._kernels) >= MAX_KERNELS

    @property
    def is_hopeless(self) -> bool:
        return self.is_closed and not self._kernels

    def run_from(self, numbers: tuple[int, ...]) -> Run | None:
        """The longest run of steps that starts with these numbers."""
        runs = self._runs
        if numbers not in runs:
            if len(runs) >= _MAX_REMEMBERED_RUNS:
                runs = self._runs = {}
            runs[numbers] = self._plan(numbers)
        return runs[numbers]

    def _plan(self, numbers: tuple[int, ...]) -> Run | None:
        steps = numbers[CAPACITY]
        covered = [(kernel, kernel.covers(numbers, steps)) for kernel in self._kernels]
        lead = next((kernel for kernel, right in covered if right[0]), None)
        if lead is None:
            return None
        row_types = lead.row_types(numbers)
        covered = [
            (kernel, right)
            for kernel, right in covered
            if kernel is lead
            or (right.any() and not kernel.constants and kernel.growth == lead.growth)
            and kernel.row_types(numbers) == row_types
        ]
        table = np.stack([right for _, right in covered])
        missing = np.flatnonzero(~table.any(0))
        choices = table[:, : missing[0] if missing.size else steps].argmax(0).astype(np.uint8)
        entries = [kernel.entry for kernel, _ in covered]
        by_tensor = split_numbers(self._types, lead.growth)[0]
        program = Program(entries, choices.tobytes(), (numbers, lead.growth), by_tensor)
        return Run(program, row_types, lead.constants)

    def extend(self, numbers: tuple[int, ...], growth: tuple[int, ...]) -> None:
        """Compile a kernel for the step with these numbers, unless there is one."""
        if not self.is_closed and all(n > 1 for n, by in zip(numbers[HEAD:], growth[HEAD:]) if by):
            compile_apart(partial(self._extend, numbers, growth))

    def _extend(self, numbers: tuple[int, ...], growth: tuple[int, ...]) -> None:
        if self.is_closed or any(kernel.covers(numbers, 1)[0] for kernel in self._kernels):
            return
        self._first_seen = self._first_seen or numbers
        pairs = enumerate(zip(numbers, self._first_seen))
        self._varying |= {i for i, (now, then) in pairs if now != then or growth[i]}
        # A cache that grows starts with 0 or 1 rows, and one kernel should serve those too.
        with shape_config.patch(backed_size_oblivious=any(growth[HEAD:])):  # type: ignore[attr-defined]
            self._compile(numbers, growth)
        self._runs = {}

    def _compile(self, numbers: tuple[int, ...], growth: tuple[int, ...]) -> None:
        try:
            trace = trace_step(self._step, self._types, numbers, growth, self._varying)
        except Exception as error:
            self.failures.append(reason_for(error))
            return
        try:
            self._kernels.append(Kernel(trace, growth))
        except Exception as error:
            self.failures += [reason_for(error)] * MAX_FAILED_TRACES
            message = f"a loop runs in Python, since inductor failed on it: {self.failures[-1]}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
