"""The operators on sequences, for those whose length only a run will tell."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onnx_fx.engine.language import builder, indices
from onnx_fx.engine.lowering.sizes import checked_shape, from_torch
from onnx_fx.engine.lowering.tensors import truth_of
from onnx_fx.fallbacks import Refused
from onnx_fx.loops.operands import Ragged, Stacked
from onnx_fx.ops import sequence, sizes

# Outside a loop, a compiled graph may hold a sequence as a bare stacked tensor.
AnySequence = list[Tensor] | Tensor | Stacked | Ragged


def dims(shape: Sequence[Any]) -> tuple[Any, ...]:
    """Sizes that `==` compares without assuming anything."""
    return tuple(map(from_torch, shape))


def shared_sizes(first: Sequence[Any], second: Sequence[Any]) -> tuple[Any, ...]:
    if len(first) != len(second):
        raise Refused("the elements of a sequence differ in rank")
    return tuple(a if from_torch(a) == from_torch(b) else None for a, b in zip(first, second))


def _integers(numbers: Sequence[Any], like: Tensor) -> Tensor:
    return sizes.vector_tensor(list(numbers), torch.int64, like.device)


def as_ragged(elements: Stacked | Ragged) -> Ragged:
    if isinstance(elements, Ragged):
        return elements
    rows = elements.rows
    count, *shape = rows.shape
    starts = torch.arange(count, device=rows.device).unsqueeze(1) * sizes.product(shape)
    table = torch.cat([starts, _integers(shape, rows).expand(count, -1)], 1)
    return Ragged(rows.flatten(), table, tuple(shape))


def _joined(first: Stacked | Ragged, second: Stacked | Ragged) -> Stacked | Ragged:
    if first[0].dtype != second[0].dtype:
        raise Refused("the elements of a sequence differ in type")
    are_stacked = isinstance(first, Stacked) and isinstance(second, Stacked)
    if are_stacked and dims(first[0].shape[1:]) == dims(second[0].shape[1:]):
        return Stacked(torch.cat([first[0], second[0]]))
    a, b = as_ragged(first), as_ragged(second)
    shared = shared_sizes(a.sizes, b.sizes)
    shift = _integers([a.elements.size(0), *[0] * len(shared)], a.table)
    return Ragged(
        torch.cat([a.elements, b.elements]), torch.cat([a.table, b.table + shift]), shared
    )


def in_tensors(elements: AnySequence) -> Stacked | Ragged:
    """A list must have elements."""
    if not isinstance(elements, list):
        return Stacked(elements) if isinstance(elements, Tensor) else elements
    if len({(dims(x.shape), x.dtype) for x in elements}) == 1:
        return Stacked(torch.stack(elements))
    whole, *others = (in_tensors([x]) for x in elements)
    for other in others:
        whole = _joined(whole, other)
    return whole


def length(elements: AnySequence) -> Any:
    if isinstance(elements, list):
        return len(elements)
    return (
        elements.table.size(0) if isinstance(elements, Ragged) else in_tensors(elements)[0].size(0)
    )


def _is_empty(elements: AnySequence) -> bool:
    return from_torch(length(elements)) == 0


def _shape_of(whole: Ragged, entry: Tensor) -> list[int]:
    return [sizes.read_int(entry[i]) if n is None else n for i, n in enumerate(whole.sizes, 1)]


def at(input_sequence: AnySequence, position: Any) -> Tensor:
    if isinstance(input_sequence, list) and (isinstance(position, int) or not input_sequence):
        return input_sequence[position if input_sequence else 0]
    whole = in_tensors(input_sequence)
    if isinstance(whole, Stacked):
        return whole.rows.select(0, position)
    entry = whole.table.select(0, position)
    shape = _shape_of(whole, entry)
    checked_shape(shape)
    positions = torch.arange(sizes.product(shape), device=entry.device) + entry[0]
    return whole.elements[positions].reshape(shape)


def as_list(sequence: AnySequence) -> AnySequence:
    return list(sequence) if isinstance(sequence, list) else in_tensors(sequence)


def extend(first: AnySequence, rest: AnySequence) -> AnySequence:
    if isinstance(first, list) and isinstance(rest, list):
        return first + rest
    if _is_empty(first) or _is_empty(rest):
        return as_list(rest if _is_empty(first) else first)
    return _joined(in_tensors(first), in_tensors(rest))


def _cut(elements: AnySequence, position: Any, dropped: int) -> tuple[Stacked, Stacked]:
    """The elements before a position, and those after the ones that are dropped there."""
    whole = in_tensors(elements)
    if not isinstance(whole, Stacked):
        raise Refused("a sequence whose elements differ in shape is changed other than at its end")
    count, given = from_torch(whole.rows.size(0)), from_torch(position)
    builder.check(indices.within(given + count, 2 * count + 1 - dropped), "a position is invalid")
    return Stacked(whole.rows[:position]), Stacked(whole.rows[position:][dropped:])


def insert(input_sequence: AnySequence, tensor: Tensor, position: Any = None) -> AnySequence:
    if isinstance(input_sequence, list) and isinstance(position, int | None):
        return sequence.insert_in_place(list(input_sequence), tensor, position)
    if position is None:
        return extend(input_sequence, [tensor])
    before, after = _cut(
        Stacked(tensor.unsqueeze(0)[:0]) if _is_empty(input_sequence) else input_sequence,
        position,
        0,
    )
    return extend(extend(before, [tensor]), after)


def erase(input_sequence: AnySequence, position: Any = -1) -> AnySequence:
    if isinstance(input_sequence, list) and (isinstance(position, int) or not input_sequence):
        elements = list(input_sequence)
        elements.pop(position if elements else 0)
        return elements
    return extend(*_cut(input_sequence, position, 1))


def concat(input_sequence: AnySequence, axis: int, new_axis: bool = False) -> Tensor:
    if isinstance(input_sequence, list):
        return sequence.concat(input_sequence, axis, new_axis)
    whole = in_tensors(input_sequence)
    if isinstance(whole, Stacked):
        return sequence.concat(whole.rows, axis, new_axis)  # type: ignore[arg-type]
    if not new_axis and axis not in (0, -len(whole.sizes)):
        raise Refused("elements that differ in shape are joined on an inner axis")
    kept = 1 if new_axis else 2
    are_alike = (whole.table[:, kept:] == whole.table[0, kept:]).all()
    builder.assume(truth_of(are_alike), "elements that are joined have the same sizes")
    row = _shape_of(whole, whole.table[0])
    if new_axis:
        return whole.elements.reshape([length(whole), *row]).movedim(0, axis)
    return whole.elements.reshape([sizes.read_int(whole.table[:, 1].sum()), *row[1:]])


def split_evenly(input: Tensor, size: Any, axis: int, keepdims: bool) -> AnySequence:
    if from_torch(size) != 1:
        return sequence.split_evenly(input, size, axis, keepdims)
    axis = axis + input.dim() if axis < 0 else axis
    return Stacked((input.unsqueeze(axis + 1) if keepdims else input).movedim(axis, 0))


def split_to_sequence(
    input: Tensor, split: Tensor | None = None, axis: int = 0, keepdims: bool = True
) -> AnySequence:
    if split is None:
        return split_evenly(input, 1, axis, keepdims)
    return sequence.split_to_sequence(input, split, axis, keepdims)


STAND_INS: dict[Any, Any] = {
    sequence.length: length,
    sequence.length_tensor: lambda s, device: torch.full([], length(s), device=device),
    sequence.at: at,
    sequence.as_list: as_list,
    sequence.as_optional_list: lambda elements: None if elements is None else as_list(elements),
    sequence.extend: extend,
    sequence.insert: insert,
    sequence.insert_in_place: insert,
    sequence.erase: erase,
    sequence.concat: concat,
    sequence.split_evenly: split_evenly,
    sequence.split_to_sequence: split_to_sequence,
}
