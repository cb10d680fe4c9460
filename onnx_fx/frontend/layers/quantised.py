"""Make weights that a file stores as integers trainable.

`DequantizeLinear(levels)` becomes a float weight that is quantised again on every call, with the
file's scale and a straight-through gradient. `save` writes the levels that a call would use.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir import DataType

from onnx_fx.common import dtypes, graphs
from onnx_fx.frontend.layers import flow
from onnx_fx.frontend.layers.layout import Grid
from onnx_fx.frontend.layers.stored import Stored, collect
from onnx_fx.frontend.rewrite.editing import Writer
from onnx_fx.frontend.rewrite.fake_quantisation import is_built_in
from onnx_fx.ops.quantisation.linear import dequantize_linear

# Floats take four times the memory, so a larger model has only those weights that the user names.
_MOST_BYTES = 1 << 28


class Thawed(NamedTuple):
    levels: ir.TensorProtocol
    floats: ir.TensorProtocol
    grid: Grid


def grid_at(node: ir.Node, dtype: DataType) -> Grid | None:
    """The grid of a node that quantises or dequantises, if it is stored and has no blocks."""
    if node.attributes.get_int("block_size"):
        return None
    scale, given = graphs.constant(graphs.input_at(node, 1)), graphs.input_at(node, 2)
    if scale is None or (given is not None and given.const_value is None):
        return None
    zero = graphs.constant(given)
    zeros = [0] * scale.size if zero is None else zero.astype(np.int64).ravel().tolist()
    scales = scale.astype(np.float32).ravel().tolist()
    return Grid(tuple(scales), tuple(zeros), node.attributes.get_int("axis", 1), int(dtype))


def _grid(stored: Stored) -> Grid | None:
    """The one grid on which all readers dequantise the tensor."""
    if not stored.has_place or not stored.tensor.dtype.is_integer() or not stored.tensor.size:
        return None
    grids = {
        grid_at(node, stored.tensor.dtype)
        if index == 0 and is_built_in(node, "DequantizeLinear")
        else None
        for value in stored.values
        for node, index in value.uses()
    }
    is_returned = any(value.is_graph_output() for value in stored.values)
    return grids.pop() if len(grids) == 1 and not is_returned else None


def _floats(stored: Stored, grid: Grid) -> np.ndarray | None:
    """The weight, if quantising it gives the file's levels back."""
    levels = stored.read()
    try:
        floats = dequantize_linear(levels, *grid.parameters(), torch.float32, grid.axis)
        return floats.numpy() if grid.levels(floats).long().equal(levels.long()) else None
    except (RuntimeError, IndexError):  # the operator reports it, if the node ever runs
        return None


def _quantise_on_call(value: ir.Value, floats: ir.TensorProtocol, grid: Grid) -> None:
    value.const_value, value.type = floats, ir.TensorType(DataType.FLOAT)
    for node, _ in list(value.uses()):
        writer = Writer.before(node)
        scale = writer.constant(grid.scales, DataType.FLOAT)
        zero = writer.constant(grid.zero_points, DataType(grid.level_type))
        operator, inputs = "onnx_fx::StraightThroughQuantize", [value, scale, zero]
        levels = writer.value(operator, inputs, DataType.FLOAT, axis=grid.axis, straight_through=1)
        levels.name, levels.shape = value.name, value.shape
        node.replace_input_with(0, levels)


def _is_qdq(graph: ir.Graph) -> bool:
    """Whether activations pass through quantising pairs, whose levels are floats by now."""
    nodes = [node for node in graphs.all_nodes(graph) if is_built_in(node, "DequantizeLinear")]
    paired = [x for node in nodes if (x := node.inputs[0]) and x.dtype in dtypes.FLOATS]
    return bool(paired) and not flow.static_values(graph).issuperset(paired)


def thaw(
    graph: ir.Graph, in_file: Iterable[ir.TensorProtocol], trainable: Collection[str]
) -> list[Thawed]:
    """Put floats in place of the integer weights of a QDQ model, and of those in `trainable`."""
    is_qdq = _is_qdq(graph)
    if not is_qdq and not trainable:
        return []
    stored = dict.fromkeys(collect(graph, in_file).values())
    grids = {item: grid for item in stored if (grid := _grid(item))}
    takes_all = is_qdq and sum(item.tensor.nbytes for item in grids) <= _MOST_BYTES
    thawed = []
    for item, grid in grids.items():
        is_wanted = item.name in trainable or (takes_all and item.shape != ())
        if is_wanted and (array := _floats(item, grid)) is not None:
            thawed.append(Thawed(item.tensor, ir.tensor(array, name=item.tensor.name), grid))
            for value in item.values:
                _quantise_on_call(value, thawed[-1].floats, grid)
    return thawed
