"""Find everything that cannot be converted, in bodies too, and report it in one error."""

from collections import defaultdict

import onnx_ir as ir

from onnx_fx.common import graphs
from onnx_fx.errors import ModelError, UnsupportedError
from onnx_fx.frontend.conversion.attributes import definition, read_attributes, schema_of
from onnx_fx.frontend.rewrite.searches.node import Search, is_search
from onnx_fx.ops.registry import is_standard
from onnx_fx.ops.versions import is_reviewed

# Operators that the converter handles itself, so that they have no function in the registry.
STRUCTURAL = graphs.CONTROL_FLOW | {
    "Constant",
    "Identity",
    "Optional",
    "OptionalGetElement",
    "OptionalHasElement",
}
# The key in `meta` of the module that a converter from onnx2torch made for a node.
BORROWED = "borrowed_module"
_PROCESSOR_SPECIFIC = ("com.microsoft.nchwc", "com.ms.internal.nhwc")
_SAVED_FOR_ONE_PROCESSOR = (
    "onnxruntime laid this model out for one processor; load the original file, "
    "or optimise it no further than ORT_ENABLE_EXTENDED"
)


def is_missing(node: ir.Node) -> bool:
    return not (is_standard(node, *STRUCTURAL) or is_search(node)) and definition(node) is None


def _check_attributes(node: ir.Node) -> None:
    if is_search(node):
        Search(node)
        return
    if not is_standard(node, *STRUCTURAL):
        if node.op_type not in graphs.CONTROL_FLOW and not any(graphs.bodies(node)):
            read_attributes(node)
            return
        raise UnsupportedError("a supplied operator cannot hold a graph")
    schema = schema_of("", node.op_type, node.version or 1)
    for name in node.attributes:
        if schema is None or name not in schema.attributes:
            raise UnsupportedError(f"the attribute {name!r} is not known")


def problems(graph: ir.Graph) -> list[str]:
    """One line for each kind of node that cannot be converted."""
    found: defaultdict[tuple[str, str], list[ir.Node]] = defaultdict(list)
    for node in graphs.all_nodes(graph):
        if graphs.is_gradient(node):
            continue
        if BORROWED in node.meta:
            continue
        name = f"{node.domain}::{node.op_type}" if node.domain else node.op_type
        operator = f"{name} (opset {node.version})"
        if is_missing(node):
            domain = f", domain={node.domain!r}" if node.domain else ""
            is_known = is_reviewed(node.domain, node.op_type, node.version or 1)
            reason = "not defined" if is_known else "changed since this release of onnx_fx"
            advice = f"{reason}; supply it with @onnx_fx.op({node.op_type!r}{domain})"
            if node.domain in _PROCESSOR_SPECIFIC:
                advice = _SAVED_FOR_ONE_PROCESSOR
            found[operator, advice].append(node)
            continue
        try:
            _check_attributes(node)
        except UnsupportedError as error:
            advice = "" if is_search(node) else "; @onnx_fx.op can replace the operator"
            found[operator, f"{error}{advice}"].append(node)
        except ModelError as error:
            raise ModelError(f"{graphs.place(node)}: {error}") from error
    return [
        f"{operator}, {f'{len(nodes)} nodes, first ' if len(nodes) > 1 else ''}"
        f"at {graphs.place(nodes[0])}: {reason}"
        for (operator, reason), nodes in found.items()
    ]


def audit(graph: ir.Graph, model_name: str) -> None:
    if lines := problems(graph):
        count = "an operator" if len(lines) == 1 else f"{len(lines)} operators"
        heading = f"{model_name} has {count} that onnx_fx cannot convert:"
        raise UnsupportedError("\n  ".join([heading, *lines]))
