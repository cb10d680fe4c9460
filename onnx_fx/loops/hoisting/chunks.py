"""Run a schedule, in chunks of steps so that the hoisted work needs bounded memory."""

from typing import Any

import torch
from torch import Tensor, fx

from onnx_fx._torch.operators import for_each_row
from onnx_fx.fallbacks import Refused
from onnx_fx.loops.hoisting.kinds import Read
from onnx_fx.loops.hoisting.schedule import Part, Schedule
from onnx_fx.loops.reference import Blocks, Outcome, Runner, add_rows, is_uniform
from onnx_fx.loops.spec import Values

# A chunk's largest tensor has about this many elements, so that it stays in the cache.
CHUNK_ELEMENTS = 2**18
MIN_CHUNK_STEPS = 8

Known = dict[fx.Node, Any]


def _as_tensor(rows: Any) -> Tensor:
    if not isinstance(rows, Tensor) and not is_uniform([rows]):
        raise Refused("it reads strings, or a sequence whose elements differ in shape")
    return rows if isinstance(rows, Tensor) else torch.stack(rows)


def _own(rows: Tensor | None) -> Tensor | None:
    """Hoisted rows may be a weight, an input or another output, where stacked ones never are."""
    return None if rows is None else rows.clone(memory_format=torch.contiguous_format)


def _read_rows(read: Read, known: Known, count: int) -> Tensor:
    rows, first = _as_tensor(known[read.source]), known[read.position]
    rows = rows.movedim(read.axis, 0) if read.axis else rows
    if read.stride == 1 and first >= 0:
        return rows if (first, count) == (0, rows.size(0)) else rows.narrow(0, first, count)
    last = first + read.stride * (count - 1)
    if not all(-len(rows) <= index < len(rows) for index in (first, last)):
        raise Refused("a step would read past the end")
    positions = torch.arange(first, last + read.stride, read.stride, device=rows.device)
    return rows.index_select(0, positions % len(rows) if min(first, last) < 0 else positions)


def _for_all_rows(part: Part, known: Known, count: int) -> list[Any]:
    if part.outputs == part.rows:
        return [known[node] for node in part.rows]
    rows, fixed = ([known[node] for node in nodes] for nodes in (part.rows, part.fixed))
    if not rows:
        return [x.expand(count, *x.shape) for x in part.module.forward(*fixed)]
    return for_each_row(part.module.forward, rows, *fixed)


def _chunk_steps(schedule: Schedule, probe: Part, known: Known, rows: Known) -> int:
    shapes = [rows[node].shape[1:] if node in rows else known[node].shape for node in probe.rows]
    shapes += [getattr(known[node], "shape", None) for node in probe.fixed]
    seen, width = schedule.widest
    if shapes != seen:
        first = [rows[node][0] if node in rows else known[node] for node in probe.rows]
        with torch.no_grad():
            samples = probe.module.forward(*first, *(known[node] for node in probe.fixed))
        width = max(1, *(sample.numel() for sample in samples))
        schedule.widest = shapes, width
    return max(MIN_CHUNK_STEPS, CHUNK_ELEMENTS // width)


def _hoist(schedule: Schedule, known: Known, state: Known, count: int) -> None:
    """Add a chunk's hoisted rows to `known`, and advance the solved states."""
    for solved in schedule.solved:
        operands = _for_all_rows(solved.operands, known, count)
        known[solved.state] = solved.form(state[solved.state], *operands or [count])
    batch, made = schedule.batch, {}
    if batch:
        made = dict(zip(batch.outputs, _for_all_rows(batch, known, count)))
    # A state may be set to an invariant, which the core must still get as it is.
    known.update((node, rows) for node, rows in made.items() if schedule.is_batched(node))
    for solved in schedule.solved:
        state[solved.state] = (made if solved.update in made else known)[solved.update][-1].clone()


def run_schedule(
    schedule: Schedule,
    run_core: Runner | None,
    count: int,
    initial: Values,
    scanned: Values,
    captured: Values,
) -> Outcome:
    prelude, core, open_states = schedule.prelude, schedule.core, schedule.open_states
    known: Known = dict(zip(prelude.fixed, captured))
    known.update(zip(prelude.outputs, prelude.module.forward(0, *captured)))
    state: Known = dict(zip(schedule.states, initial))
    rows: Known = dict(zip(schedule.scanned, map(_as_tensor, scanned)))
    for node, read in schedule.reads.items():
        rows[node] = _read_rows(read, known, count)
    for node in [open_states[position] for position in schedule.owned]:
        state[node] = state[node].clone(memory_format=torch.contiguous_format)
    size = count
    if schedule.probe and count > MIN_CHUNK_STEPS:
        size = _chunk_steps(schedule, schedule.probe, known | state, rows)
    pieces = {node: value.split(size) for node, value in rows.items()} if size < count else None
    collected: list[Blocks] = []
    stopped = False
    for index, first in enumerate(range(0, count, size)):
        steps = range(first, min(first + size, count))
        known.update({node: parts[index] for node, parts in pieces.items()} if pieces else rows)
        if schedule.batch or schedule.solved:
            _hoist(schedule, known, state, len(steps))
        new_rows = [[_own(known.get(node))] for node in schedule.rows]
        if core and run_core:
            final, core_rows, stopped = run_core(
                steps,
                tuple(map(state.__getitem__, open_states)),
                tuple(map(known.__getitem__, core.rows)),
                tuple(map(known.__getitem__, core.fixed)),
            )
            state.update(zip(open_states, final))
            for position, blocks in zip(schedule.open_rows, core_rows):
                new_rows[position] = blocks
        collected = add_rows(collected, new_rows)
    return Outcome(tuple(state.values()), collected, stopped)
