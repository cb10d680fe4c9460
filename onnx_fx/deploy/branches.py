"""Add a branch beside each call of a layer in a file's own graph: an adapter, or a residual.

Nothing is traced, so the graph keeps its fused operators, and quantised weights stay as they are.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
from onnx import helper
from onnx_ir.passes import common
from torch import Tensor, nn

from onnx_fx.common import dtypes, graphs
from onnx_fx.fallbacks import Refused
from onnx_fx.frontend import origin
from onnx_fx.frontend.layers.layout import Layout
from onnx_fx.frontend.read.protos import messages, to_proto
from onnx_fx.frontend.rewrite.qoperators import expand_qoperators
from onnx_fx.runtime.qdq import QDQLayer
from onnx_fx.runtime.quantised import QuantisedLinear

_PRODUCTS = ("MatMul", "Gemm", "MatMulNBits", "DynamicQuantizeMatMul")
_INTEGER_PRODUCTS = ("MatMulInteger", "MatMulIntegerToFloat")
_PAIR = ("QuantizeLinear", "DequantizeLinear")
# The first opset in which ONNX's own pair has scales along an axis.
_WITH_AXIS = 13


class _Call(NamedTuple):
    graph: int
    x: str
    node: onnx.NodeProto  # it reads the weight


def _attribute(node: onnx.NodeProto, name: str, default: object) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def _as_qdq(proto: onnx.ModelProto) -> onnx.ModelProto:
    """A QOperator node has no float result to add to."""
    model = ir.serde.deserialize_model(proto)
    model.graph.meta["training_info"] = list(proto.training_info)
    before = set(graphs.all_nodes(model.graph))
    for node in before:
        node.version = model.opset_imports.get(node.domain)
    expand_qoperators(model.graph)
    if not (added := set(graphs.all_nodes(model.graph)) - before):
        return proto
    if any(node.domain == graphs.INTERNAL for node in added):
        raise Refused("its QOperator nodes have their channels last")
    for node in added:
        if node.op_type in _PAIR and model.opset_imports.get("", 0) < _WITH_AXIS:
            node.domain = graphs.MICROSOFT
            model.opset_imports.setdefault(graphs.MICROSOFT, 1)
    model.ir_version = max(model.ir_version, 4)
    graphs.drop_dead_nodes(model.graph)
    common.NameFixPass()(model)
    return to_proto(model)


class Branches:
    """A file's graph and its bodies, with the file's tensors by their `state_dict` keys."""

    def __init__(self, record: dict[str, Any], layers: Sequence[nn.Module]) -> None:
        """`layers` are those that will get a branch."""
        self._record, self._layouts = record, list(record["tensors"])
        self._model = onnx.ModelProto.FromString(record["model"])
        if any(isinstance(layer, QDQLayer) for layer in layers):
            self._model = _as_qdq(self._model)
        self._graphs = [g for g in messages(self._model.graph) if isinstance(g, onnx.GraphProto)]
        self._tensors: dict[str, tuple[onnx.TensorProto, bool]] = {}
        self._types: dict[str, int] = {}
        self._readers: dict[str, list[tuple[int, onnx.NodeProto]]] = defaultdict(list)
        self._makers: dict[tuple[int, str], onnx.NodeProto] = {}
        self._names: set[str] = set()
        # By graph and value: the nodes that follow the one that made the value.
        self._added: dict[tuple[int, str], list[onnx.NodeProto]] = {}
        for number, graph in enumerate(self._graphs):
            self._names.update(value.name for value in [*graph.input, *graph.initializer])
            for tensor in graph.initializer:
                self._types[tensor.name] = tensor.data_type
                if (index := origin.index_of(tensor)) is not None:
                    layout = record["tensors"][index]
                    for key in layout.get("keys", ()):
                        self._tensors[key] = tensor, layout["transposed"]
            for node in graph.node:
                self._names.update(node.output)
                self._makers.update({(number, name): node for name in node.output})
                for name in dict.fromkeys(node.input):
                    self._readers[name].append((number, node))

    def _new_name(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def _products(self, name: str, has_columns: bool, others: Sequence[str]) -> Iterator[_Call]:
        """Each product with a weight, which nodes of the types in `others` may read too.

        `has_columns` says that the weight's second axis is the layer's outputs.
        """
        for number, node in self._readers[name]:
            if node.op_type in ("Identity", "Transpose", *_PAIR):
                turns = node.op_type == "Transpose" and _attribute(node, "perm", [1, 0]) == [1, 0]
                yield from self._products(node.output[0], has_columns != turns, others)
            elif node.op_type in _INTEGER_PRODUCTS and (number, node.input[0]) in self._makers:
                yield _Call(number, self._makers[number, node.input[0]].input[0], node)
            elif node.op_type in _PRODUCTS and node.input[1] == name:
                is_plain = _attribute(node, "alpha", 1) == 1 and not _attribute(node, "transA", 0)
                if not is_plain or has_columns == bool(_attribute(node, "transB", 0)):
                    raise Refused(f"{node.name!r} multiplies by the weight in another way")
                yield _Call(number, node.input[0], node)
            elif node.op_type not in others:
                raise Refused(f"a {node.op_type} reads the weight {name!r}")

    def _other_calls(self, name: str, op_type: str) -> Iterator[_Call]:
        """Each convolution with a weight, or each look-up in it."""
        position = 0 if op_type == "Gather" else 1
        for number, node in self._readers[name]:
            if node.op_type in ("Identity", *_PAIR):
                yield from self._other_calls(node.output[0], op_type)
            elif node.op_type == op_type and node.input[position] == name:
                yield _Call(number, node.input[1 - position], node)
            elif node.op_type != "Shape":
                raise Refused(f"a {node.op_type} reads the weight {name!r}")

    def _ends(self, call: _Call, layer: nn.Module) -> list[onnx.NodeProto]:
        """The nodes that make the layer's result. Quantisers repeat a DequantizeLinear."""
        grids = layer.grids if isinstance(layer, QDQLayer) else {}
        steps = ["Cast", "Mul"] if call.node.op_type == "MatMulInteger" else []
        steps += [*_PAIR, "Add"] if "product" in grids else ["Add?"] * ("output" in grids)
        ends = [call.node]
        for step in [*steps, *_PAIR * ("output" in grids)]:
            after = [pair for node in ends for pair in self._readers[node.output[0]]]
            if {(n, node.op_type) for n, node in after} == {(call.graph, step.rstrip("?"))}:
                ends = [node for _, node in after]
            elif not step.endswith("?"):
                raise Refused(f"the result of {call.node.name!r} does not go to one {step}")
        return ends

    def _calls(self, path: str, layer: nn.Module, others: Sequence[str]) -> tuple[list[_Call], int]:
        """The layer's calls, and the type of float that they compute in."""
        is_packed = isinstance(layer, QuantisedLinear)
        keys = [f"{path}.{name}" for name in (("levels", "scales") if is_packed else ("weight",))]
        if not self._tensors.keys() >= set(keys) or self._model.ir_version < 4:
            raise Refused(f"the weight of {path!r} is not an initializer alone")
        (weight, transposed), dtype = self._tensors[keys[0]], self._tensors[keys[-1]][0].data_type
        if isinstance(layer, nn.Linear):
            has_columns = getattr(layer, "transposed", True) if is_packed else transposed
            calls = [*self._products(weight.name, has_columns, others)]
        elif isinstance(layer, nn.Embedding):
            calls = [*self._other_calls(weight.name, "Gather")]
        else:
            is_transposed = getattr(layer, "transposed", False)
            calls = [*self._other_calls(weight.name, "ConvTranspose" if is_transposed else "Conv")]
        if not calls:
            raise Refused(f"only a function reads the weight of {path!r}")
        if dtype not in dtypes.FLOATS:  # that of the scale, then
            scale = self._readers[weight.name][0][1].input[1:2]
            dtype = next((self._types[n] for n in scale if n in self._types), dtypes.FLOAT)
        return calls, dtype

    def _add(self, call: _Call, layer: nn.Module, scope: str, nodes: list[onnx.NodeProto]) -> None:
        """Add to the call's result that of `nodes`, each of which takes the one before's."""
        for last in self._ends(call, layer):
            y, chain, value = last.output[0], [], call.x
            for given in nodes:
                chain.append(node := onnx.NodeProto())
                node.CopyFrom(given)
                node.input[[*node.input].index("")] = value
                node.output.append(value := self._new_name(f"{y}_{given.name}"))
                node.name = f"{scope}{given.name}/{value}"
            last.output[0] = own = self._new_name(f"{y}_base")
            chain.append(helper.make_node("Add", [own, value], [y], f"{scope}sum/{own}"))
            self._added[call.graph, own] = chain

    def add_adapter(self, path: str, layer: nn.Module, a: Tensor, b: Tensor) -> None:
        """Add `x @ a @ b` to a linear layer. An embedding that is tied to it stays as it is."""
        calls, number = self._calls(path, layer, ("Gather", "Shape"))
        dtype, nodes = ir.DataType(number), []
        for letter, factor in zip("AB", (a, b)):
            name = self._new_name(f"{path}.lora_{letter}.weight")
            array = dtypes.to_numpy(factor.to("cpu", dtypes.torch_dtype(dtype)).contiguous(), dtype)
            self._model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
            nodes.append(helper.make_node("MatMul", ["", name], [], f"lora_{letter}"))
        for call in calls:
            self._add(call, layer, f"/{path.replace('.', '/')}/", nodes)

    def _residual(self, path: str, layer: nn.Module, buffer: str, dtype: int) -> str:
        """The name of a new tensor, which `save` fills from one of the layer's buffers."""
        is_weight, shape = buffer == "residual", layer.get_buffer(buffer).shape
        transposed = is_weight and isinstance(layer, nn.Linear)
        name = self._new_name(f"{path}_residual.{'weight' if is_weight else 'bias'}")
        place = self._model.graph.initializer.add(
            name=name, data_type=dtype, dims=shape[::-1] if transposed else shape
        )
        place.external_data.add(key=graphs.INTERNAL, value=str(len(self._layouts)))
        self._layouts.append(Layout((f"{path}.{buffer}",), transposed=transposed)._asdict())
        return name

    def add_residuals(self, path: str, layer: nn.Module, buffers: Sequence[str]) -> None:
        """Add the layer's operator once more, with the residuals for its weight and its bias."""
        calls, dtype = self._calls(path, layer, ("Shape",))
        names = {buffer: self._residual(path, layer, buffer, dtype) for buffer in buffers}
        is_linear = isinstance(layer, nn.Linear)
        for call in calls:
            nodes = []
            if weight := names.get("residual"):
                op_type = "MatMul" if is_linear else call.node.op_type
                inputs = [weight, ""] if op_type == "Gather" else ["", weight]
                nodes.append(helper.make_node(op_type, inputs, [], "residual"))
                nodes[0].attribute.extend([] if is_linear else call.node.attribute)
            if (bias := names.get("bias_residual")) and nodes:
                nodes.append(helper.make_node("Add", ["", bias], [], "residual_bias"))
            elif bias:
                call = call._replace(x=bias)
            self._add(call, layer, f"/{path.replace('.', '/')}_", nodes)

    def record(self) -> dict[str, Any]:
        """The record with the branches in its model."""
        for number, graph in enumerate(self._graphs):
            for position in reversed(range(len(graph.node))):
                outputs = graph.node[position].output
                for node in self._added.get((number, outputs[0] if outputs else ""), [])[::-1]:
                    graph.node.insert(position + 1, node)
        return self._record | {"model": self._model.SerializeToString(), "tensors": self._layouts}
