"""Compute a float16 model in float32, as onnxruntime does on a CPU.

Converters to float16 retype every value, also squares, sums and positions that float16 cannot hold.
Their files work only because the runtime does not round between nodes. So the weights and the
results of arithmetic become float32 here. Values stay float16 where that can be observed: at the
inputs and outputs of graphs and bodies, in sequences, and at the operators that `_computes` leaves
out. Casts join the two, and like all Casts they follow `.float()` and `.half()`.
"""

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir import DataType
from torch import nn

from onnx_fx.common import dtypes, graphs
from onnx_fx.frontend.rewrite.editing import Writer, readers
from onnx_fx.ops.registry import BUILT_IN, is_fixed, is_standard, is_supplied

_NARROW, _WIDE = ir.TensorType(DataType.FLOAT16), ir.TensorType(DataType.FLOAT)
_QUANTISERS = ("QuantizeLinear", "StraightThroughQuantize")
# What these give depends on the type itself.
_TYPED = (*_QUANTISERS, "BitCast", "IsInf")
# These hand on float16 as it is, so a Cast before them rounds.
_MOVING = (
    *("Compress", "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND"),
    *("Identity", "Reshape", "Shape", "Size", "Slice", "Split", "Squeeze", "Transpose"),
    "Unsqueeze",
)
# From ordinary operands, these soon make more than 65,504.
_GROWING = (
    *("CumProd", "CumSum", "Exp", "Pow", "Reciprocal", "ReduceL1", "ReduceL2", "ReduceProd"),
    *("ReduceSum", "ReduceSumSquare"),
)


def _is_ours(node: ir.Node, op_type: str) -> bool:
    return (node.domain, node.op_type) == (graphs.INTERNAL, op_type)


def _computes(node: ir.Node | None) -> bool:
    """Whether the node does arithmetic in whichever float type its operands have."""
    if node is None or is_standard(node, "Cast", *_MOVING):
        return False
    if _is_ours(node, "Layer"):
        return True
    if _is_ours(node, "AppendRows") or "in_place" in node.attributes:
        return False  # it must write to the caller's cache, and not to a copy
    is_built_in = (node.domain, node.op_type) in BUILT_IN and not is_supplied(node)
    is_typed = node.op_type in _TYPED or {"dtype", "output_datatype"} & set(node.attributes)
    values = [*filter(None, node.inputs), *filter(graphs.is_used, node.outputs)]
    return (
        is_built_in
        and not (is_typed or node.domain.startswith("ai.onnx.") or any(graphs.bodies(node)))
        and all(isinstance(value.type, ir.TensorType) for value in values)
    )


def _simplify_cast(node: ir.Node) -> None:
    """Spell a conversion to float16 as a Cast, or as an Identity if it changes nothing."""
    source = node.inputs[0]
    if source is not None and node.outputs[0].type == _NARROW:
        node.resize_inputs(1)
        node.attributes.clear()
        node.op_type = "Identity" if source.type == _NARROW else "Cast"
        if node.op_type == "Cast":
            node.attributes.add(ir.AttrInt64("to", dtypes.FLOAT16))


def _needs_range(node: ir.Node) -> bool:
    """Whether the result of a widened node is to stay float32 after `.half()`."""
    x = node.inputs[0] if node.inputs else None
    if is_standard(node, "Cast"):
        return x is not None and x.dtype is not None and x.dtype.is_integer()
    return is_standard(node, *_GROWING) or (is_standard(node, "Mul") and x is node.inputs[1])


