"""Nodes that name, wrap or hand on values: Identity, optionals, and those of our own stages."""

import operator
import typing

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType
from torch import Tensor, fx, nn

from onnx_fx.common import graphs
from onnx_fx.frontend.conversion.scope import Scope, python_type
from onnx_fx.frontend.conversion.symbols import Constant, Symbol, scalars
from onnx_fx.frontend.conversion.types import python_type_of
from onnx_fx.ops import sequence
from onnx_fx.ops.registry import is_standard


def _may_be_absent(symbol: Symbol) -> bool:
    return isinstance(symbol, fx.Node) and type(None) in typing.get_args(python_type(symbol))


def _optional(scope: Scope, node: ir.Node, value: Symbol) -> Symbol:
    if node.op_type == "OptionalHasElement":
        if not _may_be_absent(value):
            return Constant(np.array(value is not None))
        return scalars(scope.call(operator.is_not, value, None, returns=bool), DataType.BOOL)
    if node.op_type == "OptionalGetElement" and (value is None or _may_be_absent(value)):
        holds = python_type_of(node.outputs[0])
        get = sequence.get_sequence if holds == list[Tensor] else sequence.get_tensor
        return scope.call(get, value, returns=holds)
    return value


def _layer(scope: Scope, node: ir.Node, path: str, inputs: list[Symbol]) -> list[Symbol]:
    args = [scope.value(symbol) for symbol in inputs]
    returns = Tensor if len(node.outputs) == 1 else tuple
    if scope.parent is None:
        result = scope.emit("call_module", path, args, {}, returns)
    else:
        result = scope.call("__call__", scope.attribute(path, nn.Module), *args, returns=returns)
    return [result] if returns is Tensor else scope.unpack(result, node.outputs)


def pass_on(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> list[Symbol] | None:
    if is_standard(node, "Identity", "Optional", "OptionalGetElement", "OptionalHasElement"):
        return [_optional(scope, node, inputs[0] if inputs else None)]
    if node.domain != graphs.INTERNAL or node.op_type not in ("Weight", "Layer"):
        return None
    path = node.attributes["path"].as_string()
    return (
        [scope.attribute(path)] if node.op_type == "Weight" else _layer(scope, node, path, inputs)
    )
