"""Stage 3: settle the module tree.

The root of the tree owns every weight and layer, under one `state_dict` key each. Bodies own none:
they are handed what they use on each call. In the graph this stage leaves two kinds of node, both
in the internal domain and with a `path` attribute:

- `Weight() -> value` reads the parameter or buffer at `path`.
- `Layer(*inputs) -> outputs` calls the module at `path`. An omitted input is passed as None, and a
  node with several outputs unpacks a tuple.

Initializers that remain are constants: the converter may fold them or write them as literals.
"""

from collections import Counter
from collections.abc import Collection, Hashable
from typing import NamedTuple

import onnx_ir as ir
from torch import Tensor, nn

from onnx_fx import graphs
from onnx_fx.layers import convolutions, dense, layer_norms, naming, norms, recurrent, tree
from onnx_fx.layers.layout import Layout
from onnx_fx.layers.matching import Context, Match, Matcher
from onnx_fx.layers.quantised import thaw
from onnx_fx.layers.stored import Stored
from onnx_fx.ops.registry import is_standard
from onnx_fx.read.external import stored_tensors
from onnx_fx.rewrite.editing import readers, replace

# A larger tensor that does not train is a buffer, so that `save` needs no copy of it.
_LARGEST_CONSTANT = 1024

_MATCHERS: dict[str, Matcher] = {
    "BatchNormalization": norms.batch_norm,
    "Conv": convolutions.conv,
    "ConvTranspose": convolutions.conv_transpose,
    "Dropout": dense.dropout,
    "Gather": dense.embedding,
    "Gemm": dense.gemm,
    "GroupNormalization": norms.group_norm,
    "InstanceNormalization": norms.instance_norm,
    "LayerNormalization": layer_norms.operator,
    "MatMul": dense.matmul,
    "PRelu": dense.prelu,
    "RMSNormalization": layer_norms.operator,
    "Sqrt": layer_norms.spelled_out,
    **dict.fromkeys(("GRU", "LSTM", "RNN"), recurrent.recurrent),
}


class Tree(NamedTuple):
    root: nn.Module
    # The file's tensors that the tree holds, and how.
    held: list[tuple[ir.TensorProtocol, Layout]]


def _identity(match: Match) -> Hashable:
    """Equal for matches that are calls of one layer."""
    if not match.views:
        return match.node
    options = frozenset(match.build.keywords.items())
    return (
        match.build.func,
        match.build.args,
        options,
        *match.tensors.items(),
        *match.stacks.items(),
    )


def _choose(context: Context, graph: ir.Graph) -> list[list[Match]]:
    """For each layer, its calls. A tensor goes to the first layer that wants it."""
    layers: dict[Hashable, list[Match]] = {}
    taken: set[Stored] = set()
    for node in graphs.all_nodes(graph):
        if node.op_type not in _MATCHERS or not is_standard(node, node.op_type):
            continue
        for match in _MATCHERS[node.op_type](context, node):
            wanted = {view.stored for view in match.views}
            is_free = len(wanted) == len(match.views) and taken.isdisjoint(wanted)
            if is_free or _identity(match) in layers:
                layers.setdefault(_identity(match), []).append(match)
                taken |= wanted
                break
    return [calls for calls in layers.values() if _alone_reads_gates(context, calls)]


def _alone_reads_gates(context: Context, calls: list[Match]) -> bool:
    """No other node can read a tensor whose gates a layer has reordered."""
    nodes = Counter(match.node for match in calls)
    return all(
        context.final_readers(gates.view.stored) == nodes for gates in calls[0].stacks.values()
    )


def build_tree(model: ir.Model, original: ir.Model, trainable: Collection[str]) -> Tree:
    graph = model.graph
    in_file = list(stored_tensors(original))
    thawed = {id(item.floats): item for item in thaw(graph, in_file, trainable)}
    context = Context(graph, [*in_file, *(item.floats for item in thawed.values())], trainable)
    layers = _choose(context, graph)
    wanted = [
        naming.layer_path(match.kind, match.node, [view.name for view in match.views])
        for match, *_ in layers
    ]
    paths = naming.Paths(wanted, [tensor.name or "" for tensor in in_file])
    members: dict[str, nn.Module | Tensor] = {}
    layouts: dict[Stored, Layout] = {}
    shapes: dict[Stored, tuple[int, ...]] = {}
    replacements = []
    for calls, name in zip(layers, wanted):
        match = calls[0]
        path = paths.for_layer(name, match.kind)
        members[path] = tree.make_layer(match)
        for attribute, view in match.tensors.items():
            layouts[view.stored] = Layout((f"{path}.{attribute}",), view.transposed)
            shapes[view.stored] = view.shape
        for attributes, gates in match.stacks.items():
            keys = tuple(f"{path}.{attribute}" for attribute in attributes)
            layouts[gates.view.stored] = Layout(keys, gates=gates.order)
        replacements += [pair for call in calls for pair in tree.call_layer(call, path)]
    for old, new in replacements:
        replace(old, new)
    graphs.drop_dead_nodes(graph)

    for stored in dict.fromkeys(context.stored.values()):
        used = [value for value in stored.values if graphs.is_used(value)]
        if used and stored not in layouts and (member := _member(context, stored)) is not None:
            reader = next(filter(None, readers(used[0])), None)
            path = paths.take(naming.tensor_path(stored.name, reader))
            members[path], layouts[stored] = member, Layout((path,))
        if used and stored in layouts:
            tree.read_from_tree(stored, layouts[stored], shapes.get(stored, stored.shape))
    graphs.drop_dead_nodes(graph)
    held = []
    for stored, layout in layouts.items():
        if item := thawed.get(id(stored.tensor)):
            held.append((item.levels, layout._replace(grid=tuple(item.grid))))
        else:
            held.append((stored.tensor, layout))
    return Tree(tree.assemble(members), held)


def _member(context: Context, stored: Stored) -> Tensor | None:
    """The parameter or buffer for a tensor that no layer holds. None for a constant."""
    if context.rule.is_parameter(stored):
        return nn.Parameter(stored.read())
    return stored.read() if stored.has_place and stored.tensor.size > _LARGEST_CONSTANT else None
