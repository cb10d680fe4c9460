"""What the nodes of a graph read and do."""

from collections.abc import Sequence
from typing import Any

from torch import fx, nn

from onnx_fx.ops import creation, indexing, sizes, sorting, suppression

# Their results are Python values read from a tensor, or have sizes that depend on values.
BREAKS = {
    *(sizes.read_bool, sizes.read_float, sizes.read_floats, sizes.read_int, sizes.read_ints),
    *(indexing.non_zero, indexing.compress, creation.range_, sorting.unique),
    suppression.non_max_suppression,
}
# The layers that only compute, though the first of them only outside training mode.
WITH_MODES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.Dropout)
LAYERS: tuple[type, ...] = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d),
    *(nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.PReLU, *WITH_MODES),
)


def attribute(root: nn.Module, node: Any) -> Any:
    """Return what a node reads from the module. It may be missing while someone edits that."""
    if not isinstance(node, fx.Node) or node.op not in ("get_attr", "call_module"):
        return None
    value: Any = root
    for name in str(node.target).split("."):
        value = getattr(value, name, None)
    return value


def is_layer_call(node: fx.Node) -> bool:
    return node.op == "call_method" and node.target == "__call__"


def may_mutate(node: fx.Node) -> bool:
    """Whether the node's name or options say that it changes a tensor in place."""
    name = str(node.target if node.op == "call_method" else getattr(node.target, "__name__", ""))
    is_torchs = node.op == "call_method" or getattr(node.target, "__module__", "") == "torch"
    is_marked = is_torchs and name.endswith("_") and not is_layer_call(node)
    has_option = any(node.kwargs.get(option) for option in ("out", "inplace", "in_place"))
    return is_marked or has_option or name in ("append_rows", "setitem")


def form_of(nodes: Sequence[fx.Node], inputs: Sequence[fx.Node]) -> tuple[Any, ...]:
    """Return what is equal for nodes that do the same with their inputs."""
    numbers = {node: (f"%{i}",) for i, node in enumerate([*inputs, *nodes])}
    arguments = (fx.map_arg((node.args, node.kwargs), numbers.__getitem__) for node in nodes)
    return tuple((node.op, node.target, repr(given)) for node, given in zip(nodes, arguments))
