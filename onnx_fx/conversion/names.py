"""Short names for the variables of generated code."""

import re

import onnx_ir as ir

from onnx_fx.layers import naming

# What exporters make up: scoped names, numbers, and numbered stand-ins.
_MADE_UP = re.compile(r"/|::|^(val_|input\.|_v_|p2o\.)?\d*$|__\d+|:\d+$|\.tmp_\d+$")


def local_name(value: ir.Value) -> str:
    """The author's name for the value, or else that of the operator that computes it."""
    name, node = value.name or "", value.producer()
    if not _MADE_UP.search(name):
        is_numbered = node is not None and naming.has_dynamo_scope(node)
        return re.sub(r"_\d+$", "", name) if is_numbered else name
    if node is None:
        return "x" if value.const_value is None else "constant"
    return node.op_type.removeprefix("Fused").replace("MatMul", "Matmul").replace("NaN", "Nan")
