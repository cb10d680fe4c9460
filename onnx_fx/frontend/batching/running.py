"""Run a graph node by node on made-up inputs, keeping each value only while it is needed."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from onnx_fx import fallbacks
from onnx_fx.common import dtypes, graphs
from onnx_fx.errors import UnsupportedError
from onnx_fx.frontend.conversion.attributes import definition, signature_of
from onnx_fx.frontend.conversion.binder import bind, returns_several
from onnx_fx.frontend.conversion.folding import Evaluator
from onnx_fx.frontend.conversion.symbols import MAX_SCALARS, Constant, Symbol
from onnx_fx.ops import sequence
from onnx_fx.ops.registry import TRAITS, is_standard

# An array, or a list of them for a sequence.
Data = Any
Shapes = dict[str, tuple[int, ...]]

# For axes of free size: the size of the first, and the step to the next. Text models want few
# tokens, image models multiples of 32, and some models equal sizes.
_FREE_SIZES = ((7, 3), (11, 2), (64, 32), (96, 32), (8, 0), (12, 0), (64, 0), (224, 0))


class Seen(NamedTuple):
    """What a value was in a run. For a sequence, that is its first element."""

    shape: tuple[int, ...]
    array: np.ndarray | None = None  # if it is small


class Example(NamedTuple):
    shapes: Shapes  # of the inputs, for one row
    seen: dict[str, Seen]


class _Evaluator(Evaluator):
    def tensor(self, symbol: Symbol) -> Any:
        assert isinstance(symbol, Constant)
        is_list = isinstance(symbol.array, list)
        return list(map(dtypes.from_numpy, symbol.array)) if is_list else symbol.value()

    def listed(self, symbol: Symbol) -> Symbol:
        return symbol

    def host_array(self, name: str, array: np.ndarray) -> Any:
        return array


def _as_data(result: Any, value: ir.Value) -> Data:
    if isinstance(value.type, ir.SequenceType) and isinstance(result, Tensor | list):
        return [dtypes.to_numpy(x) for x in sequence.as_list(result)]  # type: ignore[arg-type]
    return dtypes.to_numpy(result, value.dtype) if isinstance(result, Tensor) else result


def _read(value: ir.Value | None, values: dict[str, Data]) -> Data:
    if value is not None and value.const_value is not None:
        return value.const_value.numpy()
    return None if value is None else values[value.name or ""]


def results(node: ir.Node, inputs: list[Data]) -> list[Data]:
    if is_standard(node, "Identity"):
        return inputs
    function = definition(node)
    if function is None or any(graphs.bodies(node)):
        raise UnsupportedError(f"{graphs.place(node)} is not supported")
    symbols: list[Symbol] = [None if x is None else Constant(x) for x in inputs]
    try:
        # A Dropout must leave the user's generator as it was.
        rng = torch.random.fork_rng(devices=[], enabled=TRAITS[function].random)
        with torch.no_grad(), torch.device("cpu"), rng:
            args, kwargs = bind(_Evaluator(), node, symbols, signature_of(function))
            found = function(*args, **kwargs)
    except Exception as error:
        reason = fallbacks.first_line(error)
        raise UnsupportedError(
            f"{graphs.place(node)} fails on made-up inputs ({reason})"
        ) from error
    return list(map(_as_data, found if returns_several(node, function) else [found], node.outputs))


def run(graph: ir.Graph, values: dict[str, Data]) -> Iterator[tuple[ir.Node, str]]:
    """Yield each node with the name of a result, which the caller may replace in `values`."""
    last_reader = {value: node for node in graph for value in node.inputs}
    in_bodies = {value for node in graphs.all_nodes(graph)[len(graph) :] for value in node.inputs}
    for node in graph:
        inputs = [_read(value, values) for value in node.inputs]
        if is_standard(node, "If"):
            branch = node.attributes["then_branch" if inputs[0] else "else_branch"].as_graph()
            yield from run(branch, values)
            found = [_read(value, values) for value in branch.outputs]
        else:
            found = results(node, inputs)
        for value, result in zip(node.outputs, found):
            if value.name and result is not None:
                values[value.name] = result
                yield node, value.name
        for value in {value for value in node.inputs if value and last_reader[value] is node}:
            if value.graph is graph and not (value in in_bodies or value.is_graph_output()):
                values.pop(value.name or "", None)


def declared_shape(value: ir.Value) -> list[int | str | None]:
    shape = graphs.expected_shape(value)
    if shape is None or not isinstance(value.type, ir.TensorType) or value.type.dtype.is_string():
        raise UnsupportedError(
            f"the input {value.name!r} is no tensor of numbers and of known rank"
        )
    return [(n if n >= 0 else None) if isinstance(n, int) else n.value for n in shape]


def takes_rows(value: ir.Value) -> bool:
    """Whether the input gets the batch. Others, such as a scalar, serve all rows."""
    return any(size == 1 or not isinstance(size, int) for size in declared_shape(value)[:1])


def draw(graph: ir.Graph, shapes: Shapes, seed: int) -> dict[str, Data]:
    """Integers are 0 or 1, which suits tokens, masks and segments alike."""
    random = np.random.default_rng(seed)
    found = {}
    for value in graph.inputs:
        assert value.name is not None and value.dtype is not None
        shape, limit = shapes[value.name], 256 if value.dtype == ir.DataType.UINT8 else 2
        is_float = value.dtype.is_floating_point()
        drawn = random.uniform(-1, 1, shape) if is_float else random.integers(0, limit, shape)
        found[value.name] = np.asarray(drawn).astype(value.dtype.numpy())
    return found


def _seen(data: Data) -> Seen:
    array = np.asarray(data[0] if isinstance(data, list) and data else data)
    is_small = array.dtype.kind in "iubf" and array.size <= MAX_SCALARS
    return Seen(array.shape, array if is_small and not isinstance(data, list) else None)


def _example(graph: ir.Graph, first: int, step: int) -> Example:
    free: dict[Any, int] = {}
    shapes: Shapes = {}
    for value in graph.inputs:
        sizes = [1, *declared_shape(value)[1:]] if takes_rows(value) else declared_shape(value)
        shapes[value.name or ""] = tuple(
            n if isinstance(n, int) else free.setdefault(n or i, first + step * (len(free) % 3))
            for i, n in enumerate(sizes)
        )
    values = draw(graph, shapes, 0)
    seen = {name: _seen(data) for name, data in values.items()}
    seen |= {name: _seen(values[name]) for _, name in run(graph, values)}
    stored = (value for body in graphs.all_graphs(graph) for value in body.initializers.values())
    for value in stored:
        assert value.const_value is not None
        is_small = value.const_value.size <= MAX_SCALARS
        shape = tuple(value.const_value.shape.numpy())
        seen[value.name or ""] = _seen(value.const_value.numpy()) if is_small else Seen(shape)
    return Example(shapes, seen)


def examples(graph: ir.Graph) -> tuple[Example, Shapes]:
    """A run on one row, and the inputs' shapes for the check: other ones, where sizes are free."""
    if not any(map(takes_rows, graph.inputs)):
        raise UnsupportedError("no input has a first axis of size 1")
    found: list[Example] = []
    errors = []
    for first, step in _FREE_SIZES:
        try:
            found.append(_example(graph, first, step))
        except UnsupportedError as error:
            errors.append(error)
        sizes = [size for value in graph.inputs for size in declared_shape(value)[1:]]
        if len(found) == 2 or all(isinstance(size, int) for size in sizes):
            break
    if not found:
        raise errors[0]
    return found[0], found[-1].shapes
