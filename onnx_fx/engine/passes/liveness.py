"""Let buffers whose lifetimes do not overlap take turns in the same memory."""

from collections import defaultdict
from collections.abc import Iterator

import torch

from onnx_fx.engine.language import indices
from onnx_fx.engine.language import statements as s
from onnx_fx.engine.language.scalars import Size
from onnx_fx.engine.passes.barriers import buffers_read


def _in_order(body: list[s.Statement]) -> Iterator[s.Statement]:
    """A loop counts as one statement, since all that it uses must last through all its steps."""
    for statement in body:
        yield statement
        for side in statement.sides if isinstance(statement, s.Branch) else ():
            yield from _in_order(side)


def buffers_of(statement: s.Statement) -> set[s.Buffer]:
    """All that it touches. For a branch, that is only its condition."""
    found: set[s.Buffer] = set()
    for x in s.statements_in([statement]) if isinstance(statement, s.Repeat) else [statement]:
        found |= buffers_read(x)
        found |= {
            getattr(x, name) for name in ("buffer", "result", "first", "second") if hasattr(x, name)
        }
        found -= {x.epilogue.sums} if isinstance(x, s.Call) and x.epilogue else set()
    return found


def _sizes(kernel: s.Kernel) -> dict[s.Buffer, int]:
    """The typical bytes of each buffer that can share memory. It is sized once, outside loops."""
    reserves: dict[s.Buffer, list[s.Reserve]] = defaultdict(list)
    kept, outside = set(), set(_in_order(kernel.body))
    for statement in s.statements_in(kernel.body):
        if isinstance(statement, s.Reserve):
            reserves[statement.buffer].append(statement)
            if statement.kept != 0 or statement not in outside:
                kept.add(statement.buffer)
        elif isinstance(statement, s.Report):
            kept.add(statement.buffer)
    sizes = {}
    for buffer in kernel.buffers:
        is_own = buffer.argument is None and not (buffer.is_small or buffer.is_swapped)
        if is_own and buffer not in kept and len(reserves[buffer]) == (buffer.count is None):
            count = buffer.count or indices.typical(indices.product(reserves[buffer][0].shape))
            sizes[buffer] = count * buffer.storage.itemsize
    return sizes


def _reserve_homes(body: list[s.Statement], known: set[tuple[s.Buffer, Size]]) -> None:
    """`known` has the bytes for which each home is sure to have room."""
    statements, body[:] = list(body), []
    for statement in statements:
        if isinstance(statement, s.Reserve) and (home := statement.buffer.home):
            statement = s.Reserve(home, (*statement.shape, statement.buffer.storage.itemsize))
            if (size := (home, indices.product(statement.shape))) in known:
                continue
            known.add(size)
        for side in statement.sides if isinstance(statement, s.Branch) else ():
            _reserve_homes(side, set(known))
        body.append(statement)


def share_memory(kernel: s.Kernel) -> None:
    """Each buffer takes the smallest free home that holds it, and of those the last one used."""
    sizes, order = _sizes(kernel), {buffer: i for i, buffer in enumerate(kernel.buffers)}
    used = [
        sorted(buffers_of(x) & sizes.keys(), key=order.__getitem__) for x in _in_order(kernel.body)
    ]
    ends = {buffer: i for i, buffers in enumerate(used) for buffer in buffers}
    rooms: dict[s.Buffer, int] = {}
    free: list[s.Buffer] = []
    for i, buffers in enumerate(used):
        for buffer in [buffer for buffer in buffers if buffer.home is None]:
            size, is_fixed = sizes[buffer], buffer.count is not None
            alike = [home for home in free[::-1] if (home.count is not None) == is_fixed]
            home = min(alike, key=lambda x: (rooms[x] < size, abs(rooms[x] - size)), default=None)
            if home is None:
                kernel.buffers.append(home := s.Buffer(torch.uint8, None))
            else:
                free.remove(home)
            buffer.home, rooms[home] = home, max(rooms.get(home, 0), size)
            home.count = rooms[home] if is_fixed else None
        free += [x.home for x in buffers if x.home and ends[x] == i]
    _reserve_homes(kernel.body, set())
