"""Operators that cut, repeat or reorder a tensor."""

import torch
from torch import Tensor

from onnx_fx.ops.guards import guard_or_false
from onnx_fx.ops.registry import choices, op
from onnx_fx.ops.widening import restored, widened


@op("Split")
def split_(
    input: Tensor,
    output_count: int,
    split: list[int] | None = None,
    axis: int = 0,
    num_outputs: int | None = None,
) -> list[Tensor]:
    if num_outputs is not None and num_outputs != output_count:
        raise ValueError(f"num_outputs is {num_outputs}, but the node has {output_count} outputs")
    if split is not None and len(split) > 0:
        if len(split) != output_count:
            raise ValueError(f"{len(split)} sizes are given for {output_count} outputs")
        return list(torch.split_with_sizes(input, split, axis))
    size = input.size(axis)
    sizes = [size // output_count for _ in range(output_count)]
    if guard_or_false(size % output_count != 0):
        part = size // output_count + 1
        sizes = [max(0, min(part, size - i * part)) for i in range(output_count)]
    return list(torch.split_with_sizes(input, sizes, axis))


@op("Tile", since=6)
def tile(input: Tensor, repeats: list[int]) -> Tensor:
    if len(repeats) != input.dim():
        raise ValueError(f"{len(repeats)} repeats are given for {input.dim()} axes")
    return input.repeat(repeats)


@op("Tile")
def tile_one_axis(input: Tensor, tiles: int, axis: int) -> Tensor:
    repeats = [1 for _ in range(input.dim())]
    repeats[axis] = tiles
    return input.repeat(repeats)


@op("DepthToSpace")
@choices(mode=("DCR", "CRD"))
def depth_to_space(input: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = input.shape
    depth = channels // (blocksize * blocksize)
    if mode == "DCR":
        blocks = input.unflatten(1, [blocksize, blocksize, depth]).permute(0, 3, 4, 1, 5, 2)
    else:
        blocks = input.unflatten(1, [depth, blocksize, blocksize]).permute(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * blocksize, width * blocksize)


@op("SpaceToDepth")
@choices(mode=("DCR", "CRD"))
def space_to_depth(input: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, depth, height, width = input.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = input.reshape(batch, depth, rows, blocksize, columns, blocksize)
    order = [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]
    return blocks.permute(order).flatten(1, 3)


@op("Trilu", since=14)
def trilu(input: Tensor, k: int = 0, upper: bool = True) -> Tensor:
    return restored(widened(input).triu(k) if upper else widened(input).tril(k), input)


@op("ReverseSequence", since=10)
@choices(batch_axis=(0, 1), time_axis=(0, 1))
def reverse_sequence(
    input: Tensor, sequence_lens: Tensor, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    if batch_axis == time_axis:
        raise ValueError("batch_axis and time_axis must differ")
    steps = torch.arange(input.size(time_axis), device=input.device).unsqueeze(batch_axis)
    lengths = sequence_lens.unsqueeze(time_axis)
    # A negative length gives a negative position, which `gather` refuses.
    positions = torch.where((steps < lengths) | (lengths < 0), lengths - 1 - steps, steps)
    positions = positions.reshape(list(positions.shape) + [1 for _ in range(input.dim() - 2)])
    return restored(widened(input).gather(time_axis, positions.expand(input.shape)), input)
