"""Names for the file's inputs, outputs and axes, taken from the loaded models where they fit."""

import inspect
from collections.abc import Iterable
from typing import Any

import onnx_ir as ir

from onnx_fx.common import graphs
from onnx_fx.deploy.exporting.joining import Joiner
from onnx_fx.deploy.exporting.piece import Piece
from onnx_fx.deploy.exporting.tracing import Trace
from onnx_fx.frontend.rewrite.searches.node import is_search


def _unique(name: str, taken: set[str]) -> str:
    free, count = name, len(taken)
    while free in taken:
        free, count = f"{name}_{count}", count + 1
    taken.add(free)
    return free


def _sources(value: ir.Value | None, among: list[ir.Value]) -> list[int]:
    """The positions of those values whose elements `value` is computed from."""
    seen, pending = set(), [value]
    while pending:
        current = pending.pop()
        if current is not None and current not in seen:
            seen.add(current)
            node = current.producer()
            if node is not None and node.op_type not in ("Shape", "Size"):
                pending.extend(node.inputs[:1] if node.op_type == "CastLike" else node.inputs)
    return [index for index, candidate in enumerate(among) if candidate in seen]


def _key(path: tuple[Any, ...]) -> str | None:
    """The innermost keyword, key or field on the way to a value."""
    keys = [getattr(step, "key", getattr(step, "name", None)) for step in path]
    return next((key for key in reversed(keys) if isinstance(key, str)), None)


def _completed(found: list[Any], in_order: list[str], defaults: Iterable[str]) -> list[str]:
    """With as many values as a model has, those without a name get the one in their place."""
    in_order = in_order if len(in_order) == len(found) else [""] * len(found)
    return [
        name or (usual if usual and usual not in found else default)
        for name, usual, default in zip(found, in_order, defaults)
    ]


def _parameters(piece: Piece) -> Iterable[str]:
    declared = inspect.signature(piece.module.forward).parameters.values()
    names = [p.name for p in declared if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    for position in piece.positions:
        path = piece.example.paths[position]
        index = getattr(path[1], "idx", len(names))
        yield _key(path) or (names[index] if index < len(names) else f"input_{position}")


def input_names(piece: Piece, trace: Trace, joiner: Joiner) -> list[str]:
    example, count = piece.example, len(piece.positions)
    passed = [example.passed[position] for position in piece.positions]
    found: list[str | None] = [None] * count
    for call in example.calls:
        for name, given in zip(call.model.input_names, call.given):
            for index in [i for i, value in enumerate(passed) if value is given and not found[i]][
                :1
            ]:
                found[index] = name
    for call, arguments in zip(piece.calls, trace.arguments):
        for name, source in zip(call.model.input_names, arguments):
            sources = _sources(joiner.value(source), joiner.entering)
            if len(sources) == 1 and sources[0] < count and name not in found:
                found[sources[0]] = found[sources[0]] or name
    first = example.calls[0].model.input_names if example.calls else []
    taken: set[str] = set()
    return [_unique(name, taken) for name in _completed(found, first, _parameters(piece))]


def output_names(piece: Piece, trace: Trace, joiner: Joiner, inputs: list[str]) -> list[str]:
    ports = [item.port for item in piece.entering[len(inputs) :]]
    results = [pair for pair in zip(trace.paths, trace.results) if pair[1] is not None]
    found: list[str | None] = []
    for path, source in results:
        sources = _sources(joiner.value(source), joiner.entering[len(inputs) :])
        port = ports[sources[0]] if len(sources) == 1 else None
        found.append(_key(path) or (port.name if port and port.name not in found else None))
    last = piece.example.calls[-1].model.output_names if piece.example.calls else []
    defaults = [f"output_{index}" for index in range(len(found))]
    taken = set(inputs)
    return [_unique(name, taken) for name in _completed(found, last, defaults)]


def _axis(size: int | ir.SymbolicDim, names: dict[str, str]) -> int | str | None:
    if isinstance(size, int):
        return size
    text = size.value or ""
    # Torch writes a symbol that turned out to be a number as a name, which nobody would enforce.
    return int(text) if text.isdigit() else names.get(text, size.value)


def settle(model: ir.Model, axes: dict[str, str]) -> None:
    """Name the axes, and give every value and node a name that nothing else in the file has."""
    ends = [*model.graph.inputs, *model.graph.outputs]
    for value in ends:
        if value.shape is not None:
            dims = [_axis(size, axes) for size in value.shape]
            value.shape = ir.Shape(dims)
    nodes = graphs.all_nodes(model.graph)
    # onnxruntime finds the inputs and outputs of a search's graphs by their names.
    searched = [body for node in filter(is_search, nodes) for _, body in graphs.bodies(node)]
    ends += [value for body in searched for value in [*body.inputs, *body.outputs]]
    taken, settled = {value.name or "" for value in ends}, set(ends)
    bodies = graphs.all_graphs(model.graph)
    values = [value for body in bodies for value in [*body.initializers.values(), *body.inputs]]
    for value in [*values, *(output for node in nodes for output in node.outputs)]:
        # An output without a name is one that the node is not asked for.
        if value not in settled and (value.name != "" or graphs.is_used(value)):
            settled.add(value)
            value.name = _unique(value.name or "value", taken)
    taken = set()
    for node in nodes:
        node.name = _unique(node.name or node.op_type, taken)
