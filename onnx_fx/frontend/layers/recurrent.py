"""The matcher for LSTM, GRU and RNN."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from onnx_fx.common import graphs
from onnx_fx.frontend.layers.matching import Context, Gates, Match, producer, step
from onnx_fx.frontend.layers.stored import View, integers
from onnx_fx.ops.recurrent.operators import gate_order, read_activations
from onnx_fx.runtime import recurrent as modules

# The parameters that ONNX's `W`, `R` and `B` hold for each direction.
_HELD = (("weight_ih",), ("weight_hh",), ("bias_ih", "bias_hh"))
_OPTIONS = ("direction", "activations", "activation_alpha", "activation_beta", "clip")
_FLAGS = {"LSTM": ("input_forget",), "GRU": ("linear_before_reset",), "RNN": ()}

Rows = tuple[View, range]


def _parts(value: ir.Value | None) -> list[ir.Value | None]:
    """The tensors that are joined along the first axis, two joins deep."""
    parts = [value]
    for _ in range(2):
        joins = [producer(part, "Concat") for part in parts]
        parts = [
            piece
            for part, join in zip(parts, joins)
            for piece in (join.inputs if join and not join.attributes.get_int("axis") else [part])
        ]
    return parts


def _rows(context: Context, value: ir.Value | None) -> Rows | None:
    cut = producer(value, "Slice")
    view = context.member(cut.inputs[0] if cut else value)
    if view is None or not view.shape or cut is None:
        return (view, range(view.shape[0])) if view and view.shape else None
    starts, ends = integers(cut, "starts", 1), integers(cut, "ends", 2)
    axes, steps = integers(cut, "axes", 3, [0]), integers(cut, "steps", 4, [1])
    if not starts or not ends or axes != [0] or steps != [1] or len(starts) != 1:
        return None
    return view, range(view.shape[0])[starts[0] : ends[0]]


def _regrouped(context: Context, value: ir.Value | None, order: list[int]) -> list[View] | None:
    """The tensors in torch's layout that the graph cuts into gates and joins in ONNX's order."""
    gates: list[Rows] = []
    for direction in _parts(value):
        stacked = producer(direction, "Unsqueeze")
        if stacked is None or integers(stacked, "axes", 1) != [0]:
            return None
        for part in _parts(stacked.inputs[0]):
            view, rows = _rows(context, part) or (None, range(0))
            hidden = view.shape[0] // len(order) if view else 0
            if view is None or not hidden or len(rows) % hidden:
                return None
            gates += [(view, rows[start : start + hidden]) for start in range(0, len(rows), hidden)]
    found = []
    for start in range(0, len(gates), len(order)):
        group, (view, _) = gates[start : start + len(order)], gates[start]
        if len(group) < len(order) or any(other != view for other, _ in group):
            return None
        if [row for gate in order for row in group[gate][1]] != list(range(view.shape[0])):
            return None
        found.append(view)
    return found


def recurrent(context: Context, node: ir.Node) -> Iterator[Match]:
    kind, attributes = node.op_type, node.attributes
    x, w, r, b, lengths, h, c, p = (graphs.input_at(node, index) for index in range(8))
    given = {name: attributes[name].value for name in _OPTIONS if name in attributes}
    options = read_activations(kind, **given)
    options |= {name: bool(attributes.get_int(name, 0)) for name in _FLAGS[kind]}
    suffixes = ("_l0", "_l0_reverse")[: 2 if given.get("direction") == "bidirectional" else 1]
    order = gate_order(kind)
    tensors: dict[str, View] = {}
    stacks: dict[tuple[str, ...], Gates] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    for value, held in zip((w, r) if b is None else (w, r, b), _HELD):
        names = tuple(name + suffix for suffix in suffixes for name in held)
        if (views := _regrouped(context, value, order)) and len(views) == len(names):
            tensors |= zip(names, views)
            shapes |= {name: view.shape for name, view in zip(names, views)}
            continue
        view = context.member(value)
        if view is None or view.transposed or len(view.shape) < 2 or view.shape[1] % len(held):
            return
        if view.shape[0] != len(suffixes):
            return
        stacks[names] = Gates(view, tuple(order))
        shapes |= dict.fromkeys(names, (view.shape[1] // len(held), *view.shape[2:]))
    features, hidden = shapes["weight_ih_l0"][-1], shapes["weight_hh_l0"][-1]
    columns = {"weight_ih": (features,), "weight_hh": (hidden,)}
    if any(s != (len(order) * hidden, *columns.get(n[:9], ())) for n, s in shapes.items()):
        return
    if p is not None:
        peepholes = context.member(p)
        if peepholes is None or peepholes.shape != (len(suffixes), 3 * hidden):
            return
        tensors["peepholes"], options["peepholes"] = peepholes, True
    options = {name: tuple(v) if isinstance(v, list) else v for name, v in options.items()}
    build = partial(getattr(modules, kind), features, hidden, bias=b is not None, **options)
    layout = attributes.get_int("layout", 0)
    swap = [step("Transpose", perm=[1, 0, 2])] if layout else []
    after = [step("onnx_fx::SplitDirections", directions=len(suffixes), layout=layout)]
    inputs = [x, h, c, lengths] if kind == "LSTM" else [x, h, lengths]
    yield Match(kind.lower(), node, build, tensors, inputs, node.outputs, swap, after, stacks, swap)
