"""Operators that onnxruntime had before ONNX did, and that exports of that time hold."""

from torch import Tensor

from onnx_fx.common.graphs import MICROSOFT
from onnx_fx.ops import creation, indexing, rearranging, sampling
from onnx_fx.ops.registry import op

op("GatherND", MICROSOFT)(indexing.gather_nd)
op("GridSample", MICROSOFT)(sampling.grid_sample)
op("Trilu", MICROSOFT)(rearranging.trilu)


@op("Range", MICROSOFT)
def range_(start: Tensor, limit: Tensor, delta: Tensor | None = None) -> Tensor:
    return creation.range_(start, limit, start.new_ones([]) if delta is None else delta)


@op("ExpandDims", MICROSOFT)
def expand_dims(x: Tensor, axis: int) -> Tensor:
    return x.unsqueeze(axis)
