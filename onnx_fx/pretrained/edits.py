"""Find the roles of a decoder's inputs, and adapt its graph, but not its file, to decoding."""

import re
from collections.abc import MutableSequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_fx.common import graphs
from onnx_fx.errors import UnsupportedError
from onnx_fx.fallbacks import LOG
from onnx_fx.frontend.rewrite.editing import Writer, made_by, replace, source
from onnx_fx.ops.registry import is_standard, is_supplied
from onnx_fx.pretrained import markers
from onnx_fx.pretrained.positions import constant_int, let_window_slide, take_over_switch

_SWITCH = "use_cache_branch"
_GIVEN = {
    *("input_ids", "attention_mask", "decoder_attention_mask", "position_ids", "cache_position"),
    *("num_logits_to_keep", "encoder_hidden_states", "encoder_attention_mask"),
}
# Most files spell a key or a value in the first way, and the builder's Whisper in the second.
_KEY_OR_VALUE = (
    r"(?:past_key_values|present)\.(?P<layer>\d+)\.(?P<side>(?:de|en)coder\.|)(?P<part>key|value)",
    r"(?:past|present)_(?P<part>key|value)_(?P<side>self|cross)_(?P<layer>\d+)",
)
_ELEMENTWISE = ("Add", "Cast", "Div", "Identity", "Mul", "Tanh")


@dataclass
class Roles:
    """What a decoder's graph takes and gives. Keys and values come in pairs of names, by layer."""

    past: list[tuple[str, str]] = field(default_factory=list)
    present: list[tuple[str, str]] = field(default_factory=list)
    cross_past: list[tuple[str, str]] = field(default_factory=list)
    cross_present: list[tuple[str, str]] = field(default_factory=list)
    # The output that follows each input of a fixed size, such as a convolution's.
    states: dict[str, str] = field(default_factory=dict)
    # The sizes of an empty cache and of zero states, without the batch.
    sizes: dict[str, list[int]] = field(default_factory=dict)
    # New keys and values are written into the past, and `present` is not returned.
    in_place: bool = False
    # The graph counts the ones in the mask, and takes them to come first.
    pads_right: bool = False
    # The branches of a merged decoder are loaded one by one.
    is_merged: bool = False
    # The window of each layer whose cache may drop rows, by the layer's place in `past`.
    windows: tuple[int | None, ...] = ()
    # The last length at which the short one of two rotary tables serves.
    switch: int | None = None


def set_values(values: MutableSequence[ir.Value], kept: list[ir.Value]) -> None:
    values.clear()
    values.extend(kept)


def _take_branch(graph: ir.Graph, with_past: bool) -> bool:
    """Put one branch of a merged decoder in the place of its If. False if there is no such If."""
    switch = next((value for value in graph.inputs if value.name == _SWITCH), None)
    nodes = [] if switch is None else list(switch.consumers())
    if len(nodes) != 1 or not is_standard(nodes[0], "If") or nodes[0].graph is not graph:
        return False
    branch = nodes[0].attributes["then_branch" if with_past else "else_branch"].as_graph()
    inner, results, stored = list(branch), list(branch.outputs), list(branch.initializers.values())
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(inner)
    graph.insert_before(nodes[0], inner)
    for value in stored:
        while value.name in graph.initializers:
            value.name = f"{value.name}_"
        graph.register_initializer(value)
    for old, new in zip(nodes[0].outputs, results):
        replace(old, new)
    graphs.drop_dead_nodes(graph)
    set_values(graph.inputs, [value for value in graph.inputs if graphs.is_used(value)])
    return True


def cache_pairs(names: list[str], is_cross: bool) -> list[tuple[str, str]]:
    """The names of each layer's keys and values, for attention to the encoder or to the past."""
    layers: dict[int, dict[str, str]] = {}
    for parts in filter(
        None, (re.fullmatch(form, name) for name in names for form in _KEY_OR_VALUE)
    ):
        if (parts["side"] in ("encoder.", "cross")) == is_cross:
            layers.setdefault(int(parts["layer"]), {})[parts["part"]] = parts[0]
    return [(pair["key"], pair["value"]) for _, pair in sorted(layers.items()) if len(pair) == 2]


