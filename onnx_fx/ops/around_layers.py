"""What goes before or after a layer of torch's, where the operator accepts more than the layer."""

from torch import Tensor

from onnx_fx.common.graphs import INTERNAL
from onnx_fx.ops import sliding
from onnx_fx.ops.convolution import add_channel_bias
from onnx_fx.ops.guards import guard_or_false, statically_known_true
from onnx_fx.ops.indexing import from_front
from onnx_fx.ops.registry import op
from onnx_fx.ops.sizes import product

op("AddChannelBias", INTERNAL)(add_channel_bias)
op("FromFront", INTERNAL)(from_front)
op("PadEdges", INTERNAL)(sliding.pad)


@op("PadSame", INTERNAL)
def pad_same(x: Tensor, reach: list[int], strides: list[int], auto_pad: str) -> Tensor:
    return sliding.pad(x, sliding.resolve_pads(x, reach, strides, None, auto_pad))


@op("ToRank", INTERNAL)
def to_rank(x: Tensor, rank: int, at_least_two: bool) -> Tensor:
    """`[batch, channels, ...]` with `rank` axes, or with any number if that is 0.

    torch refuses to normalise a single position. `at_least_two` repeats it, which changes nothing.
    Its InstanceNorm refuses an empty batch too, so that gets a row.
    """
    if at_least_two and guard_or_false(x.numel() == 0):
        x = x.new_zeros([1, x.size(1)] + [2 for _ in range(x.dim() - 2)])
    positions = product(list(x.shape[2:]))
    repeat = at_least_two and statically_known_true(positions == 1)
    if not repeat and (rank == 0 or x.dim() == rank):
        return x
    shape = [x.size(0), x.size(1) if x.dim() > 1 else 1] + [1 for _ in range(rank - 3)]
    x = x.reshape(shape + [positions])
    return x.expand(shape + [2]) if repeat else x


@op("ShapedLike", INTERNAL)
def shaped_like(y: Tensor, x: Tensor) -> Tensor:
    """Undo `to_rank(x)`."""
    if guard_or_false(x.numel() == 0):
        return y.flatten()[:0].reshape(x.shape)
    if y.dim() > 2 and statically_known_true(product(list(x.shape[2:])) == 1):
        y = y[..., :1]
    return y if y.dim() == x.dim() else y.reshape(x.shape)


@op("SplitDirections", INTERNAL)
def split_directions(y: Tensor, directions: int, layout: int) -> Tensor:
    """A recurrent layer's outputs as ONNX's `Y`."""
    return y.unflatten(2, [directions, y.size(2) // directions]).transpose(
        1, 2 if layout == 0 else 0
    )