class _Widener:
    def __init__(self, root: nn.Module) -> None:
        self._root = root
        # The values that the file has as float16, and that are float32 now.
        self._widened: set[ir.Value] = set()
        self._converted: dict[ir.Value, ir.Value] = {}

    def graph(self, graph: ir.Graph) -> None:
        for node in list(graph):
            for _, body in graphs.bodies(node):
                self.graph(body)
            if is_standard(node, "Cast"):
                self._cast(node)
            elif self._is_wide(node):
                self._widen(node)
            else:
                self._keep(node)
        graph.outputs[:] = [self._other(v) if v in self._widened else v for v in graph.outputs]

    def _is_wide(self, node: ir.Node) -> bool:
        if _is_ours(node, "Weight") or _is_ours(node, "Layer"):
            return any(output.type == _NARROW for output in node.outputs)
        operands = [v for i, v in enumerate(node.inputs) if v and not is_fixed(node, i)]
        if is_standard(node, *_MOVING):
            return not self._widened.isdisjoint(operands) and all(v.type for v in operands)
        return any(map(self._was_narrow, operands)) and _computes(node)

    def _was_narrow(self, value: ir.Value) -> bool:
        return value.type == _NARROW or value in self._widened

    def _cast(self, node: ir.Node) -> None:
        source, (result,) = node.inputs[0], node.outputs
        of_values = (n for n in readers(result) if not is_standard(n, "Shape", "Size"))
        if result.type == _NARROW and all(map(_computes, of_values)):
            node.attributes.add(ir.AttrInt64("to", dtypes.FLOAT))
            self._widen(node)
        elif result.dtype == DataType.STRING:
            self._keep(node)
        elif source and result.type == _WIDE and self._was_narrow(source):
            node.meta["needs_range"] = True  # in the opinion of the model's authors

    def _widen(self, node: ir.Node) -> None:
        node.meta["needs_range"] = _needs_range(node)
        for index, value in enumerate(node.inputs):
            if value and (value.type == _NARROW or self._is_untyped_operand(node, index)):
                node.replace_input_with(index, self._other(value))
        for output in node.outputs:
            if output.type == _NARROW:
                output.type = _WIDE
                self._widened.add(output)

    def _is_untyped_operand(self, node: ir.Node, index: int) -> bool:
        """Whether a layer gets floats of no known type, as from a user's operator."""
        value = node.inputs[index]
        if value is None or value.type is not None or not _is_ours(node, "Layer"):
            return False
        layer = self._root.get_submodule(node.attributes["path"].as_string())
        # After the input and the states comes a recurrent layer's lengths.
        return index < len(node.outputs) and not isinstance(layer, nn.Embedding)

    def _keep(self, node: ir.Node) -> None:
        for index, value in enumerate(node.inputs):
            takes_any = is_fixed(node, index) and node.op_type not in _QUANTISERS
            if value and value in self._widened and not takes_any:
                node.replace_input_with(index, self._other(value))

    def _other(self, value: ir.Value) -> ir.Value:
        """The value as float16 if it was widened, and else as float32."""
        if value not in self._converted:
            if value.const_value is not None:
                tensor = ir.tensor(value.const_value.numpy().astype(np.float32))
                new = ir.Value(type=_WIDE, const_value=tensor)
            else:
                to = DataType.FLOAT16 if value in self._widened else DataType.FLOAT
                new = _writer_after(value).value("Cast", [value], to, to=int(to))
            new.name, new.shape = value.name, value.shape
            new.meta["expected_shape"] = value.meta.get("expected_shape")
            self._converted[value] = new
        return self._converted[value]


def _writer_after(value: ir.Value) -> Writer:
    """Its nodes have a place of their own, so that they add no result to the producer's block."""
    graph, producer, origin = value.graph, value.producer(), ir.node("Cast", [], name=value.name)
    assert graph is not None
    if producer is None:
        return Writer(graph, next(iter(graph), None), origin)
    return Writer.after(producer, origin)


def widen_float16(graph: ir.Graph, root: nn.Module) -> None:
    """`root` holds the graph's layers and weights."""
    nodes = graphs.all_nodes(graph)
    if not any(v and v.type == _NARROW for node in nodes for v in (*node.inputs, *node.outputs)):
        return
    for node in nodes:
        if is_standard(node, "Cast", "CastLike"):
            _simplify_cast(node)
    _Widener(root).graph(graph)
    graphs.drop_dead_nodes(graph)
    root._apply(lambda x: x.float() if x.dtype == torch.float16 else x)