def _sizes(value: ir.Value, is_cache: bool, head_size: int | None) -> list[int] | None:
    sizes: list[object] = [*(graphs.expected_shape(value) or [])][1:]
    if is_cache:
        if len(sizes) != 3 or (isinstance(sizes[1], int) and sizes[1] > 0):
            return None  # another layout, or a cache of a fixed length
        sizes = [sizes[0], 0, sizes[2] if isinstance(sizes[2], int) else head_size]
    whole = [size for size in sizes if isinstance(size, int) and size >= 0]
    return whole if sizes and len(whole) == len(sizes) else None


def empty_past(graph: ir.Graph, head_size: int | None) -> dict[str, list[int]]:
    """The sizes, without the batch, of each input that holds a past before the first token."""
    inputs = {value.name or "": value for value in graph.inputs}
    growing = {name for pair in cache_pairs(list(inputs), False) for name in pair}
    found = {
        k: _sizes(v, k in growing, head_size) for k, v in inputs.items() if k.startswith("past")
    }
    return {name: sizes for name, sizes in found.items() if sizes is not None}


def _roles(graph: ir.Graph, file: str, head_size: int | None) -> Roles:
    inputs, outputs = list(graph.inputs), list(graph.outputs)
    taken, given = ([value.name or "" for value in values] for values in (inputs, outputs))
    roles = Roles(cache_pairs(taken, False), cache_pairs(given, False))
    roles.cross_past, roles.cross_present = cache_pairs(taken, True), cache_pairs(given, True)
    growing = {name for pair in roles.past for name in pair}
    placed = _GIVEN | {name for pair in roles.cross_past for name in pair}
    unplaced = []
    for value in inputs:
        name = value.name or ""
        if name in placed:
            continue
        present = re.sub(r"^past(_key_values)?", "present", name)
        sizes = _sizes(value, name in growing, head_size)
        if sizes is None or present == name or present not in given:
            unplaced.append(name)
            continue
        roles.sizes[name] = sizes
        roles.states |= {} if name in growing else {name: present}
    problems = [f"its inputs {', '.join(unplaced)} have no known role"] if unplaced else []
    problems += [] if "input_ids" in taken else ["it has no input 'input_ids'"]
    problems += [] if "logits" in given else ["it has no output 'logits'"]
    if problems:
        raise UnsupportedError(
            f"{file} fits none of from_pretrained's tasks, and is not a decoder as optimum or "
            f"onnxruntime-genai writes one: {'; '.join(problems)}. onnx_fx.load takes any model"
        )
    return roles


def _is_grouped_attention(node: ir.Node | None) -> bool:
    return markers.is_contrib(node, "GroupQueryAttention")


def without_bounded_caches(graph: ir.Graph) -> list[ir.Node]:
    """Let each GroupQueryAttention take a past of any length, and return these nodes."""
    nodes = list(filter(_is_grouped_attention, graph))
    for node in nodes:
        node.attributes.pop("sliding_window_cache", None)
    return nodes


def _appender(past: ir.Value, present: ir.Value) -> ir.Node | None:
    """The node that makes `present` of `past`, if it can do so in place."""
    made = source(present)
    node = made.producer()
    if node is not None and _is_grouped_attention(node):
        is_alone = node.inputs[2 + (made.index() or 0)] is past and len(past.uses()) == 1
        return node if is_alone and (made is present and not made.uses()) else None
    if node is None or not is_standard(node, "Concat") or len(node.inputs) != 2:
        return None
    return node if node.inputs[0] is past and node.attributes.get_int("axis") in (2, -2) else None


