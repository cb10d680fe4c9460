"""Short names for the variables of generated code."""

import re

import onnx_ir as ir

from onnx_fx.frontend.layers import naming

# What exporters make up: scoped names, numbers, and numbered stand-ins.
_MADE_UP = re.compile(r"/|::|^(val_|input\.|_v_|p2o\.)?\d*$|__\d+|:\d+$|\.tmp_\d+$")
# For operators whose own names are Python's, or would be split badly.
_NOUNS = {"Abs": "absolute", "And": "both", "IsNaN": "is_nan", "Max": "maximum", "Min": "minimum"}
_NOUNS |= {"Not": "negated", "Or": "either", "Pow": "power", "Range": "arange", "Slice": "part"}


def is_named(value: ir.Value) -> bool:
    """Whether a person chose the value's name."""
    node = value.producer()
    is_numbered = node is not None and naming.has_dynamo_scope(node) and not value.is_graph_output()
    return not (is_numbered or _MADE_UP.search(value.name or ""))


def local_name(value: ir.Value) -> str:
    """The author's name for the value, or else that of the operator that computes it."""
    name, node = value.name or "", value.producer()
    if not _MADE_UP.search(name):
        is_numbered = node is not None and naming.has_dynamo_scope(node)
        return re.sub(r"_\d+$", "", name) if is_numbered else name
    if node is None:
        return "x" if value.const_value is None else "constant"
    return _NOUNS.get(node.op_type, node.op_type.removeprefix("Fused").replace("MatMul", "Matmul"))
