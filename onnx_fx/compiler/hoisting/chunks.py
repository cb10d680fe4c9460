"""Run a schedule, in chunks of steps so that the hoisted work needs bounded memory."""

from typing import Any

import torch
from torch import Tensor, fx

from onnx_fx.compiler.hoisting.kinds import Read
from onnx_fx.compiler.hoisting.parts import Part
from onnx_fx.compiler.hoisting.schedule import Schedule
from onnx_fx.compiler.steps import Blocks, Outcome, Runner, Values, add_rows

# A chunk's largest tensor has about this many elements, so that it stays in the cache.
CHUNK_ELEMENTS = 2**18
MIN_CHUNK_STEPS = 8

Known = dict[fx.Node, Any]


def _as_tensor(rows: Any) -> Tensor:
    return rows if isinstance(rows, Tensor) else torch.stack(rows)


def _read_rows(read: Read, known: Known, count: int) -> Tensor:
    rows, first = _as_tensor(known[read.source]).movedim(read.axis, 0), known[read.index]
    if read.stride == 1 and first >= 0:
        return rows.narrow(0, first, count)
    last = first + read.stride * (count - 1)
    if not all(-len(rows) <= index < len(rows) for index in (first, last)):
        raise IndexError("a step would read past the end")
    return rows[torch.arange(first, last + read.stride, read.stride, device=rows.device)]


def _for_all_rows(schedule: Schedule, part: Part, known: Known, steps: Tensor) -> list[Tensor]:
    if all(node in known and schedule.is_batched(node) for node in part.outputs):
        return [known[node] for node in part.outputs]
    rows = [known[node] for node in part.inputs if schedule.is_batched(node)]
    fixed = [known[node] for node in part.inputs[len(rows) :]]
    return list(torch.vmap(lambda _, *row: part.module.forward(*row, *fixed))(steps, *rows))


def _chunk_steps(schedule: Schedule, known: Known, rows: Known, count: int) -> int:
    if count <= MIN_CHUNK_STEPS or not (schedule.probe.outputs or schedule.solved):
        return count
    first = [rows[node][0] if node in rows else known[node] for node in schedule.probe.inputs]
    with torch.no_grad():
        samples = [
            *schedule.probe.module.forward(*first),
            *(known[s.state] for s in schedule.solved),
        ]
    return max(MIN_CHUNK_STEPS, CHUNK_ELEMENTS // max(1, *(x.numel() for x in samples)))


def _hoist(schedule: Schedule, known: Known, state: Known, count: int) -> None:
    """Add a chunk's hoisted rows to `known`, and advance the solved states."""
    steps = torch.empty(count, 0)
    for solved in schedule.solved:
        operands = _for_all_rows(schedule, solved.operands, known, steps)
        known[solved.state] = solved.form(state[solved.state], *operands or [steps])
    last = dict(zip(schedule.batch.outputs, _for_all_rows(schedule, schedule.batch, known, steps)))
    known.update((node, rows) for node, rows in last.items() if schedule.is_batched(node))
    for solved in schedule.solved:
        state[solved.state] = last.get(solved.update, known.get(solved.update))[-1]


def run_schedule(
    schedule: Schedule,
    run_core: Runner | None,
    count: int,
    initial: Values,
    scanned: Values,
    captured: Values,
) -> Outcome:
    known: Known = dict(zip(schedule.captured, captured))
    known.update(zip(schedule.prelude.outputs, schedule.prelude.module.forward(0, *captured)))
    state: Known = dict(zip(schedule.states, initial))
    rows = {node: _as_tensor(value) for node, value in zip(schedule.scanned, scanned)}
    rows.update((node, _read_rows(read, known, count)) for node, read in schedule.reads.items())
    size = _chunk_steps(schedule, known | state, rows, count)
    pieces = {node: value.split(size) if size < count else [value] for node, value in rows.items()}
    if schedule.core:
        for node in (schedule.open_states[position] for position in schedule.owned):
            state[node] = state[node].clone(memory_format=torch.contiguous_format)
    collected: list[Blocks] = []
    stopped = False
    for index, first in enumerate(range(0, count, size)):
        steps = range(first, min(first + size, count))
        chunk = known | {node: parts[index] for node, parts in pieces.items()}
        if schedule.batches:
            _hoist(schedule, chunk, state, len(steps))
        new_rows = [[chunk.get(node)] for node in schedule.rows]
        if schedule.core and run_core:
            inputs = schedule.core.inputs[1 + len(schedule.open_states) :]
            final, core_rows, stopped = run_core(
                steps,
                tuple(state[node] for node in schedule.open_states),
                tuple(chunk[node] for node in inputs if schedule.is_batched(node)),
                tuple(chunk[node] for node in inputs if not schedule.is_batched(node)),
            )
            state.update(zip(schedule.open_states, final))
            for position, blocks in zip(schedule.open_rows, core_rows):
                new_rows[position] = blocks
        collected = add_rows(collected, new_rows)
    return Outcome(tuple(state.values()), collected, stopped)
