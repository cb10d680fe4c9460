"""One compiled step, and the steps for which it is right."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._inductor.compile_fx import compile_fx, compile_fx_inner

from onnx_fx.compiler.native import guards
from onnx_fx.compiler.native.driver import Entry
from onnx_fx.compiler.native.tracing import Trace

# The shape, dtype and device of a collected row, or None if its shape varies.
RowType = Any

_OPTIONS = {
    "cpp_wrapper": True,
    # The guards have checked the sizes, and every argument is contiguous.
    "size_asserts": False,
    "alignment_asserts": False,
    "freezing": False,
    # Waking threads costs more than a small step does.
    "cpp.min_chunk_size": 2**16,
    "cpp.enable_floating_point_contract_flag": "fast",
}


def _compile(trace: Trace) -> Any:
    """Inductor's own result, without the wrappers that would run Python at each call."""
    compiled = []

    def keep(*args: Any, **kwargs: Any) -> Any:
        compiled.append(compile_fx_inner(*args, **kwargs))
        return compiled[-1]

    with (
        torch.no_grad(),
        torch._guards.tracing(torch._guards.TracingContext(trace.mode)),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        compile_fx(trace.module, trace.examples, keep, _OPTIONS)
    return compiled[0]


class Kernel:
    def __init__(self, trace: Trace, growth: tuple[int, ...]) -> None:
        compiled = _compile(trace)
        self.growth = growth
        self.constants: list[Tensor] = list(compiled.constants.values())
        inputs = trace.inputs + [trace.table_size + i for i in range(len(self.constants))]
        wrapper = compiled.current_callable
        while "inductor_entry" not in wrapper.__globals__:
            wrapper = next(
                c.cell_contents for c in wrapper.__closure__ if callable(c.cell_contents)
            )
        library = wrapper.__globals__["inductor_entry"].__self__.__file__
        on_cpu = all(x.device.type == "cpu" for x in trace.examples if isinstance(x, Tensor))
        self.entry = Entry(Path(library), inputs, trace.outputs, on_cpu)
        self._fixed = list(trace.fixed.items())
        conditions = trace.conditions + guards.assumptions(trace.env, list(trace.positions))
        self._conditions = [guards.formula(condition, trace.positions) for condition in conditions]
        self._rows = [
            row and ([guards.formula(size, trace.positions) for size in row[0]], *row[1:])
            for row in trace.rows
        ]

    def covers(self, first: Sequence[int], steps: int) -> np.ndarray:
        """For each of the steps from the one with these numbers, whether it is right there."""
        right = np.full(steps, all(first[position] == value for position, value in self._fixed))
        if right.any():
            offsets = np.arange(steps)
            numbers = [n + offsets * by if by else n for n, by in zip(first, self.growth)]
            with np.errstate(all="ignore"):
                for condition in self._conditions:
                    right &= condition(numbers)
        return right

    def row_types(self, numbers: Sequence[int]) -> list[RowType]:
        return [row and ([int(size(numbers)) for size in row[0]], *row[1:]) for row in self._rows]
