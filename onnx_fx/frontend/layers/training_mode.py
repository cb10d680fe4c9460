"""The BatchNormalization and Dropout nodes that a file puts in training mode.

They become modules, so that `eval()` reaches them. They get their paths after all other layers and
tensors, because up to release 0.2.1 they were operators and took none.
"""

from collections.abc import Iterable, Sequence

import onnx_ir as ir
from torch import nn

from onnx_fx.common import graphs
from onnx_fx.frontend.layers import naming, norms
from onnx_fx.frontend.rewrite.editing import made_by, scalar
from onnx_fx.ops.registry import is_standard
from onnx_fx.runtime.switched import SwitchedBatchNorm, SwitchedDropout


def is_training(node: ir.Node) -> bool:
    """Whether the file itself puts the node in training mode, and no input of a call does."""
    version, is_test = node.version or 1, node.attributes.get_int("is_test", 0)
    if is_standard(node, "BatchNormalization"):
        if version >= 14:
            return bool(node.attributes.get_int("training_mode", 0))
        return len(node.outputs) > 1 and not is_test
    if not is_standard(node, "Dropout"):
        return False
    mode = graphs.input_at(node, 2)
    cast = made_by(mode, "Cast")
    return not is_test if version < 7 else bool(scalar(cast.inputs[0] if cast else mode))


def free_paths(layers: Sequence[tuple[str, ir.Node, list[str]]], taken: Iterable[str]) -> list[str]:
    """A path for each layer, given its kind, its node and the names of its tensors."""
    paths = naming.Paths.beside(taken)
    wanted = [naming.layer_path(kind, node, names) for kind, node, names in layers]
    # The deepest first, so that a layer knows if others lie below the path that it wants.
    order = sorted(range(len(layers)), key=lambda index: -len(wanted[index]))
    found = {index: paths.for_layer(wanted[index], layers[index][0]) for index in order}
    return [found[index] for index in range(len(layers))]


def switch_others(graph: ir.Graph, taken: Iterable[str]) -> dict[str, nn.Module]:
    """Have a module run each node in training mode that no layer has replaced. Returns them."""
    # Before opset 7, Dropout's mask has floats.
    nodes = [
        node
        for node in filter(is_training, graphs.all_nodes(graph))
        if node.op_type != "Dropout" or (node.version or 1) >= 7
    ]
    kinds = ["dropout" if node.op_type == "Dropout" else "batch_norm" for node in nodes]
    paths = free_paths([(kind, node, []) for kind, node in zip(kinds, nodes)], taken)
    modules: dict[str, nn.Module] = {}
    for node, path in zip(nodes, paths):
        if node.op_type == "Dropout":
            modules[path] = SwitchedDropout(node.attributes.get_int("seed"))
            node.resize_inputs(2)
            node.resize_outputs(2)
        else:
            momentum = node.attributes.get_float("momentum", 0.9)
            modules[path] = SwitchedBatchNorm(norms.epsilon(node), norms.shortest(momentum))
            node.resize_outputs(5)
        node.meta["place"] = graphs.place(node)
        node.domain, node.op_type = graphs.INTERNAL, "Layer"
        node.attributes.clear()
        node.attributes.add(ir.AttrString("path", path))
    return modules
