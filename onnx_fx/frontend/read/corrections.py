"""Where the shapes that ONNX infers for a node are missing, or not true of every call."""

from typing import Any

import onnx_ir as ir

from onnx_fx.frontend.read.limits import MAX_RANK

Dims = tuple[int | None, ...] | None
Known = tuple[Any, Dims]  # an onnx_ir type or None, and the sizes

# Where ONNX infers an empty result for these, onnxruntime and we may have a full one.
_EMPTY_ONLY_IN_ONNX = ("AveragePool", "LpPool", "MaxPool", "Slice")


def _reshaped(shapes: list[Known]) -> Dims:
    """Before opset 14, ONNX does not take the rank from the length of a computed shape."""
    match shapes:
        case [(_, (int(rank),))] if rank <= MAX_RANK:
            return (None,) * rank
    return None


def _trusted(node: ir.Node, dims: Dims) -> Dims:
    """Some of ONNX's rules read an unknown size as 0, and Attention's goes on to add it up."""
    return dims and tuple(None if n == 0 or "Attention" in node.op_type else n for n in dims)


def _concatenated(node: ir.Node, inputs: list[Known], dims: Dims) -> Dims:
    """An input that may be empty says nothing of the result's other sizes, unless all agree."""
    shapes = [shape for _, shape in inputs]
    if dims is None or any(shape is not None and len(shape) != len(dims) for shape in shapes):
        return dims
    full = [shape for shape in shapes if shape is not None and all(shape)]
    axis = node.attributes.get_int("axis", 1) % max(len(dims), 1)

    def size(index: int) -> int | None:
        sizes = {shape and shape[index] for shape in full or shapes}
        return dims[index] if index == axis or sizes == {dims[index]} else None

    return tuple(map(size, range(len(dims))))


def corrected(node: ir.Node, inputs: list[Known], found: list[Known]) -> list[Known]:
    """What holds of the outputs, given what ONNX found."""
    if node.op_type == "Reshape" and found and found[0][1] is None:
        found = [(found[0][0], _reshaped(inputs[1:]))]
    if node.op_type == "Concat" and found:
        found = [(found[0][0], _concatenated(node, inputs, found[0][1]))]
    is_open = any(dims is None or None in dims for onnx_type, dims in inputs if onnx_type)
    if is_open or node.op_type in _EMPTY_ONLY_IN_ONNX:
        found = [(onnx_type, _trusted(node, dims)) for onnx_type, dims in found]
    return found
