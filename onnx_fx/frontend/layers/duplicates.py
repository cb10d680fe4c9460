"""Find the parameters that torch's exporters stored as one tensor because their values were equal.

Neither exporter gives a tied parameter a second name: the TorchScript exporter leaves an Identity
only for another parameter or a folded weight, and the dynamo exporter's nodes name the parameters
that they stood for. `docs/weights.md` has the rule.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnx_fx.common import dtypes, graphs
from onnx_fx.frontend.layers import naming
from onnx_fx.frontend.layers.provenance import Provenance
from onnx_fx.frontend.rewrite.editing import source
from onnx_fx.ops.registry import is_standard

Path = tuple[str, ...]
Use = tuple[ir.Node, int]

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FX_NODE = "pkg.torch.onnx.fx_node"
_PLACEHOLDER = re.compile(r"^(\w+): (?:PARAMETER|BUFFER) target='([^']*)'", re.MULTILINE)
# Operators whose stored inputs are those of torch's function, in its order.
_IN_ORDER = (
    *("BatchNormalization", "Conv", "ConvTranspose", "Gemm", "InstanceNormalization"),
    *("LayerNormalization", "RMSNormalization"),
)


class Duplicate(NamedTuple):
    """A tensor of its own, named `name`, for which the file has `stored` at the `uses`."""

    name: str
    stored: ir.Value
    uses: list[Use]


def _is_weight(value: ir.Value | None) -> bool:
    """Whether it is a float initializer that no call may replace."""
    if value is None or value.const_value is None or value.is_graph_input():
        return False
    return value.const_value.dtype in dtypes.FLOATS and value.const_value.size > 0


def _is_uniform(value: ir.Value) -> bool:
    array = value.const_value.numpy()  # type: ignore[union-attr]
    return bool((array == array.flat[0]).all())


def _is_named(value: ir.Value) -> bool:
    name = value.name or ""
    return naming.is_dotted(name) or (name.isidentifier() and not naming.is_literal(name))


def _owner(value: ir.Value) -> Path:
    """The path of a named tensor, or else that of its reader's module with `weight` added."""
    if _is_named(value):
        return tuple((value.name or "").split("."))
    readers = (node for node, _ in value.uses() if node.op_type != "Identity")
    scopes = next(filter(None, map(naming.enclosing_modules, readers)), [()])
    # The exporter numbers the further calls of a module.
    return (*(re.sub(r"_\d+$", "", part) for part in scopes[-1]), "weight")


def _differing_modules(alias: ir.Value) -> tuple[Path, Path]:
    """The modules in which an alias and its tensor have the same path: `layers.1`, `layers.0`."""
    ours, theirs = _owner(alias), _owner(source(alias))
    while ours and theirs and ours[-1] == theirs[-1]:
        ours, theirs = ours[:-1], theirs[:-1]
    return ours, theirs


def _copied_modules(aliases: list[ir.Value]) -> set[tuple[Path, Path]]:
    """The modules that are deep copies of others, given the aliases of irregular tensors.

    One tensor under two names may be a tie after all, unless the two are items of one list.
    """
    counts = Counter(map(_differing_modules, aliases))
    return {
        (ours, theirs)
        for ours, theirs in map(_differing_modules, filter(_is_named, aliases))
        if ours and theirs and (counts[ours, theirs] > 1 or (ours[-1] + theirs[-1]).isdigit())
    }


def _layer_of(value: ir.Value) -> Hashable:
    """Equal for the folded tensors that calls of one layer read."""
    others = {source(x) for node, _ in value.uses() for x in node.inputs[1:] if x}
    return _owner(value), frozenset(filter(_is_weight, others))


def _by_identities(model: ir.Model) -> Iterator[Duplicate]:
    identities = (node for node in model.graph if is_standard(node, "Identity"))
    aliases = [node.outputs[0] for node in identities if _is_weight(node.inputs[0])]
    if aliases and not Provenance(model).is_from_torch:
        aliases = [alias for alias in aliases if naming.is_dotted(alias.name or "")]
    uniform = set(filter(_is_uniform, set(map(source, aliases))))
    copied = _copied_modules([alias for alias in aliases if source(alias) not in uniform])
    found: dict[Hashable, Duplicate] = {}
    for alias in aliases:
        stored = source(alias)
        if stored not in uniform and _differing_modules(alias) not in copied:
            continue
        if _is_named(alias) or _layer_of(alias) != _layer_of(stored):
            key = alias if _is_named(alias) else (stored, _layer_of(alias))
            found.setdefault(key, Duplicate(alias.name or "", stored, [])).uses.extend(alias.uses())
    yield from found.values()


def _parameter_at(node: ir.Node, index: int, targets: dict[str, str]) -> str | None:
    """The name of the parameter or buffer for which the dynamo exporter wrote this input."""
    call = node.metadata_props.get(_FX_NODE, "").partition("(args = ")[2]
    named = [targets[name] for name in re.findall(r"%(\w+)", call) if name in targets]
    positions = [i for i, value in enumerate(node.inputs) if _is_weight(value)]
    if node.op_type in _IN_ORDER:
        return dict(zip(positions, named)).get(index)
    if len(positions) > 1 or len(named) not in (1, 2):
        return None
    # A linear layer or a norm that is spelled out adds its bias, and does all else to its weight.
    return named[-1 if node.op_type == "Add" else 0]


def _by_metadata(model: ir.Model) -> Iterator[Duplicate]:
    targets = dict(_PLACEHOLDER.findall(model.graph.metadata_props.get(_SIGNATURE, "")))
    for stored in filter(_is_weight, model.graph.initializers.values()) if targets else ():
        uses: dict[str | None, list[Use]] = defaultdict(list)
        for use in stored.uses():
            uses[_parameter_at(*use, targets)].append(use)
        names = sorted(filter(None, uses), key=lambda name: name != stored.name)
        for name in names[1:]:
            if name not in model.graph.initializers:
                yield Duplicate(name, stored, uses[name])


def find_duplicates(model: ir.Model) -> list[Duplicate]:
    return [found for found in (*_by_identities(model), *_by_metadata(model)) if found.uses]


def _renamed(tensor: ir.TensorProtocol, name: str) -> ir.TensorProtocol:
    if isinstance(tensor, ir.LazyTensor):  # external data stays unread
        return ir.LazyTensor(lambda: tensor, tensor.dtype, tensor.shape, name=name)
    return ir.Tensor(tensor.numpy(), tensor.dtype, name=name)


def separate(model: ir.Model, duplicates: list[Duplicate]) -> dict[int, ir.TensorProtocol]:
    """Give each duplicate an initializer. Returns the file's tensors by the ids of their copies."""
    graph, originals = model.graph, {}
    read = {node.inputs[index] for found in duplicates for node, index in found.uses}
    values = [ir.Value(name=found.name) for found in duplicates]
    for found, value in zip(duplicates, values):
        for node, index in found.uses:
            node.replace_input_with(index, value)
    aliases = [value for value in read if value and not graphs.is_used(value)]
    graph.remove(list(filter(None, map(ir.Value.producer, aliases))), safe=True)
    taken = {value.name for node in graphs.all_nodes(graph) for value in node.outputs}
    taken |= {value.name for value in graph.inputs}
    for (name, stored, _), value in zip(duplicates, values):
        while name in taken or name in graph.initializers:
            name += "_"
        tensor = stored.const_value
        assert tensor is not None
        value.name, value.const_value = name, _renamed(tensor, name)
        value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
        originals[id(value.const_value)] = tensor
        graph.register_initializer(value)
    return originals
