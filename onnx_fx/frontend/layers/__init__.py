"""Stage 3: settle the module tree.

The root of the tree owns every weight and layer, under one `state_dict` key each. Bodies own none:
they are handed what they use on each call. In the graph this stage leaves two kinds of node, both
in the internal domain and with a `path` attribute:

- `Weight() -> value` reads the parameter or buffer at `path`. `meta["is_table"]` marks a buffer
  that may keep the file's dtype, as a constant may.
- `Layer(*inputs) -> outputs` calls the module at `path`. An omitted input is passed as None, and a
  node with several outputs unpacks a tuple.

Initializers that remain are constants: the converter may fold them or write them as literals.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple

import onnx_ir as ir
from torch import Tensor, nn

from onnx_fx.common import graphs
from onnx_fx.frontend.layers import (
    convolutions,
    dense,
    layer_norms,
    naming,
    norms,
    qdq,
    quantised_linear,
    recurrent,
    training_mode,
    tree,
)
from onnx_fx.frontend.layers.fixed import Judge
from onnx_fx.frontend.layers.layout import Layout
from onnx_fx.frontend.layers.matching import Context, Match, Matcher
from onnx_fx.frontend.layers.quantised import thaw
from onnx_fx.frontend.layers.stored import Stored
from onnx_fx.frontend.read.external import stored_tensors
from onnx_fx.frontend.rewrite.editing import readers, replace
from onnx_fx.frontend.rewrite.fake_quantisation import is_quantiser
from onnx_fx.ops.registry import is_standard
from onnx_fx.runtime.migration import KeyChanges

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


Members = dict[str, nn.Module | Tensor]


class Tree(NamedTuple):
    root: nn.Module
    # The file's tensors that the tree holds, and how.
    held: list[tuple[ir.TensorProtocol, Layout]]
    key_changes: KeyChanges
    # The keys of the parameters for which the file gives no evidence that they were trained.
    guessed: list[str]
    # The layers that the file puts in training mode.
    in_training: list[nn.Module]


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


def _choose(
    context: Context,
    nodes: Iterable[ir.Node],
    held: Iterable[Stored] = (),
    matchers: dict[str, Matcher] = _MATCHERS,
) -> list[list[Match]]:
    """For each layer, its calls. A tensor goes to the first layer that wants it."""
    layers: dict[Hashable, list[Match]] = {}
    taken = set(held)
    for node in nodes:
        if node.op_type not in matchers or not is_standard(node, node.op_type):
            continue
        for match in matchers[node.op_type](context, node):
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


def _place_layers(
    layers: list[list[Match]], paths: list[str], judge: Judge, members: Members
) -> dict[Stored, tuple[Layout, tuple[int, ...]]]:
    """Make the layers and call them. Returns how, and in which shape, they hold each tensor."""
    places = {}
    replacements = []
    for calls, path in zip(layers, paths):
        match = calls[0]
        views = match.tensors.items()
        fixed = [name for name, view in views if not judge.trains_in_layer(view.stored, match.kind)]
        members[path] = tree.make_layer(match, fixed)
        for attribute, view in views:
            places[view.stored] = Layout((f"{path}.{attribute}",), view.transposed), view.shape
        for attributes, gates in match.stacks.items():
            keys = tuple(f"{path}.{attribute}" for attribute in attributes)
            places[gates.view.stored] = Layout(keys, gates=gates.order), gates.view.stored.shape
        replacements += [pair for call in calls for pair in tree.call_layer(call, path)]
    for old, new in replacements:
        replace(old, new)
    return places


def _place_quantised(
    layers: list[list[Match]],
    loose: dict[Stored, str],
    changes: KeyChanges,
    members: Members,
    places: dict[Stored, tuple[Layout, tuple[int, ...]]],
) -> tuple[KeyChanges, tuple[str, ...]]:
    """Make the layers and take their tensors out of `loose`. Returns the moves and the new keys."""
    owned = [quantised_linear.owned(calls) for calls in layers]
    before = {view.stored: loose.pop(view.stored, None) for own in owned for view in own.values()}
    added, paths = [], naming.Paths.beside(members)
    placed = quantised_linear.place(layers, paths)
    moved = dict(zip(quantised_linear.former_paths(layers, members), dict(placed)))
    # A tensor makes way for a layer, as a bias does that a fused operator reads.
    for stored, path in loose.items():
        moved[path] = loose[stored] = paths.take(tuple(path.split(".")))
    for (path, layer), (match, *_), own in zip(placed, layers, owned):
        members[path] = layer
        vars(layer)["copies"] = tuple(name for name in match.tensors if name not in own)
        for name, view in match.tensors.items():
            key = f"{path}.{name}"
            if name in own:
                places[view.stored] = Layout((key,)), view.shape
            if (former := before.get(view.stored)) is None:
                added.append(key)
            else:
                moved[former] = key
    return changes.then(moved), tuple(added)


def _described(layers: list[list[Match]]) -> list[tuple[str, ir.Node, list[str]]]:
    return [(match.kind, match.node, [view.name for view in match.views]) for match, *_ in layers]


def _is_placed_last(node: ir.Node) -> bool:
    """Whether the node made no layer up to release 0.2.1, so that its layer may move no key."""
    has_statistics = node.op_type == "BatchNormalization" and len(node.outputs) > 1
    return has_statistics or training_mode.is_training(node)


def _place_last(
    layers: list[list[Match]],
    judge: Judge,
    loose: dict[Stored, str],
    changes: KeyChanges,
    members: Members,
    places: dict[Stored, tuple[Layout, tuple[int, ...]]],
) -> tuple[list[str], KeyChanges]:
    """Make the layers and take their tensors out of `loose`. Returns their paths and new keys."""
    before = {v.stored: loose.pop(v.stored, None) for match, *_ in layers for v in match.views}
    paths = training_mode.free_paths(_described(layers), [*members, *loose.values()])
    places |= _place_layers(layers, paths, judge, members)
    now = {former: places[stored][0].keys[0] for stored, former in before.items() if former}
    keys = [f"{path}.{name}" for path in paths for name in members[path].state_dict()]  # type: ignore[union-attr]
    kept = set(now.values())
    return paths, changes._replace(
        moved={former: now.get(path, path) for former, path in changes.moved.items()}
        | {former: key for former, key in now.items() if former != key},
        added=tuple(now.get(key, key) for key in changes.added),
        added_later=(*changes.added_later, *(key for key in keys if key not in kept)),
    )


def _rounded_layers(
    context: Context, graph: ir.Graph, free: Collection[Stored]
) -> list[list[Match]]:
    if not any(map(is_quantiser, graphs.all_nodes(graph))):
        return []
    rounded = qdq.RoundedContext(context, graph, free)
    matchers = {name: rounded.matcher(matcher) for name, matcher in _MATCHERS.items()}
    nodes = itertools.filterfalse(_is_placed_last, graphs.all_nodes(graph))
    return _choose(rounded, nodes, (), matchers)


def _place_rounded(
    layers: list[list[Match]],
    graph: ir.Graph,
    judge: Judge,
    loose: dict[Stored, str],
    changes: KeyChanges,
    members: Members,
    places: dict[Stored, tuple[Layout, tuple[int, ...]]],
) -> KeyChanges:
    """Make the layers of a QDQ model, and note what becomes of the keys in `loose`."""
    paths = naming.Paths.beside(members)
    wanted = [qdq.wanted_path(match, loose) for match, *_ in layers]
    paths.expect(wanted)
    taken = [paths.for_layer(path, match.kind) for path, (match, *_) in zip(wanted, layers)]
    places |= _place_layers(layers, taken, judge, members)
    graphs.drop_dead_nodes(graph)
    moved, dropped = {}, []
    for stored, path in list(loose.items()):
        del loose[stored]
        if stored in places:
            moved[path] = places[stored][0].keys[0]
        elif any(map(graphs.is_used, stored.values)):
            moved[path] = loose[stored] = paths.take(tuple(path.split(".")))
        else:  # long vectors of scales, of which the layers have copies
            dropped.append(path)
    counted = [path for path, (match, *_) in zip(taken, layers) if match.kind == "batch_norm"]
    counts = tuple(f"{path}.num_batches_tracked" for path in counted)
    return changes.then(moved)._replace(dropped=tuple(dropped), optional=counts)


def _note_quantised(
    changes: KeyChanges, layouts: dict[Stored, Layout], weights: Collection[Stored]
) -> KeyChanges:
    """Note the tensors that releases before 0.3 held in another form, or perhaps not at all."""
    converted, optional = {}, [*changes.optional]
    for stored, layout in layouts.items():
        converted[layout.keys[0]] = stored.shape, layout.transposed, layout.grid
        had_key = stored in weights and not layout.grid and naming.is_dotted(stored.name)
        optional += [] if had_key or stored.tensor.size > _LARGEST_CONSTANT else layout.keys
    return changes._replace(converted=converted, optional=tuple(optional))


def _first_reader(stored: Stored) -> ir.Node | None:
    used = next(filter(graphs.is_used, stored.values))
    return next(filter(None, readers(used)), None)


def build_tree(model: ir.Model, original: ir.Model, trainable: Collection[str]) -> Tree:
    graph = model.graph
    in_file = list(stored_tensors(original))
    has_levels = any("quantize" in node.op_type.lower() for node in graphs.all_nodes(graph))
    thawed = {id(item.floats): item for item in thaw(graph, in_file, trainable)}
    context = Context(graph, [*in_file, *(item.floats for item in thawed.values())], trainable)
    judge = Judge(graph, original, context.rule, context.stored)
    layers = _choose(context, itertools.filterfalse(_is_placed_last, graphs.all_nodes(graph)))
    namer = naming.Namer(_described(layers), [tensor.name or "" for tensor in in_file])
    members: Members = {}
    places = _place_layers(layers, namer.layers, judge, members)
    graphs.drop_dead_nodes(graph)

    used = [s for s in dict.fromkeys(context.stored.values()) if any(map(graphs.is_used, s.values))]
    loose = [stored for stored in used if stored not in places]
    weights = set(filter(context.rule.looks_like_weight, loose))
    paths = {
        stored: namer.tensor(stored.name, _first_reader(stored))
        for stored in loose
        if stored in weights or (stored.has_place and stored.tensor.size > _LARGEST_CONSTANT)
    }
    trained = {s for s in loose if (judge.trains if s in weights else judge.trains_after_all)(s)}
    added = {
        stored: namer.new_tensor(stored.name, _first_reader(stored))
        for stored in loose
        if stored in trained and stored not in paths
    }
    loose_paths = paths | added
    changes = KeyChanges(namer.former, (*added.values(),))
    if quantised := quantised_linear.find(context, graph, trained, quantised_linear.products):
        changes, keys = _place_quantised(quantised, loose_paths, changes, members, places)
        changes = changes._replace(added=changes.added + keys)
        graphs.drop_dead_nodes(graph)
    free = [stored for stored in loose if stored not in places]
    if rounded := _rounded_layers(context, graph, set(free)):
        changes = _place_rounded(rounded, graph, judge, loose_paths, changes, members, places)
    if quantised := quantised_linear.find(context, graph, trained, quantised_linear.dequantised):
        changes, keys = _place_quantised(quantised, loose_paths, changes, members, places)
        changes = changes._replace(optional=changes.optional + keys)
        graphs.drop_dead_nodes(graph)
    last = _choose(context, filter(_is_placed_last, graphs.all_nodes(graph)), places)
    last_paths, changes = _place_last(last, judge, loose_paths, changes, members, places)
    on = [path for path, (m, *_) in zip(last_paths, last) if training_mode.is_training(m.node)]
    graphs.drop_dead_nodes(graph)
    switched = training_mode.switch_others(graph, [*members, *loose_paths.values()])
    members |= switched
    for stored, path in loose_paths.items():
        members[path] = nn.Parameter(stored.read()) if stored in trained else stored.read()
        places[stored] = Layout((path,)), stored.shape
    for stored in filter(places.__contains__, used):
        tree.read_from_tree(stored, *places[stored], stored in weights and stored not in trained)
    graphs.drop_dead_nodes(graph)
    held = {}
    for stored, (layout, _) in places.items():
        if item := thawed.get(id(stored.tensor)):
            held[stored] = item.levels, layout._replace(grid=tuple(item.grid))
        else:
            held[stored] = stored.tensor, layout
    if has_levels:
        changes = _note_quantised(changes, {s: held[s][1] for s in free if s in held}, weights)
    in_layers = {view.stored for match, *_ in rounded for view in match.views}
    guessed = [places[s][0].keys[0] for s in loose if s in judge.guessed and s not in in_layers]
    root = tree.assemble(members)
    new_keys = [*changes.added, *changes.added_later, *changes.optional]
    state = root.state_dict() if new_keys else {}
    changes = changes._replace(sources={key: state[key].clone() for key in new_keys})
    return Tree(
        root, [*held.values()], changes, guessed, [*map(root.get_submodule, [*on, *switched])]
    )
