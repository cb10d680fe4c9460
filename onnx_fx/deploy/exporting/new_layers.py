"""Put replaced and adapted layers into the file's own graph, so that only they are traced.

All else stays as the file has it: fused operators, loops, and branches that the example misses.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn

from onnx_fx._torch import pytree
from onnx_fx.common import dtypes, graphs
from onnx_fx.deploy.exporting.example import Example, eagerly
from onnx_fx.deploy.exporting.opsets import TORCH_OPSET
from onnx_fx.deploy.save import size_in_bytes
from onnx_fx.errors import UnsupportedError
from onnx_fx.frontend.conversion.graph import to_module
from onnx_fx.frontend.layers.calls import Call
from onnx_fx.frontend.layers.tree import assemble
from onnx_fx.frontend.origin import contents, structure
from onnx_fx.frontend.read.inference import infer
from onnx_fx.frontend.read.normalise import values_by_name
from onnx_fx.frontend.rewrite.qoperators import expand_qoperators
from onnx_fx.runtime.module import OnnxModule

# Writes a module as an ONNX model, given an example.
Translate = Callable[[nn.Module, tuple[Tensor, ...]], ir.Model]
Arguments = Sequence[Tensor | None]

# The `doc_string` of a tensor that went with its layer.
_GONE = "onnx_fx: replaced"
# The size of each free axis in a made-up input. Most kernels fit into it.
_MADE_UP_SIZE = 16


def _layer_of(path: str, layers: Container[str]) -> str | None:
    parts = path.split(".")
    prefixes = (".".join(parts[:end]) for end in range(1, len(parts) + 1))
    return next((prefix for prefix in prefixes if prefix in layers), None)


def _keeps_tensors(layer: nn.Module) -> bool:
    """Whether it has tensors besides its weights, through which other code may talk to it."""
    return any(
        isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter)
        for child in layer.modules()
        for name, value in vars(child).items()
        if name != "_buffers"
        for leaf in pytree.tree_leaves(value)
    )


def changed_layers(model: OnnxModule) -> list[str]:
    """The paths of the layers that differ from the file's in more than their weights' values."""
    record = vars(model).get("_origin", {})
    if record.get("model") is None:
        return []
    calls, before, now = record.get("calls", {}), record["structure"], structure.describe(model)
    changed = [
        _layer_of(path, calls)
        for path in before | now
        if structure.difference(*({path: d[path]} if path in d else {} for d in (before, now)))
    ]
    paths = [path for path in dict.fromkeys(changed) if path is not None and path in now]
    return [path for path in paths if not _keeps_tensors(model.get_submodule(path))]


@contextmanager
def left_out(model: OnnxModule, paths: Sequence[str]) -> Iterator[None]:
    """Meanwhile `save` overlooks these layers, and writes zeros for their old weights."""
    if not paths:
        yield
        return
    record, layers = vars(model)["_origin"], set(paths)
    proto = onnx.ModelProto.FromString(record["model"])
    tensors = list(record["tensors"])
    for index, place in contents.places(proto).items():
        if any(_layer_of(key, layers) for key in tensors[index].get("keys", ())):
            place.doc_string, tensors[index] = _GONE, {"data": bytes(size_in_bytes(place))}
    kept = {p: facts for p, facts in record["structure"].items() if not _layer_of(p, layers)}
    new = {p: facts for p, facts in structure.describe(model).items() if _layer_of(p, layers)}
    changes = {"model": proto.SerializeToString(), "tensors": tensors, "structure": kept | new}
    vars(model)["_origin"] = record | changes
    try:
        yield
    finally:
        vars(model)["_origin"] = record


def _observed(
    model: OnnxModule, paths: Sequence[str], example: Example
) -> dict[str, dict[int, Arguments]]:
    """For each layer, its first arguments of each rank in the example."""
    seen: dict[str, dict[int, Arguments]] = defaultdict(dict)
    with ExitStack() as stack, eagerly():
        for path in paths:

            def note(_: nn.Module, args: Any, ranks: dict[int, Arguments] = seen[path]) -> None:
                ranks.setdefault(args[0].dim(), [x if x is None else x.clone() for x in args])

            stack.enter_context(
                model.get_submodule(path).register_forward_pre_hook(note, prepend=True)
            )
        for call in example.calls:
            if call.model is model:
                model(*call.given)
    return seen


def _made_up(layer: nn.Module, facts: dict[str, str], call: Call) -> Arguments:
    """An input for a layer that the example does not reach, from `facts` about the file's layer."""
    _, number, rank = call["inputs"][0]
    if facts["type"].endswith(("1d", "2d", "3d")):
        rank = int(facts["type"][-2]) + 2
    elif rank is None:
        rank = 3
    shape = [_MADE_UP_SIZE] * rank
    for axis, names in (-1, "in_features input_size"), (1, "in_channels num_features num_channels"):
        for name in filter(facts.__contains__, names.split()):
            sizes = (getattr(child, name, None) for child in layer.modules())
            shape[axis] = next(filter(None, sizes), int(facts[name]))
    if "normalized_shape" in facts:
        shape[-1] = int(facts["normalized_shape"].strip("(,)").split(",")[-1])
    weight = next((x for x in layer.parameters() if x.is_floating_point()), torch.empty(0))
    if number is not None and ir.DataType(number).is_integer():
        return [
            torch.zeros(shape, dtype=dtypes.torch_dtype(ir.DataType(number)), device=weight.device)
        ]
    x = torch.randn(shape, dtype=weight.dtype, device=weight.device)
    if "hidden_size" not in facts:
        return [x]
    state = x.new_zeros(
        [1 + (facts["bidirectional"] == "True"), shape[1], int(facts["hidden_size"])]
    )
    return [x, *[state] * (len(call["inputs"]) - 2), x.new_ones(shape[1], dtype=torch.int32)]


