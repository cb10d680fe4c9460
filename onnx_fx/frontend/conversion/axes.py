"""Follow the names of the inputs' axes through the graph, to name sizes after them.

Only the names of variables depend on this, so it may lose a name, and trusts what files declare.
"""

import onnx_ir as ir
from torch import fx, nn

from onnx_fx.common import graphs
from onnx_fx.frontend.conversion.symbols import Scalars, Symbol, literals

Axes = tuple[str | None, ...]

_SAME_AXES = frozenset(
    """
    Abs Add And Cast CastLike Clip Concat Cos CumSum Div Dropout Equal Erf Exp FusedGelu FusedRotary
    FusedSwish FromFront Gelu Greater Identity LayerNormalization Less Log Mul Neg Not Or Pow Relu
    Sigmoid Sin Softmax Sqrt Sub Tanh Where
    """.split()  # noqa: SIM905
)
_SAME_LEADING_AXES = (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Dropout)


def declared_axes(value: ir.Value) -> Axes:
    sizes = graphs.expected_shape(value) or ()
    return tuple(None if isinstance(size, int) else size.value for size in sizes)


def axes_of(symbol: Symbol) -> Axes:
    return symbol.meta.get("axes", ()) if isinstance(symbol, fx.Node) else ()


def axis_name(tensor: Symbol, index: object) -> str | None:
    axes = axes_of(tensor)
    return axes[index] if isinstance(index, int) and -len(axes) <= index < len(axes) else None


def _through_layer(layer: nn.Module, axes: Axes) -> Axes:
    if isinstance(layer, nn.Embedding):
        return (*axes, None)
    kept = axes[:-1] if isinstance(layer, _SAME_LEADING_AXES) else axes[:1]
    return kept + (None,) * (len(axes) - len(kept))


def _inferred(node: ir.Node, inputs: list[Symbol], root: nn.Module) -> Axes:
    op_type, first = node.op_type, axes_of(inputs[0]) if inputs else ()
    if op_type in ("Reshape", "Expand") and isinstance(sizes := inputs[-1], Scalars):
        return tuple(getattr(size, "meta", {}).get("axis") for size in sizes.items.flat)
    if op_type in _SAME_AXES:
        axes = list(sorted(map(axes_of, inputs), key=lambda each: -len(each))[0])
        if op_type == "Concat" and -len(axes) <= node.attributes.get_int("axis", 1) < len(axes):
            axes[node.attributes.get_int("axis", 1)] = None
        return tuple(axes)
    if not first:
        return ()
    if op_type == "Layer":
        return _through_layer(root.get_submodule(node.attributes["path"].as_string()), first)
    if op_type == "Transpose":
        return tuple(axis_name(inputs[0], axis) for axis in node.attributes.get_ints("perm", ()))
    if op_type == "Unsqueeze" and len(added := literals(inputs[-1]) or []) == 1:
        return (*first[: added[0] % (len(first) + 1)], None, *first[added[0] % (len(first) + 1) :])
    return (*first[:-1], None) if op_type in ("MatMul", "FusedAttention") else ()


def note_axes(node: ir.Node, inputs: list[Symbol], result: fx.Node, root: nn.Module) -> None:
    """Record the names of the axes of the node's first result, where it has any."""
    known = result.graph.find_nodes(op="placeholder")[:1]
    named = {name for value in known for name in axes_of(value) if name}
    declared = tuple(name if name in named else None for name in declared_axes(node.outputs[0]))
    axes = declared if any(declared) else _inferred(node, inputs, root)
    if any(axes):
        result.meta.setdefault("axes", axes)
