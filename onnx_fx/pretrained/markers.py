"""Inputs that are added to a decoder's graph to tell it a count. See `ops/caching.py`."""

import onnx_ir as ir
import torch
from torch import Tensor

from onnx_fx.common import graphs
from onnx_fx.frontend.rewrite.editing import Writer
from onnx_fx.ops.registry import is_supplied

PREFIX = "onnx_fx_"
PAST, LOGITS, REACH = f"{PREFIX}past_tokens", f"{PREFIX}kept_logits", f"{PREFIX}positions_reached"
# torch.compile would make a graph of its own for each smaller size.
LEAST_SIZE = 2


def dropped(window: int) -> str:
    """The marker of how many rows the layers with this window have dropped, plus `LEAST_SIZE`."""
    return f"{PREFIX}dropped_rows_{window}"


def tensor(count: int, like: Tensor) -> Tensor:
    return like.new_empty([count, 0], dtype=torch.bool)


def value(graph: ir.Graph, name: str) -> ir.Value:
    """The graph's marker of this name, which is added if it is new."""
    if name not in {given.name for given in graph.inputs}:
        graph.inputs.append(ir.val(name, ir.DataType.BOOL, ir.Shape([None, 0])))
    return next(given for given in graph.inputs if given.name == name)


def count(graph: ir.Graph, name: str, writer: Writer) -> ir.Value:
    """The marker's count, as a scalar."""
    shape = writer.value("Shape", [value(graph, name)], ir.DataType.INT64)
    return writer.value("Gather", [shape, writer.constant(0)], ir.DataType.INT64)


def is_contrib(node: ir.Node | None, *op_types: str) -> bool:
    """Whether the node is one of these operators of onnxruntime, with onnxruntime's meaning."""
    is_named = node is not None and node.domain == graphs.MICROSOFT and node.op_type in op_types
    return is_named and not is_supplied(node)  # type: ignore[arg-type]
