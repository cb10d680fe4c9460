"""Give the results of kernels their places in one arena."""

from collections.abc import Sequence

import torch

from onnx_fx.compiler.replay.calls import Buffer, Call
from onnx_fx.fallbacks import Refused
from onnx_fx.library.library import pitch_of

# In floats. Each thread keeps the arena of its largest program.
MAX_ARENA = 2**24


def check_size(floats: int) -> None:
    if floats > MAX_ARENA:
        raise Refused(f"its activations take more than {MAX_ARENA // 2**18} MiB")


def _may_lie_there(copy: Call) -> bool:
    """Whether a part of a concatenation can be written in its place from the start."""
    (source,), (target,) = copy.args, copy.results
    is_dense = torch.empty_strided(*target.layout[:2], device="meta").is_contiguous()
    return is_dense and source.is_whole and source.buffer.kind == target.buffer.kind == "arena"


def _first_fit(uses: Sequence[Sequence[Buffer]]) -> int:
    """Give each buffer the lowest place that is free while it lives, which is often in a cache."""
    last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    ends: dict[Buffer, int] = {}
    size = 0
    for index, buffers in enumerate(uses):
        ends = {buffer: end for buffer, end in ends.items() if last_use[buffer] >= index}
        for new in dict.fromkeys(buffer for buffer in buffers if buffer not in ends):
            length = pitch_of(new.layout.shape.numel())
            for other in sorted(ends, key=ends.__getitem__):
                if new.start + length > other.start:
                    new.start = ends[other]
            ends[new] = new.start + length
            size = max(size, ends[new])
    return size


def placed(calls: Sequence[Call]) -> tuple[list[Call], int]:
    """Return the calls without the copies that this saves, and the size of the arena."""
    inside: dict[Buffer, tuple[Buffer, int]] = {}
    kept = []
    for call in calls:
        if call.is_part and _may_lie_there(call) and call.args[0].buffer not in inside:
            inside[call.args[0].buffer] = call.results[0].buffer, call.results[0].layout.offset
        else:
            kept.append(call)
    for part, (whole, offset) in reversed(inside.items()):  # from the outermost inwards
        outermost, start = inside.get(whole, (whole, 0))
        inside[part] = outermost, start + offset
    uses = [[x.buffer for x in (*call.operands, *call.results)] for call in kept]
    size = _first_fit([[inside.get(x, (x,))[0] for x in use if x.kind == "arena"] for use in uses])
    check_size(size)
    for part, (whole, offset) in inside.items():
        part.start = whole.start + offset
    return kept, size
