"""If, Loop, Scan and SequenceMap as calls of modules that hold their bodies."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir import DataType
from torch import Tensor, fx, nn

from onnx_fx.common import graphs
from onnx_fx.errors import ModelError
from onnx_fx.frontend.conversion.binder import host_value
from onnx_fx.frontend.conversion.names import local_name
from onnx_fx.frontend.conversion.pinned_dtypes import is_pinned
from onnx_fx.frontend.conversion.scope import Scope, python_type
from onnx_fx.frontend.conversion.strings import reorder
from onnx_fx.frontend.conversion.symbols import Constant, Scalars, Symbol, as_scalars, scalars
from onnx_fx.frontend.conversion.types import python_type_of
from onnx_fx.ops import sequence, sizes
from onnx_fx.runtime.control import If, Loop
from onnx_fx.runtime.generated import Body
from onnx_fx.runtime.gradient import Gradient

ConvertGraph = Callable[[Scope, ir.Graph, Sequence[Symbol]], list[Symbol]]


def _number(scope: Scope, symbol: Symbol, wants: type) -> Any:
    """A count or a condition: a Python number if it is one, else the tensor, left unread."""
    return scope.tensor(symbol) if as_scalars(symbol) is None else host_value(scope, symbol, wants)


def _body(scope: Scope, results: list[Any]) -> Body:
    scope.finish(tuple(results))
    return Body(scope.graph, scope.owned, "Body")


def _name(node: ir.Node) -> str:
    return node.name or node.op_type


def _if(scope: Scope, node: ir.Node, inputs: list[Symbol], convert: ConvertGraph) -> list[Symbol]:
    branches = [node.attributes[name].as_graph() for name in ("then_branch", "else_branch")]
    condition = _number(scope, inputs[0], bool)
    if isinstance(condition, bool):
        return convert(scope, branches[not condition], [])
    inner = [Scope(nn.Module(), scope) for _ in branches]
    results = [convert(*pair, []) for pair in zip(inner, branches)]
    returned: list[list[Any]] = [[], []]
    forms: list[Scalars | None] = []
    for output, pair in zip(node.outputs, zip(*results)):
        a, b = map(as_scalars, pair)
        # A size that is chosen by a size stays an integer.
        is_size = python_type(condition) is bool and output.dtype in (DataType.INT64, DataType.BOOL)
        forms.append(a if is_size and a and b and a.items.shape == b.items.shape else None)
        for branch, symbol, known, values in zip(inner, pair, (a, b), returned):
            values.extend(known.items.flat if forms[-1] and known else [branch.value(symbol)])
    for branch, values in zip(inner, returned):
        fx.map_arg(values, branch.local)
    captured = tuple({**inner[0].captures, **inner[1].captures})
    for branch in inner:
        branch.order_captures(captured)
    module = If(*map(_body, inner, returned))
    result = scope.call_child(_name(node), module, condition, captured)
    outputs: list[Symbol] = []
    position = 0
    for output, form in zip(node.outputs, forms):
        scope.hint = local_name(output)
        if form is None:
            outputs.append(scope.item(result, position, python_type_of(output)))
        else:
            holds = bool if form.dtype == DataType.BOOL else int
            items = [scope.item(result, position + i, holds) for i in range(form.items.size)]
            outputs.append(Scalars(np.array(items, object).reshape(form.items.shape), form.dtype))
        position += 1 if form is None else form.items.size
    result.meta["length"] = position
    return outputs


def _no_rows(scope: Scope, row: ir.Value, stacked: ir.Value) -> fx.Node | None:
    """A collected output after zero trips. Like onnxruntime, it has 0 for unknown sizes."""
    if isinstance(stacked.type, ir.SequenceType):
        return None
    dims = [n if isinstance(n, int) and n > 0 else 0 for n in graphs.expected_shape(row) or []]
    dtype = row.dtype or stacked.dtype or DataType.FLOAT
    return scope.tensor(
        Constant(np.empty([0, *dims], dtype.numpy()), "no_rows", is_pinned(stacked))
    )


def _call_loop(
    scope: Scope,
    node: ir.Node,
    inner: Scope,
    limits: tuple[Any, Any],
    state: list[Symbol],
    scanned: list[fx.Node],
    results: list[Symbol],
) -> list[Symbol]:
    """Finish the body, whose `results` start with the condition, and call it as a loop."""
    rows = node.attributes["body"].as_graph().outputs[len(state) - len(node.outputs) :]
    empties = tuple(map(_no_rows, [scope] * len(rows), rows, node.outputs[len(state) :]))
    body = _body(inner, [_number(inner, results[0], bool), *map(inner.value, results[1:])])
    initial = tuple(map(scope.value, state))
    arguments = (*limits, initial, tuple(scanned), tuple(inner.captures), empties)
    return scope.unpack(scope.call_child(_name(node), Loop(body), *arguments), node.outputs)


def _holds(declared: ir.Value, initial: Symbol) -> Any:
    """The type of a carried value. Bodies in functions declare none."""
    if declared.type is None and isinstance(initial, fx.Node):
        return python_type(initial)
    return python_type_of(declared)


def _loop(scope: Scope, node: ir.Node, inputs: list[Symbol], convert: ConvertGraph) -> list[Symbol]:
    body = node.attributes["body"].as_graph()
    count, start, *state = inputs + [None] * (2 - len(inputs))
    if len(body.inputs) != len(state) + 2 or len(body.outputs) != len(node.outputs) + 1:
        raise ModelError("the body's inputs and outputs do not match the node's")
    inner = Scope(nn.Module(), scope)
    # Like onnxruntime, give the counter and the condition the rank that the body declares.
    step_dims, go_on_dims = ([1] * len(value.shape or []) for value in body.inputs[:2])
    step = scalars(inner.parameter("step", int))
    step.items = step.items.reshape(step_dims)
    carried = [inner.parameter(local_name(v), _holds(v, s)) for v, s in zip(body.inputs[2:], state)]
    results = convert(inner, body, [step, Constant(np.ones(go_on_dims, bool)), *carried])
    limits = (
        None if count is None else _number(scope, count, int),
        True if start is None else _number(scope, start, bool),
    )
    return _call_loop(scope, node, inner, limits, state, [], results)


def _scan_body(
    scope: Scope,
    node: ir.Node,
    state: list[Symbol],
    scanned: list[fx.Node],
    inner: Scope,
    results: list[Symbol],
) -> list[Symbol]:
    lengths = [scope.call(sequence.length, rows, returns=int) for rows in scanned]
    count = (
        lengths[0] if len(lengths) == 1 else scope.call(sizes.common_length, lengths, returns=int)
    )
    always = Constant(np.array(True))
    return _call_loop(scope, node, inner, (count, True), state, scanned, [always, *results])


def _each_row(node: ir.Node, name: str, count: int) -> Sequence[int]:
    values = node.attributes.get_ints(name, [0] * count)
    if len(values) != count:
        raise ModelError(f"{name} has {len(values)} entries, but should have {count}")
    return values


def _scan(scope: Scope, node: ir.Node, inputs: list[Symbol], convert: ConvertGraph) -> list[Symbol]:
    body = node.attributes["body"].as_graph()
    count = node.attributes["num_scan_inputs"].as_int()
    if not 0 < count <= len(inputs) == len(body.inputs) or len(body.outputs) != len(node.outputs):
        raise ModelError("the body's inputs and outputs do not match the node's")
    state, scanned = inputs[:-count], []
    axes, directions = (
        _each_row(node, f"scan_input_{name}", count) for name in ("axes", "directions")
    )
    for symbol, axis, backwards in zip(inputs[-count:], axes, directions):
        rows = scope.tensor(symbol)
        rows = reorder(scope, torch.movedim, rows, axis, 0) if axis else rows
        scanned.append(reorder(scope, torch.flip, rows, [0]) if backwards else rows)
    inner = Scope(nn.Module(), scope)
    inner.parameter("step", int)
    results = convert(
        inner, body, [inner.parameter(local_name(v), python_type_of(v)) for v in body.inputs]
    )
    outputs = _scan_body(scope, node, state, scanned, inner, results)
    count = len(outputs) - len(state)
    axes, directions = (
        _each_row(node, f"scan_output_{name}", count) for name in ("axes", "directions")
    )
    for index, axis, backwards in zip(range(len(state), len(outputs)), axes, directions):
        if outputs[index] is not None and backwards:
            outputs[index] = reorder(scope, torch.flip, outputs[index], [0])
        if outputs[index] is not None and axis:
            outputs[index] = reorder(scope, torch.movedim, outputs[index], 0, axis)
    return outputs


def _sequence_map(
    scope: Scope, node: ir.Node, inputs: list[Symbol], convert: ConvertGraph
) -> list[Symbol]:
    body = node.attributes["body"].as_graph()
    inner = Scope(nn.Module(), scope)
    inner.parameter("step", int)
    scanned: list[fx.Node] = []
    arguments: list[Symbol] = []
    for value, symbol in zip(body.inputs, inputs):
        if isinstance(symbol, fx.Node) and python_type(symbol) == list[Tensor]:
            scanned.append(symbol)
            symbol = inner.parameter(local_name(value), python_type_of(value))
        arguments.append(symbol)
    if not scanned or len(body.inputs) != len(inputs) or len(body.outputs) != len(node.outputs):
        raise ModelError("the body's inputs and outputs do not match the node's")
    for output, row in zip(node.outputs, body.outputs):
        output.type = ir.SequenceType(row.type or ir.TensorType(DataType.UNDEFINED))
    return _scan_body(scope, node, [], scanned, inner, convert(inner, body, arguments))


def _gradient(
    scope: Scope, node: ir.Node, inputs: list[Symbol], convert: ConvertGraph
) -> list[Symbol]:
    body, inner = node.attributes["body"].as_graph(), Scope(nn.Module(), scope)
    results = convert(
        inner, body, [inner.parameter(local_name(value), Tensor) for value in body.inputs]
    )
    module = Gradient(_body(inner, list(map(inner.value, results))))
    given, count = tuple(map(scope.value, inputs)), len(node.outputs)
    call = scope.call_child(_name(node), module, given[:count], (*given[count:], *inner.captures))
    return scope.unpack(call, node.outputs)


_RULES = {
    "Gradient": _gradient,
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
}


def call_control(
    scope: Scope, node: ir.Node, inputs: list[Symbol], convert: ConvertGraph
) -> list[Symbol]:
    return _RULES[node.op_type](scope, node, inputs, convert)
