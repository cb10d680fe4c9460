"""The same model, in a form for which onnxruntime takes no shortcuts that cost precision."""

import itertools
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnx_fx.common import graphs
from onnx_fx.frontend.read import Source, read
from onnx_fx.frontend.read.protos import messages
from onnx_fx.frontend.read.source import to_own_proto

ROUNDS = "onnxruntime rounds activations at the file's accuracy_level"
SATURATES = "onnxruntime's products of uint8 and int8 saturate on a CPU without VNNI"

# For each product of levels, the positions of its right operands and of their zero points.
_RIGHT_OPERANDS = {
    "ConvInteger": [(1, 3)],
    "DynamicQuantizeLSTM": [(1, 9), (2, 11)],
    "DynamicQuantizeMatMul": [(1, 3)],
    "MatMulInteger": [(1, 3)],
    "MatMulIntegerToFloat": [(1, 5)],
    "QAttention": [(1, 7)],
    "QGemm": [(3, 5)],
    "QLinearConv": [(3, 5)],
    "QLinearMatMul": [(3, 5)],
}


class ExactForm(NamedTuple):
    model: onnx.ModelProto
    causes: list[str]  # why the original may give other results


def _drop_accuracy_level(node: onnx.NodeProto) -> bool:
    levels = [a for a in node.attribute if a.name == "accuracy_level" and a.i > 1]
    for level in levels:
        level.i = 0
    return bool(levels)


class _Unsigning:
    """Adds 128 to int8 operands and to their zero points. Products of two uint8 are exact."""

    def __init__(self, source: Source) -> None:
        nodes = graphs.all_nodes(read(source, None)[1].graph)
        values = [value for node in nodes for value in node.inputs if value is not None]
        self._signed = {value.name for value in values if value.dtype == TensorProto.INT8}
        self._names = (f"onnx_fx::unsigned_{number}" for number in itertools.count())
        self.has_changed = False

    def _add(self, nodes: list[onnx.NodeProto], op_type: str, *inputs: str, **given: object) -> str:
        nodes.append(helper.make_node(op_type, inputs, [next(self._names)], **given))  # type: ignore[arg-type]
        return nodes[-1].output[0]

    def _unsigned(self, nodes: list[onnx.NodeProto], name: str) -> str:
        total = self._add(nodes, "Constant", value=numpy_helper.from_array(np.array(128, np.int32)))
        if name:
            wide = self._add(nodes, "Cast", name, to=TensorProto.INT32)
            total = self._add(nodes, "Add", wide, total)
        return self._add(nodes, "Cast", total, to=TensorProto.UINT8)

    def change(self, graph: onnx.GraphProto) -> None:
        for index in reversed(range(len(graph.node))):
            node, added = graph.node[index], list[onnx.NodeProto]()
            is_product = node.domain in ("", graphs.MICROSOFT) and node.op_type in _RIGHT_OPERANDS
            for levels, zero_point in _RIGHT_OPERANDS[node.op_type] if is_product else ():
                if node.input[levels] in self._signed and node.input[0] not in self._signed:
                    node.input.extend([""] * (zero_point + 1 - len(node.input)))
                    for position in (levels, zero_point):
                        node.input[position] = self._unsigned(added, node.input[position])
                    self.has_changed = True
            for new in reversed(added):
                graph.node.insert(index, new)


def exact_form(source: Source) -> ExactForm | None:
    """None if onnxruntime has no such shortcut for the model."""
    model = to_own_proto(source)[0]
    parts = list(messages(model))
    nodes = [part for part in parts if isinstance(part, onnx.NodeProto)]
    causes = []
    if [node for node in nodes if node.domain == graphs.MICROSOFT and _drop_accuracy_level(node)]:
        causes.append(ROUNDS)
    if any(node.op_type in _RIGHT_OPERANDS for node in nodes):
        unsigning = _Unsigning(source)
        for part in parts:
            if isinstance(part, onnx.GraphProto):
                unsigning.change(part)
        causes += [SATURATES] * unsigning.has_changed
    return ExactForm(model, causes) if causes else None
