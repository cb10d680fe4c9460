"""Nodes that work on tensors of strings, which are NumPy arrays."""

import onnx_ir as ir

from onnx_fx.conversion.scope import Scope
from onnx_fx.conversion.symbols import Symbol


def call_on_strings(scope: Scope, node: ir.Node, inputs: list[Symbol]) -> list[Symbol] | None:
    return None