class _Site(NamedTuple):
    """The graph that has a call, and the values that can be read there."""

    graph: ir.Graph
    named: dict[str, ir.Value]

    def add(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        self.graph.append(node := ir.node(op_type, inputs, attributes, version=TORCH_OPSET))
        return node.outputs[0]

    def cast(self, value: ir.Value, have: int | None, want: int | None) -> ir.Value:
        """A layer of a float16 file computes in float32, and an embedding takes int64."""
        if have is None or want is None or have == want:
            return value
        is_same_kind = (have in dtypes.FLOATS) == (want in dtypes.FLOATS)
        return self.add("Cast", value, to=int(want)) if is_same_kind else value

    def with_rank(self, value: ir.Value, rank: int) -> ir.Value:
        """The value, through nodes that fail if it has another rank."""
        length = self.add("Constant", value=ir.tensor([rank], ir.DataType.INT64))
        shape = self.add("Reshape", self.add("Shape", value), length, allowzero=1)
        return self.add("Reshape", value, shape, allowzero=1)


class _Sites:
    def __init__(self, main: ir.Graph) -> None:
        self._visible = {main: values_by_name(main)}
        self._by_place: dict[str, set[ir.Graph]] = defaultdict(set)
        for graph in graphs.all_graphs(main):
            for node in graph:
                self._by_place[graphs.place(node)].add(graph)
                for _, body in graphs.bodies(node):
                    self._visible[body] = self._visible[graph] | values_by_name(body)

    def find(self, call: Call) -> _Site | None:
        names = [edge[0] for edge in call["inputs"] if edge]
        names += [edge[0] for edge in call["outputs"] if edge[0]]
        names += [item for node in call["nodes"] for item in node[2] if isinstance(item, str)]
        candidates = self._by_place[call["place"]]
        found = [graph for graph in candidates if self._visible[graph].keys() >= set(names)]
        return _Site(found[0], self._visible[found[0]]) if len(found) == 1 else None


def _write(
    graph: ir.Graph, nodes: Sequence[Any], values: list[Any], named: dict[str, ir.Value]
) -> None:
    """Add recorded nodes to a graph. Their operands are in `values`, which their results join."""

    def operand(item: int | list[int] | str | None) -> ir.Value | None:
        if isinstance(item, list):
            tensor, name = ir.tensor(item, ir.DataType.INT64), f"onnx_fx/{len(graph.initializers)}"
            graph.register_initializer(ir.val(name, tensor.dtype, [len(item)], const_value=tensor))
            return graph.initializers[name]
        if isinstance(item, str) and item not in named:
            raise UnsupportedError(f"a step around a new layer also reads {item!r}")
        return None if item is None else values[item] if isinstance(item, int) else named[item]

    for domain, op_type, operands, count, attributes in nodes:
        inputs, version = list(map(operand, operands)), 1 if domain else TORCH_OPSET
        node = ir.node(
            op_type, inputs, attributes, domain=domain, num_outputs=count, version=version
        )
        graph.append(node)
        values += node.outputs


class _Placer:
    """Writes calls of one layer. Steps of our own operators are traced with it."""

    def __init__(
        self, path: str, model: OnnxModule, seen: dict[int, Arguments], translate: Translate
    ) -> None:
        self._path, self._seen, self._translate = path, seen, translate
        self._layer = model.get_submodule(path)
        self._facts = vars(model)["_origin"]["structure"][path]
        self._parts: dict[str, ir.Model] = {}
        self.weights: dict[int, ir.Value] = {}

    def _traced(
        self, call: Call, nodes: Sequence[Any], read: dict[int, int | None], count: int
    ) -> ir.Model:
        """A model of nodes that follow `count` values. `read` has the ranks of their operands."""
        if (key := repr((nodes, read))) in self._parts:
            return self._parts[key]
        rank = next(iter(read.values()))
        given = next(iter(self._seen.values()), None) if rank is None else self._seen.get(rank)
        given = given or _made_up(self._layer, self._facts, call)
        operands = next(node[2] for node in nodes if node[1] == "Layer")
        example = tuple(x for x, item in zip(given, operands) if item is not None and x is not None)
        graph = ir.Graph([], [], nodes=[])
        values: list[Any] = [None] * count
        for (position, known), x in zip(read.items(), example):
            values[position] = value = ir.val(f"input_{position}", dtypes.onnx_dtype(x.dtype))
            value.meta["expected_shape"] = None if known is None else ir.Shape([None] * x.dim())
            graph.inputs.append(value)
        _write(graph, nodes, values, {})
        graph.outputs.extend(value for value in values[count:] if not value.uses())
        graph.meta["declared_shapes"] = {}
        infer(graph)
        module = to_module(graph, assemble({self._path: self._layer}))
        return self._parts.setdefault(key, self._translate(module, example))

    def _copy(self, part: ir.Model, site: _Site, inputs: list[ir.Value]) -> list[ir.Value]:
        copy = part.graph.clone()
        results = list(copy.outputs)
        copy.outputs.clear()
        for port, value in zip(copy.inputs, inputs, strict=True):
            port.replace_all_uses_with(value)
        for weight in list(copy.initializers.values()):
            del copy.initializers[weight.name or ""]
            if (shared := self.weights.setdefault(id(weight.const_value), weight)) is not weight:
                weight.replace_all_uses_with(shared)
        for node in graphs.all_nodes(copy):
            node.version = part.opset_imports[node.domain]
        nodes = list(copy)
        copy.remove(nodes)
        site.graph.extend(nodes)
        return results

    def place(self, call: Call, site: _Site) -> list[tuple[ir.Value, ir.Value]]:
        """Returns each of the file's values that the call replaces, with its replacement."""
        nodes, edges = call["nodes"], call["inputs"]
        ours = [index for index, node in enumerate(nodes) if node[0] == graphs.INTERNAL]
        inner = nodes[ours[0] : ours[-1] + 1]
        values = [edge and site.named[edge[0]] for edge in edges]
        _write(site.graph, nodes[: ours[0]], values, site.named)
        operands = [item for node in inner for item in node[2] if isinstance(item, int)]
        read = {i: edges[i][2] if i < len(edges) else None for i in operands if i < len(values)}
        part = self._traced(call, inner, read, len(values))
        inputs = []
        for (position, rank), port in zip(read.items(), part.graph.inputs):
            number = edges[position if position < len(edges) else 0][1]
            inputs.append(site.cast(values[position], number, port.dtype))
            if rank is None and port.shape is not None:
                inputs[-1] = site.with_rank(inputs[-1], len(port.shape))
        results = iter(self._copy(part, site, inputs))
        for position in range(len(values), len(values) + sum(node[3] for node in inner)):
            y = None if position in operands else next(results)
            values.append(y and site.cast(y, y.dtype, call["outputs"][0][1]))
        _write(site.graph, nodes[ours[-1] + 1 :], values, site.named)
        pairs = zip(call["outputs"], call["results"])
        return [(site.named[edge[0]], values[position]) for edge, position in pairs if edge[0]]

    def opsets(self) -> dict[str, int]:
        return {
            domain: version
            for part in self._parts.values()
            for domain, version in part.opset_imports.items()
        }


def put_in(
    original: ir.Model,
    model: OnnxModule,
    paths: Sequence[str],
    example: Example,
    translate: Translate,
) -> None:
    """Make the inlined file, saved under `left_out`, call the model's present layers."""
    main, calls = original.graph, vars(model)["_origin"]["calls"]
    sites, seen = _Sites(main), _observed(model, paths, example)
    if not all(sites.find(call) for path in paths for call in calls[path]):
        expand_qoperators(main)  # only then has such a node float operands
        sites = _Sites(main)
    weights: list[ir.Value] = []
    replacements: list[tuple[ir.Value, ir.Value]] = []
    for path in paths:
        placer = _Placer(path, model, seen[path], translate)
        for call in calls[path]:
            if (site := sites.find(call)) is None:
                raise UnsupportedError(f"the file has no values at the edges of {call['place']}")
            replacements += placer.place(call, site)
        weights += placer.weights.values()
        original.opset_imports.update({**placer.opsets(), **original.opset_imports})
    for old, new in replacements:
        new.name, new.type = old.name, old.type
        new.meta["expected_shape"] = old.meta.get("expected_shape")
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    main.sort()
    graphs.drop_dead_nodes(main)
    for graph in graphs.all_graphs(main):
        if any(node.domain == graphs.INTERNAL for node in graph):
            raise UnsupportedError("its QOperator nodes have their channels last")
        for name, value in graph.initializers.items():
            if value.const_value is not None and value.const_value.doc_string == _GONE:
                raise UnsupportedError(f"other nodes read {name!r}, the weight of a replaced layer")
    for weight in filter(graphs.is_used, weights):
        while weight.name in main.initializers:
            weight.name = f"{weight.name}_2"
        main.register_initializer(weight)