def _write_in_place(graph: ir.Graph, roles: Roles) -> bool:
    values = {value.name: value for value in [*graph.inputs, *graph.outputs]}
    names = [pair for layer in zip(roles.past, roles.present) for pair in zip(*layer)]
    nodes = {values[past]: _appender(values[past], values[present]) for past, present in names}
    if not nodes or None in nodes.values():
        return False
    dropped = {present for _, present in names}
    set_values(graph.outputs, [value for value in graph.outputs if value.name not in dropped])
    roles.windows = tuple(
        let_window_slide(graph, node) if node and _is_grouped_attention(node) else None
        for node in [nodes[values[key]] for key, _ in roles.past]
    )
    for past, node in nodes.items():
        assert node is not None
        if node.op_type != "Concat":
            node.attributes.add(ir.AttrInt64("in_place", 1))
            continue
        marker = markers.value(graph, markers.PAST)
        for reader, index in list(past.uses()):
            if reader is not node:
                rows = Writer.before(reader).value("onnx_fx::FilledRows", [past, marker], past.type)
                rows.shape = past.shape
                reader.replace_input_with(index, rows)
        old, operands = node.outputs[0], [past, marker, node.inputs[1]]
        new = Writer.before(node).value("onnx_fx::AppendRows", operands, old.type)
        new.producer().name, new.name, new.shape = node.name, old.name, old.shape  # type: ignore[union-attr]
        new.producer().metadata_props.update(node.metadata_props)  # type: ignore[union-attr]
        replace(old, new)
    return True


def _before_last_token(x: ir.Value) -> ir.Value:
    """All tokens, where the builder's `prune_lm_head` has picked the last one."""
    unsqueeze = made_by(x, "Unsqueeze")
    node = unsqueeze and made_by(unsqueeze.inputs[0], "Gather")
    is_last = node and node.attributes.get_int("axis") == 1 and constant_int(node.inputs[1]) == -1
    return node.inputs[0] if is_last else x  # type: ignore[return-value, union-attr]


def _cut_logits(graph: ir.Graph, logits: ir.Value) -> None:
    """Give the last product only the tokens whose logits are wanted."""
    chain = [logits]
    while (node := made_by(chain[-1], *_ELEMENTWISE)) is not None:
        computed = [value for value in node.inputs if value and source(value).const_value is None]
        stored = [source(value).const_value for value in node.inputs if value]
        is_by_token = all(t is None or t.size == (t.shape[-1:] or (1,))[0] for t in stored)
        if len(computed) != 1 or not is_by_token:
            return
        chain += [node.outputs[0], computed[0]]
    product = source(chain[-1]).producer()
    if product is None or product.op_type not in ("MatMul", "MatMulNBits") or is_supplied(product):
        return
    x, weight = product.inputs[0], product.inputs[1]
    assert x is not None and weight is not None
    is_matrix = product.op_type == "MatMulNBits" or len(weight.shape or ()) == 2
    if not is_matrix or logits.uses() or any(len(value.uses()) > 1 for value in chain):
        return
    operands = [_before_last_token(x), markers.value(graph, markers.LOGITS)]
    last = Writer.before(product).value("onnx_fx::LastTokens", operands, x.type)
    last.shape = x.shape
    product.replace_input_with(0, last)
    for value in last, product.outputs[0], *chain:
        if value.shape is not None and len(value.shape) == 3:
            value.shape = ir.Shape([value.shape[0], None, value.shape[2]])


def for_decoding(
    graph: ir.Graph, file: str, with_past: bool, head_size: int | None, second_table: int | None
) -> Roles:
    """Edit the graph. `with_past` chooses the branch, if it is a merged decoder's."""
    is_merged = _take_branch(graph, with_past)
    roles = _roles(graph, file, head_size)
    roles.is_merged, roles.pads_right = is_merged, bool(without_bounded_caches(graph))
    if roles.cross_past:  # what a merged decoder then returns for it is empty
        roles.cross_present = []
    pairs = [*roles.present, *roles.cross_present]
    wanted = {"logits", *roles.states.values(), *(name for pair in pairs for name in pair)}
    set_values(graph.outputs, [value for value in graph.outputs if value.name in wanted])
    roles.switch = take_over_switch(graph, second_table)
    roles.in_place = _write_in_place(graph, roles)
    if roles.past and not roles.in_place:
        LOG.info("%s copies its cache at each token: a node other than Concat extends it", file)
    if "num_logits_to_keep" not in {value.name for value in graph.inputs}:
        _cut_logits(graph, next(value for value in graph.outputs if value.name == "logits"))
    graphs.drop_dead_nodes(graph)
    return roles
