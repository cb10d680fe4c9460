"""Sequences, which are lists, and optionals, which are a value or None.

No ONNX operator changes a list that it is given. While a model is traced, a sequence whose elements
share a shape may be one stacked tensor instead, so that its length can stay symbolic.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from onnx_fx._torch.operators import check
from onnx_fx.common.frames import eager_frame, prefer_graph_break
from onnx_fx.common.graphs import INTERNAL
from onnx_fx.ops.guards import guard_or_false, statically_known_true
from onnx_fx.ops.registry import ignores, op

_MAX_TRACED_ELEMENTS = 32


@op("SequenceCopy", domain=INTERNAL)
@eager_frame
def as_list(sequence: list[Tensor]) -> list[Tensor]:
    """A new list of the elements."""
    if not torch.jit.is_scripting():
        if not statically_known_true(length(sequence) <= _MAX_TRACED_ELEMENTS):
            prefer_graph_break("a graph would hold a node for each element of a sequence")
        if isinstance(sequence, Tensor):
            return list(sequence.unbind(0))
    return list(sequence)


def as_optional_list(sequence: list[Tensor] | None) -> list[Tensor] | None:
    return None if sequence is None else as_list(sequence)


def are_alike(a: Any, b: Any) -> bool:
    """Whether a trace knows these for tensors of one shape and type."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return False
    if a.dim() != b.dim() or a.dtype != b.dtype:
        return False
    return all(guard_or_false(m == n) for m, n in zip(a.shape, b.shape))


def stacked_if_alike(rows: Any) -> Any:
    """A sequence whose elements share a shape as one tensor, which a symbol can index."""
    if not isinstance(rows, list) or not rows:
        return rows
    return torch.stack(rows) if all(are_alike(row, rows[0]) for row in rows) else rows


def _literal(position: int) -> int:
    """Dynamo cannot change a list at a position that is a symbol."""
    if not torch.jit.is_scripting():
        return guard_scalar(position)  # type: ignore[return-value]
    return position


def length(sequence: list[Tensor]) -> int:
    if not torch.jit.is_scripting() and isinstance(sequence, Tensor):
        return sequence.size(0)
    return len(sequence)


@op("SequenceEmpty", since=11)
@ignores("dtype")
def empty() -> list[Tensor]:
    elements: list[Tensor] = []
    return elements


@op("SequenceConstruct", since=11)
def construct(inputs: list[Tensor]) -> list[Tensor]:
    return inputs


@op("SequenceLength", since=11)
def length_tensor(input_sequence: list[Tensor], device: torch.device) -> Tensor:
    return torch.full([], length(input_sequence), dtype=torch.int64, device=device)


@op("SequenceAt", since=11)
def at(input_sequence: list[Tensor], position: int) -> Tensor:
    if not torch.jit.is_scripting():
        if torch.compiler.is_dynamo_compiling() and not has_static_value(position):
            input_sequence = stacked_if_alike(input_sequence)
        if isinstance(input_sequence, Tensor):
            return input_sequence.select(0, position)
    return input_sequence[position]


@op("SequenceInsert", since=11)
@eager_frame
def insert(
    input_sequence: list[Tensor], tensor: Tensor, position: int | None = None
) -> list[Tensor]:
    return insert_in_place(as_list(input_sequence), tensor, position)


@op("SequenceInsertInPlace", domain=INTERNAL)
def insert_in_place(
    input_sequence: list[Tensor], tensor: Tensor, position: int | None = None
) -> list[Tensor]:
    """For a list that nothing else reads."""
    count = len(input_sequence)
    if position is None:
        input_sequence.append(tensor)
    elif -count <= position <= count:
        input_sequence.insert(_literal(position), tensor)
    else:
        raise IndexError(f"cannot insert at {position} in a sequence of {count} elements")
    return input_sequence


@op("SequenceErase", since=11)
@eager_frame
def erase(input_sequence: list[Tensor], position: int = -1) -> list[Tensor]:
    elements = as_list(input_sequence)
    elements.pop(_literal(position))
    return elements


