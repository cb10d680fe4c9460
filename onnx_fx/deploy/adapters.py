"""Write peft's LoRA adapters into a file's own graph, beside the weights that they adapt.

Nothing is traced, so the graph keeps its fused operators, and quantised weights stay as they are.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx import helper
from torch import nn

from onnx_fx._torch.modules import has_hooks
from onnx_fx.common import dtypes
from onnx_fx.fallbacks import LOG, Refused
from onnx_fx.frontend import origin
from onnx_fx.frontend.read.protos import messages
from onnx_fx.runtime.quantised import QuantisedLinear

_PRODUCTS = ("MatMul", "Gemm", "MatMulNBits", "DynamicQuantizeMatMul")
_INTEGER_PRODUCTS = ("MatMulInteger", "MatMulIntegerToFloat")
# They read a weight that is tied to an embedding, which the adapter leaves alone.
_OTHER_READERS = ("Gather", "Shape")


def _factors(layer: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
    """`a` and `b` such that the active adapters add `x @ a @ b`. None if they add nothing."""
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if any(map(has_hooks, layer.modules())) or (layer.merged and layer.disable_adapters):
        raise Refused("an adapter has hooks, or is both merged and disabled")
    if layer.merged or layer.disable_adapters or not names:
        return None
    if any(name in layer.lora_variant or layer.lora_B[name].bias is not None for name in names):
        raise Refused("an adapter is not plain LoRA")
    a = torch.cat([layer.lora_A[name].weight for name in names])
    b = torch.cat([layer.lora_B[name].weight * layer.scaling[name] for name in names], 1)
    return a.detach().t(), b.detach().t()


def _attribute(node: onnx.NodeProto, name: str, default: object) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


class _Graphs:
    """A file's graph and its bodies, with the file's tensors by their `state_dict` keys."""

    def __init__(self, record: dict[str, Any]) -> None:
        self.model = onnx.ModelProto.FromString(record["model"])
        self._graphs = [g for g in messages(self.model.graph) if isinstance(g, onnx.GraphProto)]
        self._tensors: dict[str, tuple[onnx.TensorProto, bool]] = {}
        self._readers: dict[str, list[tuple[int, onnx.NodeProto]]] = defaultdict(list)
        self._makers: dict[tuple[int, str], onnx.NodeProto] = {}
        self._names: set[str] = set()
        # By graph and value: the nodes that follow the one that made the value.
        self._added: dict[tuple[int, str], list[onnx.NodeProto]] = {}
        for number, graph in enumerate(self._graphs):
            self._names.update(value.name for value in [*graph.input, *graph.initializer])
            for tensor in graph.initializer:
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

    def _calls(self, name: str, has_columns: bool) -> Iterator[tuple[int, str, onnx.NodeProto]]:
        """The graph, the input and the last node of each product with a weight.

        `has_columns` says that the weight's second axis is the layer's outputs.
        """
        for number, node in self._readers[name]:
            if node.op_type in ("Identity", "Transpose"):
                turns = node.op_type == "Transpose" and _attribute(node, "perm", [1, 0]) == [1, 0]
                yield from self._calls(node.output[0], has_columns != turns)
            elif node.op_type in _INTEGER_PRODUCTS and (number, node.input[0]) in self._makers:
                x = self._makers[number, node.input[0]].input[0]
                for op_type in ("Cast", "Mul") if node.op_type == "MatMulInteger" else ():
                    after = self._readers[node.output[0]]
                    if [(n, reader.op_type) for n, reader in after] != [(number, op_type)]:
                        raise Refused(f"the sums of {node.name!r} are not just rescaled")
                    node = after[0][1]
                yield number, x, node
            elif node.op_type in _PRODUCTS and node.input[1] == name:
                is_plain = _attribute(node, "alpha", 1) == 1 and not _attribute(node, "transA", 0)
                if not is_plain or has_columns == bool(_attribute(node, "transB", 0)):
                    raise Refused(f"{node.name!r} multiplies by the weight in another way")
                yield number, node.input[0], node
            elif node.op_type not in _OTHER_READERS:
                raise Refused(f"a {node.op_type} reads the weight {name!r}")

    def adapt(self, path: str, base: nn.Module, a: torch.Tensor, b: torch.Tensor) -> None:
        is_quantised = isinstance(base, QuantisedLinear)
        keys = [
            f"{path}.{name}" for name in (("levels", "scales") if is_quantised else ("weight",))
        ]
        if not self._tensors.keys() >= set(keys) or self.model.ir_version < 4:
            raise Refused(f"the weight of {path!r} is not an initializer alone")
        (weight, transposed), floats = self._tensors[keys[0]], self._tensors[keys[-1]][0]
        if not (calls := list(self._calls(weight.name, is_quantised or transposed))):
            raise Refused(f"only a function reads the weight of {path!r}")
        names = [self._new_name(f"{path}.lora_{letter}.weight") for letter in "AB"]
        dtype = ir.DataType(floats.data_type)
        for name, factor in zip(names, (a, b)):
            array = dtypes.to_numpy(factor.to("cpu", dtypes.torch_dtype(dtype)).contiguous(), dtype)
            self.model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        for number, x, last in calls:
            y, scope = last.output[0], f"/{path.replace('.', '/')}"
            own, low, delta = (self._new_name(f"{y}_{part}") for part in ("base", "low", "delta"))
            last.output[0] = own
            self._added[number, own] = [
                helper.make_node("MatMul", [x, names[0]], [low], f"{scope}/lora_A/{low}"),
                helper.make_node("MatMul", [low, names[1]], [delta], f"{scope}/lora_B/{delta}"),
                helper.make_node("Add", [own, delta], [y], f"{scope}/lora/{delta}"),
            ]

    def serialised(self) -> bytes:
        for number, graph in enumerate(self._graphs):
            for position in reversed(range(len(graph.node))):
                outputs = graph.node[position].output
                for node in self._added.get((number, outputs[0] if outputs else ""), [])[::-1]:
                    graph.node.insert(position + 1, node)
        return self.model.SerializeToString()  # type: ignore[no-any-return]


@contextmanager
def written_beside(module: nn.Module) -> Iterator[None]:
    """Meanwhile the module has its own layers back, and its file has their adapters.

    Only `save` may use it then. If an adapter cannot be written in this way, nothing changes.
    """
    slots: list[tuple[str, dict[str, Any], str, Any]] = [
        (f"{prefix}.{name}".lstrip("."), parent._modules, name, child)
        for prefix, parent in module.named_modules()
        for name, child in parent.named_children()
        if (type(child).__module__, type(child).__name__) == ("peft.tuners.lora.layer", "Linear")
    ]
    record = edited = vars(module)["_origin"]
    try:
        if slots and record["model"] is not None:
            graphs = _Graphs(record)
            for path, _, _, layer in slots:
                if factors := _factors(layer):
                    graphs.adapt(path, layer.base_layer, *factors)
            edited = record | {"model": graphs.serialised()}
    except Refused as reason:
        LOG.info("adapters cannot be written into the file's graph: %s", reason)
        slots = []
    vars(module)["_origin"] = edited
    for _, children, name, layer in slots:
        children[name] = layer.base_layer
    try:
        yield
    finally:
        vars(module)["_origin"] = record
        for _, children, name, layer in slots:
            children[name] = layer
