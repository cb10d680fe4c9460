"""Operators that onnxruntime had before ONNX did, and that exports of that time hold."""

from torch import Tensor

from onnx_fx.common.graphs import MICROSOFT
from onnx_fx.ops import (
    convolution,
    creation,
    indexing,
    padding,
    rearranging,
    sampling,
    sliding,
    sorting,
)
from onnx_fx.ops.registry import choices, op

op("GatherND", MICROSOFT)(indexing.gather_nd)
op("GridSample", MICROSOFT)(sampling.grid_sample)
op("Trilu", MICROSOFT)(rearranging.trilu)


@op("Range", MICROSOFT)
def range_(start: Tensor, limit: Tensor, delta: Tensor | None = None) -> Tensor:
    return creation.range_(start, limit, start.new_ones([]) if delta is None else delta)


@op("ExpandDims", MICROSOFT)
def expand_dims(x: Tensor, axis: int) -> Tensor:
    return x.unsqueeze(axis)


@op("Pad", MICROSOFT)
@choices(mode=("constant", "reflect", "edge"))
def pad(data: Tensor, pads: list[int], value: Tensor | None, mode: str = "constant") -> Tensor:
    return padding.pad(data, pads, value, None, mode)


@op("Unique", MICROSOFT)
def unique(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    values, _, inverse, counts = sorting.unique(x, None, False)
    return values, inverse, counts


@op("MatMulInteger16", MICROSOFT)
def matmul_integer16(a: Tensor, b: Tensor) -> Tensor:
    """In float64, which is exact for sums of up to 2**23 products and exists on every GPU."""
    return (a.double() @ b.double()).long().int()


@op("ConvTransposeWithDynamicPads", MICROSOFT)
@choices(auto_pad=sliding.AUTO_PADS)
def conv_transpose_with_dynamic_pads(
    x: Tensor,
    w: Tensor,
    pads: list[int] | None,
    b: Tensor | None,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    output_padding: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    return convolution.conv_transpose(
        x, w, b, auto_pad, dilations, group, kernel_shape, output_padding, None, pads, strides
    )