@op("SequenceExtend", domain=INTERNAL)
@eager_frame
def extend(first: list[Tensor], rest: list[Tensor]) -> list[Tensor]:
    """A sequence followed by the rows that a loop collected."""
    if not torch.jit.is_scripting() and isinstance(rest, Tensor):
        pieces = [first] if isinstance(first, Tensor) else [item.unsqueeze(0) for item in first]
        if all(piece.shape[1:] == rest.shape[1:] for piece in pieces):
            return torch.cat([*pieces, rest]) if pieces else rest
    return as_list(first) + as_list(rest)


@op("ConcatFromSequence", since=11)
def concat(input_sequence: list[Tensor], axis: int, new_axis: bool = False) -> Tensor:
    if not torch.jit.is_scripting() and isinstance(input_sequence, Tensor):
        check(input_sequence.size(0) > 0)
        if new_axis:
            return input_sequence.movedim(0, axis)
        axis = axis + input_sequence.dim() - 1 if axis < 0 else axis
        return input_sequence.movedim(0, axis).flatten(axis, axis + 1)
    return torch.stack(input_sequence, axis) if new_axis else torch.cat(input_sequence, axis)


def unbind(input: Tensor, axis: int) -> list[Tensor]:
    if not torch.jit.is_scripting() and torch.compiler.is_compiling():
        return input.movedim(axis, 0)  # type: ignore[return-value]
    return list(input.unbind(axis))


def split_evenly(input: Tensor, size: int, axis: int, keepdims: bool) -> list[Tensor]:
    """SplitToSequence with a scalar `split`."""
    if size <= 0:
        raise ValueError(f"cannot split into chunks of size {size}")
    if size == 1:
        # The specification ignores keepdims when `split` is given. onnxruntime does not for a
        # scalar 1, and torch's export of `unbind` depends on that.
        if keepdims:
            axis = axis + input.dim() if axis < 0 else axis
            input = input.unsqueeze(axis + 1)
        return unbind(input, axis)
    return list(input.split(size, axis)) if input.size(axis) > 0 else empty()


def split_by(input: Tensor, sizes: list[int], axis: int) -> list[Tensor]:
    """SplitToSequence with a vector `split`."""
    return list(input.split(sizes, axis))


@op("SplitToSequence", since=11)
def split_to_sequence(
    input: Tensor, split: Tensor | None = None, axis: int = 0, keepdims: bool = True
) -> list[Tensor]:
    if split is None:
        return split_evenly(input, 1, axis, keepdims)
    sizes: list[int] = split.reshape(-1).long().tolist()
    if split.dim() == 0:
        return split_evenly(input, sizes[0], axis, keepdims)
    return split_by(input, sizes, axis)


@op("Chunk", domain=INTERNAL)
def chunk(input: Tensor, position: int, size: int, axis: int) -> Tensor:
    """One element of `split_evenly`."""
    count = (input.size(axis) + size - 1) // size
    if guard_or_false(position < -count) or guard_or_false(position >= count):
        raise IndexError(f"cannot read element {position} of a sequence of {count}")
    if not torch.jit.is_scripting():
        check(position >= -count)
        check(position < count)
    start = (position if guard_or_false(position >= 0) else position % count) * size
    return torch.ops.aten.slice(input, axis, start, start + size)


@op("PadRows", domain=INTERNAL)
def pad_rows(rows: Tensor, full: Tensor) -> Tensor:
    """The rows of a scan that stopped early, with zeros up to the length of its input."""
    padding = rows.new_zeros([full.size(0) - rows.size(0)] + list(rows.shape[1:]))
    return torch.cat([rows, padding])


def get_tensor(optional: Tensor | None) -> Tensor:
    if optional is None:
        raise ValueError("the optional has no element")
    return optional


def get_sequence(optional: list[Tensor] | None) -> list[Tensor]:
    if optional is None:
        raise ValueError("the optional has no element")
    return optional
