"""Give GELU, Swish and HardSwish one node each.

All are `x * gate(f(x))` for a polynomial `f`. Comparing polynomials, and not nodes, finds them in
any order of operations and with their constants in any place.
"""

import math
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import torch

from onnx_fx.common import dtypes, graphs
from onnx_fx.frontend.rewrite import expressions
from onnx_fx.frontend.rewrite.editing import replace_node
from onnx_fx.frontend.rewrite.expressions import ARITHMETIC, MAX_DEPTH, Polynomial, polynomial

_GATES = ("Clip", "Erf", "HardSigmoid", "Sigmoid", "Tanh")
_ROOT_OF_HALF, _TANH_SCALE = math.sqrt(0.5), math.sqrt(2 / math.pi)
_HALF_OF_BOTH: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}

# A gate's argument in terms of x, the result in terms of x and the gate, and what that is.
Form = tuple[Polynomial, Polynomial, str, dict[str, Any]]


def _forms(gate: ir.Node, argument: Polynomial) -> Iterator[Form]:
    attributes = gate.attributes
    if gate.op_type == "Erf":
        yield {(1,): _ROOT_OF_HALF}, _HALF_OF_BOTH, "Gelu", {}
        yield {(1,): -_ROOT_OF_HALF}, {(1, 0): 0.5, (1, 1): -0.5}, "Gelu", {}
    elif gate.op_type == "Tanh":
        cubic: Polynomial = {(1,): _TANH_SCALE, (3,): _TANH_SCALE * 0.044715}
        yield cubic, _HALF_OF_BOTH, "Gelu", {"approximate": "tanh"}
    elif gate.op_type == "Sigmoid" and (alpha := argument.get((1,))):
        yield {(1,): alpha}, {(1, 1): 1}, "Swish", {} if alpha == 1 else {"alpha": alpha}
    elif gate.op_type == "HardSigmoid":
        slope, middle = attributes.get_float("alpha", 0.2), attributes.get_float("beta", 0.5)
        if math.isclose(slope, 1 / 6, rel_tol=_tolerance(gate)) and middle == 0.5:
            yield {(1,): 1}, {(1, 1): 1}, "HardSwish", {}
    elif gate.op_type == "Clip":
        given = [expressions.number(bound, 0) for bound in gate.inputs[1:]]
        if (given or [attributes.get_float(name) for name in ("min", "max")]) == [0, 6]:
            yield {(1,): 1, (0,): 3}, {(1, 1): 1 / 6}, "HardSwish", {}


def _tolerance(gate: ir.Node) -> float:
    """How far rounding to the file's type moves a product of a few constants."""
    dtype = gate.outputs[0].dtype
    assert dtype is not None
    return 2 * torch.finfo(dtypes.torch_dtype(dtype)).eps


def _is_close(found: Polynomial | None, wanted: Polynomial, tolerance: float) -> bool:
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[powers], wanted[powers], rel_tol=tolerance) for powers in found)


def _sources(gate: ir.Node) -> list[ir.Value]:
    """Return the values that may be x, nearest first."""
    found: dict[ir.Value, None] = {}
    level = [gate.inputs[0]]
    for _ in range(MAX_DEPTH):
        values = [x for x in map(expressions.plain, level) if x and x not in found]
        found |= dict.fromkeys(values)
        nodes = filter(None, (expressions.maker(x, *ARITHMETIC) for x in values))
        level = [operand for node in nodes for operand in node.inputs]
    return [x for x in found if x.const_value is None and x.dtype == gate.outputs[0].dtype]


def _results(gate: ir.Node) -> Iterator[ir.Node]:
    node: ir.Node | None = gate
    for _ in range(MAX_DEPTH):
        if node and (node := expressions.only_user(node.outputs[0], *ARITHMETIC)):
            yield node


def _fuse(gate: ir.Node) -> None:
    results, tolerance = list(_results(gate)), _tolerance(gate)
    for x in _sources(gate) if results else ():
        argument = polynomial(gate.inputs[0], [x]) or {}
        for inner, outer, name, attributes in _forms(gate, argument):
            for last in results if _is_close(argument, inner, tolerance) else ():
                if _is_close(polynomial(last.outputs[0], [x, gate.outputs[0]]), outer, tolerance):
                    replace_node(last, f"Fused{name}", [x], **attributes)
                    return


def fuse_activations(graph: ir.Graph) -> None:
    for node in graphs.all_nodes(graph):
        if expressions.is_one_of(node, *_GATES) and node.outputs[0].dtype in dtypes.FLOATS:
            _fuse(node)
