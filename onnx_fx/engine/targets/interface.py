"""What the compiler asks of a target."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from onnx_fx.engine.language import indices
from onnx_fx.engine.language import statements as s
from onnx_fx.engine.language.graph import Program, Reason
from onnx_fx.engine.passes.fusion import fuse
from onnx_fx.engine.passes.invariants import hoist_invariants
from onnx_fx.engine.passes.ownership import lay_out_growing
from onnx_fx.engine.passes.pruning import prune
from onnx_fx.engine.printing import control_code

# Takes the program's inputs, each dense in the order of its trace, and gives its results.
Launch = Callable[[Sequence[Tensor]], list[Tensor]]

TOO_LARGE = Reason("its tensors fit in memory", is_error=False)
NO_SHAPES = Reason("a size is negative", is_error=True)
NO_MEMORY = Reason("its inputs have their elements in memory", is_error=False)
TOO_LONG = Reason("it ends before the watchdog of the GPU's display would", is_error=False)
CAPTURED = Reason("the host can wait for it, which no captured graph allows", is_error=False)


class Stopped(Exception):
    """A kernel gave up. It has changed nothing, so another route can start afresh."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason.text)
        self.reason = reason


class Executable(Protocol):
    def bind(self, numbers: Sequence[int]) -> Launch:
        """Prepare all that depends only on the values of the program's numbers."""


class Target(Protocol):
    def compile(
        self, program: Program, dtypes: list[torch.dtype], device: torch.device
    ) -> Executable:
        """`dtypes` are those of the results. Raises `Refused` if another route is better."""


def optimise(program: Program) -> None:
    """The passes for a target that does not tile its products, and so gains nothing by batches."""
    prune(program.block)
    hoist_invariants(program.block)
    fuse(program.block)
    lay_out_growing(program.block)


def reason_for(status: int, reasons: Sequence[Reason]) -> Reason:
    is_check = status >= control_code.FIRST_REASON
    return reasons[status - control_code.FIRST_REASON] if is_check else TOO_LARGE


def result_shapes(kernel: s.Kernel, numbers: Sequence[int]) -> list[list[int] | None]:
    """None for a result whose shape only the run will tell."""
    value_of = dict(zip(kernel.numbers, numbers)).__getitem__
    return [
        [indices.evaluate(size, value_of) for size in result.shape] if result.word is None else None
        for result in kernel.results
    ]
