"""Run steps through kernels where there are some, and in Python where there are none."""

import torch
from torch import Tensor

from onnx_fx.compiler.mode import native_if
from onnx_fx.compiler.native.arguments import Arguments, Types, steady_growth
from onnx_fx.compiler.native.driver import StepFailed
from onnx_fx.compiler.native.family import Family, Run
from onnx_fx.compiler.packing import Packed
from onnx_fx.compiler.steps import Blocks, Outcome, Step, Values, add_rows, run_steps

# Steps in one call of the driver. A loop that may stop early starts small, as its rows need room.
MAX_SPAN = 2**16
FIRST_OPEN_SPAN = 128
# The first steps are often special, so the first kernel is made for a later one.
_LOOKAHEAD = 2
_MISSES_BEFORE_SPECIAL_KERNEL = 4
_MAX_MISSES = 16


def is_plain(tensor: object) -> bool:
    """Whether its memory is all there is to it."""
    return (
        isinstance(tensor, Tensor)
        and type(tensor) in (Tensor, torch.nn.Parameter)
        and not (tensor.is_meta or tensor.is_complex() or torch._is_functional_tensor(tensor))
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def _drive(run: Run, arguments: Arguments, capacity: int) -> tuple[Outcome, int]:
    buffers = [
        row and torch.empty([capacity, *row[0]], dtype=row[1], device=row[2])
        for row in run.row_types
    ]
    table = [tensor.contiguous() for tensor in arguments.table]
    table += [buffer for buffer in buffers if buffer is not None] + run.constants
    results, outcome = run.program.run(table)
    if not outcome:
        raise StepFailed
    done, loose, width = abs(outcome), results[len(table) :], run.row_types.count(None)
    columns = (loose[column::width] for column in range(width))
    rows = [[next(columns) if x is None else x if done == capacity else x[:done]] for x in buffers]
    return Outcome(tuple(results[: arguments.types.state_count]), rows, outcome < 0), done


class NativeRunner:
    """`step` runs in Python, and `staged` is the same for a tracer. No gradients are recorded."""

    def __init__(self, step: Step, staged: Step, may_stop: bool) -> None:
        self._step, self._staged, self._may_stop = step, staged, may_stop
        self.families: dict[Types, Family] = {}

    def _family(self, types: Types) -> Family:
        if types not in self.families:
            self.families.setdefault(types, Family(self._staged, types))
        return self.families[types]

    def __call__(self, steps: range, state: Values, scanned: Values, captured: Values) -> Outcome:
        packed = Packed(captured)
        usable = packed.is_whole and all(map(is_plain, (*scanned, *packed.tensors)))
        if usable:
            packed.tensors = [tensor.contiguous() for tensor in packed.tensors]
        span = FIRST_OPEN_SPAN if self._may_stop else MAX_SPAN
        collected: list[Blocks] = []
        stopped, misses = False, 0
        history: list[Arguments] = []  # of the steps just run in Python, and of this one
        while steps and not stopped:
            capacity, run = min(len(steps), span), None
            rows = tuple(rows[:capacity] if len(rows) > capacity else rows for rows in scanned)
            usable = usable and capacity > 1 and misses < _MAX_MISSES and all(map(is_plain, state))
            if usable:
                arguments = Arguments(state, rows, packed)
                family, history = self._family(arguments.types), [*history[-2:], arguments]
                numbers = (steps.start, 0, capacity, *arguments.sizes)
                run = family.run_from(numbers)
                if run is None and (growth := steady_growth(history)):
                    ahead = min(_LOOKAHEAD, capacity - 1)
                    if misses >= _MISSES_BEFORE_SPECIAL_KERNEL or family.failures:
                        ahead = 0
                    family.extend(tuple(n + ahead * by for n, by in zip(numbers, growth)), growth)
                    run = family.run_from(numbers)
                usable = not family.is_hopeless
            if run:
                (state, new_rows, stopped), done = _drive(run, arguments, capacity)
                span, history = min(2 * span if done == span else span, MAX_SPAN), []
            else:
                done, misses = 1 if usable else len(steps), misses + 1
                rows = tuple(rows[:done] for rows in scanned)
                # Nested loops get kernels of their own only if this one will have none.
                with native_if(not usable):
                    outcome = run_steps(self._step, steps[:done], state, rows, captured)
                state, new_rows, stopped = outcome
            collected = add_rows(collected, new_rows)
            steps = steps[done:]
            scanned = tuple(rows[done:] for rows in scanned) if steps else ()
        return Outcome(state, collected, stopped)
